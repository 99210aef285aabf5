#include "sampler.h"

#include "pool.h"

#define STRETCH 128 /* values that are summed, or passed over, together */

typedef struct {
    float peak;
    int stretch; /* where the first stretch that has the peak starts */
    bool has_nan, finite;
} Survey;

INLINE floats load_logits(const float *x, int i, int count) {
    return load_first(x + i, count - i, -INFINITY);
}

static float stretch_peak(const float *x, int count) {
    floats peaks = splat(-INFINITY);
    if (count >= STRETCH) UNROLLED for (int i = 0; i < STRETCH; i += LANES)
        peaks = larger(load(x + i), peaks);
    else for (int i = 0; i < count; i += LANES) peaks = larger(load_logits(x, i, count), peaks);
    return largest_lane(peaks);
}

static Survey survey(const float *x, int count) {
    Survey found = {.peak = -INFINITY};
    words suspect = {0};
    for (int start = 0; start < count; start += STRETCH) {
        float peak = stretch_peak(x + start, count - start);
        if (peak > found.peak) found.peak = peak, found.stretch = start;
        for (int i = start, end = MIN(start + STRETCH, count); i < end; i += LANES) {
            floats value = load_first(x + i, end - i, 0);
            suspect |= (words)(value - value); /* zero, unless infinite or NaN */
        }
    }
    found.finite = sum_of_lanes((floats)suspect) == 0;
    for (int i = 0; !found.finite && i < count; i++) found.has_nan |= isnan(x[i]);
    return found;
}

void find_largest(const float *x, int count, int wanted, int32_t *places, float *values) {
    for (int start = 0, found = 0; wanted && start < count; start += STRETCH) {
        if (found == wanted && stretch_peak(x + start, count - start) <= values[wanted - 1])
            continue;
        for (int i = start; i < MIN(start + STRETCH, count); i++) {
            if (found == wanted && x[i] <= values[wanted - 1]) continue;
            int rank = found < wanted ? found++ : wanted - 1;
            for (; rank && values[rank - 1] < x[i]; rank--)
                values[rank] = values[rank - 1], places[rank] = places[rank - 1];
            values[rank] = x[i], places[rank] = i;
        }
    }
}

float total_odds(const float *x, int count, float peak) {
    double total = 0;
    for (int start = 0; start < count; start += STRETCH) {
        floats odds = {0};
        for (int i = start, end = MIN(start + STRETCH, count); i < end; i += LANES)
            odds += power_of_two((load_logits(x, i, end) - peak) * LOG2_E);
        total += sum_of_lanes(odds);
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
        Survey real = survey(x, tokens), rest = survey(x + tokens, job->logits.width - tokens);
        int best = real.finite && rest.finite ? real.stretch : NO_TOKEN;
        while (best != NO_TOKEN && x[best] != real.peak) best++;
        job->chosen[row] = best;
    }
}

void choose_best(Logits logits, int32_t *chosen) {
    pool_run(best_task, &(BestJob){logits, chosen}, logits.rows, logits.rows);
}

static void score_task(const void *argument, int first, int end, int thread) {
    const Scores *job = argument;
    for (ptrdiff_t row = first; row < end; row++) {
        const float *x = row_of(job->logits, row);
        int32_t *ids = job->top_ids + row * job->top;
        float *top = job->top_logprobs + row * job->top;
        Survey all = survey(x, job->logits.width);
        if (!all.finite) {
            job->logprobs[row] = NAN;
            for (int rank = 0; rank < job->top; rank++) ids[rank] = rank, top[rank] = NAN;
            continue;
        }
        double log_total = log(total_odds(x, job->logits.width, all.peak));
        job->logprobs[row] = (double)x[job->targets[row]] - all.peak - log_total;
        find_largest(x, job->logits.tokens, job->top, ids, top);
        for (int rank = 0; rank < job->top; rank++)
            top[rank] = (double)top[rank] - all.peak - log_total;
    }
}

void score(const Scores *job) { pool_run(score_task, job, job->logits.rows, job->logits.rows); }

/* The tokens still in a draw, in the order of their ids. The best one's odds are 1. Each filter
 * keeps the odds from some threshold up, so nothing is ever sorted. */
typedef struct {
    float *odds;  /* followed by zeros, to a whole stretch */
    int32_t *ids; /* unless none is dropped yet */
    int count;
    bool dropped_any;
} Field;

typedef enum { BY_NUMBER, BY_ODDS } Measure;

INLINE float measure_stretch(const float *odds, Measure by, float least) {
    floats sums = {0};
    UNROLLED for (int i = 0; i < STRETCH; i += LANES) {
        floats weight = by == BY_ODDS ? load(odds + i) : splat(1);
        sums += choose(load(odds + i) >= least, weight, splat(0));
    }
    return sum_of_lanes(sums);
}

INLINE double measure(const Field *field, Measure by, float least) {
    double total = 0;
    for (int start = 0; start < field->count; start += STRETCH)
        total += measure_stretch(field->odds + start, by, least);
    return total;
}

static void keep_from(Field *field, float least) {
    if (!(least > 0)) return;
    least = MIN(least, 1);
    int kept = 0;
    for (int start = 0; start < field->count; start += STRETCH) {
        if (stretch_peak(field->odds + start, STRETCH) < least) continue;
        for (int i = start; i < start + STRETCH; i++) {
            float odds = field->odds[i];
            field->ids[kept] = field->dropped_any ? field->ids[i] : i;
            field->odds[kept] = odds;
            kept += odds >= least;
        }
    }
    memset(field->odds + kept, 0, sizeof(float) * (ROUND_UP(kept, STRETCH) - kept));
    field->count = kept;
    field->dropped_any = true;
}

/* Keeps the fewest of the likeliest tokens whose measure reaches `goal`. */
INLINE void keep_until(Field *field, Measure by, double goal) {
    /* Positive floats are in the order of their bits. `low` reaches the goal; `high` does not. */
    union { float value; uint32_t bits; } low = {0x1p-6f}, high = {2}, middle;
    for (; measure(field, by, low.value) < goal; high = low, low.value *= 0x1p-5f)
        if (low.value <= 0x1p-126f) return;
    keep_from(field, low.value);
    while (high.bits - low.bits > 1) {
        middle.bits = low.bits + (high.bits - low.bits) / 2;
        *(measure(field, by, middle.value) >= goal ? &low : &high) = middle;
    }
    keep_from(field, low.value);
}

/* The place at which the running sum of odds passes `goal`; after rounding, the last with any. */
static int place_of(const Field *field, double goal) {
    int start = 0, place = 0;
    double before = 0, sum = 0;
    for (int next = 0; next < field->count && sum <= goal; next += STRETCH) {
        float odds = measure_stretch(field->odds + next, BY_ODDS, 0);
        if (odds > 0) start = next, before = sum;
        sum += odds;
    }
    for (int i = start; i < start + STRETCH && before <= goal; before += field->odds[i++])
        if (field->odds[i] > 0) place = i;
    return place;
}

static void draw_row(const Draws *draws, int row, Field field) {
    const float *x = row_of(draws->logits, row);
    Survey real = survey(x, field.count);
    if (real.has_nan || !isfinite(real.peak) || !(draws->temperature[row] > 0)) {
        draws->chosen[row] = NO_TOKEN, draws->surprises[row] = NAN;
        return;
    }
    float sharpness = MAX(MIN(LOG2_E / draws->temperature[row], 1e30f), 1e-30f);
    for (int i = 0; i < ROUND_UP(field.count, STRETCH); i += LANES) {
        floats gaps = load_logits(x, i, field.count) - real.peak;
        store(field.odds + i, power_of_two(gaps * sharpness));
    }

    keep_from(&field, draws->min_p[row]);
    if (draws->top_k[row] > 0 && draws->top_k[row] < field.count)
        keep_until(&field, BY_NUMBER, draws->top_k[row]);
    if (draws->top_p[row] < 1)
        keep_until(&field, BY_ODDS, draws->top_p[row] * measure(&field, BY_ODDS, 0));
    if (draws->max_surprise[row] < INFINITY)
        keep_from(&field, measure(&field, BY_ODDS, 0) * exp2(-MAX(draws->max_surprise[row], 0)));

    double total = measure(&field, BY_ODDS, 0);
    int place = place_of(&field, draws->uniform[row] * total);
    draws->chosen[row] = field.dropped_any ? field.ids[place] : place;
    draws->surprises[row] = log2(total / field.odds[place]);
}

typedef struct {
    const Draws *draws;
    float *rooms; /* [threads][2][room] */
    size_t room;
} DrawJob;

static void draw_task(const void *argument, int first, int end, int thread) {
    const DrawJob *job = argument;
    float *odds = job->rooms + 2 * thread * job->room;
    Field everyone = {odds, (int32_t *)(odds + job->room), job->draws->logits.tokens, false};
    for (int row = first; row < end; row++) draw_row(job->draws, row, everyone);
}

bool draw(const Draws *draws) {
    DrawJob job = {draws, .room = ROUND_UP(draws->logits.tokens, STRETCH)};
    if (!(job.rooms = pool_scratch(sizeof(float) * 2 * job.room * pool_threads()))) return false;
    pool_run(draw_task, &job, draws->logits.rows, 4);
    return true;
}
