/* Activations as the matrix product reads them: in tiles of TILE_ROWS rows, step by step. A step
 * holds a few words of the first row, then as many of the second, and so on.
 *
 * For floats and shorts that is FLOAT_STEP words. For BYTE_PRODUCTS it is a span, or OTHER_SPAN
 * inputs of a longer one. Each span starts with two more words for each row: what its integer sums
 * start from, which cancels the weights' BYTE_ZERO, and the factor by which they join the total. */
#pragma once

#include "matrix.h"

#define FLOAT_STEP 4
#define SPAN_HEADER_WORDS 2
#define SWEEP (8 * RUN) /* inputs whose eight steps AVX2 works out in one vector */

/* The words that hold the first `inputs` of a row, a whole number of spans. */
INLINE int activation_words(const Matrix *matrix, int inputs) {
    int headers = matrix->arithmetic == BYTE_PRODUCTS ? inputs / matrix->span : 0;
    return inputs / inputs_per_word(matrix->arithmetic) + headers * SPAN_HEADER_WORDS;
}

/* These write one row's part of a span, and return where the tile goes on. */
INLINE word *put_header(word *to, int row, word start, word factor) {
    to[row] = start, to[TILE_ROWS + row] = factor;
    return to + SPAN_HEADER_WORDS * TILE_ROWS;
}

INLINE word *put_step(word *to, int row, int inputs, const void *bytes) {
    memcpy(to + row * inputs / 4, bytes, inputs);
    return to + TILE_ROWS * inputs / 4;
}

INLINE size_t swept_inputs(const Matrix *matrix) { return ROUND_UP(matrix->padded_inputs, SWEEP); }

/* The floats of aligned scratch that `pack_activations` needs. */
INLINE size_t activation_room(const Matrix *matrix) { return 2 * swept_inputs(matrix); }

/* Norms, reorders and rounds `x` into one row of a tile. Returns the factor for its results. */
float pack_activations(const Matrix *matrix, int expert, Norm norm, const float *x, word *tile,
                       int row, float *room);

/* Its last part, for a row of moderate Euclidean `length` with zeros up to a whole sweep. */
float round_to_bytes(const Matrix *matrix, const float *x, float length, word *tile, int row);
