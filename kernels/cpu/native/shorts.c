#include "shorts.h"

#define LONGEST 46000     /* 2^15.5, less what rounding can add to MAX_SHORT_INPUTS values */
#define LEAST_PEAK 1e-30f /* so that a column of zeros has a step to divide by */

typedef floats Bundle[BUNDLE][PANEL_VECTORS];

#define ACROSS_THE_PANEL UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)

/* A `length` that is NaN gives NaN. */
INLINE floats finest_steps(floats peak, floats length) {
    return larger(peak * (1.0f / INT16_MAX), length * (1.0f / LONGEST));
}

static void read_bundle(const Matrix *m, ptrdiff_t panel, int first, Bundle weights) {
    widen_panel(m, panel, first, first + BUNDLE, (word *)weights);
}

/* Lengths are summed in units of the peak, so that no square overflows or vanishes. */
static void choose_column_steps(const Matrix *m, ptrdiff_t panel, floats steps[PANEL_VECTORS]) {
    Bundle weights;
    floats peaks[PANEL_VECTORS], squares[PANEL_VECTORS] = {0};
    ACROSS_THE_PANEL peaks[v] = splat(LEAST_PEAK);
    for (int first = 0; first < m->padded_inputs; first += BUNDLE) {
        read_bundle(m, panel, first, weights);
        for (int k = 0; k < BUNDLE; k++)
            ACROSS_THE_PANEL peaks[v] = larger(peaks[v], magnitude(weights[k][v]));
    }
    for (int first = 0; first < m->padded_inputs; first += BUNDLE) {
        read_bundle(m, panel, first, weights);
        for (int k = 0; k < BUNDLE; k++) ACROSS_THE_PANEL {
            floats share = weights[k][v] * (1 / peaks[v]);
            squares[v] += share * share;
        }
    }
    ACROSS_THE_PANEL {
        floats in_peaks = {0};
        for (int lane = 0; lane < LANES; lane++) in_peaks[lane] = sqrtf(squares[v][lane]);
        steps[v] = peaks[v] * finest_steps(splat(1), in_peaks);
    }
}

void shorten_panel(Matrix *m, ptrdiff_t panel) {
    Bundle weights;
    floats steps[PANEL_VECTORS];
    choose_column_steps(m, panel, steps);
    ACROSS_THE_PANEL store(m->scales + panel * PANEL + v * LANES, steps[v]);

    word *line = m->codes + panel * panel_words(m);
    for (int first = 0; first < m->padded_inputs; first += BUNDLE) {
        read_bundle(m, panel, first, weights);
        for (int k = 0; k < BUNDLE; k += 2, line += PANEL) ACROSS_THE_PANEL {
            words even = nearest_ints(weights[k][v] * (1 / steps[v]));
            words odd = nearest_ints(weights[k + 1][v] * (1 / steps[v]));
            store_words(line + v * LANES, (even & 0xffff) | odd << 16);
        }
    }
}

float round_to_shorts(float *x, int count, float length) {
    float step = finest_steps(splat(largest_magnitude(x, count)), splat(length))[0];
    for (int i = 0; i < count; i += 2 * LANES) {
        words first = nearest_ints(load(x + i) * (1 / step));
        words second = nearest_ints(load(x + i + LANES) * (1 / step));
        store_words((word *)x + i / 2, low_halves(first, second));
    }
    return step;
}
