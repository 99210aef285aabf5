/* A query's online softmax, which takes one KV tile at a time. Scores are in base 2.
 * A step takes a few queries, and no query's arithmetic depends on another's. */

typedef struct {
    ALIGNED word encoded[MAX_HEAD_DIM];
    float output[MAX_HEAD_DIM]; /* not yet normalized */
    floats exp_sums;            /* their sum is the softmax's denominator so far */
    float max;                  /* the highest score so far */
    float scale;                /* turns a product with a key into a score */
    int32_t offset;             /* of each such product, which cancels BYTE_ZERO */
    int first_seen, position;
    float unused[CACHE_LINE / sizeof(float)]; /* keeps queries out of each other's cache sets */
} Query;

/* How often `attend_kv_tile` calls the prefetcher for this many queries: once for each strip. */
INLINE int count_prefetch_calls(const Attention *a, const KvTile *kv, int queries) {
    int strips = (2 * kv->blocks * BLOCK_TOKENS + padded_dim(a)) / STRIP;
    return CEIL_DIV(queries, TILE_ROWS) * strips;
}

typedef struct {
    ALIGNED word probs[TILE_ROWS][KV_TILE]; /* first the scores */
    word sums[TILE_ROWS][MAX_HEAD_DIM];     /* of a float cache's values so far */

    /* A row's output becomes output * rescale + sums * scale. Each array is padded to a vector. */
    float rescales[16], prob_scales[16];

    const Attention *attention;
    Query *queries;
    const KvTile *kv;
    Prefetcher *ahead;
    int seen[TILE_ROWS], fewest, most; /* of the KV tile's tokens */
} QueryTile;

#define FOR_EACH_ROW UNROLLED for (int r = 0; r < rows; r++)
#define FOR_EACH_SUM FOR_EACH_ROW UNROLLED for (int v = 0; v < 2; v++)

/* The words of a query, or of its weights, that meet one line of the cache. */
INLINE int factor_words(Precision p) { return p == INT8_CACHE && !BYTE_FACTORS ? 2 : 1; }

INLINE words add_products(Precision precision, bool of_keys, words sum, words line, words factor) {
#if ISA_AVX512
    if (precision == INT8_CACHE)
        return of_keys ? dot_bytes(sum, line, factor) : dot_bytes(sum, factor, line);
#endif
    return (precision == FLOAT_CACHE ? dot_floats : dot_shorts)(sum, line, factor);
}

/* The even or odd bytes, as 16-bit integers. */
INLINE words widen_bytes(words line, bool odd) {
    typedef int16_t shorts __attribute__((vector_size(4 * LANES)));
    return (words)((odd ? (shorts)line : (shorts)line << 8) >> 8);
}

/* Adds `lines` of a strip, each times its factors in every row. In an integer cache they are a
 * multiple of STRIP values. */
INLINE void add_lines(int rows, Precision precision, bool of_keys, words sums[][2],
                      const word *strip, int lines, const word *factors) {
    const size_t row_stride = of_keys ? sizeof(Query) / sizeof(word) : KV_TILE;
    const int parts = factor_words(precision), run = precision == FLOAT_CACHE ? 1 : STRIP / 4;
    const word *end = factors + lines * parts;
    do {
        UNROLLED for (int i = 0; i < run * parts; i++, factors++) {
            const word *line = strip + i / parts * STRIP;
            words both[2] = {load_words(line), load_words(line + LANES)};
            UNROLLED for (int v = 0; v < 2; v++)
                if (parts > 1) both[v] = widen_bytes(both[v], i % 2);
            FOR_EACH_SUM sums[r][v] = add_products(precision, of_keys, sums[r][v], both[v],
                                                   splat_word(factors[r * row_stride]));
        }
    } while (strip += run * STRIP, factors < end);
}

INLINE ints visible(const QueryTile *tile, int row, int token) {
    const Query *query = tile->queries + row;
    ints key = lane_numbers() + tile->kv->start + token;
    return (key >= query->first_seen) & (key <= query->position);
}

/* Computes the scores, raises each query's maximum, and notes how to rescale its sums so far. */
INLINE void score_keys(int rows, Precision precision, bool masked, QueryTile *tile) {
    const Attention *a = tile->attention;
    Query *queries = tile->queries;
    const int lines = padded_dim(a) >> precision;
    floats maxima[TILE_ROWS];
    FOR_EACH_ROW maxima[r] = splat(queries[r].max);
    for (int token = 0; token < tile->most; token += STRIP) {
        prefetch_some(tile->ahead);
        const word *page = tile->kv->pages[token / BLOCK_TOKENS];
        const float *scales = key_scales(a, page) + token % BLOCK_TOKENS;
        words sums[TILE_ROWS][2];
        FOR_EACH_SUM sums[r][v] = splat_word(has_byte_factors(precision) ? queries[r].offset : 0);
        add_lines(rows, precision, true, sums, page + token % BLOCK_TOKENS * lines, lines,
                  queries->encoded);
        FOR_EACH_SUM {
            floats score = (floats)sums[r][v];
            if (precision != FLOAT_CACHE) score = to_floats(sums[r][v]) * load(scales + v * LANES);
            score *= queries[r].scale;
            int first = token + v * LANES;
            if (masked) score = choose(visible(tile, r, first), score, splat(-INFINITY));
            store_words(tile->probs[r] + first, (words)score);
            maxima[r] = larger(maxima[r], score);
        }
    }
    floats drops[CEIL_DIV(TILE_ROWS, LANES)] = {0};
    FOR_EACH_ROW {
        float max = largest_lane(maxima[r]);
        ints own = lane_numbers() == r % LANES;
        drops[r / LANES] = choose(own, splat(queries[r].max - max), drops[r / LANES]);
        queries[r].max = max;
    }
    UNROLLED for (int r = 0; r < rows; r += LANES)
        store(tile->rescales + r, bounded_power_of_two(drops[r / LANES], false));
}

/* Turns scores into the weights of their values. */
INLINE void weigh_scores(int rows, Precision precision, bool masked, QueryTile *tile) {
    Query *queries = tile->queries;
    const int tokens = ROUND_UP(tile->most, STRIP);
    const bool integers = precision != FLOAT_CACHE, bytes = has_byte_factors(precision);
    floats exp_sums[TILE_ROWS], weights[TILE_ROWS]; /* their largest if bytes, else their sum */
    FOR_EACH_ROW exp_sums[r] = queries[r].exp_sums * tile->rescales[r], weights[r] = splat(0);
    for (int token = 0; token < tokens; token += LANES) {
        if (token % STRIP == 0) prefetch_some(tile->ahead);
        const word *page = tile->kv->pages[token / BLOCK_TOKENS];
        floats scales = load(value_scales(tile->attention, page) + token % BLOCK_TOKENS);
        FOR_EACH_ROW {
            floats score = (floats)load_words(tile->probs[r] + token);
            floats probs = bounded_power_of_two(score - queries[r].max, integers);
            exp_sums[r] += probs;
            if (integers) probs *= scales;
            if (integers && masked) probs = choose(visible(tile, r, token), probs, splat(0));
            if (bytes) weights[r] = larger_magnitude(weights[r], probs);
            else weights[r] += probs;
            store_words(tile->probs[r] + token, (words)probs);
        }
    }
    FOR_EACH_ROW queries[r].exp_sums = exp_sums[r];
    if (!integers) return;
    if (bytes) {
        FOR_EACH_ROW
            tile->prob_scales[r] = (lanes_magnitude(weights[r]) + 1e-30f) * (1.0f / UINT8_MAX);
        FOR_EACH_ROW round_to_int8(tile->probs[r], tokens, 1 / tile->prob_scales[r], 0);
        return;
    }
    /* Weights that add up to 2^15 keep the sums of values within 32 bits. */
    FOR_EACH_ROW
        tile->prob_scales[r] = (sum_of_lanes(weights[r]) + 1e-30f) * (1.0f / (INT16_MAX - 1));
    FOR_EACH_ROW round_to_int16(tile->probs[r], tokens, 1 / tile->prob_scales[r]);
}

INLINE void add_to_output(QueryTile *tile, int row, int d, floats added) {
    float *output = tile->queries[row].output + d;
    store(output, multiply_add(load(output), splat(tile->rescales[row]), added));
}

/* Sums the values from token `first` up to `end`, for `rows` rows from `row` on. An integer
 * cache's are summed all at once, and added to the output. */
INLINE void sum_values(int rows, Precision precision, QueryTile *tile, int row, int first,
                       int end) {
    const Attention *a = tile->attention;
    const int lines_per_block = BLOCK_TOKENS >> precision;
    const int end_line = precision == FLOAT_CACHE ? end : ROUND_UP(end, STRIP) >> precision;
    for (int d = 0; d < padded_dim(a); d += STRIP) {
        prefetch_some(tile->ahead);
        words sums[TILE_ROWS][2];
        FOR_EACH_SUM
            sums[r][v] = first ? load_words(tile->sums[row + r] + d + v * LANES) : (words){0};
        for (int line = first >> precision, lines; line < end_line; line += lines) {
            int block = line / lines_per_block;
            int offset = half_page(a) + d * lines_per_block + line % lines_per_block * STRIP;
            lines = MIN(end_line, (block + 1) * lines_per_block) - line;
            add_lines(rows, precision, false, sums, tile->kv->pages[block] + offset, lines,
                      tile->probs[row] + line * factor_words(precision));
        }
        FOR_EACH_SUM {
            int at = d + v * LANES;
            if (precision == FLOAT_CACHE) store_words(tile->sums[row + r] + at, sums[r][v]);
            else add_to_output(tile, r, at, to_floats(sums[r][v]) * tile->prob_scales[r]);
        }
    }
}

INLINE void softmax_step(int rows, Precision precision, bool masked, QueryTile *tile) {
    score_keys(rows, precision, masked, tile);
    weigh_scores(rows, precision, masked, tile);
    /* An integer times 0 is 0, but a float that a query must not see could be NaN. */
    sum_values(rows, precision, tile, 0, 0, precision == FLOAT_CACHE ? tile->fewest : tile->most);
}

INLINE void integer_step(int rows, Precision precision, bool masked, QueryTile *tile) {
    if (masked) WITH_CONSTANT_ROWS(softmax_step, rows, precision, true, tile)
    else WITH_CONSTANT_ROWS(softmax_step, rows, precision, false, tile)
}

/* Updates at most TILE_ROWS queries with a KV tile. */
__attribute__((noinline)) void attend_kv_tile(const Attention *a, Query *queries, int rows,
                                              const KvTile *kv, Prefetcher *ahead) {
    QueryTile tile;
    tile.attention = a, tile.queries = queries, tile.kv = kv, tile.ahead = ahead;
    tile.fewest = KV_TILE, tile.most = 0;
    bool masked = false;
    for (int r = 0; r < rows; r++) {
        int seen = tile.seen[r] = MIN(queries[r].position + 1 - kv->start, KV_TILE);
        tile.fewest = MIN(tile.fewest, seen), tile.most = MAX(tile.most, seen);
        masked |= seen < KV_TILE || queries[r].first_seen > kv->start;
    }
    if (a->precision == INT8_CACHE) return integer_step(rows, INT8_CACHE, masked, &tile);
    if (a->precision == INT16_CACHE) return integer_step(rows, INT16_CACHE, masked, &tile);
    WITH_CONSTANT_ROWS(softmax_step, rows, FLOAT_CACHE, masked, &tile)
    for (int r = 0; r < rows; r++) {
        if (tile.seen[r] > tile.fewest)
            sum_values(1, FLOAT_CACHE, &tile, r, tile.fewest, tile.seen[r]);
        for (int d = 0; d < padded_dim(a); d += LANES)
            add_to_output(&tile, r, d, (floats)load_words(tile.sums[r] + d));
    }
}
