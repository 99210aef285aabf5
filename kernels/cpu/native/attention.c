/* Paged attention.
 *
 * Each query reads its KV tiles in order, with an online softmax. Queries that share a tile read it
 * as one matrix product. A query's arithmetic does not depend on the others: batch invariance. */

#define PREFETCH_PAGES 6     /* how far the prefetcher runs ahead */
#define MAX_GROUP_QUERIES 96 /* the most in a row group */

typedef struct {
    const Attention *attention;
    int block_pairs; /* pairs of adjacent rows in a block of work */
    Query *queries;  /* [threads][2 * block_pairs][heads / kv_heads] */
} AttentionPlan;

INLINE int32_t byte_offset(const Attention *a, const word *query) {
    floats sums = {0};
    for (int d = 0; d < padded_dim(a); d += LANES)
        sums += to_floats(load_bytes((const uint8_t *)query + d) ^ BYTE_ZERO) - BYTE_ZERO;
    return sum_of_lanes(sums) * -BYTE_ZERO;
}

static void start_queries(const RowGroup *group, Query *query, Prefetcher *ahead) {
    const Attention *a = group->attention;
    int gqa_group = a->heads / a->kv_heads, first_head = group->kv_head * gqa_group;
    plan_prefetch(ahead, PREFETCH_PAGES, (group->end_row - group->first_row) * gqa_group);
    for (int row = group->first_row; row < group->end_row; row++) {
        if (row + 2 < group->end_row) prefetch_heads(a, row + 2, first_head, gqa_group);
        if (!a->reads_only && is_decode_row(a, row)) prefetch_token(a, row, group->kv_head);
        for (int head = first_head; head < first_head + gqa_group; head++, query++) {
            prefetch_some(ahead);
            if ((query->position = a->positions[row]) < 0) continue;
            query->first_seen = first_seen(a, row);
            query->scale = encode_head(a, row, head, query->encoded) * a->scale * LOG2_E;
            if (has_byte_factors(a->precision)) query->offset = byte_offset(a, query->encoded);
            query->max = a->sinks ? a->sinks[head] * LOG2_E : -INFINITY;
            query->exp_sums = (floats){a->sinks != NULL};
            memset(query->output, 0, sizeof(float) * padded_dim(a));
        }
    }
}

static void finish_queries(const RowGroup *group, Query *query) {
    const Attention *a = group->attention;
    int gqa_group = a->heads / a->kv_heads, width = a->head_dim;
    for (ptrdiff_t row = group->first_row; row < group->end_row; row++) {
        float *output = a->output + (row * a->heads + group->kv_head * gqa_group) * width;
        for (int head = 0; head < gqa_group; head++, query++, output += width) {
            if (query->position < 0) {
                memset(output, 0, sizeof(float) * width);
                continue;
            }
            unrotate(a->rotation, query->output, width);
            float inverse = 1 / sum_of_lanes(query->exp_sums);
            for (int d = 0; d < width; d += LANES)
                store_first(output + d, width - d, load(query->output + d) * inverse);
        }
    }
}

static void store_decode_rows(const RowGroup *group, const KvTile *kv) {
    const Attention *a = group->attention;
    for (int row = kv->first_row; row < kv->end_row; row++)
        if (a->positions[row] < kv->start + KV_TILE && is_decode_row(a, row))
            store_token(a, row, group->kv_head);
}

static void attend_rows(RowGroup group, Query *queries) {
    const Attention *a = group.attention;
    int gqa_group = a->heads / a->kv_heads;
    for (int row = group.first_row; row < group.end_row; row++)
        group.last_position = MAX(group.last_position, a->positions[row]);
    Prefetcher ahead = new_prefetcher(&group);
    start_queries(&group, queries, &ahead);
    for (KvTile kv = before_tiles(&group); next_kv_tile(&group, &kv);) {
        int first = (kv.first_row - group.first_row) * gqa_group;
        int end = (kv.end_row - group.first_row) * gqa_group;
        if (!a->reads_only) store_decode_rows(&group, &kv);
        plan_prefetch(&ahead, kv.blocks, count_prefetch_calls(a, &kv, end - first));
        for (int i = first; i < end; i += TILE_ROWS)
            attend_kv_tile(a, queries + i, MIN(end - i, TILE_ROWS), &kv, &ahead);
    }
    finish_queries(&group, queries);
}

/* Work items are ordered by block of rows, then KV head, then pair of rows. A thread's range of
 * items thus makes few row groups, and a shared prefix is read few times. */
static void attend_task(const void *argument, int first, int end, int thread) {
    const AttentionPlan *plan = argument;
    const Attention *a = plan->attention;
    const int pairs = plan->block_pairs;
    Query *queries = plan->queries + thread * 2 * pairs * (a->heads / a->kv_heads);
    for (int item = first, count; item < end; item += count) {
        count = MIN(end - item, pairs - item % pairs);
        int first_row = 2 * (item / pairs / a->kv_heads * pairs + item % pairs);
        int end_row = MIN(first_row + 2 * count, a->rows);
        if (first_row < end_row)
            attend_rows((RowGroup){a, item / pairs % a->kv_heads, first_row, end_row, -1}, queries);
    }
}

/* Stores the rows' keys and values, then attends. Returns false if there is no memory. */
bool attend(const Attention *a) {
    int gqa_group = a->heads / a->kv_heads, all_pairs = CEIL_DIV(a->rows, 2);
    int blocks = MAX(CEIL_DIV(all_pairs, MAX(MAX_GROUP_QUERIES / (2 * gqa_group), 1)), 1);
    AttentionPlan plan = {a, .block_pairs = CEIL_DIV(all_pairs, blocks)};
    size_t queries = (size_t)pool_threads() * 2 * plan.block_pairs * gqa_group;
    if (!(plan.queries = pool_scratch(sizeof(Query) * queries))) return false;
    if (!a->reads_only) store_prefill_rows(a);
    int items = blocks * a->kv_heads * plan.block_pairs;
    pool_run(attend_task, &plan, items, plan.block_pairs);
    return true;
}
