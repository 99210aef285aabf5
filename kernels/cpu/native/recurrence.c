/* The gated delta rule and Mamba2, one token at a time.
 *
 * The columns of a head's state do not depend on each other. So it is stored in strips of
 * STATE_STRIP columns, and a strip stays in the L1 cache while a sequence's tokens pass. With
 * S as it was before the token, and lengths folded into the scalars:
 *
 *   u = value_gain * v - memory_gain * Sᵀk      S = decay * S + k uᵀ
 *   y = memory_share * Sᵀq + update_share * u + skip * v
 */

#define STATE_VECTORS 4
#define STATE_STRIP (STATE_VECTORS * LANES)
#define ACROSS_STRIP UNROLLED for (int v = 0; v < STATE_VECTORS; v++)

typedef struct {
    float decay, value_gain, memory_gain, memory_share, update_share;
} Gates;

typedef struct {
    RecurrentStep step;
    int key_heads, value_heads, key_dim, value_dim;
    float least_step, most_step;
    const float *rates, *step_bias, *skip; /* [value_heads]; no `skip`: the delta rule */
    Gates *gates;                          /* [rows][value_heads] */
} Recurrence;

INLINE int head_floats(const Recurrence *r) {
    return r->key_dim * ROUND_UP(r->value_dim, STATE_STRIP);
}

INLINE int key_width(const Recurrence *r) { return r->key_heads * r->key_dim; }
INLINE int value_width(const Recurrence *r) { return r->value_heads * r->value_dim; }

INLINE ptrdiff_t input_width(const Recurrence *r) {
    return 2 * key_width(r) + value_width(r) + r->value_heads * (r->skip ? 1 : 2);
}

/* A value head's query. Its key follows after `key_width`. */
INLINE const float *query_of(const Recurrence *r, int row, int head) {
    return r->step.x + row * input_width(r) + head / (r->value_heads / r->key_heads) * r->key_dim;
}

static float dot_product(const float *a, const float *b, int width) {
    floats sums = {0};
    for (int i = 0, left = width; left > 0; i += LANES, left -= LANES)
        sums = multiply_add(load_first(a + i, left, 0), load_first(b + i, left, 0), sums);
    return sum_of_lanes(sums);
}

static float inverse_length(const float *x, int width) {
    float squares = sum_of_squares(x, width);
    return isfinite(squares) ? 1 / sqrtf(squares + 1e-6f) : NAN;
}

static Gates gates_of(const Recurrence *r, int row, int head) {
    const float *query = query_of(r, row, head), *key = query + key_width(r);
    const float *a = r->step.x + row * input_width(r) + 2 * key_width(r) + value_width(r) + head;
    float step = *a + r->step_bias[head];
    step = step > 20 ? step : log1pf(expf(step));
    step = step < r->least_step ? r->least_step : step > r->most_step ? r->most_step : step;
    float decay = expf(-r->rates[head] * step), overlap = dot_product(query, key, r->key_dim);
    if (r->skip) return (Gates){decay, step, 0, decay, overlap};
    float key_scale = inverse_length(key, r->key_dim);
    float query_scale = inverse_length(query, r->key_dim) / sqrtf(r->key_dim);
    float gain = sigmoid(a[r->value_heads]) * key_scale;
    return (Gates){decay, gain, gain * key_scale * decay, query_scale * decay,
                   query_scale * overlap};
}

static void gates_task(const void *argument, int first, int end, int thread) {
    const Recurrence *r = argument;
    for (ptrdiff_t row = first; row < end; row++) {
        if (r->step.positions[row] < 0)
            memset(r->step.y + row * value_width(r), 0, sizeof(float) * value_width(r));
        else
            for (int head = 0; head < r->value_heads; head++)
                r->gates[row * r->value_heads + head] = gates_of(r, row, head);
    }
}

/* One token, on the strip that starts at `column`. `before` and `after` may be the same. */
INLINE void advance_strip(bool fetches, const Recurrence *r, ptrdiff_t row, int head, int column,
                          const float *before, float *after) {
    const Gates gates = r->gates[row * r->value_heads + head];
    const float *query = query_of(r, row, head), *key = query + key_width(r);
    const int at = head * r->value_dim + column, left = r->value_dim - column, lines = r->key_dim;
    const float *values = r->step.x + row * input_width(r) + 2 * key_width(r) + at;
    floats by_key[STATE_VECTORS] = {0}, by_query[STATE_VECTORS] = {0}, updates[STATE_VECTORS];
    for (int i = 0; i < lines; i++) {
        if (fetches) prefetch(after + i * STATE_STRIP, sizeof(float) * STATE_STRIP);
        ACROSS_STRIP {
            floats state = load(before + i * STATE_STRIP + v * LANES);
            by_key[v] = multiply_add(state, splat(key[i]), by_key[v]);
            by_query[v] = multiply_add(state, splat(query[i]), by_query[v]);
        }
    }
    ACROSS_STRIP {
        floats value = load_first(values + v * LANES, left - v * LANES, 0);
        updates[v] = value * gates.value_gain - by_key[v] * gates.memory_gain;
        floats y = by_query[v] * gates.memory_share + updates[v] * gates.update_share;
        if (r->skip) y += value * r->skip[head];
        store_first(r->step.y + row * value_width(r) + at + v * LANES, left - v * LANES, y);
    }
    for (int i = 0; i < lines; i++) {
        floats factor = splat(key[i]);
        if (fetches) /* the next strip */
            prefetch(before + (lines + i) * STATE_STRIP, sizeof(float) * STATE_STRIP);
        ACROSS_STRIP {
            floats state = load(before + i * STATE_STRIP + v * LANES) * gates.decay;
            store(after + i * STATE_STRIP + v * LANES, multiply_add(updates[v], factor, state));
        }
    }
}

/* Items are ordered by head, then sequence, so that each thread gets a part of a long prompt. */
static void recur_task(const void *argument, int first, int end, int thread) {
    const Recurrence *r = argument;
    const RecurrentStep *step = &r->step;
    for (int item = first; item < end; item++) {
        int head = item / step->sequences, sequence = item % step->sequences;
        int first_row = step->first_rows[sequence], end_row = step->first_rows[sequence + 1];
        for (int column = 0; first_row < end_row && column < r->value_dim; column += STATE_STRIP) {
            ptrdiff_t offset = (ptrdiff_t)head * head_floats(r) + column * r->key_dim;
            const float *old = old_state(step, sequence);
            float *strip = new_state(step, sequence) + offset;
            if (old) advance_strip(true, r, first_row, head, column, old + offset, strip);
            else memset(strip, 0, sizeof(float) * r->key_dim * STATE_STRIP);
            for (int row = first_row + (old != NULL); row < end_row; row++)
                advance_strip(false, r, row, head, column, strip, strip);
        }
    }
}

/* Returns false if there is no memory. */
bool recur(Recurrence *r) {
    if (!(r->gates = pool_scratch(sizeof(Gates) * r->step.rows * r->value_heads))) return false;
    pool_run(gates_task, r, r->step.rows, r->step.rows);
    pool_run(recur_task, r, r->value_heads * r->step.sequences, r->step.sequences);
    return true;
}
