/* The module's functions that quantize, pack and multiply matrices. */

#include <stdlib.h>

#define MATRIX "batchmill matrix " NAME_OF(MODULE) /* each instruction set has its own layout */
#define MAX_WIDTH (1 << 22)

static void drop_matrix(PyObject *capsule) {
    Matrix *matrix = PyCapsule_GetPointer(capsule, MATRIX);
    release_matrix(matrix);
    free(matrix);
}

static int as_matrix(PyObject *capsule, void *matrix) {
    return (*(Matrix **)matrix = PyCapsule_GetPointer(capsule, MATRIX)) != NULL;
}

static PyObject *py_new_matrix(PyObject *module, PyObject *arguments) {
    int storage, arithmetic, experts, outputs, inputs, group_size, gated, reordered, gelu;
    Activation activation;
    PARSE("iiiiiippO&p", &storage, &arithmetic, &experts, &outputs, &inputs, &group_size, &gated,
          &reordered, as_activation, &activation, &gelu);
    require(&call, within(storage, 0, STORAGES - 1), "unknown storage");
    require(&call, within(arithmetic, FLOAT_PRODUCTS, ROW_BYTE_PRODUCTS), "unknown arithmetic");
    require(&call, within(experts, 1, 1 << 16) && within(outputs, 1, MAX_WIDTH) &&
                       within(inputs, 1, MAX_WIDTH) && within(group_size, 1, MAX_WIDTH),
            "a matrix's sizes are out of range");
    if (!require(&call, !gated || outputs % 2 == 0, "a gated matrix needs two equal halves"))
        return NULL;
    Matrix *matrix = malloc(sizeof *matrix);
    if (!matrix) return PyErr_NoMemory();
    *matrix = (Matrix){storage, arithmetic, experts, outputs, inputs, group_size, gated, reordered};
    matrix->activation = activation, matrix->gelu = gelu;
    if (reserve_matrix(matrix)) return PyCapsule_New(matrix, MATRIX, drop_matrix);
    free(matrix);
    return PyErr_NoMemory();
}

static PyObject *py_pack_expert(PyObject *module, PyObject *arguments) {
    Matrix *m;
    int expert;
    PyObject *codes, *scales, *zeros, *row_scales, *order, *bias;
    PARSE("O&iOOOOOO", as_matrix, &m, &expert, &codes, &scales, &zeros, &row_scales, &order, &bias);
    int row_bytes = CEIL_DIV(m->inputs * bits_of(m->storage), 8);
    int groups = CEIL_DIV(m->inputs, plain_group_size(m));
    PlainWeights plain = {take(&call, codes, "codes", BYTES, READ, &m->outputs, &row_bytes)};
    if (m->storage >= FP8)
        plain.scales = take(&call, scales, "scales", FLOATS, READ, &m->outputs, &groups);
    if (has_zeros(m->storage))
        plain.zeros = take(&call, zeros, "zeros", BYTES, READ, &m->outputs, &groups);
    if (m->storage == TWO_LEVEL_INT4 || m->storage == FP4)
        plain.row_scales = take(&call, row_scales, "units", FLOATS, READ, &m->outputs, &(int){1});
    if (m->reordered) plain.order = take(&call, order, "order", INTS, READ, &m->inputs, NULL);
    plain.bias = take(&call, bias, "bias", FLOATS, OPTIONAL, &m->outputs, NULL);
    require(&call, within(expert, 0, m->experts - 1), "no such expert");
    require_ids(&call, plain.order, m->inputs, m->inputs,
                "the order names an input that is not there");
    if (begin(&call)) pack_expert(m, expert, &plain);
    return finish(&call, false);
}

static PyObject *py_rotate(PyObject *module, PyObject *arguments) {
    PyObject *matrix, *rotation;
    RotationJob job = {.rows = ANY, .width = ANY};
    PARSE("OO", &matrix, &rotation);
    job.matrix = take(&call, matrix, "matrix", FLOATS, WRITE, &job.rows, &job.width);
    job.rotation = take_rotation(&call, rotation, job.width);
    return run_rows(&call, rotate_task, &job, job.rows);
}

static PyObject *py_to_int8(PyObject *module, PyObject *arguments) {
    PyObject *matrix, *codes, *row_scales;
    Quantization q = {.rows = ANY, .width = ANY};
    PARSE("OffOO", &matrix, &q.max, &q.max_norm, &codes, &row_scales);
    q.matrix = take(&call, matrix, "matrix", FLOATS, READ, &q.rows, &q.width);
    q.codes = take(&call, codes, "codes", BYTES, WRITE, &q.rows, &q.width);
    q.row_scales = take(&call, row_scales, "units", FLOATS, WRITE, &q.rows, &(int){1});
    require(&call, q.width % SUB_BLOCK == 0, "the width must be a whole number of runs");
    return run_rows(&call, int8_task, &q, q.rows);
}

static PyObject *py_to_int4(PyObject *module, PyObject *arguments) {
    PyObject *matrix, *importance, *codes, *scales, *zeros, *row_scales;
    Quantization q = {.rows = ANY, .width = ANY};
    PARSE("OOffOOOO", &matrix, &importance, &q.max, &q.max_norm, &codes, &scales, &zeros,
          &row_scales);
    q.matrix = take(&call, matrix, "matrix", FLOATS, READ, &q.rows, &q.width);
    int sub_blocks = q.width / SUB_BLOCK;
    q.importance = take(&call, importance, "importance", FLOATS, READ, &q.width, NULL);
    q.codes = take(&call, codes, "codes", BYTES, WRITE, &q.rows, &(int){q.width / 2});
    q.scales = take(&call, scales, "scales", FLOATS, WRITE, &q.rows, &sub_blocks);
    q.zeros = take(&call, zeros, "zeros", BYTES, WRITE, &q.rows, &sub_blocks);
    q.row_scales = take(&call, row_scales, "units", FLOATS, WRITE, &q.rows, &(int){1});
    require(&call, q.width % SUB_BLOCK == 0, "the width must be a whole number of runs");
    return run_rows(&call, int4_task, &q, q.rows);
}

static PyObject *py_multiply(PyObject *module, PyObject *arguments) {
    Matrix *m;
    PyObject *x, *y, *norm, *rotation, *experts;
    Product p = {.pairs = ANY};
    int adds, rows = ANY;
    PARSE("O&OOOfOOpf", as_matrix, &m, &x, &y, &norm, &p.norm.eps, &rotation, &experts, &adds,
          &p.scale);
    p.matrix = m, p.adds = adds;
    p.x = take(&call, x, "x", FLOATS, READ, &rows, &m->inputs);
    p.y = take(&call, y, "y", FLOATS, WRITE, &p.pairs, &(int){result_width(m)});
    p.norm.weight = take(&call, norm, "norm", FLOATS, OPTIONAL, &m->inputs, NULL);
    p.rotation = take_rotation(&call, rotation, m->inputs);
    p.experts = take(&call, experts, "experts", INTS, OPTIONAL, &p.pairs, NULL);
    p.pairs_per_input = p.experts && rows > 0 ? MAX(p.pairs / rows, 1) : 1;
    require(&call, p.pairs == rows * p.pairs_per_input, "the rows of x and y do not match");
    require_ids(&call, p.experts, p.pairs, m->experts, "no such expert");
    return finish(&call, begin(&call) && !multiply(&p));
}
