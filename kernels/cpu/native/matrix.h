/* Weights as the matrix product reads them.
 *
 * Outputs are cut into panels of PANEL columns, one lane each, so no sum ever crosses lanes. A
 * gated panel holds gate columns in its first half and up columns in its second. Inputs are cut
 * into blocks of 32. A panel is a series of lines of PANEL words, and a word holds, of one column:
 *
 *   32 bits   input k                   8 bits   of a block, inputs j + 0, 8, 16 and 24
 *   16 bits   inputs 2j and 2j + 1      4 bits   8-bit words j and j + 4, in low and high nibbles
 *
 * TWO_LEVEL_INT4 adds a fifth line to each block. The 16-bit halves of an 8-bit word belong to
 * two sub-blocks, and each half of that line holds its multiplier, and above it an offset.
 *
 * FP4 in groups of 16 multiplies half a block at a time, so there a block is dealt out first: its
 * first 16 inputs go to 8-bit words 0 to 3, and the rest to words 4 to 7. See `deal_block`.
 *
 * For SHORT_PRODUCTS, 16-bit floats become integers once they are packed; see shorts.c.
 */

#define PANEL_VECTORS (LANES == 16 ? 4 : 2)
#define PANEL (PANEL_VECTORS * LANES)
#define BLOCK 32
#define SUB_BLOCK (BLOCK / 2) /* inputs summed in one half of a lane; see bytes_avx2.c */
#define OTHER_GROUP (LANES == 16 ? 2 * BLOCK : BLOCK / 2) /* see `choose_act_group` */
#define BYTE_ZERO 128 /* the unsigned byte that stands for 0 in an int8 product */

typedef enum {
    FLOAT32,
    BFLOAT16,
    FLOAT16,
    FP8,
    INT8,           /* scale * (code - zero) */
    INT4,           /* likewise */
    ODD_INT4,       /* scale * (2 * code - zero) */
    TWO_LEVEL_INT4, /* INT8 with one scale, whose code is multiplier * nibble + offset */
    FP4,            /* the output's scale * the group's, a bfloat16, * an e2m1 float */
    STORAGES
} Storage;

typedef enum {
    FLOAT_PRODUCTS,
    SHORT_PRODUCTS,
    BFLOAT_PRODUCTS,
    BYTE_PRODUCTS,     /* each group of activations has a scale */
    ROW_BYTE_PRODUCTS, /* a whole row has one, so a result is one exact integer sum */
} Arithmetic;

/* One matrix, or the experts' matrices, which share all but their values. */
typedef struct {
    Storage storage;
    Arithmetic arithmetic;
    int experts, outputs, inputs, group_size;
    bool gated, reordered;
    Activation activation; /* if gated */
    bool gelu;

    int panels, padded_inputs, groups;
    int act_group;      /* BYTE_PRODUCTS: the inputs that share an activation scale */
    int max_squares[2]; /* the largest sum of squared codes in a sub-block, and in half of one */

    word *codes;          /* [experts][panels][lines][PANEL] */
    float *scales;        /* [experts][panels][groups][PANEL]; for FP4, like `bias` */
    uint8_t *zeros;       /* [experts][panels][groups][PANEL] */
    uint16_t *fp4_scales; /* likewise, in place of the zeros */
    int32_t *order;       /* [experts][inputs] */
    float *bias;          /* [experts][panels][PANEL] */
    size_t bytes;         /* of the pages that start at `codes` and hold all these */
} Matrix;

/* One expert's values, row by row as `kernels.weights` defines them. */
typedef struct {
    const uint8_t *codes;
    const float *scales;     /* NULL for floats */
    const uint8_t *zeros;    /* NULL for floats, FP8 and FP4 */
    const float *row_scales; /* for TWO_LEVEL_INT4 and FP4 */
    const int32_t *order;
    const float *bias;
} PlainWeights;

INLINE int bits_of(Storage storage) {
    return storage == FLOAT32 ? 32 : storage < FP8 ? 16 : storage < INT4 ? 8 : 4;
}

INLINE int block_lines(Storage storage) { return bits_of(storage) + (storage == TWO_LEVEL_INT4); }

/* The inputs in a word that is ready to multiply. */
INLINE int inputs_per_word(Arithmetic arithmetic) {
    return arithmetic == FLOAT_PRODUCTS ? 1 : arithmetic >= BYTE_PRODUCTS ? 4 : 2;
}

/* Whether the activation groups are half blocks: lines 0 to 3, and 4 to 7. */
INLINE bool splits_blocks(const Matrix *matrix) { return LANES == 8 && matrix->act_group < BLOCK; }

INLINE bool has_zeros(Storage storage) { return storage >= INT8 && storage != FP4; }

INLINE bool deals_blocks(const Matrix *m) { return m->storage == FP4 && m->act_group < BLOCK; }

/* A block is eight runs of four inputs, of `run` bytes. Those of its two halves take turns. */
INLINE void deal_block(int run, const void *from, void *to) {
    char runs[8 * 4 * sizeof(float)];
    memcpy(runs, from, 8 * run);
    UNROLLED for (int i = 0; i < 8; i++)
        memcpy((char *)to + (i % 4 * 2 + i / 4) * run, runs + i * run, run);
}

INLINE int result_width(const Matrix *matrix) { return matrix->outputs >> matrix->gated; }

INLINE ptrdiff_t panel_words(const Matrix *matrix) {
    return (ptrdiff_t)matrix->padded_inputs / BLOCK * block_lines(matrix->storage) * PANEL;
}

/* Where a panel (counted over all experts) has input `first`, the start of a block. */
INLINE const word *codes_at(const Matrix *m, ptrdiff_t panel, int first) {
    return m->codes + panel * panel_words(m) + first / BLOCK * block_lines(m->storage) * PANEL;
}

/* The inputs that share a scale in `PlainWeights`. */
INLINE int plain_group_size(const Matrix *matrix) {
    return matrix->storage == TWO_LEVEL_INT4 ? SUB_BLOCK : matrix->group_size;
}
