/* Scores, odds and weighted values of a tile. No row's arithmetic depends on the others. */
#include "softmax.h"

typedef struct {
    ALIGNED word odds[TILE_ROWS][SPAN]; /* first the scores */
    word sums[TILE_ROWS][MAX_HEAD_DIM]; /* of a float cache's values so far */

    /* The span joins a row's output as output * decay + sums * step. A vector's room for each. */
    float decays[16], steps[16];

    const Attention *attention;
    Query *queries;
    const Visit *visit;
    Scout *scout;
    int seen[TILE_ROWS], fewest, most; /* of the span's tokens */
} Tile;

#define FOR_EACH_ROW UNROLLED for (int r = 0; r < rows; r++)
#define FOR_EACH_SUM FOR_EACH_ROW UNROLLED for (int v = 0; v < 2; v++)

/* Adds `lines` of a strip, each times one word of every row. */
INLINE void add_lines(int rows, bool narrow, words sums[][2], const word *strip, int lines,
                      const word *factors, size_t row_stride) {
    const word *end = factors + lines;
    do {
        words both[2] = {load_words(strip), load_words(strip + LANES)};
        FOR_EACH_SUM {
            words factor = splat_word(factors[r * row_stride]);
            sums[r][v] = (narrow ? dot_shorts : dot_floats)(sums[r][v], both[v], factor);
        }
    } while (strip += STRIP, ++factors < end);
}

INLINE ints visible(const Tile *tile, int row, int token) {
    const Query *query = tile->queries + row;
    ints place = lane_numbers() + tile->visit->start + token;
    return (place >= query->first_seen) & (place <= query->position);
}

/* Also raises the queries' peaks, and notes how much all that they have summed so far decays. */
INLINE void score_keys(int rows, bool narrow, bool masked, Tile *tile) {
    const Attention *a = tile->attention;
    Query *queries = tile->queries;
    const int lines = padded_dim(a) >> narrow;
    floats peaks[TILE_ROWS];
    FOR_EACH_ROW peaks[r] = splat(queries[r].peak);
    for (int token = 0; token < tile->most; token += STRIP) {
        pause_to_fetch(tile->scout);
        const word *page = tile->visit->pages[token / BLOCK_TOKENS];
        const float *scales = key_scales(a, page) + token % BLOCK_TOKENS;
        words sums[TILE_ROWS][2];
        FOR_EACH_SUM sums[r][v] = (words){0};
        add_lines(rows, narrow, sums, page + token % BLOCK_TOKENS * lines, lines, queries->encoded,
                  sizeof(Query) / sizeof(word));
        FOR_EACH_SUM {
            floats score = (floats)sums[r][v];
            if (narrow) score = to_floats(sums[r][v]) * load(scales + v * LANES);
            score *= queries[r].scale;
            int first = token + v * LANES;
            if (masked) score = choose(visible(tile, r, first), score, splat(-INFINITY));
            store_words(tile->odds[r] + first, (words)score);
            peaks[r] = larger(peaks[r], score);
        }
    }
    floats falls[CEIL_DIV(TILE_ROWS, LANES)] = {0};
    FOR_EACH_ROW {
        float peak = largest_lane(peaks[r]);
        falls[r / LANES][r % LANES] = queries[r].peak - peak;
        queries[r].peak = peak;
    }
    UNROLLED for (int r = 0; r < rows; r += LANES)
        store(tile->decays + r, bounded_power_of_two(falls[r / LANES], false));
}

/* Turns scores into the factors of their values. */
INLINE void weigh_scores(int rows, bool narrow, bool masked, Tile *tile) {
    Query *queries = tile->queries;
    const int tokens = ROUND_UP(tile->most, STRIP);
    floats totals[TILE_ROWS], weights[TILE_ROWS];
    FOR_EACH_ROW totals[r] = queries[r].totals * tile->decays[r], weights[r] = splat(0);
    for (int token = 0; token < tokens; token += LANES) {
        if (token % STRIP == 0) pause_to_fetch(tile->scout);
        const word *page = tile->visit->pages[token / BLOCK_TOKENS];
        floats scales = load(value_scales(tile->attention, page) + token % BLOCK_TOKENS);
        FOR_EACH_ROW {
            floats score = (floats)load_words(tile->odds[r] + token);
            floats odds = bounded_power_of_two(score - queries[r].peak, narrow);
            totals[r] += odds;
            if (narrow) odds *= scales;
            if (narrow && masked) odds = choose(visible(tile, r, token), odds, splat(0));
            weights[r] += odds;
            store_words(tile->odds[r] + token, (words)odds);
        }
    }
    FOR_EACH_ROW queries[r].totals = totals[r];
    if (!narrow) return;
    /* Factors that add up to 2^15 keep the sums of values within 32 bits. */
    FOR_EACH_ROW tile->steps[r] = (sum_of_lanes(weights[r]) + 1e-30f) * (1.0f / (INT16_MAX - 1));
    FOR_EACH_ROW narrow_in_place(tile->odds[r], tokens, 1 / tile->steps[r]);
}

INLINE void join(Tile *tile, int row, int d, floats added) {
    float *output = tile->queries[row].output + d;
    store(output, multiply_add(load(output), splat(tile->decays[row]), added));
}

/* Sums the values from token `first` up to `end`, for `rows` rows from `row` on. A narrow cache's
 * are all summed at once, and join the output. */
INLINE void sum_values(int rows, bool narrow, Tile *tile, int row, int first, int end) {
    const Attention *a = tile->attention;
    const int block_lines = BLOCK_TOKENS >> narrow, end_line = (end + narrow) >> narrow;
    for (int d = 0; d < padded_dim(a); d += STRIP) {
        pause_to_fetch(tile->scout);
        words sums[TILE_ROWS][2];
        FOR_EACH_SUM
            sums[r][v] = first ? load_words(tile->sums[row + r] + d + v * LANES) : (words){0};
        for (int line = first >> narrow, lines; line < end_line; line += lines) {
            int block = line / block_lines;
            int offset = half_page(a) + d * block_lines + line % block_lines * STRIP;
            lines = MIN(end_line, (block + 1) * block_lines) - line;
            add_lines(rows, narrow, sums, tile->visit->pages[block] + offset, lines,
                      tile->odds[row] + line, SPAN);
        }
        FOR_EACH_SUM {
            int at = d + v * LANES;
            if (narrow) join(tile, r, at, to_floats(sums[r][v]) * tile->steps[r]);
            else store_words(tile->sums[row + r] + at, sums[r][v]);
        }
    }
}

INLINE void take_in_tile(int rows, bool narrow, bool masked, Tile *tile) {
    score_keys(rows, narrow, masked, tile);
    weigh_scores(rows, narrow, masked, tile);
    /* An integer times 0 is 0, but a float that a query must not see could be NaN. */
    sum_values(rows, narrow, tile, 0, 0, narrow ? tile->most : tile->fewest);
}

__attribute__((noinline)) void take_in_span(const Attention *a, Query *queries, int rows,
                                            const Visit *visit, Scout *scout) {
    Tile tile;
    tile.attention = a, tile.queries = queries, tile.visit = visit, tile.scout = scout;
    tile.fewest = SPAN, tile.most = 0;
    bool masked = false;
    for (int r = 0; r < rows; r++) {
        int seen = tile.seen[r] = MIN(queries[r].position + 1 - visit->start, SPAN);
        tile.fewest = MIN(tile.fewest, seen), tile.most = MAX(tile.most, seen);
        masked |= seen < SPAN || queries[r].first_seen > visit->start;
    }
    if (a->narrow) {
        if (masked) WITH_CONSTANT_ROWS(take_in_tile, rows, true, true, &tile)
        else WITH_CONSTANT_ROWS(take_in_tile, rows, true, false, &tile)
        return;
    }
    WITH_CONSTANT_ROWS(take_in_tile, rows, false, masked, &tile)
    for (int r = 0; r < rows; r++) {
        if (tile.seen[r] > tile.fewest) sum_values(1, false, &tile, r, tile.fewest, tile.seen[r]);
        for (int d = 0; d < padded_dim(a); d += LANES)
            join(&tile, r, d, (floats)load_words(tile.sums[r] + d));
    }
}
