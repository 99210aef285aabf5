/* Operations on single rows, and on the rows of a mixture of experts. */

typedef struct {
    const float *weight; /* NULL: no norm */
    float eps;
} Norm;

/* As `kernels.activations` defines it. */
typedef struct {
    float slope, cubic, limit, offset;
    int times_gate;
    bool is_silu;
} Activation;

INLINE floats gate(const Activation *f, floats gates, floats ups) {
    if (f->is_silu) return silu(gates) * ups;
    gates = smaller(splat(f->limit), gates);
    ups = larger(splat(-f->limit), smaller(splat(f->limit), ups)) + f->offset;
    floats exponent = gates * (f->slope + f->cubic * gates * gates) * -LOG2_E;
    return (f->times_gate ? gates : splat(1)) / (1 + power_of_two(exponent)) * ups;
}

/* x Φ(x) = max(x, 0) - |x| Φ(-|x|). The series is a minimax fit of log2 Φ(-a) up to 6, which
 * leaves an error of about 10^-7. */
INLINE floats gelu(floats x) {
    static const float series[] = {
        3.15691822e-5f,  -7.55227610e-4f, 8.03197277e-3f,  -5.33309934e-2f,
        -4.58837427e-1f, -1.15117714f,    -9.99996085e-1f,
    };
    floats a = smaller(splat(6), magnitude(x)), exponent = splat(series[0]);
    UNROLLED for (int i = 1; i < 7; i++) exponent = multiply_add(exponent, a, splat(series[i]));
    return multiply_add(-a, bounded_power_of_two(exponent, false), larger(splat(0), x));
}

float sum_of_squares(const float *x, int width) {
    floats even = {0}, odd = {0};
    for (; width >= 2 * LANES; width -= 2 * LANES, x += 2 * LANES) {
        even = multiply_add(load(x), load(x), even);
        odd = multiply_add(load(x + LANES), load(x + LANES), odd);
    }
    floats a = load_first(x, width, 0), b = load_first(x + LANES, width - LANES, 0);
    return sum_of_lanes(multiply_add(a, a, even) + multiply_add(b, b, odd));
}

/* Magnitudes are in the order of their bits, in which a NaN is above all. */
INLINE floats larger_magnitude(floats so_far, floats x) {
#if NATIVE_AVX512 || ISA_AVX2
    return (floats)INTRINSIC(max_epi32)((native_ints)so_far, (native_ints)magnitude(x));
#else
    return choose((ints)so_far > (ints)magnitude(x), so_far, magnitude(x));
#endif
}

INLINE float lanes_magnitude(floats magnitudes) {
    UNROLLED for (int distance = LANES / 2; distance; distance /= 2)
        magnitudes = larger_magnitude(magnitudes, partners(magnitudes, distance));
    return magnitudes[0];
}

/* NaN if the row is not finite. */
float largest_magnitude(const float *x, int width) {
    floats even = {0}, odd = {0};
    for (; width >= 2 * LANES; width -= 2 * LANES, x += 2 * LANES)
        even = larger_magnitude(even, load(x)), odd = larger_magnitude(odd, load(x + LANES));
    for (; width > 0; width -= LANES, x += LANES)
        even = larger_magnitude(even, load_first(x, width, 0));
    float largest = lanes_magnitude(larger_magnitude(even, odd));
    return largest + (largest - largest);
}

/* RMSNorm, or a copy if there is none. `x` and `y` may be the same. */
void normalize(Norm norm, const float *x, float *y, int width) {
    if (!norm.weight) {
        memmove(y, x, sizeof(float) * width);
        return;
    }
    float squares = sum_of_squares(x, width);
    /* A sum that overflows would scale the row to zeros, and hide the fault. */
    float factor = isfinite(squares) ? 1 / sqrtf(squares / width + norm.eps) : NAN;
    for (int i = 0; i < width; i++) y[i] = x[i] * factor * norm.weight[i];
}

/* y = f(x) for each of `rows` rows; `width` is that of y. */
typedef struct {
    const float *x;
    float *y;
    int rows, width;
    Norm norm;
    const float *bias; /* of a LayerNorm */
    Activation activation;
    float cap;
} RowJob;

static void normalize_task(const void *argument, int first, int end, int thread) {
    const RowJob *job = argument;
    for (ptrdiff_t row = first; row < end; row++)
        normalize(job->norm, job->x + row * job->width, job->y + row * job->width, job->width);
}

static void layer_norm_task(const void *argument, int first, int end, int thread) {
    const RowJob *job = argument;
    const int width = job->width;
    for (ptrdiff_t row = first; row < end; row++) {
        const float *x = job->x + row * width;
        float *y = job->y + row * width;
        floats sums = {0};
        for (int i = 0; i < width; i += LANES) sums += load_first(x + i, width - i, 0);
        float mean = sum_of_lanes(sums) / width;
        for (int i = 0; i < width; i++) y[i] = x[i] - mean;
        normalize(job->norm, y, y, width);
        for (int i = 0; i < width; i++) y[i] += job->bias[i];
    }
}

static void gate_task(const void *argument, int first, int end, int thread) {
    const RowJob *job = argument;
    for (ptrdiff_t row = first; row < end; row++) {
        const float *gates = job->x + 2 * row * job->width, *ups = gates + job->width;
        for (int i = 0, left = job->width; left > 0; i += LANES, left -= LANES) {
            floats y = gate(&job->activation, load_first(gates + i, left, 0),
                            load_first(ups + i, left, 0));
            store_first(job->y + row * job->width + i, left, y);
        }
    }
}

static void soft_cap_task(const void *argument, int first, int end, int thread) {
    const RowJob *job = argument;
    const float cap = job->cap, factor = 2 * LOG2_E / cap;
    for (ptrdiff_t row = first; row < end; row++) {
        for (int i = 0, left = job->width; left > 0; i += LANES, left -= LANES) {
            floats x = load_first(job->x + row * job->width + i, left, 0);
            floats y = cap - 2 * cap / (1 + power_of_two(x * factor));
            store_first(job->y + row * job->width + i, left, y + (x - x));
        }
    }
}

#define MAX_SIGMOID_EXPERTS 4096

typedef struct {
    const float *logits; /* [rows][experts] */
    const float *bias;   /* [experts]; with it, the routing weights are sigmoids */
    int32_t *chosen;     /* [rows][slots] */
    float *weights;      /* [rows][slots] routing weights */
    int rows, experts, slots;
    bool renormalize;
} RouteJob;

INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

static void route_by_sigmoid(const RouteJob *job, const float *logits, int32_t *chosen,
                             float *weights) {
    float merits[MAX_SIGMOID_EXPERTS], total = 1e-20f;
    for (int e = 0; e < job->experts; e++) merits[e] = sigmoid(logits[e]) + job->bias[e];
    find_largest(merits, job->experts, job->slots, chosen, weights);
    for (int slot = 0; slot < job->slots; slot++)
        total += weights[slot] = sigmoid(logits[chosen[slot]]);
    for (int slot = 0; job->renormalize && slot < job->slots; slot++) weights[slot] /= total;
}

static void route_task(const void *argument, int first, int end, int thread) {
    const RouteJob *job = argument;
    for (ptrdiff_t row = first; row < end; row++) {
        const float *logits = job->logits + row * job->experts;
        int32_t *chosen = job->chosen + row * job->slots;
        float *weights = job->weights + row * job->slots;
        if (isnan(largest_magnitude(logits, job->experts))) {
            for (int slot = 0; slot < job->slots; slot++) chosen[slot] = slot, weights[slot] = NAN;
            continue;
        }
        if (job->bias) {
            route_by_sigmoid(job, logits, chosen, weights);
            continue;
        }
        find_largest(logits, job->experts, job->slots, chosen, weights);
        float best = weights[0];
        float total = job->renormalize ? sum_of_exps(weights, job->slots, best)
                                       : sum_of_exps(logits, job->experts, best);
        for (int slot = 0; slot < job->slots; slot++)
            weights[slot] = sum_of_exps(weights + slot, 1, best) / total;
    }
}

typedef struct {
    float *residual;      /* [rows][width] */
    const float *outputs; /* [rows][slots][width] */
    const float *weights; /* [rows][slots] routing weights */
    int rows, slots, width;
    float scale;
} SumJob;

static void sum_task(const void *argument, int first, int end, int thread) {
    const SumJob *job = argument;
    for (ptrdiff_t row = first; row < end; row++) {
        for (int i = 0, left = job->width; left > 0; i += LANES, left -= LANES) {
            floats total = {0};
            for (ptrdiff_t pair = row * job->slots; pair < (row + 1) * job->slots; pair++) {
                floats output = load_first(job->outputs + pair * job->width + i, left, 0);
                total = multiply_add(output, splat(job->weights[pair]), total);
            }
            float *residual = job->residual + row * job->width + i;
            store_first(residual, left, load_first(residual, left, 0) + total * job->scale);
        }
    }
}
