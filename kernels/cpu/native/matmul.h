/* y = W · norm(x) + bias, for one matrix or for each pair's expert. */
#pragma once

#include "matrix.h"

typedef struct {
    const Matrix *matrix;
    Norm norm;
    const float *x;         /* [pairs / pairs_per_input][inputs] */
    float *y;               /* [pairs][result_width]; may be x */
    const int32_t *experts; /* [pairs]; NULL for a single matrix */
    int pairs, pairs_per_input;
    bool adds; /* y += scale * result */
    float scale;
} Product;

/* Returns false if there is no memory. */
bool multiply(const Product *product);
