/* A query's online softmax, which takes one KV tile at a time. Scores are in base 2. */
#pragma once

#include "traversal.h"

typedef struct {
    ALIGNED word encoded[MAX_HEAD_DIM];
    float output[MAX_HEAD_DIM]; /* not yet normalized */
    floats exp_sums;            /* their sum is the softmax's denominator so far */
    float max;                  /* the highest score so far */
    float scale;                /* turns a product with a key into a score */
    int first_seen, position;
    float unused[CACHE_LINE / sizeof(float)]; /* keeps queries out of each other's cache sets */
} Query;

/* Updates at most TILE_ROWS queries with a KV tile. */
void attend_kv_tile(const Attention *a, Query *queries, int rows, const KvTile *kv,
                    Prefetcher *ahead);

/* How often `attend_kv_tile` calls the prefetcher for this many queries: once for each strip. */
INLINE int count_prefetch_calls(const Attention *a, const KvTile *kv, int queries) {
    int strips = (2 * kv->blocks * BLOCK_TOKENS + padded_dim(a)) / STRIP;
    return CEIL_DIV(queries, TILE_ROWS) * strips;
}
