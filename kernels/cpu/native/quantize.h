/* `kernels.quantize` for a CPU, ten times as fast as torch. `reference/quantizer.py` explains the
 * methods. */
#pragma once

#include "matrix.h"

typedef struct {
    const float *matrix; /* [rows][width], a whole number of sub-blocks wide */
    int rows, width;
    float max, max_norm; /* bounds on a quantized value, and on a sub-block's L2 norm */
    uint8_t *codes;      /* [rows][width * bits / 8] */
    float *row_scales;   /* [rows] */

    /* int4 only */
    const float *importance; /* [width] */
    float *scales;           /* [rows][width / SUB_BLOCK] */
    uint8_t *zeros;          /* likewise */
} Quantization;

void quantize_int8(const Quantization *job);
void quantize_int4(const Quantization *job);
