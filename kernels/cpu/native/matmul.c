/* Rows are sorted by expert and packed into tiles. Then each thread takes panels, and passes a band
 * of tiles over a piece of the panel while that lies in the first-level cache.
 *
 * Each output is one lane's sum over the inputs in order, whatever the tile, band or thread. */
#include "matmul.h"

#include "activations.h"
#include "pool.h"

#define BAND_TILES 32
#define PIECE_LINES (16384 / (PANEL * (int)sizeof(word)))

/* Rows that one expert multiplies. They fill tiles from `first_tile` on. */
typedef struct {
    int expert, first_tile, rows;
} Band;

typedef struct {
    const Product *product;
    Band *bands;
    int band_count, tiles;
    int32_t *pairs; /* [tiles][TILE_ROWS] the pair in each row of a tile, or -1 */
    float *factors; /* likewise, for its results */
    word *packed;   /* [tiles][tile_words] */
    ptrdiff_t tile_words;
    float *rooms; /* [threads][activation_room] */
} Plan;

typedef float Totals[TILE_ROWS][PANEL];

/* A tile's share of a piece: `lines` of weights, and the activations that go with them. */
typedef struct {
    const word *weights, *activations;
    int lines;
    const float *scales[PIECE_LINES / (BUNDLE / 4)]; /* BYTE_PRODUCTS: each span's */
} Piece;

#define FOR_EACH_SUM(rows)                                                                         \
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)

INLINE words dot(Arithmetic arithmetic, words sum, words weights, words activations) {
#ifdef INTRINSIC
    if (arithmetic == BYTE_PRODUCTS) return dot_bytes(sum, weights, activations);
#endif
#if ISA_BF16
    if (arithmetic == BFLOAT_PRODUCTS) return dot_bfloats(sum, weights, activations);
#endif
    return dot_floats(sum, weights, activations);
}

INLINE void add_line(int rows, Arithmetic arithmetic, words sums[][PANEL_VECTORS],
                     const word *weights, const word *activations) {
    words line[PANEL_VECTORS];
    UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
        line[v] = load_words(weights + v * LANES);
        KEEP_IN_REGISTER(line[v]);
    }
    FOR_EACH_SUM(rows) sums[r][v] = dot(arithmetic, sums[r][v], line[v], splat_word(activations[r]));
}

INLINE void float_tile(int rows, Arithmetic arithmetic, const Piece *piece, Totals totals) {
    const word *weights = piece->weights, *end = weights + piece->lines * PANEL;
    const word *activations = piece->activations;
    words sums[TILE_ROWS][PANEL_VECTORS];
    FOR_EACH_SUM(rows) sums[r][v] = (words)load(&totals[r][v * LANES]);
    _Pragma("GCC unroll 4") for (; weights < end; weights += PANEL, activations += TILE_ROWS)
        add_line(rows, arithmetic, sums, weights, activations);
    FOR_EACH_SUM(rows) store(&totals[r][v * LANES], (floats)sums[r][v]);
}

/* A span's integer sums as floats, in the units of their row. */
INLINE floats span_value(words sums, uint32_t factor) {
#if ISA_AVX2
    return to_floats(multiply_shorts(sums, splat_word(factor)));
#else
    return to_floats(sums) * (floats)splat_word(factor);
#endif
}

INLINE void byte_tile(int rows, int span_lines, const Piece *piece, Totals totals) {
    const word *weights = piece->weights, *end = weights + piece->lines * PANEL;
    const word *activations = piece->activations;
    for (const float *const *scales = piece->scales; weights < end; scales++) {
        const word *starts = activations, *factors = activations + TILE_ROWS;
        activations += SPAN_HEADER_WORDS * TILE_ROWS;
        words sums[TILE_ROWS][PANEL_VECTORS];
        FOR_EACH_SUM(rows) sums[r][v] = splat_word(starts[r]);
        UNROLLED for (int j = 0; j < BUNDLE / 4; j++, weights += PANEL, activations += TILE_ROWS)
            add_line(rows, BYTE_PRODUCTS, sums, weights, activations);
        for (int j = BUNDLE / 4; j < span_lines; j++, weights += PANEL, activations += TILE_ROWS)
            add_line(rows, BYTE_PRODUCTS, sums, weights, activations);
        floats scale[PANEL_VECTORS];
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) scale[v] = load(*scales + v * LANES);
        FOR_EACH_SUM(rows) {
            float *total = &totals[r][v * LANES];
            store(total, multiply_add(span_value(sums[r][v], factors[r]), scale[v], load(total)));
        }
    }
}

static __attribute__((noinline)) void add_piece(const Matrix *m, int rows, const Piece *piece,
                                                Totals totals) {
    if (LANES > 4 && m->arithmetic == BYTE_PRODUCTS) {
        int span_lines = (LANES == 16 ? m->scale_span : BUNDLE) / 4;
        WITH_CONSTANT_ROWS(byte_tile, rows, span_lines, piece, totals)
    } else if (LANES == 16 && m->arithmetic == BFLOAT_PRODUCTS) {
        WITH_CONSTANT_ROWS(float_tile, rows, BFLOAT_PRODUCTS, piece, totals)
    } else {
        WITH_CONSTANT_ROWS(float_tile, rows, FLOAT_PRODUCTS, piece, totals)
    }
}

/* Where a panel's results go, for a row of a tile. */
INLINE float *results_of(const Plan *plan, int row, int panel) {
    const Matrix *m = plan->product->matrix;
    return plan->product->y + (ptrdiff_t)plan->pairs[row] * result_width(m) +
           panel * (PANEL >> m->gated);
}

static void finish_tile(const Plan *plan, int tile, int rows, int panel, Totals totals) {
    const Product *product = plan->product;
    const Matrix *m = product->matrix;
    int vectors = PANEL_VECTORS >> m->gated, width = result_width(m) - panel * vectors * LANES;
    for (int r = 0; r < rows; r++) {
        floats factor = splat(plan->factors[tile * TILE_ROWS + r]), y[PANEL_VECTORS];
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) y[v] = multiply_add(
            load(&totals[r][v * LANES]), factor, load(m->bias + panel * PANEL + v * LANES));
        float *to = results_of(plan, tile * TILE_ROWS + r, panel);
        for (int v = 0, left = width; v < vectors; v++, to += LANES, left -= LANES) {
            floats result = y[v];
            if (m->gated) result = gate(result, y[v + PANEL_VECTORS / 2]);
            if (product->adds) result = load_first(to, left, 0) + result * product->scale;
            store_first(to, left, result);
        }
    }
}

static void open_piece(const Matrix *m, ptrdiff_t panel, int first, int end, word *room,
                       Piece *piece) {
    piece->weights = open_panel(m, panel, first, end, room);
    piece->lines = (end - first) / inputs_per_word(m->arithmetic);
    if (m->arithmetic != BYTE_PRODUCTS) return;
    const float *scales = m->scales + (panel * m->groups + first / m->group_size) * PANEL;
    for (int span = 0, used = first % m->group_size; first < end; first += m->scale_span) {
        piece->scales[span++] = scales;
        if ((used += m->scale_span) == m->group_size) scales += PANEL, used = 0;
    }
}

/* Memory that the next piece will need. Each tile asks for a part, so that none waits for it. */
typedef struct {
    const char *next;
    int lines_per_tile;
} Lookahead;

INLINE Lookahead look_ahead(const void *from, ptrdiff_t bytes, int tiles) {
    return (Lookahead){from, CEIL_DIV((int)CEIL_DIV(bytes, CACHE_LINE), tiles)};
}

INLINE void fetch_part(Lookahead *ahead) {
    for (int i = 0; i < ahead->lines_per_tile; i++, ahead->next += CACHE_LINE)
        __builtin_prefetch(ahead->next, 0, 2);
}

static void multiply_band(const Plan *plan, const Band *band, int panel) {
    const Matrix *m = plan->product->matrix;
    ALIGNED Totals totals[BAND_TILES];
    ALIGNED word room[PIECE_LINES * PANEL];
    ptrdiff_t place = (ptrdiff_t)band->expert * m->panels + panel;
    int tiles = CEIL_DIV(band->rows, TILE_ROWS), bits = bits_of(m->storage);
    int piece_inputs = PIECE_LINES * inputs_per_word(m->arithmetic);

    for (int first = 0, end; first < m->padded_inputs; first = end) {
        end = MIN(first + piece_inputs, m->padded_inputs);
        bool last = end == m->padded_inputs;
        Piece piece;
        open_piece(m, place, first, end, room, &piece);
        piece.activations = plan->packed + band->first_tile * plan->tile_words +
                            activation_words(m, first) * TILE_ROWS;

        int next_inputs = MIN(piece_inputs, m->padded_inputs - (last ? 0 : end));
        const word *next_codes = m->codes + place * panel_words(m) + end / BUNDLE * bits * PANEL;
        Lookahead codes = look_ahead(next_codes, next_inputs * bits / 8 * PANEL, tiles);
        ptrdiff_t next_group = (place + 1) * m->groups * PANEL, groups = last * m->groups * PANEL;
        Lookahead scales = look_ahead(m->scales + next_group, groups * sizeof(float), tiles);
        Lookahead zeros = look_ahead(m->zeros + next_group, groups, tiles);

        for (int t = 0; t < tiles; t++, piece.activations += plan->tile_words) {
            int tile = band->first_tile + t, rows = MIN(band->rows - t * TILE_ROWS, TILE_ROWS);
            fetch_part(&codes), fetch_part(&scales), fetch_part(&zeros);
            for (int r = 0; last && r < rows; r++)
                __builtin_prefetch(results_of(plan, tile * TILE_ROWS + r, panel), 1);
            if (!first) FOR_EACH_SUM(TILE_ROWS) store(&totals[t][r][v * LANES], splat(0));
            add_piece(m, rows, &piece, totals[t]);
            if (last) finish_tile(plan, tile, rows, panel, totals[t]);
        }
    }
}

static void multiply_task(const void *argument, int first, int end, int thread) {
    const Plan *plan = argument;
    int panels = plan->product->matrix->panels;
    for (int item = first; item < end; item++)
        multiply_band(plan, &plan->bands[item / panels], item % panels);
}

static void pack_task(const void *argument, int first, int end, int thread) {
    const Plan *plan = argument;
    const Product *product = plan->product;
    const Matrix *m = product->matrix;
    for (int row = first * TILE_ROWS; row < end * TILE_ROWS; row++) {
        ptrdiff_t pair = plan->pairs[row];
        if (pair < 0) continue;
        plan->factors[row] = pack_activations(
            m, product->experts ? product->experts[pair] : 0, product->norm,
            product->x + pair / product->pairs_per_input * m->inputs,
            plan->packed + row / TILE_ROWS * plan->tile_words + row % TILE_ROWS,
            plan->rooms + thread * activation_room(m));
    }
}

/* Gives each expert whole tiles, in bands of even size, and each pair a row. */
static void arrange(Plan *plan, int32_t *next_row) {
    const Product *product = plan->product;
    int experts = product->matrix->experts;
    memset(next_row, 0, sizeof(int32_t) * experts);
    for (int pair = 0; pair < product->pairs; pair++)
        next_row[product->experts ? product->experts[pair] : 0]++;
    for (int expert = 0; expert < experts; expert++) {
        int rows = next_row[expert];
        next_row[expert] = plan->tiles * TILE_ROWS;
        for (int bands = CEIL_DIV(rows, BAND_TILES * TILE_ROWS); bands; bands--) {
            int tiles = CEIL_DIV(rows, bands * TILE_ROWS);
            Band band = {expert, plan->tiles, MIN(rows, tiles * TILE_ROWS)};
            plan->bands[plan->band_count++] = band;
            plan->tiles += tiles;
            rows -= band.rows;
        }
    }
    memset(plan->pairs, -1, sizeof(int32_t) * plan->tiles * TILE_ROWS);
    for (int pair = 0; pair < product->pairs; pair++)
        plan->pairs[next_row[product->experts ? product->experts[pair] : 0]++] = pair;
}

bool multiply(const Product *product) {
    const Matrix *m = product->matrix;
    Plan plan = {product, .tile_words = activation_words(m, m->padded_inputs) * TILE_ROWS};
    size_t tiles = product->pairs / TILE_ROWS + m->experts; /* at most; and no more bands */
    size_t rooms = pool_threads() * activation_room(m), rows = tiles * TILE_ROWS;
    size_t all_words = rooms + tiles * plan.tile_words + 2 * rows + m->experts;
    if (!(plan.rooms = pool_scratch(sizeof(word) * all_words + sizeof(Band) * tiles))) return false;
    plan.packed = (word *)(plan.rooms + rooms);
    plan.factors = (float *)(plan.packed + tiles * plan.tile_words);
    plan.pairs = (int32_t *)(plan.factors + rows);
    plan.bands = (Band *)(plan.pairs + rows);

    arrange(&plan, (int32_t *)(plan.bands + tiles));
    pool_run(pack_task, &plan, plan.tiles, plan.tiles);
    pool_run(multiply_task, &plan, plan.band_count * m->panels, INT32_MAX);
    return true;
}
