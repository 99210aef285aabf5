/* The paged KV cache, and RoPE for queries and keys.
 *
 * A block holds one page for each KV head. A page holds its keys, its values, and then a scale for
 * each. Keys and values are cut into strips of STRIP lanes, each a series of lines of STRIP words:
 *
 *   keys     a lane is a token, and the lines go through the head's dimensions
 *   values   a lane is a dimension, and the lines go through the tokens
 *
 * A word is one float. In an int16 cache it is two 16-bit integers, of adjacent dimensions or
 * tokens: more precise than either 16-bit float, and twice as fast to multiply. */
#pragma once

#include "rows.h"

#define BLOCK_TOKENS 32
#define STRIP (2 * LANES)
#define MAX_HEAD_DIM 256

typedef struct {
    int heads, kv_heads, head_dim, window; /* window 0: none */
    bool is_int16;
    float scale;
    const float *rotary; /* [positions][head_dim] */
    Norm query_norm, key_norm;

    int rows, table_width;
    const float *qkv; /* [rows][heads + 2 * kv_heads][head_dim] */
    const int32_t *positions, *sequence_of_row, *block_tables;
    word *cache;
    float *output; /* [rows][heads][head_dim] */
} Attention;

INLINE int padded_dim(const Attention *a) { return ROUND_UP(a->head_dim, STRIP); }

/* The words of a page's keys, and of its values. */
INLINE int half_page(const Attention *a) { return BLOCK_TOKENS * padded_dim(a) >> a->is_int16; }

INLINE int page_words(const Attention *a) { return 2 * (half_page(a) + BLOCK_TOKENS); }

INLINE const int32_t *blocks_of(const Attention *a, int row) {
    return a->block_tables + (ptrdiff_t)a->sequence_of_row[row] * a->table_width;
}

INLINE word *page_of(const Attention *a, int block, int kv_head) {
    return a->cache + ((ptrdiff_t)block * a->kv_heads + kv_head) * page_words(a);
}

INLINE float *key_scales(const Attention *a, const word *page) {
    return (float *)(page + 2 * half_page(a));
}

INLINE float *value_scales(const Attention *a, const word *page) {
    return key_scales(a, page) + BLOCK_TOKENS;
}

/* Head `head` of a row (the keys follow the queries), after its norm and RoPE, as cache words.
 * Returns their scale. */
float encode_head(const Attention *a, int row, int head, word *encoded);

/* Prefetches what `encode_head` reads for `count` heads from `head` on. */
void prefetch_heads(const Attention *a, int row, int head, int count);

/* Multiplies floats by `factor`, and rounds them in place to 16-bit integers. */
INLINE void round_to_int16(word *values, int count, float factor) {
    const floats rounder = splat(0x1.8p23f); /* adding it puts the integer in the low bits */
    for (int i = 0; i < count; i += STRIP) {
        floats first = multiply_add(load((float *)values + i), splat(factor), rounder);
        floats second = multiply_add(load((float *)values + i + LANES), splat(factor), rounder);
        store_words(values + i / 2, low_halves((words)first, (words)second));
    }
}

/* Whether a row is its sequence's only one, so that no other row needs its key and value. They are
 * stored when attention reaches their page: a key covers many cache lines, all loaded by then. */
INLINE bool is_decode_row(const Attention *a, int row) {
    const int32_t *sequence = a->sequence_of_row + row;
    return (row == 0 || sequence[-1] != *sequence) &&
           (row + 1 == a->rows || sequence[1] != *sequence);
}

/* Stores a row's key and value, or prefetches them. */
void prefetch_token(const Attention *a, int row, int kv_head);
void store_token(const Attention *a, int row, int kv_head);

/* Stores the keys and values of the prefill rows. */
void store_prefill_rows(const Attention *a);
