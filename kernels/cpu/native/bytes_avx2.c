/* Rounding activations to bytes for AVX2, which adds byte products fastest in 16 bits. A run's sum
 * fits there if two things hold:
 *
 * - Two activations that meet in one instruction add up to 128 at most, so it does not saturate.
 * - The run's length times that of the weights is under 2^15. By Cauchy-Schwarz the sum is too,
 *   and then it does not matter that it wraps around on the way.
 *
 * Each run gets the finest step that allows. Its multiple of the row's unit is the 16-bit factor
 * that widens its sum. A row's multiples add up to under 2^16, so its total fits in 32 bits. */
#include "activations.h"

#if ISA_AVX2

/* A bundle is four vectors, one for each byte of its words, and a run is two of them. */
typedef __m256 eight;

/* A value for each run of a sweep: of its low four lanes and of its high four, if it is split. */
typedef struct {
    eight low, high;
} ByRun;

INLINE eight absolute(eight x) { return _mm256_andnot_ps(_mm256_set1_ps(-0.0f), x); }

INLINE eight combine(bool sum, eight a, eight b) {
    if (sum) return a + b;
    return _mm256_max_ps(a, b);
}

/* Lane i gets the sum, or the largest, of the lanes of x[i]. */
INLINE ByRun reduce_each(bool sum, bool split, const eight x[8]) {
    eight twos[4], fours[2];
    UNROLLED for (int i = 0; i < 4; i++) {
        eight a = x[2 * i], b = x[2 * i + 1];
        twos[i] = combine(sum, _mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
    }
    UNROLLED for (int i = 0; i < 2; i++) {
        eight a = twos[2 * i], b = twos[2 * i + 1];
        fours[i] = combine(sum, _mm256_shuffle_ps(a, b, 0x44), _mm256_shuffle_ps(a, b, 0xee));
    }
    eight low = _mm256_permute2f128_ps(fours[0], fours[1], 0x20);
    eight high = _mm256_permute2f128_ps(fours[0], fours[1], 0x31);
    if (!split) low = high = combine(sum, low, high);
    return (ByRun){low, high};
}

/* A row's runs are rounded in steps that are multiples of its unit. */
typedef struct {
    float unit;
    float length_limit; /* of a rounded run */
} Grid;

/* For each bundle of a sweep, a header word of its first span and, if it is split, its second. */
typedef word Headers[2][4];

static Grid choose_grid(const Matrix *m, const float *x, float row_length) {
    float rounding = 2.01f; /* adds up to sqrt(RUN) / 2 to a length */
    float limit = INT16_MAX / sqrtf(m->longest_runs[splits_runs(m)]) - rounding;
    float runs = 2.0f * swept_inputs(m) / m->span;
    floats even = {0}, odd = {0};
    for (int k = 0; k < m->padded_inputs; k += 2 * LANES)
        even += magnitude(load(x + k)), odd += magnitude(load(x + k + LANES));
    /* Two bounds on the sum of the runs' lengths. The second is tight if a few inputs are huge. */
    float lengths = fminf(sqrtf(runs) * row_length, sum_of_lanes(even + odd));
    lengths = fmaxf(lengths, 2 * row_length); /* so that no multiple reaches 2^15 */
    float step_per_length = MAX(sqrtf(2) / 127, 1 / limit);
    return (Grid){step_per_length * lengths / (65000 - runs), limit};
}

INLINE void store_shorts(word to[4], eight values) {
    __m256i whole = _mm256_and_si256(_mm256_cvtps_epi32(values), _mm256_set1_epi32(0xffff));
    __m128i low = _mm256_castsi256_si128(whole), high = _mm256_extracti128_si256(whole, 1);
    _mm_storeu_si128((__m128i *)to, _mm_packus_epi32(low, high));
}

INLINE eight step_for(Grid grid, eight peak, eight squares, word factors[4]) {
    eight by_peak = peak * (1.00001f / (127 * grid.unit));
    eight by_length = _mm256_sqrt_ps(squares) * (1.00001f / (grid.length_limit * grid.unit));
    eight multiples = _mm256_floor_ps(_mm256_max_ps(by_peak, by_length)) + 1;
    store_shorts(factors, multiples);
    return multiples * grid.unit;
}

INLINE ByRun choose_steps(const eight x[16], Grid grid, int span, Headers factors) {
    eight peaks[8], squares[8];
    UNROLLED for (int run = 0; run < 8; run++) {
        eight a = x[2 * run], b = x[2 * run + 1];
        peaks[run] = _mm256_max_ps(absolute(a + b), _mm256_max_ps(absolute(a), absolute(b)));
        squares[run] = _mm256_fmadd_ps(a, a, b * b);
    }
    bool split = span < BUNDLE;
    ByRun peak = reduce_each(false, split, peaks), square = reduce_each(true, split, squares);
    return (ByRun){step_for(grid, peak.low, square.low, factors[0]),
                   step_for(grid, peak.high, square.high, factors[1])};
}

INLINE void starting_sums(ByRun run_sums, Headers starts) {
    store_shorts(starts[0], run_sums.low * -BYTE_ZERO);
    store_shorts(starts[1], run_sums.high * -BYTE_ZERO);
}

/* Rounds a sweep into the words of its four bundles. Returns the sum of each run. */
INLINE ByRun round_sweep(const eight x[16], ByRun steps, bool split, word codes[32]) {
    const __m256i lanes_to_bytes = _mm256_setr_epi8( /* after two packs: a 4 x 4 transposition */
        0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15,
        0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    eight low = 1 / steps.low, high = 1 / steps.high, sums[8];
    __m256i shorts[8];
    UNROLLED for (int run = 0; run < 8; run++) {
        eight inverse = _mm256_set1_ps(low[run]);
        if (split) inverse = _mm256_blend_ps(inverse, _mm256_set1_ps(high[run]), 0xf0);
        __m256i a = _mm256_cvtps_epi32(x[2 * run] * inverse);
        __m256i b = _mm256_cvtps_epi32(x[2 * run + 1] * inverse);
        sums[run] = _mm256_cvtepi32_ps(_mm256_add_epi32(a, b));
        shorts[run] = _mm256_packs_epi32(a, b);
    }
    UNROLLED for (int bundle = 0; bundle < 4; bundle++) {
        __m256i bytes = _mm256_packs_epi16(shorts[2 * bundle], shorts[2 * bundle + 1]);
        _mm256_storeu_si256((__m256i *)codes + bundle, _mm256_shuffle_epi8(bytes, lanes_to_bytes));
    }
    return reduce_each(true, split, sums);
}

INLINE void round_sweeps(int span, int inputs, Grid grid, const float *x, word *tile, int row) {
    for (; inputs > 0; inputs -= SWEEP, x += SWEEP) {
        const eight *sweep = (const eight *)x;
        Headers starts, factors;
        word codes[32];
        ByRun steps = choose_steps(sweep, grid, span, factors);
        starting_sums(round_sweep(sweep, steps, span < BUNDLE, codes), starts);
        for (int line = 0; line < MIN(inputs, SWEEP) / 4; line += span / 4) {
            int half = line / 4 % 2, bundle = line / 8;
            tile = put_header(tile, row, starts[half][bundle], factors[half][bundle]);
            tile = put_step(tile, row, span, codes + line);
        }
    }
}

float round_to_bytes(const Matrix *m, const float *x, float length, word *tile, int row) {
    Grid grid = choose_grid(m, x, length);
    if (m->span == BUNDLE) round_sweeps(BUNDLE, m->padded_inputs, grid, x, tile, row);
    else round_sweeps(OTHER_SPAN, m->padded_inputs, grid, x, tile, row);
    return grid.unit;
}

#endif
