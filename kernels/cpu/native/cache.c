/* The paged KV cache, and RoPE for queries and keys.
 *
 * A block holds one page for each KV head. A page holds its keys, its values, and then a scale for
 * each. Keys and values are cut into strips of STRIP lanes, each a series of lines of STRIP words:
 *
 *   keys     a lane is a token, and the lines go through the head's dimensions
 *   values   a lane is a dimension, and the lines go through the tokens
 *
 * A word is one float. In an int16 cache it is two 16-bit integers, of adjacent dimensions or
 * tokens: more precise than either 16-bit float, and twice as fast to multiply. In an int8 cache it
 * is four bytes, and every head is rotated before it is rounded.
 *
 * VNNI multiplies those bytes by 8-bit queries and weights. It needs one unsigned side, so there a
 * key's bytes lie around BYTE_ZERO. Other processors widen the bytes, and use 16 bits as above. */

#define BLOCK_TOKENS 32
#define STRIP (2 * LANES)
#define MAX_HEAD_DIM 512

#define BYTE_FACTORS (LANES == 16)

typedef enum { FLOAT_CACHE, INT16_CACHE, INT8_CACHE } Precision; /* a word holds 2^this values */

typedef struct {
    int heads, kv_heads, head_dim, window; /* window 0: none */
    Precision precision;
    Rotation rotation; /* for an int8 cache */
    bool reads_only; /* the rows have no keys and values */
    float scale;
    int pairs, pair_distance; /* that RoPE turns */
    const float *rotary;      /* [positions][2 * pairs] */
    const float *sinks;       /* [heads], or NULL */
    Norm query_norm, key_norm, value_norm;

    int rows, table_width;
    const float *qkv; /* [rows][qkv_heads][head_dim] */
    const int32_t *positions, *sequence_of_row, *block_tables;
    word *cache;
    float *output; /* [rows][heads][head_dim] */
} Attention;

INLINE int qkv_heads(const Attention *a) { return a->heads + 2 * a->kv_heads * !a->reads_only; }

INLINE int padded_dim(const Attention *a) { return ROUND_UP(a->head_dim, STRIP); }

/* The words of a page's keys, and of its values. */
INLINE int half_page(const Attention *a) { return BLOCK_TOKENS * padded_dim(a) >> a->precision; }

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

/* Multiplies floats by `factor`, and rounds them in place to 16-bit integers. */
INLINE void round_to_int16(word *values, int count, float factor) {
    const floats rounder = splat(0x1.8p23f); /* adding it puts the integer in the low bits */
    for (int i = 0; i < count; i += STRIP) {
        floats first = multiply_add(load((float *)values + i), splat(factor), rounder);
        floats second = multiply_add(load((float *)values + i + LANES), splat(factor), rounder);
        store_words(values + i / 2, low_halves((words)first, (words)second));
    }
}

/* Likewise to bytes, which lie around `zero`. */
INLINE void round_to_int8(word *values, int count, float factor, int zero) {
    const floats rounder = splat(0x1.8p23f + zero);
    for (int i = 0; i < count; i += LANES) {
        words rounded = (words)multiply_add(load((float *)values + i), splat(factor), rounder);
        store_low_bytes((uint8_t *)values + i, rounded);
    }
}

/* Whether the queries and weights that a cache is multiplied by are bytes too. */
INLINE bool has_byte_factors(Precision p) { return BYTE_FACTORS && p == INT8_CACHE; }

/* Where a word has the `i`th of its values. Widening splits it into even and odd bytes. */
INLINE int byte_place(int i) { return BYTE_FACTORS ? i % 4 : i % 2 * 2 + i / 2 % 2; }

/* Whether a row is its sequence's only one, so that no other row needs its key and value. They are
 * stored when attention reaches their page: a key covers many cache lines, all loaded by then. */
INLINE bool is_decode_row(const Attention *a, int row) {
    const int32_t *sequence = a->sequence_of_row + row;
    return (row == 0 || sequence[-1] != *sequence) &&
           (row + 1 == a->rows || sequence[1] != *sequence);
}

typedef int16_t __attribute__((may_alias)) half_word;

static const float *head_of(const Attention *a, int row, int head) {
    return a->qkv + ((ptrdiff_t)row * qkv_heads(a) + head) * a->head_dim;
}

INLINE float scale_for_size(float size, float limit) {
    return isfinite(size) ? MAX(size, 1e-15f) * (1 / limit) : NAN;
}

/* Quantizes a head so that `size`, its L2 norm or maximum, is INT16_MAX. Returns the scale. */
static float head_to_int16(const Attention *a, word *head, float size) {
    float scale = scale_for_size(size, INT16_MAX - 1);
    round_to_int16(head, padded_dim(a), 1 / scale);
    return scale;
}

static float head_to_int8(const Attention *a, word *head, int zero) {
    float scale = scale_for_size(largest_magnitude((float *)head, padded_dim(a)), INT8_MAX);
    round_to_int8(head, padded_dim(a), 1 / scale, zero);
    return scale;
}

static void clear_padding(const Attention *a, word *head) {
    for (int d = a->head_dim; d < padded_dim(a); d++) head[d] = 0;
}

/* Applies RoPE, and returns the sum of the squares. */
INLINE float apply_rope(const Attention *layer, const float *x, const float *cosines,
                        float *rotated) {
    const int pairs = layer->pairs, half = layer->pair_distance, width = layer->head_dim;
    if (2 * pairs < width) memcpy(rotated, x, sizeof(float) * width);
    floats squares = {0};
    for (int j = 0, left = pairs; left > 0; j += LANES, left -= LANES) {
        floats a = load_first(x + j, left, 0), b = load_first(x + half + j, left, 0);
        floats cosine = load_first(cosines + j, left, 0);
        floats sine = load_first(cosines + pairs + j, left, 0);
        floats first = a * cosine - b * sine, second = b * cosine + a * sine;
        store_first(rotated + j, left, first), store_first(rotated + half + j, left, second);
        squares += multiply_add(first, first, second * second);
    }
    return 2 * pairs < width ? sum_of_squares(rotated, width) : sum_of_lanes(squares);
}

INLINE const float *cosines_of(const Attention *a, int row) {
    return a->rotary + (ptrdiff_t)MAX(a->positions[row], 0) * 2 * a->pairs;
}

/* Prefetches what `encode_head` reads for `count` heads from `head` on. */
void prefetch_heads(const Attention *a, int row, int head, int count) {
    prefetch(head_of(a, row, head), sizeof(float) * count * a->head_dim);
    prefetch(cosines_of(a, row), sizeof(float) * 2 * a->pairs);
}

/* Head `head` of a row (the keys follow the queries), after its norm and RoPE, as cache words.
 * Returns their scale. */
float encode_head(const Attention *a, int row, int head, word *encoded) {
    ALIGNED float normed[MAX_HEAD_DIM];
    const float *x = head_of(a, row, head);
    Norm norm = head < a->heads ? a->query_norm : a->key_norm;
    if (norm.weight) normalize(norm, x, normed, a->head_dim), x = normed;

    float squares = apply_rope(a, x, cosines_of(a, row), (float *)encoded);
    clear_padding(a, encoded);
    if (a->precision == FLOAT_CACHE) return 1;
    rotate(a->rotation, (float *)encoded, a->head_dim);
    if (a->precision == INT8_CACHE && head >= a->heads)
        return head_to_int8(a, encoded, BYTE_FACTORS ? BYTE_ZERO : 0);
    if (has_byte_factors(a->precision)) return head_to_int8(a, encoded, 0);
    /* With both L2 norms at most 2^15, no product of a query and a key overflows 32 bits. */
    return head_to_int16(a, encoded, sqrtf(squares));
}

static void store_key(const Attention *a, int row, int kv_head, word *page, int slot) {
    ALIGNED word key[MAX_HEAD_DIM];
    key_scales(a, page)[slot] = encode_head(a, row, a->heads + kv_head, key);
    int lines = padded_dim(a) >> a->precision;
    for (int line = 0; !BYTE_FACTORS && a->precision == INT8_CACHE && line < lines; line++)
        key[line] = (key[line] & 0xff0000ff) | (__builtin_bswap32(key[line]) & 0x00ffff00);
    word *lane = page + slot / STRIP * lines * STRIP + slot % STRIP;
    for (int line = 0; line < lines; line++) lane[line * STRIP] = key[line];
}

/* These write one token's part of a line. Another thread may be writing the other parts. */
INLINE void store_halves(word *line, int slot, const half_word *values) {
    UNROLLED for (int lane = 0; lane < STRIP; lane++)
        ((half_word *)line)[2 * lane + slot % 2] = values[lane];
}

INLINE void store_quarters(word *line, int slot, const uint8_t *values) {
#if NATIVE_AVX512
    UNROLLED for (int lane = 0; lane < STRIP; lane += LANES)
        _mm512_mask_storeu_epi8(line + lane, 0x1111111111111111ull << byte_place(slot),
                                (__m512i)(load_bytes(values + lane) << 8 * byte_place(slot)));
#else
    UNROLLED for (int lane = 0; lane < STRIP; lane++)
        ((uint8_t *)line)[4 * lane + byte_place(slot)] = values[lane];
#endif
}

static void store_value(const Attention *a, int row, int kv_head, word *page, int slot) {
    ALIGNED word value[MAX_HEAD_DIM];
    float *x = (float *)value;
    normalize(a->value_norm, head_of(a, row, a->heads + a->kv_heads + kv_head), x, a->head_dim);
    clear_padding(a, value);
    rotate(a->rotation, x, a->head_dim);
    const Precision precision = a->precision;
    float *scale = value_scales(a, page) + slot;
    if (precision == FLOAT_CACHE) *scale = 1;
    else if (precision == INT8_CACHE) *scale = head_to_int8(a, value, 0);
    else *scale = head_to_int16(a, value, largest_magnitude(x, a->head_dim));
    word *line = page + half_page(a) + (slot >> precision) * STRIP;
    for (int d = 0; d < padded_dim(a); d += STRIP, line += (BLOCK_TOKENS >> precision) * STRIP) {
        if (precision == FLOAT_CACHE) memcpy(line, value + d, sizeof(word) * STRIP);
        else if (precision == INT8_CACHE) store_quarters(line, slot, (uint8_t *)value + d);
        else store_halves(line, slot, (half_word *)value + d);
    }
}

/* Prefetches what `store_token` reads. */
void prefetch_token(const Attention *a, int row, int kv_head) {
    prefetch_heads(a, row, a->heads + kv_head, 1);
    prefetch(head_of(a, row, a->heads + a->kv_heads + kv_head), sizeof(float) * a->head_dim);
}

/* Stores a row's key and value. */
void store_token(const Attention *a, int row, int kv_head) {
    int position = a->positions[row];
    word *page = page_of(a, blocks_of(a, row)[position / BLOCK_TOKENS], kv_head);
    store_key(a, row, kv_head, page, position % BLOCK_TOKENS);
    store_value(a, row, kv_head, page, position % BLOCK_TOKENS);
}

static void store_task(const void *argument, int first, int end, int thread) {
    const Attention *a = argument;
    for (int row = first; row < end; row++) {
        if (a->positions[row] < 0 || is_decode_row(a, row)) continue;
        for (int kv_head = 0; kv_head < a->kv_heads; kv_head++) {
            if (row + 1 < end) prefetch_token(a, row + 1, kv_head);
            store_token(a, row, kv_head);
        }
    }
}

void store_prefill_rows(const Attention *a) {
    int row = 0;
    while (row < a->rows && is_decode_row(a, row)) row++;
    if (row < a->rows) pool_run(store_task, a, a->rows, a->rows);
}
