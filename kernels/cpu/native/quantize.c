#include "quantize.h"

#include "pool.h"

#define TINY 1e-30f
#define TRIED_MULTIPLIERS 3
#define LARGEST_MULTIPLIER 17
#define RUN_VECTORS (RUN / LANES)
#define FOR_EACH_VECTOR UNROLLED for (int v = 0; v < RUN_VECTORS; v++)

static float unit_of(const Quantization *job, const float *x) {
    float peak = MAX(TINY, largest_magnitude(x, job->width)), longest = 0;
    for (const float *end = x + job->width; x < end; x += RUN) {
        floats squares = {0};
        FOR_EACH_VECTOR squares += load(x + v * LANES) * load(x + v * LANES);
        longest = MAX(sum_of_lanes(squares), longest);
    }
    return MAX(sqrtf(longest) / job->run_length, peak / job->peak); /* NaN, if the row has one */
}

static void int8_task(const void *argument, int first, int end, int thread) {
    const Quantization *job = argument;
    const int width = job->width;
    for (ptrdiff_t row = first; row < end; row++) {
        const float *restrict x = job->matrix + row * width;
        float unit = job->units[row] = unit_of(job, x);
        uint8_t *restrict codes = job->codes + row * width;
        for (int i = 0; i < width; i++) codes[i] = (int)(x[i] / unit + 128.5f);
    }
}

void quantize_int8(const Quantization *job) { pool_run(int8_task, job, job->rows, job->rows); }

INLINE floats clamped(floats x, floats low, floats high) { return smaller(larger(x, low), high); }
INLINE floats nearest(floats x) { return to_floats(nearest_ints(x)); }
INLINE floats whole_part(floats x) { return to_floats((words) __builtin_convertvector(x, ints)); }

/* The sixteen values that a run's weights are rounded to; the same in every lane. */
typedef struct {
    floats multiplier, zero;
} Ladder;

INLINE floats rungs(floats x, Ladder ladder) {
    floats reach = whole_part(INT8_MAX / ladder.multiplier);
    floats least = -smaller(ladder.zero, reach), most = smaller(15 - ladder.zero, reach);
    return nearest(clamped(x / ladder.multiplier, least, most));
}

INLINE Ladder best_ladder(const floats x[RUN_VECTORS], const float *importance) {
    floats lows = {0}, highs = {0};
    FOR_EACH_VECTOR lows = smaller(x[v], lows), highs = larger(x[v], highs);
    floats low = splat(-largest_lane(-lows)), high = splat(largest_lane(highs));
    Ladder best = {0};
    floats least_error = splat(INFINITY);
    UNROLLED for (int trial = 0; trial < TRIED_MULTIPLIERS; trial++) {
        floats multiplier = whole_part((high - low) / 15) + (float)trial;
        multiplier = clamped(multiplier, splat(1), splat(LARGEST_MULTIPLIER));
        floats zero = nearest(7.5f - (high + low) / (2 * multiplier));
        Ladder ladder = {multiplier, clamped(zero, splat(0), splat(15))};
        floats errors = {0};
        FOR_EACH_VECTOR {
            floats miss = rungs(x[v], ladder) * multiplier - x[v];
            errors += miss * miss * load(importance + v * LANES);
        }
        floats error = splat(sum_of_lanes(errors));
        best.multiplier = choose(error < least_error, multiplier, best.multiplier);
        best.zero = choose(error < least_error, ladder.zero, best.zero);
        least_error = smaller(error, least_error);
    }
    return best;
}

static void quantize_row(const Quantization *job, ptrdiff_t row) {
    const int runs = job->width / RUN;
    const float *weights = job->matrix + row * job->width, *importance = job->importance;
    float unit = unit_of(job, weights), *scales = job->scales + row * runs;
    floats overlap = {0}, squares = {0};
    for (int run = 0; run < runs; run++, weights += RUN, importance += RUN) {
        floats x[RUN_VECTORS];
        FOR_EACH_VECTOR x[v] = load(weights + v * LANES) / unit;
        Ladder ladder = best_ladder(x, importance);
        word codes[RUN];
        FOR_EACH_VECTOR {
            floats rung = rungs(x[v], ladder), weighted = x[v] * load(importance + v * LANES);
            overlap += weighted * rung * ladder.multiplier, squares += weighted * x[v];
            store_words(codes + v * LANES, nearest_ints(rung + ladder.zero));
        }
        uint8_t *restrict packed = job->codes + (row * runs + run) * RUN / 2;
        for (int i = 0; i < RUN / 2; i++) packed[i] = codes[2 * i] | codes[2 * i + 1] << 4;
        scales[run] = ladder.multiplier[0], job->zeros[row * runs + run] = ladder.zero[0];
    }
    job->units[row] = unit *= (sum_of_lanes(squares) + TINY) / (sum_of_lanes(overlap) + TINY);
    for (int run = 0; run < runs; run++) scales[run] *= unit;
}

static void int4_task(const void *job, int first, int end, int thread) {
    for (int row = first; row < end; row++) quantize_row(job, row);
}

void quantize_int4(const Quantization *job) { pool_run(int4_task, job, job->rows, job->rows); }
