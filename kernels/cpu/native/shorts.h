/* Quantizing to 16-bit integers, which AVX2 and VNNI multiply at up to twice the rate of floats.
 *
 * A row of activations has one scale, and so has a column of weights: the least that keeps each
 * value within 16 bits and the L2 norm under 2^15.5. By Cauchy-Schwarz their dot product
 * then fits in 32 bits, and it does not matter that it wraps around on the way. */
#pragma once

#include "matrix.h"

/* The error grows with the root of the inputs, and here it is about that of bfloat16. */
#define MAX_SHORT_INPUTS (1 << 15)

/* Rounds a freshly packed panel (counted over all experts) in place, and sets its scales. */
void shorten_panel(Matrix *matrix, ptrdiff_t panel);

/* Rounds a row with a moderate `l2_norm` into its own first half. Returns the scale. */
float round_to_shorts(float *x, int count, float l2_norm);
