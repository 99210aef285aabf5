#include "activations.h"

#ifdef INTRINSIC
static float pack_bytes(const Matrix *m, float *x, word *tile, int row) {
    float size = 1, squares = sum_of_squares(x, m->padded_inputs);
    if (!(squares > 1e-20f && squares < 1e30f)) { /* scaled to 1, nothing overflows or vanishes */
        size = largest_magnitude(x, m->padded_inputs); /* NaN spoils every result, as it should */
        for (int k = 0; k < m->inputs; k++) x[k] = size > 0 ? x[k] / size : 0;
        squares = fmaxf(sum_of_squares(x, m->padded_inputs), 1);
    }
    return size * round_to_bytes(m, x, sqrtf(squares), tile, row);
}
#endif

/* In place, to the nearest bfloat16, ties to even. NaN stays NaN. */
static void round_to_bfloats(word *values, int count) {
    for (int i = 0; i < count; i += LANES) {
        words bits = load_words(values + i), rounded = bits + 0x7fff + (bits >> 16 & 1);
        floats x = (floats)bits;
        store_low_halves(values + i / 2, (words)choose(x == x, (floats)rounded, splat(NAN)) >> 16);
    }
}

float pack_activations(const Matrix *m, int expert, Norm norm, const float *x, word *tile, int row,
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
    if (m->arithmetic == BYTE_PRODUCTS) return pack_bytes(m, room, tile, row);
#endif
    if (m->arithmetic == BFLOAT_PRODUCTS) round_to_bfloats((word *)room, m->padded_inputs);
    for (int j = 0, count = activation_words(m, m->padded_inputs); j < count; j += FLOAT_STEP)
        memcpy(tile + j * TILE_ROWS + row * FLOAT_STEP, room + j, sizeof(word) * FLOAT_STEP);
    return 1;
}
