/* The innermost loop of the matrix product: a few rows times a piece of a panel, in registers. */
#pragma once

#include "activations.h"

#define PIECE_BYTES (LANES == 16 ? 24576 : 16384) /* whole spans; half a first-level cache */
#define PIECE_LINES (PIECE_BYTES / (PANEL * (int)sizeof(word)))

/* AVX-512 has registers for the sums and the totals of half a tile. A loop that stores nothing
 * does not queue behind results that are still on their way to memory. */
#define HOLDS_TOTALS (LANES == 16)

#define BEAT_WORDS FLOAT_STEP /* of a row, between one fetch and the next */

typedef struct {
    const word *weights, *activations;
    int lines;
    bool is_first;      /* the totals start from zero */
    bool holds_bfloats; /* FLOAT_PRODUCTS: its lines are as stored, and the tile widens them */
    const char *ahead;  /* memory to fetch meanwhile, */
    int ahead_stride;   /* this many bytes with each beat */
    const float *scales[PIECE_LINES / 4]; /* of each span, for BYTE_PRODUCTS in several groups */
} Piece;

typedef words Totals[TILE_ROWS][PANEL_VECTORS]; /* floats, unless `totals_are_integers` */

#define FOR_EACH_TOTAL(rows)                                                                       \
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)

/* Whether the weights' scales are left for the finished totals. */
INLINE bool scales_last(const Matrix *m) {
    return m->arithmetic == SHORT_PRODUCTS || (m->arithmetic == BYTE_PRODUCTS && m->groups == 1);
}

INLINE bool totals_are_integers(const Matrix *m) {
    return m->arithmetic == SHORT_PRODUCTS || (LANES == 8 && scales_last(m));
}

/* The beats in which `rows` rows go through a piece. */
INLINE int count_beats(const Matrix *m, const Piece *piece, int rows) {
    int pass_rows = HOLDS_TOTALS && m->arithmetic == BYTE_PRODUCTS ? TILE_ROWS / 2 : TILE_ROWS;
    return CEIL_DIV(rows, pass_rows) * (piece->lines << piece->holds_bfloats) / BEAT_WORDS;
}

void add_piece(const Matrix *matrix, int rows, Piece *piece, Totals totals);
