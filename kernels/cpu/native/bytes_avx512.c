/* Rounding activations to bytes for VNNI, which adds in 32 bits. A span has one factor, a float. */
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

INLINE void round_spans(int span, int step, int inputs, const float *x, word *tile, int row) {
    for (const float *end = x + inputs; x < end;) {
        floats peaks = splat(1e-20f);
        for (int k = 0; k < span; k += LANES) peaks = larger(magnitude(load(x + k)), peaks);
        float factor = largest_lane(peaks) * (1.0f / 127);

        word *header = tile;
        words sums = {0};
        tile += SPAN_HEADER_WORDS * TILE_ROWS;
        for (int k = 0; k < span; k += step, x += step) {
            words codes[4] = {0};
            UNROLLED for (int v = 0; v < step / LANES; v++)
                sums += codes[v] = nearest_ints(load(x + v * LANES) * (1 / factor));
            words bytes = as_bytes(codes);
            tile = put_step(tile, row, step, &bytes);
        }
        int32_t start = sum_of_lanes(to_floats(sums)) * -BYTE_ZERO;
        put_header(header, row, start, ((words)splat(factor))[0]);
    }
}

float round_to_bytes(const Matrix *m, const float *x, float length, word *tile, int row) {
    int inputs = m->padded_inputs;
    if (m->span == BUNDLE) round_spans(BUNDLE, BUNDLE, inputs, x, tile, row);
    else if (m->span == OTHER_SPAN) round_spans(OTHER_SPAN, OTHER_SPAN, inputs, x, tile, row);
    else round_spans(m->span, OTHER_SPAN, inputs, x, tile, row);
    return 1;
}

#endif
