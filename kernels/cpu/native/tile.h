/* The innermost loop of the matrix product: a few rows times a chunk of a panel, in registers. */
#pragma once

#include "activations.h"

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
    return m->arithmetic == SHORT_PRODUCTS || (m->arithmetic == BYTE_PRODUCTS && m->groups == 1);
}

INLINE bool totals_are_integers(const Matrix *m) {
    return m->arithmetic == SHORT_PRODUCTS || (LANES == 8 && scales_last(m));
}

/* How many prefetches are issued while `rows` rows go through a chunk. */
INLINE int count_prefetches(const Matrix *m, const Chunk *chunk, int rows) {
    int pass_rows = HOLDS_TOTALS && m->arithmetic == BYTE_PRODUCTS ? TILE_ROWS / 2 : TILE_ROWS;
    return CEIL_DIV(rows, pass_rows) * (chunk->lines << chunk->holds_bfloats) / PREFETCH_WORDS;
}

void add_chunk(const Matrix *matrix, int rows, Chunk *chunk, Totals totals);
