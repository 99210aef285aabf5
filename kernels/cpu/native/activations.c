#include "activations.h"

#define RUN (BUNDLE / 2) /* inputs that share a step */
#define SWEEP (8 * RUN)  /* inputs whose eight steps are worked out in one vector */

static size_t swept_inputs(const Matrix *matrix) { return ROUND_UP(matrix->padded_inputs, SWEEP); }

size_t activation_room(const Matrix *matrix) { return 2 * swept_inputs(matrix); }

#ifdef INTRINSIC

/* Eight lanes on every instruction set: a bundle is four such vectors, one for each byte. */
typedef __m256 eight;

INLINE eight absolute(eight x) { return _mm256_andnot_ps(_mm256_set1_ps(-0.0f), x); }

INLINE eight combine(bool sum, eight a, eight b) {
    if (sum) return a + b;
    return _mm256_max_ps(a, b);
}

/* Lane i gets the sum, or the largest, of the lanes of x[i]. */
INLINE eight reduce_each(bool sum, const eight x[8]) {
    eight twos[4], fours[2];
    UNROLLED for (int i = 0; i < 4; i++) twos[i] = combine(
        sum, _mm256_unpacklo_ps(x[2 * i], x[2 * i + 1]), _mm256_unpackhi_ps(x[2 * i], x[2 * i + 1]));
    UNROLLED for (int i = 0; i < 2; i++) fours[i] =
        combine(sum, _mm256_shuffle_ps(twos[2 * i], twos[2 * i + 1], 0x44),
                _mm256_shuffle_ps(twos[2 * i], twos[2 * i + 1], 0xee));
    return combine(sum, _mm256_permute2f128_ps(fours[0], fours[1], 0x20),
                   _mm256_permute2f128_ps(fours[0], fours[1], 0x31));
}

/* The steps by which a sweep's runs are rounded, and the factors that their spans' headers hold. */
typedef struct {
    eight steps;
    uint32_t factors[4];
} Steps;

#if ISA_AVX2

/* AVX2 adds byte products fastest in 16 bits, and a run's sum fits there if two things hold:
 *
 * - Two activations that meet in one instruction add up to 128 at most, so it does not saturate.
 * - The run's length times that of the weights is under 2^15. By Cauchy-Schwarz the sum is too,
 *   and then it does not matter that it wraps around on the way.
 *
 * Each run gets the finest step that allows, as a 16-bit multiple of the row's unit. */
static float length_limit(float weight_length) {
    return INT16_MAX / weight_length - 2.01f; /* rounding adds up to sqrt(RUN) / 2 */
}

static float step_unit(float weight_length) {
    return MAX(2.0f / 127, sqrtf(RUN) / length_limit(weight_length)) / (INT16_MAX - 8);
}

INLINE Steps choose_steps(const eight x[16], float weight_length, float unit, int span) {
    eight peaks[8], squares[8];
    UNROLLED for (int run = 0; run < 8; run++) {
        eight a = x[2 * run], b = x[2 * run + 1];
        peaks[run] = _mm256_max_ps(absolute(a + b), _mm256_max_ps(absolute(a), absolute(b)));
        squares[run] = _mm256_fmadd_ps(a, a, b * b);
    }
    eight by_peak = reduce_each(false, peaks) * (1 / (127 * unit));
    eight by_length =
        _mm256_sqrt_ps(reduce_each(true, squares)) * (1 / (length_limit(weight_length) * unit));
    eight units = _mm256_floor_ps(_mm256_max_ps(by_peak, by_length) * 1.00001f) + 1;
    Steps result = {.steps = units * unit};
    for (int i = 0; i < 4; i++) result.factors[i] = (int)units[2 * i] | (int)units[2 * i + 1] << 16;
    return result;
}

INLINE uint32_t starting_sum(const int32_t *run_sums, int runs) {
    return (uint16_t)(-BYTE_ZERO * run_sums[0]) | (uint32_t)(-BYTE_ZERO * run_sums[1]) << 16;
}

#else

/* VNNI adds in 32 bits, where a span's runs meet, so they share one step: a float. */
static float step_unit(float weight_length) { return 1; }

INLINE Steps choose_steps(const eight x[16], float weight_length, float unit, int span) {
    eight peaks[8];
    UNROLLED for (int run = 0; run < 8; run++)
        peaks[run] = _mm256_max_ps(absolute(x[2 * run]), absolute(x[2 * run + 1]));
    eight peak = reduce_each(false, peaks);
    peak = _mm256_max_ps(peak, _mm256_shuffle_ps(peak, peak, 0xb1));
    if (span > BUNDLE) peak = _mm256_max_ps(peak, _mm256_shuffle_ps(peak, peak, 0x4e));
    Steps result = {.steps = _mm256_max_ps(peak, _mm256_set1_ps(1e-20f)) * (1.0f / 127)};
    for (int i = 0; i < 4; i++) memcpy(result.factors + i, &(float){result.steps[2 * i]}, 4);
    return result;
}

INLINE uint32_t starting_sum(const int32_t *run_sums, int runs) {
    int32_t sum = 0;
    for (int run = 0; run < runs; run++) sum += run_sums[run];
    return -BYTE_ZERO * sum;
}

#endif

/* Rounds a sweep into the words of its four bundles, and sums each run. */
INLINE void round_sweep(const eight x[16], eight steps, uint32_t codes[32], int32_t run_sums[8]) {
    const __m256i lanes_to_bytes = _mm256_setr_epi8( /* after two packs: a 4 x 4 transposition */
        0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15,
        0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    eight inverses = 1 / steps, sums[8];
    __m256i shorts[8];
    UNROLLED for (int run = 0; run < 8; run++) {
        __m256i a = _mm256_cvtps_epi32(x[2 * run] * inverses[run]);
        __m256i b = _mm256_cvtps_epi32(x[2 * run + 1] * inverses[run]);
        sums[run] = _mm256_cvtepi32_ps(_mm256_add_epi32(a, b));
        shorts[run] = _mm256_packs_epi32(a, b);
    }
    UNROLLED for (int bundle = 0; bundle < 4; bundle++) {
        __m256i bytes = _mm256_packs_epi16(shorts[2 * bundle], shorts[2 * bundle + 1]);
        _mm256_storeu_si256((__m256i *)codes + bundle, _mm256_shuffle_epi8(bytes, lanes_to_bytes));
    }
    _mm256_storeu_si256((__m256i *)run_sums, _mm256_cvtps_epi32(reduce_each(true, sums)));
}

static float pack_bytes(const Matrix *m, float weight_length, const float *x, word *row) {
    /* Scaled to 1, nothing overflows or vanishes. A row that is not finite gets a NaN factor. */
    float peak = largest_magnitude(x, m->padded_inputs), unit = step_unit(weight_length);
    float inverse = peak > 1e-30f ? 1 / peak : 0;
    for (int start = 0; start < m->padded_inputs; start += SWEEP) {
        eight scaled[16];
        UNROLLED for (int i = 0; i < 16; i++) scaled[i] = _mm256_loadu_ps(x + start + 8 * i) * inverse;
        Steps steps = choose_steps(scaled, weight_length, unit, m->scale_span);
        uint32_t codes[32];
        int32_t run_sums[8];
        round_sweep(scaled, steps.steps, codes, run_sums);
        for (int bundle = 0; bundle < 4 && start + bundle * BUNDLE < m->padded_inputs; bundle++) {
            if (m->scale_span == BUNDLE || bundle % 2 == 0) {
                row[0] = starting_sum(run_sums + 2 * bundle, m->scale_span / RUN);
                row[TILE_ROWS] = steps.factors[bundle];
                row += SPAN_HEADER_WORDS * TILE_ROWS;
            }
            UNROLLED for (int j = 0; j < 8; j++, row += TILE_ROWS) *row = codes[8 * bundle + j];
        }
    }
    return peak * unit;
}

#endif

/* To the nearest bfloat16, ties to even, in the upper half. NaN stays NaN. */
INLINE uint32_t round_to_bfloat(uint32_t bits) {
    bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
    return (is_nan ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
}

float pack_activations(const Matrix *m, int expert, Norm norm, const float *x, word *row,
                       float *room) {
    normalize(norm, x, room, m->inputs);
    if (m->reordered) {
        const int32_t *order = m->order + (ptrdiff_t)expert * m->inputs;
        const float *unordered = room;
        room += swept_inputs(m);
        for (int k = 0; k < m->inputs; k++) room[k] = unordered[order[k]];
    }
    memset(room + m->inputs, 0, sizeof(float) * (swept_inputs(m) - m->inputs));
#ifdef INTRINSIC
    if (m->arithmetic == BYTE_PRODUCTS) return pack_bytes(m, m->run_length[expert], room, row);
#endif
    const word *bits = (const word *)room;
    if (m->arithmetic == BFLOAT_PRODUCTS) {
        word *pairs = (word *)room;
        for (int j = 0; j < m->padded_inputs / 2; j++)
            pairs[j] = round_to_bfloat(bits[2 * j]) >> 16 | round_to_bfloat(bits[2 * j + 1]);
    }
    for (int j = 0, count = activation_words(m, m->padded_inputs); j < count; j++)
        row[j * TILE_ROWS] = bits[j];
    return 1;
}
