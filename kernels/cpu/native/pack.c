/* From plain rows to panels, once, at load. */
#include "matrix.h"
#include "pool.h"
#include "shorts.h"

#define MAX_BYTE_INPUTS (1 << 17) /* beyond which a row's integer total could overflow */
#define LONG_RUN 230 /* AVX2 splits longer runs of weights, or it would round inputs coarsely */

static Arithmetic possible_arithmetic(const Matrix *matrix) {
#if ISA_BF16
    if (matrix->arithmetic == BFLOAT_PRODUCTS && matrix->storage == BFLOAT16)
        return BFLOAT_PRODUCTS;
#endif
#ifdef INTRINSIC
    bool whole_bundles = matrix->group_size % BUNDLE == 0 || matrix->group_size >= matrix->inputs;
    bool suits = matrix->storage == MULTIPLIED_INT4 || (matrix->storage >= INT8 && whole_bundles);
    if (matrix->arithmetic == BYTE_PRODUCTS && suits && matrix->inputs <= MAX_BYTE_INPUTS)
        return BYTE_PRODUCTS;
    bool may_round = matrix->arithmetic != FLOAT_PRODUCTS;
    if (may_round && bits_of(matrix->storage) == 16 && matrix->inputs <= MAX_SHORT_INPUTS)
        return SHORT_PRODUCTS;
#endif
    return FLOAT_PRODUCTS;
}

/* A longer span is faster, and rounds its inputs more coarsely. Beside the error of 4-bit weights
 * that hardly shows. AVX2 starts from a bundle, and halves it if it packs long runs. */
static int choose_span(const Matrix *m, bool one_group) {
    if (LANES < 16 || m->arithmetic != BYTE_PRODUCTS) return BUNDLE;
    for (int steps = 3; m->storage == MULTIPLIED_INT4 && steps > 1; steps--)
        if (CEIL_DIV(m->inputs, OTHER_SPAN) % steps == 0) return steps * OTHER_SPAN;
    return one_group || m->group_size % OTHER_SPAN == 0 ? OTHER_SPAN : BUNDLE;
}

bool reserve_matrix(Matrix *m) {
    m->arithmetic = possible_arithmetic(m);
    if (m->storage == MULTIPLIED_INT4 && m->arithmetic != BYTE_PRODUCTS) m->storage = INT4;
    bool one_group =
        m->storage < FP8 || m->storage == MULTIPLIED_INT4 || m->group_size >= m->inputs;
    m->span = choose_span(m, one_group);
    m->padded_inputs = ROUND_UP(m->inputs, m->span);
    if (one_group) m->group_size = m->padded_inputs;
    bool scaled = m->storage >= FP8 || m->arithmetic == SHORT_PRODUCTS;
    m->groups = scaled ? CEIL_DIV(m->padded_inputs, m->group_size) : 0;
    m->longest_runs[0] = m->longest_runs[1] = RUN * 15 * 15; /* no run of nibbles is longer */
    m->panels = CEIL_DIV(m->outputs, PANEL);

    size_t all_panels = (size_t)m->experts * m->panels;
    size_t codes = all_panels * panel_words(m), scales = all_panels * m->groups * PANEL;
    size_t biases = (size_t)m->panels * PANEL;
    size_t order = (size_t)m->reordered * m->experts * m->inputs;
    m->bytes = sizeof(word) * (codes + scales + biases + order) + scales;
    if (!(m->codes = reserve_pages(m->bytes))) return false;
    m->scales = (float *)(m->codes + codes);
    m->bias = m->scales + scales;
    m->order = (int32_t *)(m->bias + biases);
    m->zeros = (uint8_t *)(m->order + order);
    return true;
}

void release_matrix(Matrix *matrix) { release_pages(matrix->codes, matrix->bytes); }

/* The plain row that a panel's column holds, or -1 for padding. */
static int plain_row(const Matrix *matrix, int panel, int column) {
    int span = PANEL >> matrix->gated, width = result_width(matrix);
    int output = panel * span + column % span;
    return output < width ? column / span * width + output : -1;
}

/* Writes a bundle's words, a line apart. */
static void pack_bundle(int bits, const uint8_t *plain, word *packed) {
    if (bits == 8) {
        for (int j = 0; j < 8; j++)
            packed[j * PANEL] = plain[j] | plain[8 + j] << 8 | plain[16 + j] << 16 |
                                (uint32_t)plain[24 + j] << 24;
    } else if (bits == 4) {
        for (int j = 0; j < 4; j++) {
            uint32_t nibbles = 0;
            for (int i = 0; i < 8; i++)
                nibbles |= (plain[2 * i + j / 2] >> j % 2 * 4 & 15u) << 4 * i;
            packed[j * PANEL] = nibbles;
        }
    } else {
        for (int j = 0; j < bits; j++) memcpy(packed + j * PANEL, plain + 4 * j, 4);
    }
}

static void measure_runs(const uint8_t *bundle, int longest[2]) {
    int squares[BUNDLE];
    for (int k = 0; k < BUNDLE; k++) squares[k] = (bundle[k] - BYTE_ZERO) * (bundle[k] - BYTE_ZERO);
    for (const int *run = squares; run < squares + BUNDLE; run += RUN) {
        int low = 0, high = 0;
        for (int j = 0; j < 4; j++) low += run[j] + run[8 + j], high += run[4 + j] + run[12 + j];
        longest[0] = MAX(longest[0], low + high);
        longest[1] = MAX(longest[1], MAX(low, high));
    }
}

static void pack_column(const Matrix *m, const uint8_t *plain, word *packed, int longest[2]) {
    int bits = bits_of(m->storage), bundle_bytes = BUNDLE * bits / 8;
    uint8_t last[BUNDLE * sizeof(float)];
    for (int left = CEIL_DIV(m->inputs * bits, 8); left > 0; left -= bundle_bytes) {
        if (left < bundle_bytes) {
            memset(last, m->storage == INT8 ? BYTE_ZERO : 0, sizeof last);
            plain = memcpy(last, plain, left);
        }
        pack_bundle(bits, plain, packed);
        if (LANES == 8 && m->storage == INT8) measure_runs(plain, longest);
        plain += bundle_bytes, packed += bundle_lines(m->storage) * PANEL;
    }
}

/* Adds the fifth lines to a column whose nibbles are packed. */
static void pack_multipliers(const Matrix *m, const PlainWeights *plain, ptrdiff_t row,
                             word *packed, int longest[2]) {
    int runs = CEIL_DIV(m->inputs, RUN);
    const float *scales = plain->scales + row * runs;
    const uint8_t *zeros = plain->zeros + row * runs;
    for (int first = 0; first < runs; first += 2, packed += bundle_lines(m->storage) * PANEL) {
        uint8_t widened[BUNDLE];
        for (int half = 0, run = first; half < 2; half++, run++) {
            uint8_t multiplier = run < runs ? lrintf(scales[run] / plain->units[row]) : 0;
            uint8_t offset = BYTE_ZERO - (run < runs ? multiplier * zeros[run] : 0);
            packed[4 * PANEL] |= (uint32_t)(multiplier | offset << 8) << 16 * half;
            UNROLLED for (int k = half * RUN; LANES == 8 && k < (half + 1) * RUN; k++)
                widened[k] = (packed[k % 4 * PANEL] >> k / 4 * 4 & 15) * multiplier + offset;
        }
        if (LANES == 8) measure_runs(widened, longest);
    }
}

static void raise_atomically(int *most, int value) {
    for (int seen = 0; seen < value;)
        if (__atomic_compare_exchange_n(most, &seen, value, true, __ATOMIC_RELAXED,
                                        __ATOMIC_RELAXED))
            return;
}

typedef struct {
    Matrix *matrix;
    int expert;
    const PlainWeights *weights;
} PackJob;

static void pack_panels(const void *argument, int first, int end, int thread) {
    const PackJob *job = argument;
    Matrix *m = job->matrix;
    const PlainWeights *plain = job->weights;
    int bits = bits_of(m->storage), plain_groups = CEIL_DIV(m->inputs, m->group_size);
    int longest[2] = {0};
    for (int panel = first; panel < end; panel++) {
        ptrdiff_t place = (ptrdiff_t)job->expert * m->panels + panel;
        for (int column = 0; column < PANEL; column++) {
            ptrdiff_t row = plain_row(m, panel, column);
            if (row < 0) continue;
            const uint8_t *codes = plain->codes + row * CEIL_DIV(m->inputs * bits, 8);
            word *packed = m->codes + place * panel_words(m) + column;
            pack_column(m, codes, packed, longest);
            if (plain->units) {
                pack_multipliers(m, plain, row, packed, longest);
                m->scales[place * PANEL + column] = plain->units[row];
            }
            for (int group = 0; plain->scales && !plain->units && group < plain_groups; group++) {
                ptrdiff_t to = (place * m->groups + group) * PANEL + column;
                m->scales[to] = plain->scales[row * plain_groups + group];
                if (plain->zeros) m->zeros[to] = plain->zeros[row * plain_groups + group];
            }
            if (plain->bias) m->bias[panel * PANEL + column] = plain->bias[row];
        }
        if (m->arithmetic == SHORT_PRODUCTS) shorten_panel(m, place);
    }
    for (int split = 0; split < 2; split++)
        raise_atomically(m->longest_runs + split, longest[split]);
}

void pack_expert(Matrix *matrix, int expert, const PlainWeights *weights) {
    pool_run(pack_panels, &(PackJob){matrix, expert, weights}, matrix->panels, matrix->panels);
    if (matrix->arithmetic == BYTE_PRODUCTS && matrix->longest_runs[0] > LONG_RUN * LONG_RUN)
        matrix->span = BUNDLE / 2;
    if (matrix->reordered)
        memcpy(matrix->order + (ptrdiff_t)expert * matrix->inputs, weights->order,
               sizeof(int32_t) * matrix->inputs);
}
