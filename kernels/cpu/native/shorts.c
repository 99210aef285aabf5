/* Quantizing to 16-bit integers, which AVX2 and VNNI multiply at up to twice the rate of floats.
 *
 * A row of activations has one scale, and so has a column of weights: the least that keeps each
 * value within 16 bits and the L2 norm under 2^15.5. By Cauchy-Schwarz their dot product
 * then fits in 32 bits, and it does not matter that it wraps around on the way. */

/* The error grows with the root of the inputs, and here it is about that of bfloat16. */
#define MAX_SHORT_INPUTS (1 << 15)
#define MAX_L2_NORM 46000 /* 2^15.5, less what rounding can add to MAX_SHORT_INPUTS values */
#define LEAST_MAX 1e-30f  /* so that a column of zeros has a scale to divide by */

typedef floats Block[BLOCK][PANEL_VECTORS];

#define ACROSS_THE_PANEL UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)

/* An `l2_norm` that is NaN gives NaN. */
INLINE floats least_scales(floats max, floats l2_norm) {
    return larger(max * (1.0f / INT16_MAX), l2_norm * (1.0f / MAX_L2_NORM));
}

static void read_block(const Matrix *m, ptrdiff_t panel, int first, Block weights) {
    widen_panel(m, panel, first, first + BLOCK, (word *)weights);
}

/* Values are divided by the maximum first, so that no square overflows or underflows. */
static void choose_column_scales(const Matrix *m, ptrdiff_t panel, floats scales[PANEL_VECTORS]) {
    Block weights;
    floats maxima[PANEL_VECTORS], squares[PANEL_VECTORS] = {0};
    ACROSS_THE_PANEL maxima[v] = splat(LEAST_MAX);
    for (int first = 0; first < m->padded_inputs; first += BLOCK) {
        read_block(m, panel, first, weights);
        for (int k = 0; k < BLOCK; k++)
            ACROSS_THE_PANEL maxima[v] = larger(maxima[v], magnitude(weights[k][v]));
    }
    for (int first = 0; first < m->padded_inputs; first += BLOCK) {
        read_block(m, panel, first, weights);
        for (int k = 0; k < BLOCK; k++) ACROSS_THE_PANEL {
            floats relative = weights[k][v] * (1 / maxima[v]);
            squares[v] += relative * relative;
        }
    }
    ACROSS_THE_PANEL {
        floats l2_norms = {0};
        for (int lane = 0; lane < LANES; lane++) l2_norms[lane] = sqrtf(squares[v][lane]);
        scales[v] = maxima[v] * least_scales(splat(1), l2_norms);
    }
}

/* Rounds a freshly packed panel (counted over all experts) in place, and sets its scales. */
void shorten_panel(Matrix *m, ptrdiff_t panel) {
    Block weights;
    floats scales[PANEL_VECTORS];
    choose_column_scales(m, panel, scales);
    ACROSS_THE_PANEL store(m->scales + panel * PANEL + v * LANES, scales[v]);

    word *line = m->codes + panel * panel_words(m);
    for (int first = 0; first < m->padded_inputs; first += BLOCK) {
        read_block(m, panel, first, weights);
        for (int k = 0; k < BLOCK; k += 2, line += PANEL) ACROSS_THE_PANEL {
            words even = nearest_ints(weights[k][v] * (1 / scales[v]));
            words odd = nearest_ints(weights[k + 1][v] * (1 / scales[v]));
            store_words(line + v * LANES, (even & 0xffff) | odd << 16);
        }
    }
}

/* Rounds a row with a moderate `l2_norm` into its own first half. Returns the scale. */
float round_to_shorts(float *x, int count, float l2_norm) {
    float scale = least_scales(splat(largest_magnitude(x, count)), splat(l2_norm))[0];
    for (int i = 0; i < count; i += 2 * LANES) {
        words first = nearest_ints(load(x + i) * (1 / scale));
        words second = nearest_ints(load(x + i + LANES) * (1 / scale));
        store_words((word *)x + i / 2, low_halves(first, second));
    }
    return scale;
}
