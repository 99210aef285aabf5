/* Each query goes through its history in spans of SPAN tokens, counted from position 0, with a
 * running softmax. Adjacent rows that have a span's blocks in common visit it together, as one
 * matrix product: that covers a prompt's own rows, and sequences that share a prefix. A query's
 * arithmetic is the same whoever visits with it. */
#include "attention.h"

#include "pool.h"

#define SPAN_BLOCKS 4
#define SPAN (SPAN_BLOCKS * BLOCK_TOKENS)
#define CREW_QUERIES 96 /* that one thread takes through the spans together */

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
    int crew_rows, crews;
    Query *queries; /* [threads][crew_rows][heads / kv_heads] */
} Roster;

/* The rows from `first_row` up to `end_row` at the span that starts with token `start`. */
typedef struct {
    int start, first_row, end_row, blocks;
    const word *pages[SPAN_BLOCKS];
    const word *ahead[SPAN_BLOCKS]; /* for each page, a later one to fetch while it is read */
} Visit;

/* A tile's scores, then its odds; and the sums of values that those weigh. */
typedef word Odds[TILE_ROWS][SPAN];
typedef word Sums[TILE_ROWS][MAX_HEAD_DIM];

#define FOR_EACH_SUM(rows)                                                                         \
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < 2; v++)

/* Adds `lines` of a strip, each times one word of every row. Fetches as much from `ahead`. */
INLINE void add_lines(int rows, bool narrow, words sums[][2], const word *strip, int lines,
                      const word *factors, size_t row_stride, const word *ahead) {
    ptrdiff_t line = 0;
    do {
        const word *at = strip + line * STRIP;
        UNROLLED for (int i = 0; i < STRIP; i += CACHE_LINE / sizeof(word))
            __builtin_prefetch(ahead + line * STRIP + i, 0, 2);
        words both[2] = {load_words(at), load_words(at + LANES)};
        FOR_EACH_SUM(rows) {
            words factor = splat_word(factors[r * row_stride + line]);
            sums[r][v] = (narrow ? dot_shorts : dot_floats)(sums[r][v], both[v], factor);
        }
    } while (++line < lines);
}

INLINE void score_tile(int rows, bool narrow, const Attention *a, const Query *queries,
                       const Visit *visit, int tokens, Odds scores) {
    int lines = padded_dim(a) >> narrow;
    for (int token = 0; token < tokens; token += STRIP) {
        const word *page = visit->pages[token / BLOCK_TOKENS];
        const word *ahead = visit->ahead[token / BLOCK_TOKENS];
        int strip = token % BLOCK_TOKENS * lines;
        const float *scales = key_scales(a, page) + token % BLOCK_TOKENS;
        __builtin_prefetch(key_scales(a, ahead) + token % BLOCK_TOKENS, 0, 2);
        __builtin_prefetch(value_scales(a, ahead) + token % BLOCK_TOKENS, 0, 2);
        words sums[TILE_ROWS][2];
        FOR_EACH_SUM(rows) sums[r][v] = (words){0};
        add_lines(rows, narrow, sums, page + strip, lines, queries->encoded,
                  sizeof(Query) / sizeof(word), ahead + strip);
        FOR_EACH_SUM(rows) {
            floats score = (floats)sums[r][v];
            if (narrow) score = to_floats(sums[r][v]) * load(scales + v * LANES);
            store_words(&scores[r][token + v * LANES], (words)(score * queries[r].scale));
        }
    }
}

/* Adds the values from token `first` up to `end` to `totals`, which start at 0 with token 0. */
INLINE void weigh_tile(int rows, bool narrow, const Attention *a, const Visit *visit, int first,
                       int end, const word *odds, word *totals) {
    const int block_lines = BLOCK_TOKENS >> narrow, end_line = (end + narrow) >> narrow;
    for (int d = 0; d < padded_dim(a); d += STRIP) {
        words sums[TILE_ROWS][2];
        FOR_EACH_SUM(rows) {
            const word *so_far = totals + r * MAX_HEAD_DIM + d + v * LANES;
            sums[r][v] = first ? load_words(so_far) : (words){0};
        }
        for (int line = first >> narrow, lines; line < end_line; line += lines) {
            int block = line / block_lines;
            int offset = half_page(a) + d * block_lines + line % block_lines * STRIP;
            lines = MIN(end_line, (block + 1) * block_lines) - line;
            add_lines(rows, narrow, sums, visit->pages[block] + offset, lines, odds + line, SPAN,
                      visit->ahead[block] + offset);
        }
        FOR_EACH_SUM(rows) store_words(totals + r * MAX_HEAD_DIM + d + v * LANES, sums[r][v]);
    }
}

/* How a span joins a query's output: output * decay + sums * scale. */
typedef struct {
    float decay, scale;
} Update;

/* Turns the scores of `tokens`, a whole number of strips, into the factors of their values. */
INLINE Update weigh_scores(bool narrow, bool masked, const Attention *a, Query *query,
                           const Visit *visit, int tokens, word *row) {
    float *scores = (float *)row;
    int first = query->first_seen - visit->start, last = query->position - visit->start;
    floats peaks[2] = {splat(query->peak), splat(query->peak)};
    for (int token = 0; token < tokens; token += STRIP) {
        UNROLLED for (int v = 0; v < 2; v++) {
            floats score = load(scores + token + v * LANES);
            ints place = lane_numbers() + token + v * LANES;
            if (masked) score = choose((place >= first) & (place <= last), score, splat(-INFINITY));
            if (masked) store(scores + token + v * LANES, score);
            peaks[v] = larger(peaks[v], score);
        }
    }
    float peak = largest_lane(larger(peaks[0], peaks[1]));
    Update update = {peak == query->peak ? 1 : power_of_two(splat(query->peak - peak))[0], 1};
    query->peak = peak;

    floats totals = {0}, weights = {0};
    for (int token = 0; token < tokens; token += LANES) {
        floats odds = power_of_two(load(scores + token) - peak);
        totals += odds;
        if (narrow) {
            const float *scales = value_scales(a, visit->pages[token / BLOCK_TOKENS]);
            odds *= load(scales + token % BLOCK_TOKENS);
            ints place = lane_numbers() + token;
            if (masked) odds = choose((place >= first) & (place <= last), odds, splat(0));
            weights += odds;
        }
        store(scores + token, odds);
    }
    query->totals = multiply_add(query->totals, splat(update.decay), totals);
    if (narrow) { /* factors that add up to 2^15 keep the sums of values within 32 bits */
        update.scale = (sum_of_lanes(weights) + 1e-30f) / (INT16_MAX - 1);
        narrow_in_place(row, tokens, 1 / update.scale);
    }
    return update;
}

INLINE void visit_with_tile(bool narrow, const Attention *a, Query *queries, int rows,
                            const Visit *visit) {
    ALIGNED Odds odds;
    ALIGNED Sums sums;
    Update updates[TILE_ROWS];
    int seen[TILE_ROWS], fewest = SPAN, most = 0;
    for (int r = 0; r < rows; r++) {
        seen[r] = MIN(queries[r].position + 1 - visit->start, SPAN);
        fewest = MIN(fewest, seen[r]), most = MAX(most, seen[r]);
    }
    WITH_CONSTANT_ROWS(score_tile, rows, narrow, a, queries, visit, most, odds)
    for (int r = 0; r < rows; r++) {
        bool whole = seen[r] == SPAN && queries[r].first_seen <= visit->start;
        updates[r] = whole ? weigh_scores(narrow, false, a, queries + r, visit, SPAN, odds[r])
                           : weigh_scores(narrow, true, a, queries + r, visit,
                                          ROUND_UP(most, STRIP), odds[r]);
    }
    /* An integer times 0 is 0, but a float that a query must not see could be NaN. */
    int together = narrow ? most : fewest;
    WITH_CONSTANT_ROWS(weigh_tile, rows, narrow, a, visit, 0, together, odds[0], sums[0])
    for (int r = 0; r < rows; r++) {
        if (seen[r] > together)
            weigh_tile(1, narrow, a, visit, together, seen[r], odds[r], sums[r]);
        for (int d = 0; d < padded_dim(a); d += LANES) {
            floats added = (floats)load_words(&sums[r][d]);
            if (narrow) added = to_floats((words)added) * updates[r].scale;
            float *output = queries[r].output + d;
            store(output, multiply_add(load(output), splat(updates[r].decay), added));
        }
    }
}

static int first_seen(const Attention *a, int row) {
    return a->window ? MAX(a->positions[row] + 1 - a->window, 0) : 0;
}

static bool sees(const Attention *a, int row, int start) {
    return a->positions[row] >= start && first_seen(a, row) < start + SPAN;
}

static bool share_span(const Attention *a, int row, int other, int start) {
    if (a->sequence_of_row[row] == a->sequence_of_row[other]) return true;
    return MIN(a->positions[row], a->positions[other]) >= start + SPAN - 1 &&
           !memcmp(blocks_of(a, row) + start / BLOCK_TOKENS,
                   blocks_of(a, other) + start / BLOCK_TOKENS, sizeof(int32_t) * SPAN_BLOCKS);
}

/* The rows that one thread takes for one KV head. */
typedef struct {
    int kv_head, first_row, end_row, last_position;
} Crew;

/* Moves on to the crew's next visit, span by span. Returns false after the last. */
static bool advance(const Attention *a, const Crew *crew, Visit *visit) {
    int row = visit->end_row, start = visit->start;
    for (; row == crew->end_row || !sees(a, row, start); row++) {
        if (row < crew->end_row) continue;
        if ((start += SPAN) > crew->last_position) return false;
        row = crew->first_row - 1;
    }
    int end = row + 1, last = a->positions[row];
    for (; end < crew->end_row && sees(a, end, start) && share_span(a, row, end, start); end++)
        last = MAX(last, a->positions[end]);
    *visit = (Visit){start, row, end, MIN((last - start) / BLOCK_TOKENS + 1, SPAN_BLOCKS)};
    const int32_t *blocks = blocks_of(a, row) + start / BLOCK_TOKENS;
    for (int i = 0; i < visit->blocks; i++) visit->pages[i] = page_of(a, blocks[i], crew->kv_head);
    return true;
}

/* Goes through a crew's pages a span's worth ahead of it. */
typedef struct {
    Visit visit;
    int block;
} Scout;

/* At the end it stays on the last page. */
static const word *next_page(const Attention *a, const Crew *crew, Scout *scout) {
    if (scout->block + 1 < scout->visit.blocks) scout->block++;
    else if (advance(a, crew, &scout->visit)) scout->block = 0;
    return scout->visit.pages[scout->block];
}

static void attend_crew(const Attention *a, Crew crew, Query *queries) {
    int group = a->heads / a->kv_heads, count = (crew.end_row - crew.first_row) * group;
    for (int i = 0; i < count; i++) {
        int row = crew.first_row + i / group, head = crew.kv_head * group + i % group;
        Query *query = queries + i;
        if ((query->position = a->positions[row]) < 0) continue;
        query->first_seen = first_seen(a, row);
        query->scale = encode_head(a, row, head, query->encoded) * a->scale * LOG2_E;
        query->peak = -INFINITY;
        query->totals = splat(0);
        memset(query->output, 0, sizeof(float) * padded_dim(a));
        crew.last_position = MAX(crew.last_position, query->position);
    }

    Visit visit = {.end_row = crew.first_row};
    Scout scout = {visit};
    for (int i = 0; i < SPAN_BLOCKS; i++) next_page(a, &crew, &scout);
    while (advance(a, &crew, &visit)) {
        for (int i = 0; i < visit.blocks; i++) visit.ahead[i] = next_page(a, &crew, &scout);
        int end = (visit.end_row - crew.first_row) * group;
        for (int i = (visit.first_row - crew.first_row) * group; i < end; i += TILE_ROWS) {
            int rows = MIN(end - i, TILE_ROWS);
            if (a->narrow) visit_with_tile(true, a, queries + i, rows, &visit);
            else visit_with_tile(false, a, queries + i, rows, &visit);
        }
    }

    for (int i = 0; i < count; i++) {
        ptrdiff_t row = crew.first_row + i / group, head = crew.kv_head * group + i % group;
        float *output = a->output + (row * a->heads + head) * a->head_dim;
        if (queries[i].position < 0) {
            memset(output, 0, sizeof(float) * a->head_dim);
            continue;
        }
        float inverse = 1 / sum_of_lanes(queries[i].totals);
        for (int d = 0; d < a->head_dim; d++) output[d] = queries[i].output[d] * inverse;
    }
}

static void attend_task(const void *argument, int first, int end, int thread) {
    const Roster *roster = argument;
    const Attention *a = roster->attention;
    Query *queries = roster->queries + thread * roster->crew_rows * (a->heads / a->kv_heads);
    for (int item = first; item < end; item++) {
        /* A prompt's last rows have the most to do, so they go first. */
        int first_row = (roster->crews - 1 - item / a->kv_heads) * roster->crew_rows;
        int end_row = MIN(first_row + roster->crew_rows, a->rows);
        attend_crew(a, (Crew){item % a->kv_heads, first_row, end_row, -1}, queries);
    }
}

bool attend(const Attention *a) {
    int group = a->heads / a->kv_heads, threads = pool_threads();
    int fair_share = ROUND_UP(a->rows * a->kv_heads / (12 * threads), 2);
    Roster roster = {a, .crew_rows = MAX(MIN(CREW_QUERIES / group, fair_share), 1)};
    roster.crews = CEIL_DIV(a->rows, roster.crew_rows);
    roster.queries = pool_scratch(sizeof(Query) * threads * roster.crew_rows * group);
    if (!roster.queries) return false;
    store_keys_and_values(a);
    pool_run(attend_task, &roster, roster.crews * a->kv_heads, 1);
    return true;
}
