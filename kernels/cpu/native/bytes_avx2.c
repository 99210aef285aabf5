/* Quantizing activations to int8 for AVX2, which adds their products fastest in 16 bits. A
 * sub-block's sum fits there if two things hold:
 *
 * - Two activations that meet in one instruction add up to 128 at most, so it does not saturate.
 * - Its L2 norm times that of the weights is under 2^15. By Cauchy-Schwarz the sum is too, and
 *   then it does not matter that it wraps around on the way.
 *
 * Each sub-block gets the least scale that meets both: the row's scale times a 16-bit multiple,
 * which widens its sum. A row's multiples add up to under 2^16, so its total fits in 32 bits. */

#if ISA_AVX2

/* A block is four vectors, one for each byte of its words, and a sub-block is two of them. */
typedef __m256 f32x8;

/* A value for each sub-block of a super-block: for its low and high four lanes, if it is split. */
typedef struct {
    f32x8 low, high;
} BySubBlock;

INLINE f32x8 absolute(f32x8 x) { return _mm256_andnot_ps(_mm256_set1_ps(-0.0f), x); }

INLINE f32x8 combine(bool sum, f32x8 a, f32x8 b) {
    if (sum) return a + b;
    return _mm256_max_ps(a, b);
}

/* Lane i gets the sum, or the largest, of the lanes of x[i]. */
INLINE BySubBlock reduce_each(bool sum, bool split, const f32x8 x[8]) {
    f32x8 twos[4], fours[2];
    UNROLLED for (int i = 0; i < 4; i++) {
        f32x8 a = x[2 * i], b = x[2 * i + 1];
        twos[i] = combine(sum, _mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
    }
    UNROLLED for (int i = 0; i < 2; i++) {
        f32x8 a = twos[2 * i], b = twos[2 * i + 1];
        fours[i] = combine(sum, _mm256_shuffle_ps(a, b, 0x44), _mm256_shuffle_ps(a, b, 0xee));
    }
    f32x8 low = _mm256_permute2f128_ps(fours[0], fours[1], 0x20);
    f32x8 high = _mm256_permute2f128_ps(fours[0], fours[1], 0x31);
    if (!split) low = high = combine(sum, low, high);
    return (BySubBlock){low, high};
}

/* A sub-block's scale is a multiple of its row's scale. */
typedef struct {
    float scale;
    float norm_limit; /* on the L2 norm of a quantized sub-block */
} RowScale;

/* For each block of a super-block, a header word of its first group and, if split, its second. */
typedef word Headers[2][4];

static RowScale choose_row_scale(const Matrix *m, const float *x, float row_norm) {
    float rounding = 2.01f; /* adds up to sqrt(SUB_BLOCK) / 2 to a norm */
    float limit = INT16_MAX / sqrtf(m->max_squares[splits_blocks(m)]) - rounding;
    float groups = 2.0f * scratch_inputs(m) / m->act_group;
    floats even = {0}, odd = {0};
    for (int k = 0; k < m->padded_inputs; k += 2 * LANES)
        even += magnitude(load(x + k)), odd += magnitude(load(x + k + LANES));
    /* Two bounds on the sum of the groups' norms. The second is tight if a few inputs are huge. */
    float norms = fminf(sqrtf(groups) * row_norm, sum_of_lanes(even + odd));
    norms = fmaxf(norms, 2 * row_norm); /* so that no multiple reaches 2^15 */
    float scale_per_norm = MAX(sqrtf(2) / 127, 1 / limit);
    return (RowScale){scale_per_norm * norms / (65000 - groups), limit};
}

INLINE void store_shorts(word to[4], f32x8 values) {
    __m256i whole = _mm256_and_si256(_mm256_cvtps_epi32(values), _mm256_set1_epi32(0xffff));
    __m128i low = _mm256_castsi256_si128(whole), high = _mm256_extracti128_si256(whole, 1);
    _mm_storeu_si128((__m128i *)to, _mm_packus_epi32(low, high));
}

INLINE f32x8 scale_for(RowScale bounds, f32x8 max, f32x8 squares, word factors[4]) {
    f32x8 by_max = max * (1.00001f / (127 * bounds.scale));
    f32x8 by_norm = _mm256_sqrt_ps(squares) * (1.00001f / (bounds.norm_limit * bounds.scale));
    f32x8 multiples = _mm256_floor_ps(_mm256_max_ps(by_max, by_norm)) + 1;
    store_shorts(factors, multiples);
    return multiples * bounds.scale;
}

INLINE BySubBlock choose_scales(const f32x8 x[16], RowScale bounds, int act_group,
                                Headers factors) {
    f32x8 maxima[8], squares[8];
    UNROLLED for (int sub = 0; sub < 8; sub++) {
        f32x8 a = x[2 * sub], b = x[2 * sub + 1];
        maxima[sub] = _mm256_max_ps(absolute(a + b), _mm256_max_ps(absolute(a), absolute(b)));
        squares[sub] = _mm256_fmadd_ps(a, a, b * b);
    }
    bool split = act_group < BLOCK;
    BySubBlock max = reduce_each(false, split, maxima), square = reduce_each(true, split, squares);
    return (BySubBlock){scale_for(bounds, max.low, square.low, factors[0]),
                        scale_for(bounds, max.high, square.high, factors[1])};
}

INLINE void starting_sums(BySubBlock sums, Headers starts) {
    store_shorts(starts[0], sums.low * -BYTE_ZERO);
    store_shorts(starts[1], sums.high * -BYTE_ZERO);
}

/* Quantizes a super-block into the words of its four blocks. Returns each sub-block's sum. */
INLINE BySubBlock round_blocks(const f32x8 x[16], BySubBlock scales, bool split, word codes[32]) {
    const __m256i lanes_to_bytes = _mm256_setr_epi8( /* after two packs: a 4 x 4 transposition */
        0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15,
        0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    f32x8 low = 1 / scales.low, high = 1 / scales.high, sums[8];
    __m256i shorts[8];
    UNROLLED for (int sub = 0; sub < 8; sub++) {
        f32x8 inverse = _mm256_set1_ps(low[sub]);
        if (split) inverse = _mm256_blend_ps(inverse, _mm256_set1_ps(high[sub]), 0xf0);
        __m256i a = _mm256_cvtps_epi32(x[2 * sub] * inverse);
        __m256i b = _mm256_cvtps_epi32(x[2 * sub + 1] * inverse);
        sums[sub] = _mm256_cvtepi32_ps(_mm256_add_epi32(a, b));
        shorts[sub] = _mm256_packs_epi32(a, b);
    }
    UNROLLED for (int block = 0; block < 4; block++) {
        __m256i bytes = _mm256_packs_epi16(shorts[2 * block], shorts[2 * block + 1]);
        _mm256_storeu_si256((__m256i *)codes + block, _mm256_shuffle_epi8(bytes, lanes_to_bytes));
    }
    return reduce_each(true, split, sums);
}

INLINE void round_row(int act_group, int inputs, RowScale bounds, const float *x, word *tile,
                      int row) {
    for (; inputs > 0; inputs -= SUPER_BLOCK, x += SUPER_BLOCK) {
        const f32x8 *super_block = (const f32x8 *)x;
        Headers starts, factors;
        word codes[32];
        BySubBlock scales = choose_scales(super_block, bounds, act_group, factors);
        starting_sums(round_blocks(super_block, scales, act_group < BLOCK, codes), starts);
        for (int line = 0; line < MIN(inputs, SUPER_BLOCK) / 4; line += act_group / 4) {
            int half = line / 4 % 2, block = line / 8;
            tile = put_header(tile, row, starts[half][block], factors[half][block]);
            tile = put_slice(tile, row, act_group, codes + line);
        }
    }
}

/* Quantizes a row with a moderate `l2_norm`, padded with zeros to a whole super-block. */
float round_to_bytes(const Matrix *m, const float *x, float l2_norm, word *tile, int row) {
    RowScale bounds = choose_row_scale(m, x, l2_norm);
    if (m->act_group == BLOCK) round_row(BLOCK, m->padded_inputs, bounds, x, tile, row);
    else round_row(OTHER_GROUP, m->padded_inputs, bounds, x, tile, row);
    return bounds.scale;
}

#endif
