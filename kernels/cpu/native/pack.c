/* From plain rows to panels, once, at load. */
#include "matrix.h"
#include "pool.h"

static Arithmetic possible_arithmetic(const Matrix *matrix) {
#ifdef INTRINSIC
    bool whole_bundles = matrix->group_size % BUNDLE == 0 || matrix->group_size >= matrix->inputs;
    if (matrix->arithmetic == BYTE_PRODUCTS && matrix->storage >= INT8 && whole_bundles)
        return BYTE_PRODUCTS;
#endif
#if ISA_BF16
    if (matrix->arithmetic == BFLOAT_PRODUCTS && matrix->storage == BFLOAT16)
        return BFLOAT_PRODUCTS;
#endif
    return FLOAT_PRODUCTS;
}

bool reserve_matrix(Matrix *m) {
    m->arithmetic = possible_arithmetic(m);
    bool one_group = m->group_size >= m->inputs;
    bool wide_spans = LANES == 16 && (one_group || m->group_size % (2 * BUNDLE) == 0);
    m->scale_span = m->arithmetic == BYTE_PRODUCTS && wide_spans ? 2 * BUNDLE : BUNDLE;
    m->padded_inputs = ROUND_UP(m->inputs, m->scale_span);
    if (one_group) m->group_size = m->padded_inputs;
    m->groups = m->storage >= FP8 ? CEIL_DIV(m->padded_inputs, m->group_size) : 0;
    m->panels = CEIL_DIV(m->outputs, PANEL);

    size_t all_panels = (size_t)m->experts * m->panels;
    size_t codes = all_panels * panel_words(m), scales = all_panels * m->groups * PANEL;
    size_t biases = (size_t)m->panels * PANEL, order = (size_t)m->reordered * m->experts * m->inputs;
    m->bytes = sizeof(word) * (codes + scales + biases + m->experts + order) + scales;
    if (!(m->codes = reserve_pages(m->bytes))) return false;
    m->scales = (float *)(m->codes + codes);
    m->bias = m->scales + scales;
    m->run_length = m->bias + biases;
    m->order = (int32_t *)(m->run_length + m->experts);
    m->zeros = (uint8_t *)(m->order + order);
    return true;
}

void release_matrix(Matrix *matrix) { release_pages(matrix->codes, matrix->bytes); }

/* The plain row that a panel's column holds, or -1 for padding. */
static int row_of(const Matrix *matrix, int panel, int column) {
    int span = PANEL >> matrix->gated, width = result_width(matrix);
    int output = panel * span + column % span;
    return output < width ? column / span * width + output : -1;
}

/* Writes a bundle's words, a line apart. */
INLINE void pack_bundle(int bits, const uint8_t *plain, word *packed) {
    for (int j = 0; j < bits; j++) {
        uint32_t value = 0;
        if (bits >= 16) memcpy(&value, plain + 4 * j, 4);
        for (int byte = 0; byte < 4 && bits == 8; byte++)
            value |= (uint32_t)plain[8 * byte + j] << 8 * byte;
        for (int nibble = 0; nibble < 8 && bits == 4; nibble++) {
            int input = 4 * nibble + j;
            value |= (uint32_t)(plain[input / 2] >> 4 * (input % 2) & 15) << 4 * nibble;
        }
        packed[j * PANEL] = value;
    }
}

INLINE void pack_column(int bits, const Matrix *matrix, const uint8_t *plain, word *packed) {
    int left = CEIL_DIV(matrix->inputs * bits, 8), bundle_bytes = BUNDLE * bits / 8;
    for (; left >= bundle_bytes; left -= bundle_bytes, plain += bundle_bytes, packed += bits * PANEL)
        pack_bundle(bits, plain, packed);
    if (left) {
        uint8_t last[BUNDLE * 4] = {0};
        pack_bundle(bits, memcpy(last, plain, left), packed);
    }
}

static int longest_run_squared(const uint8_t *codes, int count) {
    int longest = 0;
    for (int start = 0; start < count; start += BUNDLE / 2) {
        int squares = 0;
        if (start + BUNDLE / 2 <= count)
            for (int i = 0; i < BUNDLE / 2; i++)
                squares += (codes[start + i] - BYTE_ZERO) * (codes[start + i] - BYTE_ZERO);
        else
            for (int i = start; i < count; i++)
                squares += (codes[i] - BYTE_ZERO) * (codes[i] - BYTE_ZERO);
        longest = MAX(longest, squares);
    }
    return longest;
}

typedef struct {
    Matrix *matrix;
    int expert;
    const PlainWeights *weights;
    int *longest_squared; /* atomic */
} PackJob;

static void pack_task(const void *argument, int first, int end, int thread) {
    const PackJob *job = argument;
    const Matrix *m = job->matrix;
    const PlainWeights *plain = job->weights;
    int bits = bits_of(m->storage), plain_groups = CEIL_DIV(m->inputs, m->group_size), longest = 0;
    for (int panel = first; panel < end; panel++) {
        ptrdiff_t place = (ptrdiff_t)job->expert * m->panels + panel;
        for (int column = 0; column < PANEL; column++) {
            ptrdiff_t row = row_of(m, panel, column);
            if (row < 0) continue;
            const uint8_t *codes = plain->codes + row * CEIL_DIV(m->inputs * bits, 8);
            word *packed = m->codes + place * panel_words(m) + column;
            if (bits == 4) pack_column(4, m, codes, packed);
            else if (bits == 8) pack_column(8, m, codes, packed);
            else pack_column(bits, m, codes, packed);
            if (m->storage == INT8) {
                int squared = longest_run_squared(codes, m->inputs);
                longest = MAX(longest, squared);
            }
            for (int group = 0; plain->scales && group < plain_groups; group++) {
                ptrdiff_t to = (place * m->groups + group) * PANEL + column;
                m->scales[to] = plain->scales[row * plain_groups + group];
                if (plain->zeros) m->zeros[to] = plain->zeros[row * plain_groups + group];
            }
            if (plain->bias) m->bias[panel * PANEL + column] = plain->bias[row];
        }
    }
    int seen = 0;
    while (seen < longest && !__atomic_compare_exchange_n(job->longest_squared, &seen, longest, true,
                                                          __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {}
}

void pack_expert(Matrix *matrix, int expert, const PlainWeights *weights) {
    int longest_squared = BUNDLE / 2 * 15 * 15; /* no run of nibbles is longer */
    PackJob job = {matrix, expert, weights, &longest_squared};
    pool_run(pack_task, &job, matrix->panels, matrix->panels);
    matrix->run_length[expert] = sqrtf(longest_squared);
    if (matrix->reordered)
        memcpy(matrix->order + (ptrdiff_t)expert * matrix->inputs, weights->order,
               sizeof(int32_t) * matrix->inputs);
}
