#include "quantize.h"

#include "pool.h"
#include "rows.h"

#define TINY 1e-30f
#define GROUP_VECTORS (INT4_GROUP / LANES)
#define FOR_EACH_VECTOR UNROLLED for (int v = 0; v < GROUP_VECTORS; v++)

static void int8_task(const void *argument, int first, int end, int thread) {
    const Quantization *job = argument;
    const int width = job->width;
    for (ptrdiff_t row = first; row < end; row++) {
        const float *restrict x = job->matrix + row * width;
        float longest = 0;
        for (int run = 0; run < width; run += INT8_RUN) {
            floats squares = {0};
            UNROLLED for (int i = 0; i < INT8_RUN; i += LANES)
                squares += load(x + run + i) * load(x + run + i);
            longest = MAX(sum_of_lanes(squares), longest);
        }
        float scale = MAX(largest_magnitude(x, width) / 127, sqrtf(longest) / job->run_length);
        job->scales[row] = scale = MAX(scale, TINY);
        uint8_t *restrict codes = job->codes + row * width;
        for (int i = 0; i < width; i++) codes[i] = (int)(x[i] / scale + 128.5f);
    }
}

void quantize_int8(const Quantization *job) { pool_run(int8_task, job, job->rows, job->rows); }

INLINE floats levels(floats x, float step, float zero) {
    floats unrounded = smaller(larger(x * (1 / step), splat(-zero)), splat(15 - zero));
    return to_floats(nearest_ints(unrounded));
}

static void quantize_group(const Quantization *job, ptrdiff_t group, const float *importance) {
    floats x[GROUP_VECTORS], low = {0}, high = {0};
    FOR_EACH_VECTOR {
        x[v] = load(job->matrix + group * INT4_GROUP + v * LANES);
        low = smaller(x[v], low), high = larger(x[v], high);
    }
    float below = largest_lane(-low), step = MAX((largest_lane(high) + below) / 15, TINY);
    float zero = (int)(below / step + 0.5f), best_step = step, best_fit = 0;

    for (int trial = 0; trial < job->trial_count; trial++) {
        floats overlap = {0}, squares = {0};
        FOR_EACH_VECTOR {
            floats level = levels(x[v], step * job->trials[trial], zero);
            floats weighted = level * load(importance + v * LANES);
            overlap += weighted * x[v], squares += weighted * level;
        }
        float fit = sum_of_lanes(overlap) / sqrtf(sum_of_lanes(squares) + TINY);
        best_step = fit > best_fit ? step * job->trials[trial] : best_step;
        best_fit = MAX(fit, best_fit);
    }

    floats overlap = {0}, squares = {0};
    word codes[INT4_GROUP];
    FOR_EACH_VECTOR {
        floats level = levels(x[v], best_step, zero);
        floats weighted = x[v] * load(importance + v * LANES);
        overlap += weighted * level, squares += weighted * x[v];
        store_words(codes + v * LANES, nearest_ints(level + zero));
    }
    job->scales[group] = sum_of_lanes(squares) / (sum_of_lanes(overlap) + TINY);
    job->zeros[group] = zero;
    uint8_t *restrict packed = job->codes + group * INT4_GROUP / 2;
    for (int i = 0; i < INT4_GROUP / 2; i++) packed[i] = codes[2 * i] | codes[2 * i + 1] << 4;
}

static void int4_task(const void *argument, int first, int end, int thread) {
    const Quantization *job = argument;
    int groups = job->width / INT4_GROUP;
    for (ptrdiff_t row = first; row < end; row++)
        for (int group = 0; group < groups; group++)
            quantize_group(job, row * groups + group, job->importance + group * INT4_GROUP);
}

void quantize_int4(const Quantization *job) { pool_run(int4_task, job, job->rows, job->rows); }
