/* Operations on single rows, and on the rows of a mixture of experts. */
#pragma once

#include "simd.h"

typedef struct {
    const float *weight; /* NULL: no norm */
    float eps;
} Norm;

float sum_of_squares(const float *x, int width);

/* NaN if the row is not finite. */
float largest_magnitude(const float *x, int width);

/* RMSNorm, or a copy if there is none. `x` and `y` may be the same. */
void normalize(Norm norm, const float *x, float *y, int width);

/* y = f(x) for each of `rows` rows; `width` is that of y. */
typedef struct {
    const float *x;
    float *y;
    int rows, width;
    Norm norm;
} RowJob;

void normalize_rows(const RowJob *job);
void gate_rows(const RowJob *job);

typedef struct {
    const float *logits; /* [rows][experts] */
    int32_t *chosen;     /* [rows][slots] */
    float *weights;      /* [rows][slots] routing weights */
    int rows, experts, slots;
    bool renormalize;
} RouteJob;

void route(const RouteJob *job);

typedef struct {
    float *residual;      /* [rows][width] */
    const float *outputs; /* [rows][slots][width] */
    const float *weights; /* [rows][slots] routing weights */
    int rows, slots, width;
    float scale;
} SumJob;

void sum_experts(const SumJob *job);
