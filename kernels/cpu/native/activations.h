/* Activations as the matrix product reads them: in tiles of TILE_ROWS rows, word by word, so that
 * the words that a tile multiplies by one line of weights lie side by side.
 *
 * For BYTE_PRODUCTS each span of inputs starts with two extra words: what its integer sums start
 * from, which cancels the weights' BYTE_ZERO, and the factor by which they join the total. */
#pragma once

#include "matrix.h"

#define SPAN_HEADER_WORDS 2

/* The words that hold the first `inputs` of a row, a whole number of spans. */
INLINE int activation_words(const Matrix *matrix, int inputs) {
    int headers = matrix->arithmetic == BYTE_PRODUCTS ? inputs / matrix->span : 0;
    return inputs / inputs_per_word(matrix->arithmetic) + headers * SPAN_HEADER_WORDS;
}

/* The floats of aligned scratch that `pack_activations` needs. */
size_t activation_room(const Matrix *matrix);

/* Norms, reorders and rounds `x` into one row of a tile. Returns the factor for its results. */
float pack_activations(const Matrix *matrix, int expert, Norm norm, const float *x, word *row,
                       float *room);
