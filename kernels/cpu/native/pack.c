/* Repacking weights from plain rows into panels, once, at load. */

#define MAX_BYTE_INPUTS (1 << 17) /* beyond which a row's integer total could overflow */
#define LARGE_NORM 230 /* past it AVX2 halves its groups, or inputs would round coarsely */

INLINE bool has_one_scale(const Matrix *m) {
    return m->storage == TWO_LEVEL_INT4 || (m->storage != FP4 && m->group_size >= m->inputs);
}

static Arithmetic possible_arithmetic(const Matrix *matrix) {
#if ISA_BF16
    if (matrix->arithmetic == BFLOAT_PRODUCTS && matrix->storage == BFLOAT16)
        return BFLOAT_PRODUCTS;
#endif
#ifdef INTRINSIC
    int least_group = matrix->storage == FP4 ? SUB_BLOCK : BLOCK;
    int group = matrix->group_size;
    bool whole_blocks = group % least_group == 0 || group >= matrix->inputs;
    bool suits = matrix->storage == TWO_LEVEL_INT4 || (matrix->storage >= INT8 && whole_blocks);
    if (matrix->arithmetic >= BYTE_PRODUCTS && suits && matrix->inputs <= MAX_BYTE_INPUTS) {
        bool sums_rows = LANES == 16 && has_one_scale(matrix); /* AVX2's sums have only 16 bits */
        return sums_rows ? matrix->arithmetic : BYTE_PRODUCTS;
    }
    bool may_round = matrix->arithmetic != FLOAT_PRODUCTS;
    if (may_round && bits_of(matrix->storage) == 16 && matrix->inputs <= MAX_SHORT_INPUTS)
        return SHORT_PRODUCTS;
#endif
    return FLOAT_PRODUCTS;
}

/* A longer activation group is faster, and rounds more coarsely. AVX2 starts from a block, and
 * halves it for weights with large norms. */
static int choose_act_group(const Matrix *m, bool one_group) {
    if (m->arithmetic < BYTE_PRODUCTS) return BLOCK;
    if (!one_group && m->group_size % BLOCK) return SUB_BLOCK; /* only FP4 */
    if (LANES < 16) return BLOCK;
    return one_group || m->group_size % OTHER_GROUP == 0 ? OTHER_GROUP : BLOCK;
}

/* Completes a matrix whose first four lines of fields are set. If the `arithmetic` asked for is
 * not available, it takes an earlier one, and INT4 for TWO_LEVEL_INT4.
 * Returns false if there is no memory. */
bool reserve_matrix(Matrix *m) {
    m->arithmetic = possible_arithmetic(m);
    if (m->storage == TWO_LEVEL_INT4 && m->arithmetic < BYTE_PRODUCTS) m->storage = INT4;
    bool one_group =
        m->storage < FP8 || m->storage == TWO_LEVEL_INT4 || m->group_size >= m->inputs;
    m->act_group = choose_act_group(m, one_group);
    m->padded_inputs = ROUND_UP(m->inputs, MAX(m->act_group, BLOCK));
    if (one_group) m->group_size = m->padded_inputs;
    bool scaled = m->storage >= FP8 || m->arithmetic == SHORT_PRODUCTS;
    m->groups = scaled ? CEIL_DIV(m->padded_inputs, m->group_size) : 0;
    m->max_squares[0] = m->max_squares[1] = SUB_BLOCK * 15 * 15; /* the most for nibbles */
    m->panels = CEIL_DIV(m->outputs, PANEL);

    size_t all_panels = (size_t)m->experts * m->panels;
    size_t codes = all_panels * panel_words(m), groups = all_panels * m->groups * PANEL;
    size_t biases = all_panels * PANEL, scales = m->storage == FP4 ? biases : groups;
    size_t order = (size_t)m->reordered * m->experts * m->inputs;
    size_t small_tables = groups * (1 + (m->storage == FP4));
    m->bytes = sizeof(word) * (codes + scales + biases + order) + small_tables;
    if (!(m->codes = reserve_pages(m->bytes))) return false;
    m->scales = (float *)(m->codes + codes);
    m->bias = m->scales + scales;
    m->order = (int32_t *)(m->bias + biases);
    m->zeros = (uint8_t *)(m->order + order);
    m->fp4_scales = (uint16_t *)m->zeros;
    return true;
}

void release_matrix(Matrix *matrix) { release_pages(matrix->codes, matrix->bytes); }

/* The plain row that a panel's column holds, or -1 for padding. */
static int plain_row(const Matrix *matrix, int panel, int column) {
    int part = PANEL >> matrix->gated, width = result_width(matrix);
    int output = panel * part + column % part;
    return output < width ? column / part * width + output : -1;
}

/* Writes a block's words, a line apart. */
static void pack_block(int bits, const uint8_t *plain, word *packed) {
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

static void measure_norms(const uint8_t *block, int largest[2]) {
    int squares[BLOCK];
    for (int k = 0; k < BLOCK; k++) squares[k] = (block[k] - BYTE_ZERO) * (block[k] - BYTE_ZERO);
    for (const int *sub = squares; sub < squares + BLOCK; sub += SUB_BLOCK) {
        int low = 0, high = 0;
        for (int j = 0; j < 4; j++) low += sub[j] + sub[8 + j], high += sub[4 + j] + sub[12 + j];
        largest[0] = MAX(largest[0], low + high);
        largest[1] = MAX(largest[1], MAX(low, high));
    }
}

static void pack_column(const Matrix *m, const uint8_t *plain, word *packed, int largest[2]) {
    int bits = bits_of(m->storage), block_bytes = BLOCK * bits / 8;
    uint8_t last[BLOCK * sizeof(float)], dealt[BLOCK / 2];
    for (int left = CEIL_DIV(m->inputs * bits, 8); left > 0; left -= block_bytes) {
        if (left < block_bytes) {
            memset(last, m->storage == INT8 ? BYTE_ZERO : 0, sizeof last);
            plain = memcpy(last, plain, left);
        }
        if (deals_blocks(m)) deal_block(2, plain, dealt);
        pack_block(bits, deals_blocks(m) ? dealt : plain, packed);
        if (LANES == 8 && m->storage == INT8) measure_norms(plain, largest);
        plain += block_bytes, packed += block_lines(m->storage) * PANEL;
    }
}

/* Adds the fifth lines to a column whose nibbles are packed. */
static void pack_multipliers(const Matrix *m, const PlainWeights *plain, ptrdiff_t row,
                             word *packed, int largest[2]) {
    int count = CEIL_DIV(m->inputs, SUB_BLOCK);
    const float *scales = plain->scales + row * count;
    const uint8_t *zeros = plain->zeros + row * count;
    for (int first = 0; first < count; first += 2, packed += block_lines(m->storage) * PANEL) {
        uint8_t widened[BLOCK];
        for (int half = 0, sub = first; half < 2; half++, sub++) {
            uint8_t multiplier = sub < count ? lrintf(scales[sub] / plain->row_scales[row]) : 0;
            uint8_t offset = BYTE_ZERO - (sub < count ? multiplier * zeros[sub] : 0);
            packed[4 * PANEL] |= (uint32_t)(multiplier | offset << 8) << 16 * half;
            UNROLLED for (int k = half * SUB_BLOCK; LANES == 8 && k < (half + 1) * SUB_BLOCK; k++)
                widened[k] = (packed[k % 4 * PANEL] >> k / 4 * 4 & 15) * multiplier + offset;
        }
        if (LANES == 8) measure_norms(widened, largest);
    }
}

/* Each scale is a bfloat16 already, so its upper half is all of it. */
static void pack_fp4_scales(const float *scales, int count, uint16_t *packed) {
    for (int g = 0; g < count; g++) packed[g * PANEL] = ((const word *)scales)[g] >> 16;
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
    int largest[2] = {0};
    for (int panel = first; panel < end; panel++) {
        ptrdiff_t index = (ptrdiff_t)job->expert * m->panels + panel;
        for (int column = 0; column < PANEL; column++) {
            ptrdiff_t row = plain_row(m, panel, column);
            if (row < 0) continue;
            const uint8_t *codes = plain->codes + row * CEIL_DIV(m->inputs * bits, 8);
            word *packed = m->codes + index * panel_words(m) + column;
            pack_column(m, codes, packed, largest);
            if (m->storage == TWO_LEVEL_INT4) pack_multipliers(m, plain, row, packed, largest);
            if (m->storage == FP4)
                pack_fp4_scales(plain->scales + row * plain_groups, plain_groups,
                                m->fp4_scales + index * m->groups * PANEL + column);
            if (plain->row_scales) m->scales[index * PANEL + column] = plain->row_scales[row];
            for (int g = 0; plain->scales && !plain->row_scales && g < plain_groups; g++) {
                ptrdiff_t to = (index * m->groups + g) * PANEL + column;
                m->scales[to] = plain->scales[row * plain_groups + g];
                if (plain->zeros) m->zeros[to] = plain->zeros[row * plain_groups + g];
            }
            if (plain->bias) m->bias[index * PANEL + column] = plain->bias[row];
        }
        if (m->arithmetic == SHORT_PRODUCTS) shorten_panel(m, index);
    }
    for (int split = 0; split < 2; split++)
        raise_atomically(m->max_squares + split, largest[split]);
}

void pack_expert(Matrix *matrix, int expert, const PlainWeights *weights) {
    pool_run(pack_panels, &(PackJob){matrix, expert, weights}, matrix->panels, matrix->panels);
    if (matrix->arithmetic == BYTE_PRODUCTS && matrix->max_squares[0] > LARGE_NORM * LARGE_NORM)
        matrix->act_group = BLOCK / 2;
    if (matrix->reordered)
        memcpy(matrix->order + (ptrdiff_t)expert * matrix->inputs, weights->order,
               sizeof(int32_t) * matrix->inputs);
}
