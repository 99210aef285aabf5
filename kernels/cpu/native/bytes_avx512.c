/* Rounding activations to bytes for VNNI, which adds in 32 bits. A span has one step, a float. */
#include "activations.h"

#if ISA_AVX512

/* Two bundles of small integers as their 16 words. */
INLINE words as_bytes(const words codes[4]) {
    const words quarters_to_bundles = {0, 8, 1, 9, 4, 12, 5, 13, 2, 10, 3, 11, 6, 14, 7, 15};
    const words transposition = 0x0c080400 + 0x01010101 * ((words)lane_numbers() % 4);
    __m512i first = _mm512_packs_epi32((__m512i)codes[0], (__m512i)codes[1]);
    __m512i second = _mm512_packs_epi32((__m512i)codes[2], (__m512i)codes[3]);
    __m512i bytes = _mm512_packs_epi16(first, second);
    bytes = _mm512_permutexvar_epi32((__m512i)quarters_to_bundles, bytes);
    return (words)_mm512_shuffle_epi8(bytes, (__m512i)transposition);
}

INLINE void round_spans(int span, int inputs, const float *x, word *tile, int row) {
    for (const float *end = x + inputs; x < end; x += span) {
        floats peaks = splat(1e-20f);
        UNROLLED for (int k = 0; k < span; k += LANES) peaks = larger(magnitude(load(x + k)), peaks);
        float step = largest_lane(peaks) * (1.0f / 127);

        words codes[4] = {0}, sums = {0};
        UNROLLED for (int v = 0; v < span / LANES; v++)
            sums += codes[v] = nearest_ints(load(x + v * LANES) * (1 / step));
        int32_t start = sum_of_lanes(to_floats(sums)) * -BYTE_ZERO;
        words bytes = as_bytes(codes);
        tile = put_span(tile, row, span, start, ((words)splat(step))[0], (word *)&bytes);
    }
}

float round_to_bytes(const Matrix *m, const float *x, float length, word *tile, int row) {
    if (m->span == BUNDLE) round_spans(BUNDLE, m->padded_inputs, x, tile, row);
    else round_spans(OTHER_SPAN, m->padded_inputs, x, tile, row);
    return 1;
}

#endif
