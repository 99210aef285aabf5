/* `kernels.quantize` for a CPU, ten times as fast as torch. `kernels.reference_quantizer` explains
 * the methods. */

#define TINY 1e-30f
#define TRIED_MULTIPLIERS 3
#define LARGEST_MULTIPLIER 17
#define SUB_VECTORS (SUB_BLOCK / LANES)
#define FOR_EACH_VECTOR UNROLLED for (int v = 0; v < SUB_VECTORS; v++)

typedef struct {
    const float *matrix; /* [rows][width], a whole number of sub-blocks wide */
    int rows, width;
    float max, max_norm; /* bounds on a quantized value, and on a sub-block's L2 norm */
    uint8_t *codes;      /* [rows][width * bits / 8] */
    float *row_scales;   /* [rows] */

    /* int4 only */
    const float *importance; /* [width] */
    float *scales;           /* [rows][width / SUB_BLOCK] */
    uint8_t *zeros;          /* likewise */
} Quantization;

typedef struct {
    float *matrix; /* [rows][width] */
    int rows, width;
    Rotation rotation;
} RotationJob;

static void rotate_task(const void *argument, int first, int end, int thread) {
    const RotationJob *job = argument;
    for (ptrdiff_t row = first; row < end; row++)
        rotate(job->rotation, job->matrix + row * job->width, job->width);
}

static float row_scale_of(const Quantization *job, const float *x) {
    float max = MAX(TINY, largest_magnitude(x, job->width)), largest = 0;
    for (const float *end = x + job->width; x < end; x += SUB_BLOCK) {
        floats squares = {0};
        FOR_EACH_VECTOR squares += load(x + v * LANES) * load(x + v * LANES);
        largest = MAX(sum_of_lanes(squares), largest);
    }
    return MAX(sqrtf(largest) / job->max_norm, max / job->max); /* NaN, if the row has one */
}

static void int8_task(const void *argument, int first, int end, int thread) {
    const Quantization *job = argument;
    const int width = job->width;
    for (ptrdiff_t row = first; row < end; row++) {
        const float *restrict x = job->matrix + row * width;
        float scale = job->row_scales[row] = row_scale_of(job, x);
        uint8_t *restrict codes = job->codes + row * width;
        for (int i = 0; i < width; i++) codes[i] = (int)(x[i] / scale + 128.5f);
    }
}

INLINE floats clamped(floats x, floats low, floats high) { return smaller(larger(x, low), high); }
INLINE floats nearest(floats x) { return to_floats(nearest_ints(x)); }
INLINE floats whole_part(floats x) { return to_floats((words) __builtin_convertvector(x, ints)); }

/* The sixteen values that a sub-block's weights are rounded to; the same in every lane. */
typedef struct {
    floats multiplier, zero;
} Grid;

INLINE floats nearest_levels(floats x, Grid grid) {
    floats reach = whole_part(INT8_MAX / grid.multiplier);
    floats least = -smaller(grid.zero, reach), most = smaller(15 - grid.zero, reach);
    return nearest(clamped(x / grid.multiplier, least, most));
}

INLINE Grid best_grid(const floats x[SUB_VECTORS], const float *importance) {
    floats lows = {0}, highs = {0};
    FOR_EACH_VECTOR lows = smaller(x[v], lows), highs = larger(x[v], highs);
    floats low = splat(-largest_lane(-lows)), high = splat(largest_lane(highs));
    Grid best = {0};
    floats least_error = splat(INFINITY);
    UNROLLED for (int trial = 0; trial < TRIED_MULTIPLIERS; trial++) {
        floats multiplier = whole_part((high - low) / 15) + (float)trial;
        multiplier = clamped(multiplier, splat(1), splat(LARGEST_MULTIPLIER));
        floats zero = nearest(7.5f - (high + low) / (2 * multiplier));
        Grid grid = {multiplier, clamped(zero, splat(0), splat(15))};
        floats errors = {0};
        FOR_EACH_VECTOR {
            floats miss = nearest_levels(x[v], grid) * multiplier - x[v];
            errors += miss * miss * load(importance + v * LANES);
        }
        floats error = splat(sum_of_lanes(errors));
        best.multiplier = choose(error < least_error, multiplier, best.multiplier);
        best.zero = choose(error < least_error, grid.zero, best.zero);
        least_error = smaller(error, least_error);
    }
    return best;
}

static void quantize_row(const Quantization *job, ptrdiff_t row) {
    const int sub_blocks = job->width / SUB_BLOCK;
    const float *weights = job->matrix + row * job->width, *importance = job->importance;
    float scale = row_scale_of(job, weights), *scales = job->scales + row * sub_blocks;
    floats overlap = {0}, squares = {0};
    for (int sub = 0; sub < sub_blocks; sub++, weights += SUB_BLOCK, importance += SUB_BLOCK) {
        floats x[SUB_VECTORS];
        FOR_EACH_VECTOR x[v] = load(weights + v * LANES) / scale;
        Grid grid = best_grid(x, importance);
        word codes[SUB_BLOCK];
        FOR_EACH_VECTOR {
            floats level = nearest_levels(x[v], grid);
            floats weighted = x[v] * load(importance + v * LANES);
            overlap += weighted * level * grid.multiplier, squares += weighted * x[v];
            store_words(codes + v * LANES, nearest_ints(level + grid.zero));
        }
        uint8_t *restrict packed = job->codes + (row * sub_blocks + sub) * SUB_BLOCK / 2;
        for (int i = 0; i < SUB_BLOCK / 2; i++) packed[i] = codes[2 * i] | codes[2 * i + 1] << 4;
        scales[sub] = grid.multiplier[0], job->zeros[row * sub_blocks + sub] = grid.zero[0];
    }
    job->row_scales[row] = scale *= (sum_of_lanes(squares) + TINY) / (sum_of_lanes(overlap) + TINY);
    for (int sub = 0; sub < sub_blocks; sub++) scales[sub] *= scale;
}

static void int4_task(const void *job, int first, int end, int thread) {
    for (int row = first; row < end; row++) quantize_row(job, row);
}
