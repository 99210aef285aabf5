/* The innermost loop of the matrix product: a few rows times a chunk of a panel, in registers. */

#define CHUNK_BYTES (LANES == 16 ? 24576 : 16384) /* whole groups; half an L1 cache */
#define CHUNK_LINES (CHUNK_BYTES / (PANEL * (int)sizeof(word)))

/* AVX-512 has registers for the sums and the totals of half a tile. A loop that stores nothing
 * does not queue behind results that are still on their way to memory. */
#define HOLDS_TOTALS (LANES == 16)

#define PREFETCH_WORDS SLICE_WORDS /* of a row, between two prefetches */

typedef struct {
    const word *weights, *activations;
    int lines;
    bool is_first; /* the totals start from zero */
    bool holds_bfloats; /* FLOAT_PRODUCTS: its lines are as stored, and the tile widens them */
    const char *ahead; /* memory to prefetch meanwhile, */
    int ahead_stride; /* this many bytes at a time */
    const float *scales[CHUNK_LINES / 4]; /* for each activation group, if weights have groups */
} Chunk;

typedef words Totals[TILE_ROWS][PANEL_VECTORS]; /* floats, unless `totals_are_integers` */

#define FOR_EACH_TOTAL(rows)                                                                       \
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)

/* Whether the weights' scales are left for the finished totals. */
INLINE bool scales_last(const Matrix *m) {
    bool one_scale = m->groups == 1 && m->storage != FP4;
    return m->arithmetic == SHORT_PRODUCTS || (m->arithmetic >= BYTE_PRODUCTS && one_scale);
}

INLINE bool totals_are_integers(const Matrix *m) {
    return scales_last(m) && (LANES == 8 || m->arithmetic != BYTE_PRODUCTS);
}

/* How many prefetches are issued while `rows` rows go through a chunk. */
INLINE int count_prefetches(const Matrix *m, const Chunk *chunk, int rows) {
    int pass_rows = HOLDS_TOTALS && m->arithmetic == BYTE_PRODUCTS ? TILE_ROWS / 2 : TILE_ROWS;
    return CEIL_DIV(rows, pass_rows) * (chunk->lines << chunk->holds_bfloats) / PREFETCH_WORDS;
}

/* The range is mostly one cache line, which needs no loop. */
INLINE const char *prefetch_next(const char *from, int bytes) {
    prefetch(from, 1);
    if (__builtin_expect(bytes > CACHE_LINE, 0)) prefetch(from + CACHE_LINE, bytes - CACHE_LINE);
    return from + bytes;
}

INLINE words dot(Arithmetic arithmetic, words sum, words weights, words activations) {
#ifdef INTRINSIC
    if (arithmetic >= BYTE_PRODUCTS) return dot_bytes(sum, weights, activations);
    if (arithmetic == SHORT_PRODUCTS) return dot_shorts(sum, weights, activations);
#endif
#if ISA_BF16
    if (arithmetic == BFLOAT_PRODUCTS) return dot_bfloats(sum, weights, activations);
#endif
    return dot_floats(sum, weights, activations);
}

typedef enum { WHOLE_WORDS, LOW_BFLOATS, HIGH_BFLOATS } Part;

INLINE void add_line(int rows, Arithmetic arithmetic, Part part, Totals sums, const word *weights,
                     const word *activations, int slice) {
    words line[PANEL_VECTORS];
    UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
        line[v] = load_words(weights + v * LANES);
        if (part == LOW_BFLOATS) line[v] <<= 16;
        if (part == HIGH_BFLOATS) line[v] &= 0xffff0000;
    }
    FOR_EACH_TOTAL(rows)
        sums[r][v] = dot(arithmetic, sums[r][v], line[v], splat_word(activations[r * slice]));
}

INLINE void add_two_words(int rows, Arithmetic arithmetic, bool widens, Totals sums,
                          const word *weights, const word *activations) {
    add_line(rows, arithmetic, widens ? LOW_BFLOATS : WHOLE_WORDS, sums, weights, activations,
             SLICE_WORDS);
    add_line(rows, arithmetic, widens ? HIGH_BFLOATS : WHOLE_WORDS, sums,
             widens ? weights : weights + PANEL, activations + 1, SLICE_WORDS);
}

/* The tile for every arithmetic whose sums need no scaling along the way. */
INLINE void plain_tile(int rows, Arithmetic arithmetic, bool widens, Chunk *chunk, Totals totals) {
    const word *weights = chunk->weights, *end = weights + chunk->lines * PANEL;
    const word *activations = chunk->activations;
    const char *ahead = chunk->ahead;
    const int stride = chunk->ahead_stride;
    Totals sums;
    if (chunk->is_first) FOR_EACH_TOTAL(rows) sums[r][v] = (words){0};
    else FOR_EACH_TOTAL(rows) sums[r][v] = totals[r][v];
    do {
        ahead = prefetch_next(ahead, stride);
        add_two_words(rows, arithmetic, widens, sums, weights, activations);
        add_two_words(rows, arithmetic, widens, sums, weights + (2 >> widens) * PANEL,
                      activations + 2);
        activations += SLICE_WORDS * TILE_ROWS;
    } while ((weights += (SLICE_WORDS >> widens) * PANEL) < end);
    chunk->ahead = ahead;
    FOR_EACH_TOTAL(rows) totals[r][v] = sums[r][v];
}

/* Adds an activation group's integer sums, times its scale, to a total. */
INLINE words add_group(bool grouped, words total, words sums, words act_scale, floats scales) {
#if ISA_AVX2
    words widened = multiply_shorts(sums, act_scale);
    if (!grouped) return total + widened;
    return (words)multiply_add(to_floats(widened), scales, (floats)total);
#else
    if (grouped) act_scale = (words)((floats)act_scale * scales);
    return (words)multiply_add(to_floats(sums), (floats)act_scale, (floats)total);
#endif
}

/* Multiplies `rows` rows, from `first_row` on, by the chunk. */
INLINE void byte_pass(int first_row, int rows, int slice, bool grouped, Chunk *chunk,
                      Totals stored) {
    const word *weights = chunk->weights, *end = weights + chunk->lines * PANEL;
    const word *activations = chunk->activations;
    const char *ahead = chunk->ahead;
    const int stride = chunk->ahead_stride;
    Totals held;
    words(*totals)[PANEL_VECTORS] = HOLDS_TOTALS ? held : stored;
    if (chunk->is_first) FOR_EACH_TOTAL(rows) totals[r][v] = (words){0};
    else if (HOLDS_TOTALS) FOR_EACH_TOTAL(rows) totals[r][v] = stored[first_row + r][v];

    for (const float *const *group_scales = chunk->scales; weights < end; group_scales++) {
        const word *starts = activations + first_row, *act_scales = starts + TILE_ROWS;
        activations += HEADER_WORDS * TILE_ROWS;
        Totals sums;
        FOR_EACH_TOTAL(rows) sums[r][v] = splat_word(starts[r]);
        UNROLLED for (int j = 0; j < slice / 4; j++, weights += PANEL) {
            if (j % PREFETCH_WORDS == 0) ahead = prefetch_next(ahead, stride);
            add_line(rows, BYTE_PRODUCTS, WHOLE_WORDS, sums, weights,
                     activations + first_row * slice / 4 + j, slice / 4);
        }
        activations += TILE_ROWS * slice / 4;

        if (!HOLDS_TOTALS) __asm__("" ::: "memory"); /* keeps the totals in memory */
        floats scales[PANEL_VECTORS] = {0};
        UNROLLED for (int v = 0; v < PANEL_VECTORS * grouped; v++)
            scales[v] = load(*group_scales + v * LANES);
        UNROLLED for (int r = 0; r < rows; r++) {
            words act_scale = splat_word(act_scales[r]);
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
                totals[r][v] = add_group(grouped, totals[r][v], sums[r][v], act_scale, scales[v]);
        }
    }
    chunk->ahead = ahead;
    if (HOLDS_TOTALS) FOR_EACH_TOTAL(rows) stored[first_row + r][v] = totals[r][v];
}

INLINE void byte_tile(int rows, int slice, bool grouped, Chunk *chunk, Totals totals) {
    int later = HOLDS_TOTALS && rows > TILE_ROWS / 2 ? rows / 2 : 0;
    byte_pass(0, rows - later, slice, grouped, chunk, totals);
    if (later) byte_pass(rows - later, later, slice, grouped, chunk, totals);
}

INLINE void any_byte_tile(int rows, const Matrix *m, Chunk *chunk, Totals totals) {
    if (m->act_group == BLOCK && scales_last(m)) byte_tile(rows, BLOCK, false, chunk, totals);
    else if (m->act_group == BLOCK) byte_tile(rows, BLOCK, true, chunk, totals);
    else if (LANES == 16 && m->act_group == SUB_BLOCK)
        byte_tile(rows, SUB_BLOCK, true, chunk, totals);
    else if (scales_last(m)) byte_tile(rows, OTHER_GROUP, false, chunk, totals);
    else byte_tile(rows, OTHER_GROUP, true, chunk, totals);
}

__attribute__((noinline)) void add_chunk(const Matrix *m, int rows, Chunk *chunk, Totals totals) {
    if (LANES == 16 && m->arithmetic == ROW_BYTE_PRODUCTS) {
        WITH_CONSTANT_ROWS(plain_tile, rows, ROW_BYTE_PRODUCTS, false, chunk, totals)
    } else if (LANES > 4 && m->arithmetic == BYTE_PRODUCTS) {
        WITH_CONSTANT_ROWS(any_byte_tile, rows, m, chunk, totals)
    } else if (LANES > 4 && m->arithmetic == SHORT_PRODUCTS) {
        WITH_CONSTANT_ROWS(plain_tile, rows, SHORT_PRODUCTS, false, chunk, totals)
    } else if (LANES == 16 && m->arithmetic == BFLOAT_PRODUCTS) {
        WITH_CONSTANT_ROWS(plain_tile, rows, BFLOAT_PRODUCTS, false, chunk, totals)
    } else if (chunk->holds_bfloats) {
        WITH_CONSTANT_ROWS(plain_tile, rows, FLOAT_PRODUCTS, true, chunk, totals)
    } else {
        WITH_CONSTANT_ROWS(plain_tile, rows, FLOAT_PRODUCTS, false, chunk, totals)
    }
}
