/* Quantizing activations to int8 for VNNI, which adds in 32 bits. Scales are floats. */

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

INLINE void round_groups(int act_group, int inputs, const float *x, word *tile, int row) {
    for (const float *end = x + inputs; x < end; x += act_group) {
        floats maxima = splat(1e-20f);
        for (int k = 0; k < act_group; k += LANES) maxima = larger(magnitude(load(x + k)), maxima);
        float scale = largest_lane(maxima) * (1.0f / 127);

        words sums = {0}, codes[4] = {0};
        UNROLLED for (int v = 0; v < act_group / LANES; v++)
            sums += codes[v] = nearest_ints(load(x + v * LANES) * (1 / scale));
        words bytes = act_group < BLOCK ? as_dealt_bytes(codes[0]) : as_bytes(codes);
        int32_t start = sum_of_lanes(to_floats(sums)) * -BYTE_ZERO;
        tile = put_header(tile, row, start, ((words)splat(scale))[0]);
        tile = put_slice(tile, row, act_group, &bytes);
    }
}

/* Quantizes a row with a moderate `l2_norm`, padded with zeros to a whole super-block. */
float round_to_bytes(const Matrix *m, const float *x, float l2_norm, word *tile, int row) {
    int inputs = m->padded_inputs;
    if (m->act_group == BLOCK) round_groups(BLOCK, inputs, x, tile, row);
    else if (deals_blocks(m)) round_groups(SUB_BLOCK, inputs, x, tile, row);
    else round_groups(OTHER_GROUP, inputs, x, tile, row);
    return 1;
}

/* Quantizes a padded row with one scale, which is NaN if the row is not finite. */
RowUnits round_whole_row(int inputs, const float *x, word *tile, int row) {
    float max = largest_magnitude(x, inputs), scale = MAX(1e-35f, max) * (1.0f / 127);
    words sums = {0};
    tile += row * SLICE_WORDS;
    for (const float *end = x + inputs; x < end; x += 4 * LANES) {
        words codes[4];
        UNROLLED for (int v = 0; v < 4; v++)
            sums += codes[v] = nearest_ints(load(x + v * LANES) * (1 / scale));
        words bytes = as_bytes(codes);
        UNROLLED for (int j = 0; j < LANES; j += SLICE_WORDS, tile += SLICE_WORDS * TILE_ROWS)
            memcpy(tile, (word *)&bytes + j, sizeof(word) * SLICE_WORDS);
    }
    /* MAX_BYTE_INPUTS keeps this sum under 2^24, so floats hold it exactly. */
    return (RowUnits){scale, (uint32_t)(int32_t)sum_of_lanes(to_floats(sums)) * -BYTE_ZERO};
}

#endif
