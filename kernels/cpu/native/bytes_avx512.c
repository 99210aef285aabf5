/* Quantizing activations to int8 for VNNI, which adds in 32 bits. A group has a float scale. */

#if ISA_AVX512

/* Packs two blocks of small integers into their 16 words. */
INLINE words as_bytes(const words codes[4]) {
    const words quarters_to_blocks = {0, 8, 1, 9, 4, 12, 5, 13, 2, 10, 3, 11, 6, 14, 7, 15};
    const words transposition = 0x0c080400 + 0x01010101 * ((words)lane_numbers() % 4);
    __m512i first = _mm512_packs_epi32((__m512i)codes[0], (__m512i)codes[1]);
    __m512i second = _mm512_packs_epi32((__m512i)codes[2], (__m512i)codes[3]);
    __m512i bytes = _mm512_packs_epi16(first, second);
    bytes = _mm512_permutexvar_epi32((__m512i)quarters_to_blocks, bytes);
    return (words)_mm512_shuffle_epi8(bytes, (__m512i)transposition);
}

/* Packs half a block into the first four words, as they are once `deal_block` has dealt it. */
INLINE words as_dealt_bytes(words codes) {
    const words zero = {0};
    const words first_words = 4 * ((words)lane_numbers() % 4);
    const words transposition = 0x0c080400 + 0x01010101 * ((words)lane_numbers() % 4);
    __m512i bytes = _mm512_packs_epi32((__m512i)codes, (__m512i)zero);
    bytes = _mm512_packs_epi16(bytes, (__m512i)zero);
    bytes = _mm512_permutexvar_epi32((__m512i)first_words, bytes);
    return (words)_mm512_shuffle_epi8(bytes, (__m512i)transposition);
}

INLINE void round_groups(int act_group, int slice, int inputs, const float *x, word *tile,
                         int row) {
    for (const float *end = x + inputs; x < end;) {
        floats maxima = splat(1e-20f);
        for (int k = 0; k < act_group; k += LANES) maxima = larger(magnitude(load(x + k)), maxima);
        float scale = largest_lane(maxima) * (1.0f / 127);

        word *header = tile;
        words sums = {0};
        tile += HEADER_WORDS * TILE_ROWS;
        for (int k = 0; k < act_group; k += slice, x += slice) {
            words codes[4] = {0};
            UNROLLED for (int v = 0; v < slice / LANES; v++)
                sums += codes[v] = nearest_ints(load(x + v * LANES) * (1 / scale));
            words bytes = slice < BLOCK ? as_dealt_bytes(codes[0]) : as_bytes(codes);
            tile = put_slice(tile, row, slice, &bytes);
        }
        int32_t start = sum_of_lanes(to_floats(sums)) * -BYTE_ZERO;
        put_header(header, row, start, ((words)splat(scale))[0]);
    }
}

/* Quantizes a row with a moderate `l2_norm`, padded with zeros to a whole super-block. */
float round_to_bytes(const Matrix *m, const float *x, float l2_norm, word *tile, int row) {
    int inputs = m->padded_inputs;
    if (m->act_group == BLOCK) round_groups(BLOCK, BLOCK, inputs, x, tile, row);
    else if (deals_blocks(m)) round_groups(SUB_BLOCK, SUB_BLOCK, inputs, x, tile, row);
    else if (m->act_group == OTHER_GROUP)
        round_groups(OTHER_GROUP, OTHER_GROUP, inputs, x, tile, row);
    else round_groups(m->act_group, OTHER_GROUP, inputs, x, tile, row);
    return 1;
}

#endif
