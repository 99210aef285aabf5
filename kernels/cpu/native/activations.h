/* Activations as the matrix product reads them: in tiles of TILE_ROWS rows, interleaved by slices.
 * A slice holds a few words of the first row, then as many of the second, and so on.
 *
 * That is SLICE_WORDS words, but for BYTE_PRODUCTS, where it is an activation group: the inputs
 * that share a scale. A group starts with two header words for each row: the initial value of its
 * sums, which cancels BYTE_ZERO, and its scale. */

/* A row's true product is scale * (its total + offset). */
typedef struct {
    float scale;
    int32_t offset; /* for ROW_BYTE_PRODUCTS, where it cancels BYTE_ZERO */
} RowUnits;

#define SLICE_WORDS 4
#define HEADER_WORDS 2
#define SUPER_BLOCK (8 * SUB_BLOCK) /* AVX2 computes its eight scales in one vector */

/* The words that hold the first `inputs` of a row, a whole number of activation groups. */
INLINE int activation_words(const Matrix *matrix, int inputs) {
    int headers = matrix->arithmetic == BYTE_PRODUCTS ? inputs / matrix->act_group : 0;
    return inputs / inputs_per_word(matrix->arithmetic) + headers * HEADER_WORDS;
}

/* These write one row's part of a group, and return the next position in the tile. */
INLINE word *put_header(word *to, int row, word start, word scale) {
    to[row] = start, to[TILE_ROWS + row] = scale;
    return to + HEADER_WORDS * TILE_ROWS;
}

INLINE word *put_slice(word *to, int row, int inputs, const void *bytes) {
    memcpy(to + row * inputs / 4, bytes, inputs);
    return to + TILE_ROWS * inputs / 4;
}

INLINE size_t scratch_inputs(const Matrix *m) { return ROUND_UP(m->padded_inputs, SUPER_BLOCK); }

/* The floats of aligned scratch that `pack_activations` needs. */
INLINE size_t scratch_floats(const Matrix *matrix) { return 2 * scratch_inputs(matrix); }
