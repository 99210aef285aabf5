/* y = W · norm(x) + bias, for one matrix or for each pair's expert.
 *
 * Rows are sorted by expert and packed into tiles. Then each thread takes panels, and multiplies a
 * band of tiles by one chunk of the panel's inputs at a time, while that chunk is in the L1 cache.
 *
 * Each output is one lane's sum over the inputs in order, whatever the tile, band or thread. */

#define BAND_TILES 32
#define OWN_BAND_ROWS 48 /* from here on, a band repays its own read of all the weights */
#define FEW_TILES 8      /* up to here, widening bfloats in a separate pass does not pay */

typedef struct {
    const Matrix *matrix;
    Norm norm;
    Rotation rotation;
    const float *x;         /* [pairs / pairs_per_input][inputs] */
    float *y;               /* [pairs][result_width]; may be x */
    const int32_t *experts; /* [pairs]; NULL for a single matrix */
    int pairs, pairs_per_input;
    bool adds; /* y += scale * result */
    float scale;
} Product;

/* A block of rows that one expert multiplies. They fill tiles from `first_tile` on. */
typedef struct {
    int expert, first_tile, rows;
} Band;

typedef struct {
    const Product *product;
    Band *bands;
    int band_count, tiles;
    int32_t *pairs;    /* [tiles][TILE_ROWS] the pair in each row of a tile, or -1 */
    RowUnits *units;   /* likewise */
    word *packed;      /* [tiles][tile_words] */
    ptrdiff_t tile_words;
    float *scratch; /* [threads][scratch_floats] */
} Plan;

/* What a panel's results need: their scales, biases and destination. */
typedef struct {
    float *y; /* of pair 0 */
    ptrdiff_t stride;
    int width; /* at most; the last panel may be narrower */
    const float *scales, *biases; /* no scales, if the totals hold them already */
} Epilogue;

static Epilogue new_epilogue(const Product *product, int expert, int panel) {
    const Matrix *m = product->matrix;
    int first = panel * (PANEL >> m->gated);
    ptrdiff_t column = ((ptrdiff_t)expert * m->panels + panel) * PANEL;
    prefetch(m->bias + column, sizeof(float) * PANEL);
    return (Epilogue){product->y + first, result_width(m), result_width(m) - first,
                      scales_last(m) ? m->scales + column : NULL, m->bias + column};
}

INLINE void finish_rows(bool gated, int width, const Plan *plan, const Epilogue *out, int tile,
                        int rows, Totals totals) {
    const bool integers = totals_are_integers(plan->product->matrix), adds = plan->product->adds;
    const bool has_gelu = plan->product->matrix->gelu;
    const float scale = plan->product->scale;
    const RowUnits *units = plan->units + tile * TILE_ROWS;
    const int32_t *pairs = plan->pairs + tile * TILE_ROWS;
    const Activation activation = plan->product->matrix->activation;
    floats scales[PANEL_VECTORS], biases[PANEL_VECTORS];
    UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
        scales[v] = out->scales ? load(out->scales + v * LANES) : splat(1);
        biases[v] = load(out->biases + v * LANES);
    }
    for (int r = 0; r < rows; r++) {
        floats y[PANEL_VECTORS];
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
            y[v] = (floats)totals[r][v];
            if (integers) y[v] = to_floats(totals[r][v] + (uint32_t)units[r].offset);
            y[v] = multiply_add(y[v] * scales[v], splat(units[r].scale), biases[v]);
        }
        if (!gated && has_gelu) UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) y[v] = gelu(y[v]);
        float *to = out->y + pairs[r] * out->stride;
        UNROLLED for (int v = 0; v < PANEL_VECTORS >> gated; v++, to += LANES) {
            if (gated) y[v] = gate(&activation, y[v], y[v + PANEL_VECTORS / 2]);
            if (adds) y[v] = load_first(to, width - v * LANES, 0) + y[v] * scale;
            store_first(to, width - v * LANES, y[v]);
        }
    }
}

INLINE void finish_tile(const Plan *plan, const Epilogue *out, int tile, int rows, Totals totals) {
    bool gated = plan->product->matrix->gated;
    bool whole = out->width >= PANEL;
    if (gated && whole) finish_rows(true, PANEL, plan, out, tile, rows, totals);
    else if (whole) finish_rows(false, PANEL, plan, out, tile, rows, totals);
    else if (gated) finish_rows(true, out->width, plan, out, tile, rows, totals);
    else finish_rows(false, out->width, plan, out, tile, rows, totals);
}

static void open_chunk(const Matrix *m, ptrdiff_t panel, int first, int end, int tiles,
                       word *scratch, float *fp4_scales, Chunk *chunk) {
    chunk->is_first = first == 0;
    chunk->holds_bfloats =
        m->storage == BFLOAT16 && m->arithmetic == FLOAT_PRODUCTS && tiles <= FEW_TILES;
    chunk->weights = chunk->holds_bfloats ? codes_at(m, panel, first)
                                          : open_panel(m, panel, first, end, scratch);
    chunk->lines = (end - first) / inputs_per_word(m->arithmetic) >> chunk->holds_bfloats;
    if (m->arithmetic != BYTE_PRODUCTS || scales_last(m)) return;
    const float *scales = fp4_scales;
    if (m->storage == FP4) widen_fp4_scales(m, panel, first, end, fp4_scales);
    else scales = m->scales + (panel * m->groups + first / m->group_size) * PANEL;
    for (int act_group = 0, used = first % m->group_size; first < end; first += m->act_group) {
        chunk->scales[act_group++] = scales;
        if ((used += m->act_group) == m->group_size) scales += PANEL, used = 0;
    }
}

static void multiply_band(const Plan *plan, const Band *band, int panel) {
    const Matrix *m = plan->product->matrix;
    ALIGNED Totals totals[BAND_TILES];
    ALIGNED word scratch[CHUNK_LINES * PANEL];
    ALIGNED float fp4_scales[CHUNK_LINES / 4 * PANEL];
    ptrdiff_t index = (ptrdiff_t)band->expert * m->panels + panel, groups = m->groups * PANEL;
    int tiles = CEIL_DIV(band->rows, TILE_ROWS);
    int chunk_inputs = CHUNK_LINES * inputs_per_word(m->arithmetic);
    Epilogue out = new_epilogue(plan->product, band->expert, panel);
    if (m->storage == FP4) {
        prefetch(m->fp4_scales + (index + 1) * groups, sizeof(uint16_t) * groups);
    } else {
        prefetch(m->scales + (index + 1) * groups, sizeof(float) * groups);
        prefetch(m->zeros + (index + 1) * groups, groups);
    }

    for (int first = 0, end; first < m->padded_inputs; first = end) {
        end = MIN(first + chunk_inputs, m->padded_inputs);
        bool last = end == m->padded_inputs;
        Chunk chunk;
        open_chunk(m, index, first, end, tiles, scratch, fp4_scales, &chunk);
        chunk.activations = plan->packed + band->first_tile * plan->tile_words +
                            activation_words(m, first) * TILE_ROWS;

        /* Prefetch the next chunk at an even pace: a processor drops requests in a burst. */
        chunk.ahead = (const char *)codes_at(m, index, first + chunk_inputs);
        int bytes = sizeof(word) * (codes_at(m, index, end) - codes_at(m, index, first));
        chunk.ahead_stride = CEIL_DIV(bytes, count_prefetches(m, &chunk, band->rows));

        for (int t = 0; t < tiles; t++, chunk.activations += plan->tile_words) {
            int tile = band->first_tile + t, rows = MIN(band->rows - t * TILE_ROWS, TILE_ROWS);
            for (int r = 0; last && r < rows; r++)
                prefetch(out.y + plan->pairs[tile * TILE_ROWS + r] * out.stride,
                         sizeof(float) * PANEL >> m->gated);
            add_chunk(m, rows, &chunk, totals[t]);
            if (last) finish_tile(plan, &out, tile, rows, totals[t]);
        }
    }
}

static void multiply_task(const void *argument, int first, int end, int thread) {
    const Plan *plan = argument;
    int panels = plan->product->matrix->panels;
    for (int item = first; item < end; item++)
        multiply_band(plan, &plan->bands[item / panels], item % panels);
}

static int expert_of(const Product *product, int pair) {
    return product->experts ? product->experts[pair] : 0;
}

static const float *input_of(const Product *product, int pair) {
    return product->x + (ptrdiff_t)(pair / product->pairs_per_input) * product->matrix->inputs;
}

static void pack_tiles(const void *argument, int first, int end, int thread) {
    const Plan *plan = argument;
    const Product *product = plan->product;
    const Matrix *m = product->matrix;
    for (int row = first * TILE_ROWS; row < end * TILE_ROWS; row++) {
        int pair = plan->pairs[row];
        if (pair < 0) continue;
        if (row + 1 < end * TILE_ROWS && plan->pairs[row + 1] >= 0)
            prefetch(input_of(product, plan->pairs[row + 1]), sizeof(float) * MIN(m->inputs, 1024));
        plan->units[row] = pack_activations(
            m, expert_of(product, pair), product->norm, product->rotation, input_of(product, pair),
            plan->packed + row / TILE_ROWS * plan->tile_words, row % TILE_ROWS,
            plan->scratch + thread * scratch_floats(m));
    }
}

/* A thread with a band of its own multiplies rows that it packed, and packs rows that it wrote,
 * so little passes between caches. But every band reads all the weights. */
static int count_bands(const Matrix *m, int rows) {
    int fewest = CEIL_DIV(rows, BAND_TILES * TILE_ROWS);
    if (m->experts > 1) return fewest;
    return MAX(fewest, MIN(ROUND_UP(fewest, pool_threads()), rows / OWN_BAND_ROWS));
}

/* Gives each expert whole tiles, in bands of even size, and each pair a row. */
static void arrange(Plan *plan, int32_t *next_row) {
    const Product *product = plan->product;
    int experts = product->matrix->experts;
    memset(next_row, 0, sizeof(int32_t) * experts);
    for (int pair = 0; pair < product->pairs; pair++) next_row[expert_of(product, pair)]++;
    for (int expert = 0; expert < experts; expert++) {
        int rows = next_row[expert];
        next_row[expert] = plan->tiles * TILE_ROWS;
        for (int bands = count_bands(product->matrix, rows); bands; bands--) {
            int tiles = CEIL_DIV(rows, bands * TILE_ROWS);
            Band band = {expert, plan->tiles, MIN(rows, tiles * TILE_ROWS)};
            plan->bands[plan->band_count++] = band;
            plan->tiles += tiles;
            rows -= band.rows;
        }
    }
    memset(plan->pairs, -1, sizeof(int32_t) * plan->tiles * TILE_ROWS);
    for (int pair = 0; pair < product->pairs; pair++)
        plan->pairs[next_row[expert_of(product, pair)]++] = pair;
}

/* Returns false if there is no memory. */
bool multiply(const Product *product) {
    const Matrix *m = product->matrix;
    Plan plan = {product, .tile_words = activation_words(m, m->padded_inputs) * TILE_ROWS};
    size_t tiles = product->pairs / TILE_ROWS + m->experts; /* at most; and no more bands */
    size_t scratch = pool_threads() * scratch_floats(m), rows = tiles * TILE_ROWS;
    size_t all_words = scratch + tiles * plan.tile_words + 3 * rows + m->experts;
    if (!(plan.scratch = pool_scratch(sizeof(word) * all_words + sizeof(Band) * tiles)))
        return false;
    plan.packed = (word *)(plan.scratch + scratch);
    plan.units = (RowUnits *)(plan.packed + tiles * plan.tile_words);
    plan.pairs = (int32_t *)(plan.units + rows);
    plan.bands = (Band *)(plan.pairs + rows);

    arrange(&plan, (int32_t *)(plan.bands + tiles));
    pool_run(pack_tiles, &plan, plan.tiles, plan.tiles);
    pool_run(multiply_task, &plan, plan.band_count * m->panels, INT32_MAX);
    return true;
}
