/* Weights as the matrix product reads them.
 *
 * Outputs are cut into panels of PANEL columns, one lane each, so no sum ever crosses lanes. A
 * gated panel holds gates in its first half and their ups in its second. A panel is a run of
 * lines of PANEL words, and a word holds, of one column:
 *
 *   32 bits   input k                   8 bits   of a bundle of 32 inputs, j + 0, 8, 16 and 24
 *   16 bits   inputs 2j and 2j + 1      4 bits   8-bit words j and j + 4, in low and high nibbles
 *
 * MULTIPLIED_INT4 adds a fifth line to each bundle. The 16-bit halves of an 8-bit word belong to
 * two runs, and each half of that line holds its run's multiplier, and above it an offset.
 *
 * For SHORT_PRODUCTS, 16-bit floats become integers once they are packed; see shorts.h.
 */
#pragma once

#include "rows.h"

#define PANEL_VECTORS (LANES == 16 ? 4 : 2)
#define PANEL (PANEL_VECTORS * LANES)
#define BUNDLE 32
#define RUN (BUNDLE / 2) /* inputs that meet in one half of a lane; see bytes_avx2.c */
#define OTHER_SPAN (LANES == 16 ? 2 * BUNDLE : BUNDLE / 2) /* see `choose_span` */
#define BYTE_ZERO 128 /* the unsigned byte that stands for 0 in an int8 product */

typedef enum {
    FLOAT32,
    BFLOAT16,
    FLOAT16,
    FP8,
    INT8,            /* scale * (code - zero) */
    INT4,            /* likewise */
    ODD_INT4,        /* scale * (2 * code - zero) */
    MULTIPLIED_INT4, /* INT8 with one scale, whose code is multiplier * nibble + offset */
    STORAGES
} Storage;

typedef enum { FLOAT_PRODUCTS, SHORT_PRODUCTS, BFLOAT_PRODUCTS, BYTE_PRODUCTS } Arithmetic;

/* One matrix, or the experts' matrices, which share all but their values. */
typedef struct {
    Storage storage;
    Arithmetic arithmetic;
    int experts, outputs, inputs, group_size;
    bool gated, reordered;

    int panels, padded_inputs, groups;
    int span; /* BYTE_PRODUCTS: the inputs whose products are summed before a factor applies */
    int longest_runs[2]; /* the greatest sum of squared codes in a whole run, and in a split one */

    word *codes;    /* [experts][panels][lines][PANEL] */
    float *scales;  /* [experts][panels][groups][PANEL] */
    uint8_t *zeros; /* likewise */
    int32_t *order; /* [experts][inputs] */
    float *bias;    /* [panels][PANEL] */
    size_t bytes;   /* of the pages that start at `codes` and hold all these */
} Matrix;

/* One expert's values, row by row as `kernels.weights` defines them. */
typedef struct {
    const uint8_t *codes;
    const float *scales;  /* NULL for floats */
    const uint8_t *zeros; /* NULL for floats and FP8 */
    const float *units;   /* for MULTIPLIED_INT4 */
    const int32_t *order;
    const float *bias;
} PlainWeights;

INLINE int bits_of(Storage storage) {
    return storage == FLOAT32 ? 32 : storage < FP8 ? 16 : storage < INT4 ? 8 : 4;
}

INLINE int bundle_lines(Storage storage) { return bits_of(storage) + (storage == MULTIPLIED_INT4); }

/* The inputs in a word that is ready to multiply. */
INLINE int inputs_per_word(Arithmetic arithmetic) {
    return arithmetic == FLOAT_PRODUCTS ? 1 : arithmetic == BYTE_PRODUCTS ? 4 : 2;
}

/* Whether the spans are half bundles: lines 0 to 3, and 4 to 7. */
INLINE bool splits_runs(const Matrix *matrix) { return LANES == 8 && matrix->span < BUNDLE; }

INLINE int result_width(const Matrix *matrix) { return matrix->outputs >> matrix->gated; }

INLINE ptrdiff_t panel_words(const Matrix *matrix) {
    return (ptrdiff_t)matrix->padded_inputs / BUNDLE * bundle_lines(matrix->storage) * PANEL;
}

/* Where a panel (counted over all experts) has input `first`, the start of a bundle. */
INLINE const word *codes_at(const Matrix *m, ptrdiff_t panel, int first) {
    return m->codes + panel * panel_words(m) + first / BUNDLE * bundle_lines(m->storage) * PANEL;
}

/* The inputs that share a scale in `PlainWeights`. */
INLINE int plain_group_size(const Matrix *matrix) {
    return matrix->storage == MULTIPLIED_INT4 ? RUN : matrix->group_size;
}

/* Completes a matrix whose first three lines of fields are set. Where the `arithmetic` asked for
 * is not to be had, it takes an earlier one, and INT4 for MULTIPLIED_INT4.
 * Returns false if there is no memory. */
bool reserve_matrix(Matrix *matrix);
void release_matrix(Matrix *matrix);
void pack_expert(Matrix *matrix, int expert, const PlainWeights *weights);

/* Inputs `first` up to `end` of a panel (counted over all experts), as lines that are ready to
 * multiply: in place if they are stored so, and otherwise widened into `room`. */
const word *open_panel(const Matrix *matrix, ptrdiff_t panel, int first, int end, word *room);

/* Likewise as floats, for narrower codes that `shorten_panel` has not turned into integers. */
void widen_panel(const Matrix *matrix, ptrdiff_t panel, int first, int end, word *room);
