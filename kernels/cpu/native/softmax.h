/* A query's running softmax, which takes in one span of its history at a time. */
#pragma once

#include "visits.h"

typedef struct {
    ALIGNED word encoded[MAX_HEAD_DIM];
    float output[MAX_HEAD_DIM]; /* not yet divided by the total */
    floats totals;              /* of the odds so far; their sum is the total */
    float peak;                 /* the highest score so far, in bits */
    float scale;                /* from a product with a key to bits */
    int first_seen, position;
    float unused[CACHE_LINE / sizeof(float)]; /* keeps queries out of each other's cache sets */
} Query;

/* Takes a few queries, at most TILE_ROWS, through the span of a visit. */
void take_in_span(const Attention *a, Query *queries, int rows, const Visit *visit, Scout *scout);

/* How often that pauses for the scout, for this many queries in all: at each strip of a tile. */
INLINE int count_pauses(const Attention *a, const Visit *visit, int queries) {
    int strips = (2 * visit->blocks * BLOCK_TOKENS + padded_dim(a)) / STRIP;
    return CEIL_DIV(queries, TILE_ROWS) * strips;
}
