/* `kernels.quantize` for a CPU, ten times as fast as torch. That module explains the methods. */
#pragma once

#include "simd.h"

#define INT8_RUN 16
#define INT4_GROUP 32

typedef struct {
    const float *matrix; /* [rows][width], a whole number of runs or groups wide */
    int rows, width;
    uint8_t *codes; /* [rows][width * bits / 8] */
    float *scales;  /* [rows][groups] */

    float run_length; /* int8 */

    const float *importance, *trials; /* int4: [width] and [trial_count] */
    int trial_count;
    uint8_t *zeros; /* [rows][groups] */
} Quantization;

void quantize_int8(const Quantization *job);
void quantize_int4(const Quantization *job);
