/* An encoder's attention and mean pooling, over sequences that are packed without padding.
 *
 * A thread takes one head of one sequence, and lays out its keys and values as a page of cache.c
 * has them, but for the whole sequence. In int16 a head's queries, keys and values each have one
 * scale, which depends on that sequence alone. */

/* A run of values is one int32 sum, which the three numbers' product must not overflow. */
#define VALUE_RUN 64
#define WEIGHT_BITS 14
#define LARGEST_VALUE 2047

typedef struct {
    const float *x; /* [rows][width]; for attention, three times as wide */
    float *y;
    const int32_t *starts; /* [sequences + 1] */
    int sequences, longest, width;

    int heads, head_dim;
    bool narrow;   /* int16 products */
    word *scratch; /* [threads][head_words] */
} PackedJob;

/* One head of a sequence. Tokens and dimensions are padded with zeros to whole strips. */
typedef struct {
    int tokens, padded_tokens, dims;
    word *queries, *keys, *values, *weights;
    float score_scale, value_scale;
} PackedHead;

INLINE size_t head_words(const PackedJob *job) {
    size_t tokens = ROUND_UP(job->longest, STRIP), dims = ROUND_UP(job->head_dim, STRIP);
    return (3 * tokens + TILE_ROWS) * dims + TILE_ROWS * tokens;
}

INLINE floats head_part(const PackedJob *job, const float *first, int token, int d) {
    return load_first(first + (ptrdiff_t)token * 3 * job->width + d, job->head_dim - d, 0);
}

/* The scale at which the largest of a head's queries, keys or values becomes `limit`. */
static float head_scale(const PackedJob *job, const float *first, int tokens, float limit) {
    floats largest = {0};
    for (int token = 0; token < tokens; token++)
        for (int d = 0; d < job->head_dim; d += LANES)
            largest = larger_magnitude(largest, head_part(job, first, token, d));
    return scale_for_size(lanes_magnitude(largest), limit);
}

INLINE void encode_row(bool narrow, const PackedJob *job, const float *first, int token,
                       float factor, word *to) {
    for (int d = 0; d < job->head_dim; d += STRIP) {
        floats a = head_part(job, first, token, d), b = head_part(job, first, token, d + LANES);
        if (narrow)
            store_words(to + d / 2, low_halves(nearest_ints(a * factor), nearest_ints(b * factor)));
        else store_words(to + d, (words)a), store_words(to + d + LANES, (words)b);
    }
}

INLINE void pack_head(bool narrow, const PackedJob *job, const float *queries, PackedHead *h) {
    const float *keys = queries + job->width, *values = keys + job->width;
    const int tokens = h->tokens, lines = h->dims >> narrow;
    const float limit = floorf(sqrtf(0x1p31f / job->head_dim)) - 1; /* no score overflows */
    float query_scale = narrow ? head_scale(job, queries, tokens, MIN(limit, INT16_MAX)) : 1;
    float key_scale = narrow ? head_scale(job, keys, tokens, MIN(limit, INT16_MAX)) : 1;
    h->value_scale = narrow ? head_scale(job, values, tokens, LARGEST_VALUE) : 1;
    /* Never 0, which would make NaN of a padding key's infinite score. */
    h->score_scale = MAX(1e-37f, query_scale * key_scale * LOG2_E / sqrtf(job->head_dim));

    memset(h->queries + tokens * lines, 0, sizeof(word) * TILE_ROWS * lines);
    memset(h->keys + (h->padded_tokens - STRIP) * lines, 0, sizeof(word) * STRIP * lines);
    for (int token = 0; token < tokens; token++) {
        ALIGNED word key[MAX_HEAD_DIM];
        encode_row(narrow, job, queries, token, 1 / query_scale, h->queries + token * lines);
        encode_row(narrow, job, keys, token, 1 / key_scale, key);
        word *lane = h->keys + token / STRIP * lines * STRIP + token % STRIP;
        for (int line = 0; line < lines; line += LANES)
            UNROLLED for (int i = 0; i < LANES; i++) lane[(line + i) * STRIP] = key[line + i];
    }
    const float factor = 1 / h->value_scale;
    for (int d = 0; d < h->dims; d += LANES) {
        word *to = h->values + (d / STRIP * h->padded_tokens >> narrow) * STRIP + d % STRIP;
        for (int token = 0; token < tokens; token += 1 + narrow, to += STRIP) {
            floats x = head_part(job, values, token, d);
            if (narrow) {
                floats next = token + 1 < tokens ? head_part(job, values, token + 1, d) : splat(0);
                words low = nearest_ints(x * factor) & 0xffff;
                x = (floats)(low | nearest_ints(next * factor) << 16);
            }
            store_words(to, (words)x);
        }
    }
}

/* The products of `lines` of a strip with a tile of rows, which lie `stride` words apart. */
INLINE void multiply_strip(bool narrow, words sums[][2], const word *strip, int lines,
                           const word *factors, int stride) {
    const int rows = TILE_ROWS;
    FOR_EACH_SUM sums[r][v] = (words){0};
    const word *end = factors + lines;
    do {
        words both[2] = {load_words(strip), load_words(strip + LANES)};
        FOR_EACH_SUM sums[r][v] = (narrow ? dot_shorts : dot_floats)(
                         sums[r][v], both[v], splat_word(factors[r * stride]));
    } while (strip += STRIP, ++factors < end);
}

INLINE floats as_floats(bool narrow, words sums) { return narrow ? to_floats(sums) : (floats)sums; }

/* Leaves a tile of queries' weights in the head, and their sums in `totals`. */
INLINE void weigh_keys(bool narrow, const PackedHead *h, int first, float *totals) {
    const int rows = TILE_ROWS, lines = h->dims >> narrow, padded = h->padded_tokens;
    floats maxima[TILE_ROWS];
    FOR_EACH_ROW maxima[r] = splat(-INFINITY);
    for (int token = 0; token < padded; token += STRIP) {
        words sums[TILE_ROWS][2];
        multiply_strip(narrow, sums, h->keys + token * lines, lines, h->queries + first * lines,
                       lines);
        bool is_last = token + STRIP == padded;
        FOR_EACH_SUM {
            floats score = as_floats(narrow, sums[r][v]);
            int key = token + v * LANES;
            if (is_last) score = choose(lane_numbers() + key < h->tokens, score, splat(-INFINITY));
            store_words(h->weights + r * padded + key, (words)score);
            maxima[r] = larger(maxima[r], score);
        }
    }
    floats sums[TILE_ROWS] = {0};
    FOR_EACH_ROW maxima[r] = splat(largest_lane(maxima[r]));
    const floats scale = splat(h->score_scale), raised = splat(narrow ? WEIGHT_BITS : 0);
    for (int token = 0; token < padded; token += STRIP) {
        FOR_EACH_ROW {
            word *row = h->weights + r * padded;
            floats both[2];
            UNROLLED for (int v = 0; v < 2; v++) {
                floats below = (floats)load_words(row + token + v * LANES) - maxima[r];
                both[v] = bounded_power_of_two(multiply_add(below, scale, raised), narrow);
                if (!narrow) store_words(row + token + v * LANES, (words)both[v]);
            }
            sums[r] += both[0] + both[1];
            if (narrow)
                store_words(row + token / 2,
                            low_halves(nearest_ints(both[0]), nearest_ints(both[1])));
        }
    }
    FOR_EACH_ROW totals[r] = sum_of_lanes(sums[r]);
}

/* A head's rows lie too far apart for the processor's own prefetcher. */
INLINE void prefetch_next_head(const PackedJob *job, const float *x, const float *y, int first,
                               int end) {
    for (ptrdiff_t row = 3 * first; row < 3 * end; row++)
        prefetch(x + row * job->width + job->head_dim, sizeof(float) * job->head_dim);
    for (ptrdiff_t row = first; row < end; row++)
        prefetch(y + row * job->width, sizeof(float) * job->head_dim);
}

INLINE void attend_head(bool narrow, const PackedJob *job, const float *x, PackedHead *h,
                        float *y) {
    const int rows = TILE_ROWS, run = VALUE_RUN >> narrow, lines = CEIL_DIV(h->tokens, 1 + narrow);
    pack_head(narrow, job, x, h);
    for (int first = 0; first < h->tokens; first += TILE_ROWS) {
        prefetch_next_head(job, x, y, first, MIN(first + TILE_ROWS, h->tokens));
        float totals[TILE_ROWS];
        weigh_keys(narrow, h, first, totals);
        for (int d = 0; d < h->dims; d += STRIP) {
            const word *strip = h->values + (d * h->padded_tokens >> narrow);
            floats outputs[TILE_ROWS][2] = {0};
            for (int line = 0; line < lines; line += run) {
                words sums[TILE_ROWS][2];
                multiply_strip(narrow, sums, strip + line * STRIP, MIN(run, lines - line),
                               h->weights + line, h->padded_tokens);
                FOR_EACH_SUM outputs[r][v] += as_floats(narrow, sums[r][v]);
            }
            FOR_EACH_SUM {
                if (first + r >= h->tokens) continue;
                int at = d + v * LANES;
                store_first(y + (ptrdiff_t)(first + r) * job->width + at, job->head_dim - at,
                            outputs[r][v] * (h->value_scale / totals[r]));
            }
        }
    }
}

static void attend_packed_task(const void *argument, int first, int end, int thread) {
    const PackedJob *job = argument;
    for (int item = first; item < end; item++) {
        const int32_t *start = job->starts + item / job->heads;
        PackedHead h = {start[1] - start[0], ROUND_UP(start[1] - start[0], STRIP),
                        ROUND_UP(job->head_dim, STRIP), job->scratch + thread * head_words(job)};
        size_t size = (size_t)h.padded_tokens * h.dims >> job->narrow;
        h.keys = h.queries + size + TILE_ROWS * h.dims;
        h.values = h.keys + size, h.weights = h.values + size;
        ptrdiff_t row = (ptrdiff_t)*start * job->width, column = item % job->heads * job->head_dim;
        const float *x = job->x + 3 * row + column;
        if (job->narrow) attend_head(true, job, x, &h, job->y + row + column);
        else attend_head(false, job, x, &h, job->y + row + column);
    }
}

/* Returns false if there is no memory. */
bool attend_packed(PackedJob *job) {
    if (!(job->scratch = pool_scratch(sizeof(word) * pool_threads() * head_words(job))))
        return false;
    pool_run(attend_packed_task, job, job->sequences * job->heads, job->heads);
    return true;
}

static void average_task(const void *argument, int first, int end, int thread) {
    const PackedJob *job = argument;
    for (ptrdiff_t sequence = first; sequence < end; sequence++) {
        const int32_t *start = job->starts + sequence;
        float *mean = job->y + sequence * job->width;
        memset(mean, 0, sizeof(float) * job->width);
        for (ptrdiff_t row = start[0]; row < start[1]; row++)
            for (int i = 0; i < job->width; i++) mean[i] += job->x[row * job->width + i];
        for (int i = 0; i < job->width; i++) mean[i] /= start[1] - start[0];
    }
}
