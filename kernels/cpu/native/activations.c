/* Packing a row of activations, as activations.h lays them out. */

static void put_words(const Matrix *m, const float *x, word *tile, int row) {
    for (int j = 0, count = activation_words(m, m->padded_inputs); j < count; j += SLICE_WORDS)
        memcpy(tile + j * TILE_ROWS + row * SLICE_WORDS, x + j, sizeof(word) * SLICE_WORDS);
}

#ifdef INTRINSIC
static float pack_integers(const Matrix *m, float *x, word *tile, int row) {
    float size = 1, squares = sum_of_squares(x, m->padded_inputs);
    if (!(squares > 1e-20f && squares < 1e30f)) {      /* rescale, to avoid overflow or underflow */
        size = largest_magnitude(x, m->padded_inputs); /* a NaN reaches every result */
        for (int k = 0; k < m->inputs; k++) x[k] = size > 0 ? x[k] / size : 0;
        squares = fmaxf(sum_of_squares(x, m->padded_inputs), 1);
    }
    float l2_norm = sqrtf(squares);
    if (m->arithmetic == BYTE_PRODUCTS) return size * round_to_bytes(m, x, l2_norm, tile, row);
    float scale = round_to_shorts(x, m->padded_inputs, l2_norm);
    put_words(m, x, tile, row);
    return size * scale;
}
#endif

/* Rounds to the nearest bfloat16, ties to even, in the low half. NaN stays NaN. */
INLINE words nearest_bfloats(floats x) {
    words bits = (words)x, rounded = bits + 0x7fff + (bits >> 16 & 1);
    return (words)choose(x == x, (floats)rounded, splat(NAN)) >> 16;
}

static void round_to_bfloats(float *x, int count) {
    for (int i = 0; i < count; i += 2 * LANES) {
        words first = nearest_bfloats(load(x + i)), second = nearest_bfloats(load(x + i + LANES));
        store_words((word *)x + i / 2, low_halves(first, second));
    }
}

/* Normalizes, rotates or reorders, and quantizes `x` into one row of a tile. */
RowUnits pack_activations(const Matrix *m, int expert, Norm norm, Rotation rotation, const float *x,
                          word *tile, int row, float *scratch) {
    normalize(norm, x, scratch, m->inputs);
    rotate(rotation, scratch, m->inputs);
    if (m->reordered) {
        const int32_t *order = m->order + (ptrdiff_t)expert * m->inputs;
        const float *unordered = scratch;
        scratch += scratch_inputs(m);
        for (int k = 0; k < m->inputs; k++) scratch[k] = unordered[order[k]];
    }
    memset(scratch + m->inputs, 0, sizeof(float) * (scratch_inputs(m) - m->inputs));
    if (splits_blocks(m) && deals_blocks(m)) /* AVX-512 deals as it rounds */
        for (int k = 0; k < m->padded_inputs; k += BLOCK)
            deal_block(4 * sizeof(float), scratch + k, scratch + k);
#if ISA_AVX512
    if (m->arithmetic == ROW_BYTE_PRODUCTS)
        return round_whole_row(m->padded_inputs, scratch, tile, row);
#endif
#ifdef INTRINSIC
    if (m->arithmetic == BYTE_PRODUCTS || m->arithmetic == SHORT_PRODUCTS)
        return (RowUnits){pack_integers(m, scratch, tile, row)};
#endif
    if (m->arithmetic == BFLOAT_PRODUCTS) round_to_bfloats(scratch, m->padded_inputs);
    put_words(m, scratch, tile, row);
    return (RowUnits){1};
}
