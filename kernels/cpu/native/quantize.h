/* `kernels.quantize` for a CPU, ten times as fast as torch. `reference/quantizer.py` explains the
 * methods. */
#pragma once

#include "matrix.h"

typedef struct {
    const float *matrix; /* [rows][width], a whole number of runs wide */
    int rows, width;
    float peak, run_length; /* at most, in units */
    uint8_t *codes;         /* [rows][width * bits / 8] */
    float *units;           /* [rows] */

    /* int4 only */
    const float *importance; /* [width] */
    float *scales;           /* [rows][width / RUN] */
    uint8_t *zeros;          /* likewise */
} Quantization;

void quantize_int8(const Quantization *job);
void quantize_int4(const Quantization *job);
