/* Choosing and scoring tokens. `kernels.interface.SamplingKernel` says what each result means. */
#pragma once

#include "simd.h"

#define NO_TOKEN (-1)

/* Rows of `width` logits, of which the first `tokens` can be chosen. */
typedef struct {
    const float *values;
    int rows, width, tokens;
} Logits;

typedef struct {
    Logits logits;
    const float *temperature, *min_p, *top_p, *max_surprise, *uniform;
    const int32_t *top_k;
    int32_t *chosen;
    float *surprises;
} Draws;

typedef struct {
    Logits logits;
    const int32_t *targets;
    int top;
    float *logprobs, *top_logprobs;
    int32_t *top_ids;
} Scores;

void choose_best(Logits logits, int32_t *chosen);
void score(const Scores *scores);

/* Returns false if there is no memory. */
bool draw(const Draws *draws);

/* The `wanted` largest of `count` finite values: the largest first, the lower index on a tie. */
void find_largest(const float *x, int count, int wanted, int32_t *indices, float *values);

/* The sum of exp(x - max). */
float sum_of_exps(const float *x, int count, float max);
