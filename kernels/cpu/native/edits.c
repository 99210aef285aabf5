/* Biases, penalties and masks. `kernels.ops.sampler.LogitEdits` explains the fields. */

#include <float.h>

#define NO_MASK (-1)

typedef struct {
    float *logits;
    int rows, width, entries, mask_count, words;
    const int32_t *ids, *masks, *start, *biases, *seen, *allowed, *asides;
    const float *amounts, *divisor;
} Edits;

static void adjust_row(const Edits *edits, int row, float *x) {
    int entry = edits->start[row];
    for (int end = entry + edits->biases[row]; entry < end; entry++)
        x[edits->ids[entry]] += edits->amounts[entry];
    float divisor = edits->divisor[row];
    for (int end = entry + edits->seen[row]; entry < end; entry++) {
        float *logit = x + edits->ids[entry];
        float value = (*logit > 0 ? *logit / divisor : *logit * divisor) - edits->amounts[entry];
        *logit = value > FLT_MAX ? FLT_MAX : value < -FLT_MAX ? -FLT_MAX : value;
    }
}

/* Bans those of 32 logits whose bit is clear. Only the first `count` of them exist. */
INLINE void keep_bits(float *x, int count, uint32_t kept) {
    words lane_bits = splat_word(1) << (words)lane_numbers();
    floats banned = splat(-INFINITY);
    if (count >= 32) UNROLLED for (int i = 0; i < 32; i += LANES)
        store(x + i, choose((splat_word(kept >> i) & lane_bits) != 0, load(x + i), banned));
    else for (int i = 0; i < count; i++) x[i] = kept >> i & 1 ? x[i] : -INFINITY;
}

static void mask_row(const Edits *edits, int row, float *x) {
    const int32_t *allowed = edits->masks + (ptrdiff_t)edits->allowed[row] * edits->words;
    const int32_t *asides = NULL;
    float max = 0;
    if (edits->asides[row] != NO_MASK) {
        asides = edits->masks + (ptrdiff_t)edits->asides[row] * edits->words;
        max = scan(x, edits->width).max;
    }
    for (int first = 0; first < edits->width; first += 32) {
        uint32_t kept = allowed[first / 32], aside = asides ? asides[first / 32] : 0;
        int count = edits->width - first;
        for (int i = 0; aside && i < MIN(count, 32); i++)
            if (x[first + i] >= max) kept |= aside & 1u << i;
        if (~kept) keep_bits(x + first, count, kept);
    }
}

static void edit_task(const void *argument, int first, int end, int thread) {
    const Edits *edits = argument;
    for (int row = first; row < end; row++) {
        float *x = edits->logits + (ptrdiff_t)row * edits->width;
        adjust_row(edits, row, x);
        if (edits->allowed[row] != NO_MASK) mask_row(edits, row, x);
    }
}
