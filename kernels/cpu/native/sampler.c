/* Choosing and scoring tokens. `kernels.ops.sampler.SamplingKernel` explains the results. */

#define NO_TOKEN (-1)
#define SCAN_WIDTH 128 /* values that are summed, or skipped, together */

/* Rows of `width` logits, of which the first `tokens` can be chosen. */
typedef struct {
    const float *values;
    int rows, width, tokens;
} Logits;

typedef struct {
    float max;
    int max_chunk; /* the start of the first chunk that holds the maximum */
    bool has_nan, finite;
} RowStats;

INLINE floats load_logits(const float *x, int i, int count) {
    return load_first(x + i, count - i, -INFINITY);
}

static float chunk_max(const float *x, int count) {
    floats maxima = splat(-INFINITY);
    if (count >= SCAN_WIDTH) UNROLLED for (int i = 0; i < SCAN_WIDTH; i += LANES)
        maxima = larger(load(x + i), maxima);
    else for (int i = 0; i < count; i += LANES) maxima = larger(load_logits(x, i, count), maxima);
    return largest_lane(maxima);
}

static RowStats scan(const float *x, int count) {
    RowStats found = {.max = -INFINITY};
    words suspect = {0};
    for (int start = 0; start < count; start += SCAN_WIDTH) {
        float max = chunk_max(x + start, count - start);
        if (max > found.max) found.max = max, found.max_chunk = start;
        for (int i = start, end = MIN(start + SCAN_WIDTH, count); i < end; i += LANES) {
            floats value = load_first(x + i, end - i, 0);
            suspect |= (words)(value - value); /* zero, unless infinite or NaN */
        }
    }
    found.finite = sum_of_lanes((floats)suspect) == 0;
    for (int i = 0; !found.finite && i < count; i++) found.has_nan |= isnan(x[i]);
    return found;
}

/* The `wanted` largest of `count` finite values: the largest first, the lower index on a tie. */
void find_largest(const float *x, int count, int wanted, int32_t *indices, float *values) {
    for (int start = 0, found = 0; wanted && start < count; start += SCAN_WIDTH) {
        if (found == wanted && chunk_max(x + start, count - start) <= values[wanted - 1])
            continue;
        for (int i = start; i < MIN(start + SCAN_WIDTH, count); i++) {
            if (found == wanted && x[i] <= values[wanted - 1]) continue;
            int rank = found < wanted ? found++ : wanted - 1;
            for (; rank && values[rank - 1] < x[i]; rank--)
                values[rank] = values[rank - 1], indices[rank] = indices[rank - 1];
            values[rank] = x[i], indices[rank] = i;
        }
    }
}

/* The sum of exp(x - max). */
float sum_of_exps(const float *x, int count, float max) {
    double total = 0;
    for (int start = 0; start < count; start += SCAN_WIDTH) {
        floats probs = {0};
        for (int i = start, end = MIN(start + SCAN_WIDTH, count); i < end; i += LANES)
            probs += power_of_two((load_logits(x, i, end) - max) * LOG2_E);
        total += sum_of_lanes(probs);
    }
    return total;
}

static const float *row_of(Logits logits, ptrdiff_t row) {
    return logits.values + row * logits.width;
}

typedef struct {
    Logits logits;
    int32_t *chosen;
} BestJob;

static void best_task(const void *argument, int first, int end, int thread) {
    const BestJob *job = argument;
    int tokens = job->logits.tokens;
    for (int row = first; row < end; row++) {
        const float *x = row_of(job->logits, row);
        RowStats real = scan(x, tokens), rest = scan(x + tokens, job->logits.width - tokens);
        int best = real.finite && rest.finite ? real.max_chunk : NO_TOKEN;
        while (best != NO_TOKEN && x[best] != real.max) best++;
        job->chosen[row] = best;
    }
}

typedef struct {
    Logits logits;
    const int32_t *targets;
    int top;
    float *logprobs, *top_logprobs;
    int32_t *top_ids;
} Scores;

static void score_task(const void *argument, int first, int end, int thread) {
    const Scores *job = argument;
    for (ptrdiff_t row = first; row < end; row++) {
        const float *x = row_of(job->logits, row);
        int32_t *ids = job->top_ids + row * job->top;
        float *top = job->top_logprobs + row * job->top;
        RowStats all = scan(x, job->logits.width);
        if (!all.finite) {
            job->logprobs[row] = NAN;
            for (int rank = 0; rank < job->top; rank++) ids[rank] = rank, top[rank] = NAN;
            continue;
        }
        double log_total = log(sum_of_exps(x, job->logits.width, all.max));
        job->logprobs[row] = (double)x[job->targets[row]] - all.max - log_total;
        find_largest(x, job->logits.tokens, job->top, ids, top);
        for (int rank = 0; rank < job->top; rank++)
            top[rank] = (double)top[rank] - all.max - log_total;
    }
}

/* The tokens that have passed the filters so far, in the order of their ids. Probabilities are not
 * normalized: the likeliest token has 1. Each filter is a threshold, so nothing is sorted. */
typedef struct {
    float *probs; /* followed by zeros, to a whole chunk */
    int32_t *ids; /* set once any token is dropped */
    int count;
    bool dropped_any;
} Candidates;

typedef enum { BY_COUNT, BY_PROB } Measure;

INLINE float measure_chunk(const float *probs, Measure by, float least) {
    floats sums = {0};
    UNROLLED for (int i = 0; i < SCAN_WIDTH; i += LANES) {
        floats weight = by == BY_PROB ? load(probs + i) : splat(1);
        sums += choose(load(probs + i) >= least, weight, splat(0));
    }
    return sum_of_lanes(sums);
}

INLINE double measure(const Candidates *list, Measure by, float least) {
    double total = 0;
    for (int start = 0; start < list->count; start += SCAN_WIDTH)
        total += measure_chunk(list->probs + start, by, least);
    return total;
}

static void keep_from(Candidates *list, float least) {
    if (!(least > 0)) return;
    least = MIN(least, 1);
    int kept = 0;
    for (int start = 0; start < list->count; start += SCAN_WIDTH) {
        if (chunk_max(list->probs + start, SCAN_WIDTH) < least) continue;
        for (int i = start; i < start + SCAN_WIDTH; i++) {
            float probs = list->probs[i];
            list->ids[kept] = list->dropped_any ? list->ids[i] : i;
            list->probs[kept] = probs;
            kept += probs >= least;
        }
    }
    memset(list->probs + kept, 0, sizeof(float) * (ROUND_UP(kept, SCAN_WIDTH) - kept));
    list->count = kept;
    list->dropped_any = true;
}

/* Keeps the fewest of the likeliest tokens whose measure reaches `goal`. */
INLINE void keep_until(Candidates *list, Measure by, double goal) {
    /* Positive floats are in the order of their bits. `low` reaches the goal; `high` does not. */
    union { float value; uint32_t bits; } low = {0x1p-6f}, high = {2}, middle;
    for (; measure(list, by, low.value) < goal; high = low, low.value *= 0x1p-5f)
        if (low.value <= 0x1p-126f) return;
    keep_from(list, low.value);
    while (high.bits - low.bits > 1) {
        middle.bits = low.bits + (high.bits - low.bits) / 2;
        *(measure(list, by, middle.value) >= goal ? &low : &high) = middle;
    }
    keep_from(list, low.value);
}

/* The index at which the cumulative probability passes `goal`, or else the last nonzero one. */
static int index_of(const Candidates *list, double goal) {
    int start = 0, index = 0;
    double before = 0, sum = 0;
    for (int next = 0; next < list->count && sum <= goal; next += SCAN_WIDTH) {
        float probs = measure_chunk(list->probs + next, BY_PROB, 0);
        if (probs > 0) start = next, before = sum;
        sum += probs;
    }
    for (int i = start; i < start + SCAN_WIDTH && before <= goal; before += list->probs[i++])
        if (list->probs[i] > 0) index = i;
    return index;
}

typedef struct {
    Logits logits;
    const float *temperature, *min_p, *top_p, *max_surprise, *uniform;
    const int32_t *top_k;
    int32_t *chosen;
    float *surprises;
} Draws;

static void sample_row(const Draws *draws, int row, Candidates list) {
    const float *x = row_of(draws->logits, row);
    RowStats real = scan(x, list.count);
    if (real.has_nan || !isfinite(real.max) || !(draws->temperature[row] > 0)) {
        draws->chosen[row] = NO_TOKEN, draws->surprises[row] = NAN;
        return;
    }
    float scale = MAX(MIN(LOG2_E / draws->temperature[row], 1e30f), 1e-30f);
    for (int i = 0; i < ROUND_UP(list.count, SCAN_WIDTH); i += LANES) {
        floats gaps = load_logits(x, i, list.count) - real.max;
        store(list.probs + i, power_of_two(gaps * scale));
    }

    keep_from(&list, draws->min_p[row]);
    if (draws->top_k[row] > 0 && draws->top_k[row] < list.count)
        keep_until(&list, BY_COUNT, draws->top_k[row]);
    if (draws->top_p[row] < 1)
        keep_until(&list, BY_PROB, draws->top_p[row] * measure(&list, BY_PROB, 0));
    if (draws->max_surprise[row] < INFINITY)
        keep_from(&list, measure(&list, BY_PROB, 0) * exp2(-MAX(draws->max_surprise[row], 0)));

    double total = measure(&list, BY_PROB, 0);
    int index = index_of(&list, draws->uniform[row] * total);
    draws->chosen[row] = list.dropped_any ? list.ids[index] : index;
    draws->surprises[row] = log2(total / list.probs[index]);
}

typedef struct {
    const Draws *draws;
    float *scratch; /* [threads][2][stride] */
    size_t stride;
} DrawJob;

static void draw_task(const void *argument, int first, int end, int thread) {
    const DrawJob *job = argument;
    float *probs = job->scratch + 2 * thread * job->stride;
    Candidates all = {probs, (int32_t *)(probs + job->stride), job->draws->logits.tokens, false};
    for (int row = first; row < end; row++) sample_row(job->draws, row, all);
}

/* Returns false if there is no memory. */
bool draw(const Draws *draws) {
    DrawJob job = {draws, .stride = ROUND_UP(draws->logits.tokens, SCAN_WIDTH)};
    if (!(job.scratch = pool_scratch(sizeof(float) * 2 * job.stride * pool_threads())))
        return false;
    pool_run(draw_task, &job, draws->logits.rows, 4);
    return true;
}
