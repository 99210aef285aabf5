/* Each query goes through its history span by span, with a running softmax. Those that visit a span
 * together do so as one matrix product. A query's arithmetic is the same whoever visits with it. */
#include "attention.h"

#include "pool.h"
#include "visits.h"

#define SCOUT_LEAD 6       /* pages */
#define COMPANY_QUERIES 96 /* the most that one thread takes through the spans together */

typedef struct {
    ALIGNED word encoded[MAX_HEAD_DIM];
    float output[MAX_HEAD_DIM]; /* not yet divided by the total */
    floats totals;              /* of the odds so far; their sum is the total */
    float peak;                 /* the highest score so far, in bits */
    float scale;                /* from a product with a key to bits */
    int first_seen, position;
    float unused[CACHE_LINE / sizeof(float)]; /* keeps queries out of each other's cache sets */
} Query;

typedef struct {
    const Attention *attention;
    int company_pairs; /* of adjacent rows */
    Query *queries;    /* [threads][2 * company_pairs][heads / kv_heads] */
} Roster;

/* A tile's scores, then its odds; and the sums of values that those weigh. */
typedef word Odds[TILE_ROWS][SPAN];
typedef word Sums[TILE_ROWS][MAX_HEAD_DIM];

#define FOR_EACH_SUM(rows)                                                                         \
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < 2; v++)

/* Adds `lines` of a strip, each times one word of every row. */
INLINE void add_lines(int rows, bool narrow, words sums[][2], const word *strip, int lines,
                      const word *factors, size_t row_stride) {
    ptrdiff_t line = 0;
    do {
        const word *at = strip + line * STRIP;
        words both[2] = {load_words(at), load_words(at + LANES)};
        FOR_EACH_SUM(rows) {
            words factor = splat_word(factors[r * row_stride + line]);
            sums[r][v] = (narrow ? dot_shorts : dot_floats)(sums[r][v], both[v], factor);
        }
    } while (++line < lines);
}

INLINE void score_tile(int rows, bool narrow, const Attention *a, const Query *queries,
                       const Visit *visit, Scout *scout, int tokens, Odds scores) {
    int lines = padded_dim(a) >> narrow;
    for (int token = 0; token < tokens; token += STRIP) {
        const word *page = visit->pages[token / BLOCK_TOKENS];
        int strip = token % BLOCK_TOKENS * lines;
        const float *scales = key_scales(a, page) + token % BLOCK_TOKENS;
        pause_to_fetch(scout);
        words sums[TILE_ROWS][2];
        FOR_EACH_SUM(rows) sums[r][v] = (words){0};
        add_lines(rows, narrow, sums, page + strip, lines, queries->encoded,
                  sizeof(Query) / sizeof(word));
        FOR_EACH_SUM(rows) {
            floats score = (floats)sums[r][v];
            if (narrow) score = to_floats(sums[r][v]) * load(scales + v * LANES);
            store_words(&scores[r][token + v * LANES], (words)(score * queries[r].scale));
        }
    }
}

/* Adds the values from token `first` up to `end` to `totals`, which start at 0 with token 0. */
INLINE void weigh_tile(int rows, bool narrow, const Attention *a, const Visit *visit, Scout *scout,
                       int first, int end, const word *odds, word *totals) {
    const int block_lines = BLOCK_TOKENS >> narrow, end_line = (end + narrow) >> narrow;
    for (int d = 0; d < padded_dim(a); d += STRIP) {
        pause_to_fetch(scout);
        words sums[TILE_ROWS][2];
        FOR_EACH_SUM(rows) {
            const word *so_far = totals + r * MAX_HEAD_DIM + d + v * LANES;
            sums[r][v] = first ? load_words(so_far) : (words){0};
        }
        for (int line = first >> narrow, lines; line < end_line; line += lines) {
            int block = line / block_lines;
            int offset = half_page(a) + d * block_lines + line % block_lines * STRIP;
            lines = MIN(end_line, (block + 1) * block_lines) - line;
            add_lines(rows, narrow, sums, visit->pages[block] + offset, lines, odds + line, SPAN);
        }
        FOR_EACH_SUM(rows) store_words(totals + r * MAX_HEAD_DIM + d + v * LANES, sums[r][v]);
    }
}

/* The softmax's two passes over a query's `tokens`, a whole number of strips. Each ends in a long
 * chain of dependent instructions, so a tile's rows all make one pass before any makes the next. */

INLINE ints visible(const Query *query, const Visit *visit, int token) {
    ints place = lane_numbers() + visit->start + token;
    return (place >= query->first_seen) & (place <= query->position);
}

/* Returns the factor by which all that the query has summed so far decays. */
INLINE float raise_peak(bool masked, Query *query, const Visit *visit, int tokens, float *scores) {
    floats peaks[2] = {splat(query->peak), splat(query->peak)};
    for (int token = 0; token < tokens; token += STRIP) {
        UNROLLED for (int v = 0, at = token; v < 2; v++, at += LANES) {
            floats score = load(scores + at);
            if (masked) score = choose(visible(query, visit, at), score, splat(-INFINITY));
            if (masked) store(scores + at, score);
            peaks[v] = larger(peaks[v], score);
        }
    }
    float before = query->peak;
    query->peak = largest_lane(larger(peaks[0], peaks[1]));
    return power_of_two(splat(before - query->peak))[0];
}

/* Turns scores into the factors of their values. Returns the step in which a narrow cache rounds
 * them: factors that add up to 2^15 keep the sums of values within 32 bits. */
INLINE float weigh_scores(bool masked, bool narrow, const Attention *a, Query *query,
                          const Visit *visit, int tokens, float decay, float *scores) {
    floats totals = {0}, weights = {0}, peak = splat(query->peak);
    for (int token = 0; token < tokens; token += LANES) {
        floats odds = power_of_two(load(scores + token) - peak);
        totals += odds;
        if (narrow) {
            const float *scales = value_scales(a, visit->pages[token / BLOCK_TOKENS]);
            odds *= load(scales + token % BLOCK_TOKENS);
            if (masked) odds = choose(visible(query, visit, token), odds, splat(0));
            weights += odds;
        }
        store(scores + token, odds);
    }
    query->totals = multiply_add(query->totals, splat(decay), totals);
    return (sum_of_lanes(weights) + 1e-30f) * (1.0f / (INT16_MAX - 1));
}

/* How a span joins each row's output: output * decay + sums * step. */
typedef struct {
    float decays[TILE_ROWS], steps[TILE_ROWS];
} Updates;

INLINE Updates softmax_tile(bool masked, bool narrow, const Attention *a, Query *queries, int rows,
                            const Visit *visit, Scout *scout, int tokens, Odds odds) {
    Updates updates;
    for (int r = 0; r < rows; r++)
        updates.decays[r] = raise_peak(masked, queries + r, visit, tokens, (float *)odds[r]);
    for (int r = 0; r < rows; r++) {
        pause_to_fetch(scout);
        updates.steps[r] = weigh_scores(masked, narrow, a, queries + r, visit, tokens,
                                        updates.decays[r], (float *)odds[r]);
    }
    for (int r = 0; narrow && r < rows; r++) narrow_in_place(odds[r], tokens, 1 / updates.steps[r]);
    return updates;
}

INLINE void visit_with_tile(bool narrow, const Attention *a, Query *queries, int rows,
                            const Visit *visit, Scout *scout) {
    ALIGNED Odds odds;
    ALIGNED Sums sums;
    bool hidden = false; /* some of the span is behind a window */
    int seen[TILE_ROWS], fewest = SPAN, most = 0;
    for (int r = 0; r < rows; r++) {
        seen[r] = MIN(queries[r].position + 1 - visit->start, SPAN);
        fewest = MIN(fewest, seen[r]), most = MAX(most, seen[r]);
        hidden |= queries[r].first_seen > visit->start;
    }
    WITH_CONSTANT_ROWS(score_tile, rows, narrow, a, queries, visit, scout, most, odds)
    Updates updates =
        hidden || fewest < SPAN
            ? softmax_tile(true, narrow, a, queries, rows, visit, scout, ROUND_UP(most, STRIP), odds)
            : softmax_tile(false, narrow, a, queries, rows, visit, scout, SPAN, odds);
    /* An integer times 0 is 0, but a float that a query must not see could be NaN. */
    int together = narrow ? most : fewest;
    WITH_CONSTANT_ROWS(weigh_tile, rows, narrow, a, visit, scout, 0, together, odds[0], sums[0])
    for (int r = 0; r < rows; r++) {
        if (seen[r] > together)
            weigh_tile(1, narrow, a, visit, scout, together, seen[r], odds[r], sums[r]);
        for (int d = 0; d < padded_dim(a); d += LANES) {
            floats added = (floats)load_words(&sums[r][d]);
            if (narrow) added = to_floats((words)added) * updates.steps[r];
            float *output = queries[r].output + d;
            store(output, multiply_add(load(output), splat(updates.decays[r]), added));
        }
    }
}

static void start_queries(const Crew *crew, Query *query, Scout *scout) {
    const Attention *a = crew->attention;
    int group = a->heads / a->kv_heads, first_head = crew->kv_head * group;
    set_pace(scout, SCOUT_LEAD, (crew->end_row - crew->first_row) * group);
    for (int row = crew->first_row; row < crew->end_row; row++) {
        if (row + 2 < crew->end_row) fetch_heads(a, row + 2, first_head, group);
        if (is_alone(a, row)) fetch_token(a, row, crew->kv_head);
        for (int head = first_head; head < first_head + group; head++, query++) {
            pause_to_fetch(scout);
            if ((query->position = a->positions[row]) < 0) continue;
            query->first_seen = first_seen(a, row);
            query->scale = encode_head(a, row, head, query->encoded) * a->scale * LOG2_E;
            query->peak = -INFINITY;
            query->totals = splat(0);
            memset(query->output, 0, sizeof(float) * padded_dim(a));
        }
    }
}

static void finish_queries(const Crew *crew, const Query *query) {
    const Attention *a = crew->attention;
    int group = a->heads / a->kv_heads, width = a->head_dim;
    for (ptrdiff_t row = crew->first_row; row < crew->end_row; row++) {
        float *output = a->output + (row * a->heads + crew->kv_head * group) * width;
        for (int head = 0; head < group; head++, query++, output += width) {
            if (query->position < 0) {
                memset(output, 0, sizeof(float) * width);
                continue;
            }
            float inverse = 1 / sum_of_lanes(query->totals);
            for (int d = 0; d < width; d += LANES)
                store_first(output + d, width - d, load(query->output + d) * inverse);
        }
    }
}

static void store_lone_rows(const Crew *crew, const Visit *visit) {
    const Attention *a = crew->attention;
    for (int row = visit->first_row; row < visit->end_row; row++)
        if (a->positions[row] < visit->start + SPAN && is_alone(a, row))
            store_token(a, row, crew->kv_head);
}

/* How often `queries` on this visit pause: at each strip of a tile, and at each softmax. */
static int count_pauses(const Attention *a, const Visit *visit, int queries) {
    int strips = (visit->blocks * BLOCK_TOKENS + padded_dim(a)) / STRIP;
    return CEIL_DIV(queries, TILE_ROWS) * strips + queries;
}

static void attend_crew(Crew crew, Query *queries) {
    const Attention *a = crew.attention;
    int group = a->heads / a->kv_heads;
    for (int row = crew.first_row; row < crew.end_row; row++)
        crew.last_position = MAX(crew.last_position, a->positions[row]);
    Scout scout = new_scout(&crew);
    start_queries(&crew, queries, &scout);
    for (Visit visit = before_first_visit(&crew); advance(&crew, &visit);) {
        int first = (visit.first_row - crew.first_row) * group;
        int end = (visit.end_row - crew.first_row) * group;
        store_lone_rows(&crew, &visit);
        set_pace(&scout, visit.blocks, count_pauses(a, &visit, end - first));
        for (int i = first; i < end; i += TILE_ROWS) {
            int rows = MIN(end - i, TILE_ROWS);
            if (a->narrow) visit_with_tile(true, a, queries + i, rows, &visit, &scout);
            else visit_with_tile(false, a, queries + i, rows, &visit, &scout);
        }
    }
    finish_queries(&crew, queries);
}

/* Items go by company, then KV head, then pair of rows. A thread's run of them makes few crews, so
 * a shared prefix is read few times, and only the last and shortest runs split a company. */
static void attend_task(const void *argument, int first, int end, int thread) {
    const Roster *roster = argument;
    const Attention *a = roster->attention;
    const int pairs = roster->company_pairs;
    Query *queries = roster->queries + thread * 2 * pairs * (a->heads / a->kv_heads);
    for (int item = first, count; item < end; item += count) {
        count = MIN(end - item, pairs - item % pairs);
        int first_row = 2 * (item / pairs / a->kv_heads * pairs + item % pairs);
        int end_row = MIN(first_row + 2 * count, a->rows);
        if (first_row < end_row)
            attend_crew((Crew){a, item / pairs % a->kv_heads, first_row, end_row, -1}, queries);
    }
}

bool attend(const Attention *a) {
    int group = a->heads / a->kv_heads, all_pairs = CEIL_DIV(a->rows, 2);
    int companies = MAX(CEIL_DIV(all_pairs, MAX(COMPANY_QUERIES / (2 * group), 1)), 1);
    Roster roster = {a, .company_pairs = CEIL_DIV(all_pairs, companies)};
    roster.queries = pool_scratch(sizeof(Query) * pool_threads() * 2 * roster.company_pairs * group);
    if (!roster.queries) return false;
    store_prompts(a);
    int items = companies * a->kv_heads * roster.company_pairs;
    pool_run(attend_task, &roster, items, roster.company_pairs);
    return true;
}
