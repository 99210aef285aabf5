#include "tile.h"

/* Mostly one cache line, which takes no loop. */
INLINE const char *fetch_on(const char *from, int bytes) {
    fetch(from, 1);
    if (__builtin_expect(bytes > CACHE_LINE, 0)) fetch(from + CACHE_LINE, bytes - CACHE_LINE);
    return from + bytes;
}

INLINE words dot(Arithmetic arithmetic, words sum, words weights, words activations) {
#ifdef INTRINSIC
    if (arithmetic == BYTE_PRODUCTS) return dot_bytes(sum, weights, activations);
    if (arithmetic == SHORT_PRODUCTS) return dot_shorts(sum, weights, activations);
#endif
#if ISA_BF16
    if (arithmetic == BFLOAT_PRODUCTS) return dot_bfloats(sum, weights, activations);
#endif
    return dot_floats(sum, weights, activations);
}

typedef enum { WHOLE_WORDS, LOW_BFLOATS, HIGH_BFLOATS } Part;

INLINE void add_line(int rows, Arithmetic arithmetic, Part part, Totals sums, const word *weights,
                     const word *activations, int step) {
    words line[PANEL_VECTORS];
    UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
        line[v] = load_words(weights + v * LANES);
        if (part == LOW_BFLOATS) line[v] <<= 16;
        if (part == HIGH_BFLOATS) line[v] &= 0xffff0000;
    }
    FOR_EACH_TOTAL(rows)
        sums[r][v] = dot(arithmetic, sums[r][v], line[v], splat_word(activations[r * step]));
}

INLINE void add_two_words(int rows, Arithmetic arithmetic, bool widens, Totals sums,
                          const word *weights, const word *activations) {
    add_line(rows, arithmetic, widens ? LOW_BFLOATS : WHOLE_WORDS, sums, weights, activations,
             FLOAT_STEP);
    add_line(rows, arithmetic, widens ? HIGH_BFLOATS : WHOLE_WORDS, sums,
             widens ? weights : weights + PANEL, activations + 1, FLOAT_STEP);
}

/* For every arithmetic whose sums need no factor along the way. */
INLINE void plain_tile(int rows, Arithmetic arithmetic, bool widens, Piece *piece, Totals totals) {
    const word *weights = piece->weights, *end = weights + piece->lines * PANEL;
    const word *activations = piece->activations;
    const char *ahead = piece->ahead;
    const int stride = piece->ahead_stride;
    Totals sums;
    if (piece->is_first) FOR_EACH_TOTAL(rows) sums[r][v] = (words){0};
    else FOR_EACH_TOTAL(rows) sums[r][v] = totals[r][v];
    do {
        ahead = fetch_on(ahead, stride);
        add_two_words(rows, arithmetic, widens, sums, weights, activations);
        add_two_words(rows, arithmetic, widens, sums, weights + (2 >> widens) * PANEL,
                      activations + 2);
        activations += FLOAT_STEP * TILE_ROWS;
    } while ((weights += (FLOAT_STEP >> widens) * PANEL) < end);
    piece->ahead = ahead;
    FOR_EACH_TOTAL(rows) totals[r][v] = sums[r][v];
}

/* Adds a span's integer sums, times their activations' factor, to a total. */
INLINE words add_span(bool grouped, words total, words sums, words factor, floats scales) {
#if ISA_AVX2
    words widened = multiply_shorts(sums, factor);
    if (!grouped) return total + widened;
    return (words)multiply_add(to_floats(widened), scales, (floats)total);
#else
    if (grouped) factor = (words)((floats)factor * scales);
    return (words)multiply_add(to_floats(sums), (floats)factor, (floats)total);
#endif
}

/* Passes `rows` rows, from `first_row` on, over the piece. */
INLINE void byte_pass(int first_row, int rows, int step, int steps, bool grouped, Piece *piece,
                      Totals stored) {
    const word *weights = piece->weights, *end = weights + piece->lines * PANEL;
    const word *activations = piece->activations;
    const char *ahead = piece->ahead;
    const int stride = piece->ahead_stride;
    Totals held;
    words(*totals)[PANEL_VECTORS] = HOLDS_TOTALS ? held : stored;
    if (piece->is_first) FOR_EACH_TOTAL(rows) totals[r][v] = (words){0};
    else if (HOLDS_TOTALS) FOR_EACH_TOTAL(rows) totals[r][v] = stored[first_row + r][v];

    for (const float *const *span_scales = piece->scales; weights < end; span_scales++) {
        const word *starts = activations + first_row, *factors = starts + TILE_ROWS;
        activations += SPAN_HEADER_WORDS * TILE_ROWS;
        Totals sums;
        FOR_EACH_TOTAL(rows) sums[r][v] = splat_word(starts[r]);
        int steps_left = steps;
        do {
            UNROLLED for (int j = 0; j < step / 4; j++, weights += PANEL) {
                if (j % BEAT_WORDS == 0) ahead = fetch_on(ahead, stride);
                add_line(rows, BYTE_PRODUCTS, WHOLE_WORDS, sums, weights,
                         activations + first_row * step / 4 + j, step / 4);
            }
            activations += TILE_ROWS * step / 4;
        } while (--steps_left);

        if (!HOLDS_TOTALS) __asm__("" ::: "memory"); /* a second copy of them would not help */
        floats scales[PANEL_VECTORS] = {0};
        UNROLLED for (int v = 0; v < PANEL_VECTORS * grouped; v++)
            scales[v] = load(*span_scales + v * LANES);
        UNROLLED for (int r = 0; r < rows; r++) {
            words factor = splat_word(factors[r]);
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
                totals[r][v] = add_span(grouped, totals[r][v], sums[r][v], factor, scales[v]);
        }
    }
    piece->ahead = ahead;
    if (HOLDS_TOTALS) FOR_EACH_TOTAL(rows) stored[first_row + r][v] = totals[r][v];
}

INLINE void byte_tile(int rows, int step, int steps, bool grouped, Piece *piece, Totals totals) {
    int later = HOLDS_TOTALS && rows > TILE_ROWS / 2 ? rows / 2 : 0;
    byte_pass(0, rows - later, step, steps, grouped, piece, totals);
    if (later) byte_pass(rows - later, later, step, steps, grouped, piece, totals);
}

INLINE void any_byte_tile(int rows, const Matrix *m, Piece *piece, Totals totals) {
    if (m->span == BUNDLE && scales_last(m)) byte_tile(rows, BUNDLE, 1, false, piece, totals);
    else if (m->span == BUNDLE) byte_tile(rows, BUNDLE, 1, true, piece, totals);
    else if (LANES == 16 && m->span > OTHER_SPAN)
        byte_tile(rows, OTHER_SPAN, m->span / OTHER_SPAN, false, piece, totals);
    else if (scales_last(m)) byte_tile(rows, OTHER_SPAN, 1, false, piece, totals);
    else byte_tile(rows, OTHER_SPAN, 1, true, piece, totals);
}

__attribute__((noinline)) void add_piece(const Matrix *m, int rows, Piece *piece, Totals totals) {
    if (LANES > 4 && m->arithmetic == BYTE_PRODUCTS) {
        WITH_CONSTANT_ROWS(any_byte_tile, rows, m, piece, totals)
    } else if (LANES > 4 && m->arithmetic == SHORT_PRODUCTS) {
        WITH_CONSTANT_ROWS(plain_tile, rows, SHORT_PRODUCTS, false, piece, totals)
    } else if (LANES == 16 && m->arithmetic == BFLOAT_PRODUCTS) {
        WITH_CONSTANT_ROWS(plain_tile, rows, BFLOAT_PRODUCTS, false, piece, totals)
    } else if (piece->holds_bfloats) {
        WITH_CONSTANT_ROWS(plain_tile, rows, FLOAT_PRODUCTS, true, piece, totals)
    } else {
        WITH_CONSTANT_ROWS(plain_tile, rows, FLOAT_PRODUCTS, false, piece, totals)
    }
}
