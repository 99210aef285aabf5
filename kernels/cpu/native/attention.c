/* Each query goes through its history span by span, with a running softmax. Those that visit a span
 * together do so as one matrix product. A query's arithmetic is the same whoever visits with it. */
#include "attention.h"

#include "pool.h"
#include "softmax.h"

#define SCOUT_LEAD 6       /* pages */
#define COMPANY_QUERIES 96 /* the most that one thread takes through the spans together */

typedef struct {
    const Attention *attention;
    int company_pairs; /* of adjacent rows */
    Query *queries;    /* [threads][2 * company_pairs][heads / kv_heads] */
} Roster;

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

static void attend_crew(Crew crew, Query *queries) {
    const Attention *a = crew.attention;
    int group = a->heads / a->kv_heads;
    for (int row = crew.first_row; row < crew.end_row; row++)
        crew.last_position = MAX(crew.last_position, a->positions[row]);
    Scout scout = new_scout(&crew);
    start_queries(&crew, queries, &scout);
    for (Visit visit = before_first_visit(&crew); next_visit(&crew, &visit);) {
        int first = (visit.first_row - crew.first_row) * group;
        int end = (visit.end_row - crew.first_row) * group;
        store_lone_rows(&crew, &visit);
        set_pace(&scout, visit.blocks, count_pauses(a, &visit, end - first));
        for (int i = first; i < end; i += TILE_ROWS)
            take_in_span(a, queries + i, MIN(end - i, TILE_ROWS), &visit, &scout);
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
    size_t queries = (size_t)pool_threads() * 2 * roster.company_pairs * group;
    if (!(roster.queries = pool_scratch(sizeof(Query) * queries))) return false;
    store_prompts(a);
    int items = companies * a->kv_heads * roster.company_pairs;
    pool_run(attend_task, &roster, items, roster.company_pairs);
    return true;
}
