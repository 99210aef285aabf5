/* The Python module, named MODULE. The wrappers beside this folder are its only callers. */
#include "arguments.h"
#include "attention.h"
#include "matmul.h"
#include "pool.h"
#include "quantize.h"
#include "sampler.h"

#include <stdlib.h>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#define QUOTE(name) #name
#define NAME_OF(module) QUOTE(module)
#define JOIN(first, second) first##second
#define INIT_OF(module) JOIN(PyInit_, module)

#define MATRIX "batchmill matrix " NAME_OF(MODULE) /* each instruction set has its own layout */
#define MAX_WIDTH (1 << 22)

#define PARSE(format, ...)                                                                         \
    Call call = {0};                                                                               \
    if (!PyArg_ParseTuple(arguments, format, __VA_ARGS__)) return NULL

static bool within(int value, int least, int most) { return least <= value && value <= most; }

static PyObject *py_instruction_sets(PyObject *module, PyObject *unused) {
    int usable = 1;
#ifdef __x86_64__
#define HAS __builtin_cpu_supports
    if (HAS("avx2") && HAS("fma")) usable = 2;
    if (usable == 2 && HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl") &&
        HAS("avx512vnni"))
        usable = HAS("avx512bf16") ? 4 : 3;
#endif
    return PyLong_FromLong(usable);
}

static PyObject *py_use_threads(PyObject *module, PyObject *arguments) {
    int threads;
    PARSE("i", &threads);
    require(&call, within(threads, 1, MAX_THREADS), "threads must be from 1 to 1024");
    if (begin(&call)) pool_resize(threads);
    return finish(&call, false);
}

/* A step frees the same large buffers that the next one needs. Keeping them saves page faults. */
static PyObject *py_keep_freed_memory(PyObject *module, PyObject *unused) {
#ifdef __GLIBC__
    malloc_trim(0);
    mallopt(M_MMAP_THRESHOLD, 32 << 20);
    mallopt(M_TRIM_THRESHOLD, 128 << 20);
#endif
    Py_RETURN_NONE;
}

static void drop_matrix(PyObject *capsule) {
    Matrix *matrix = PyCapsule_GetPointer(capsule, MATRIX);
    release_matrix(matrix);
    free(matrix);
}

static int as_matrix(PyObject *capsule, void *matrix) {
    return (*(Matrix **)matrix = PyCapsule_GetPointer(capsule, MATRIX)) != NULL;
}

static PyObject *py_new_matrix(PyObject *module, PyObject *arguments) {
    int storage, arithmetic, experts, outputs, inputs, group_size, gated, reordered;
    PARSE("iiiiiipp", &storage, &arithmetic, &experts, &outputs, &inputs, &group_size, &gated,
          &reordered);
    require(&call, within(storage, 0, STORAGES - 1), "unknown storage");
    require(&call, within(arithmetic, FLOAT_PRODUCTS, BYTE_PRODUCTS), "unknown arithmetic");
    require(&call, within(experts, 1, 1 << 16) && within(outputs, 1, MAX_WIDTH) &&
                       within(inputs, 1, MAX_WIDTH) && within(group_size, 1, MAX_WIDTH),
            "a matrix's sizes are out of range");
    if (!require(&call, !gated || outputs % 2 == 0, "a gated matrix needs two equal halves"))
        return NULL;
    Matrix *matrix = malloc(sizeof *matrix);
    if (!matrix) return PyErr_NoMemory();
    *matrix = (Matrix){storage, arithmetic, experts, outputs, inputs, group_size, gated, reordered};
    if (reserve_matrix(matrix)) return PyCapsule_New(matrix, MATRIX, drop_matrix);
    free(matrix);
    return PyErr_NoMemory();
}

static PyObject *py_pack_expert(PyObject *module, PyObject *arguments) {
    Matrix *m;
    int expert;
    PyObject *codes, *scales, *zeros, *units, *order, *bias;
    PARSE("O&iOOOOOO", as_matrix, &m, &expert, &codes, &scales, &zeros, &units, &order, &bias);
    int row_bytes = CEIL_DIV(m->inputs * bits_of(m->storage), 8);
    int groups = CEIL_DIV(m->inputs, plain_group_size(m));
    PlainWeights plain = {take(&call, codes, "codes", BYTES, READ, &m->outputs, &row_bytes)};
    if (m->storage >= FP8)
        plain.scales = take(&call, scales, "scales", FLOATS, READ, &m->outputs, &groups);
    if (m->storage >= INT8)
        plain.zeros = take(&call, zeros, "zeros", BYTES, READ, &m->outputs, &groups);
    if (m->storage == MULTIPLIED_INT4)
        plain.units = take(&call, units, "units", FLOATS, READ, &m->outputs, &(int){1});
    if (m->reordered) plain.order = take(&call, order, "order", INTS, READ, &m->inputs, NULL);
    plain.bias = take(&call, bias, "bias", FLOATS, OPTIONAL, &m->outputs, NULL);
    require(&call, within(expert, 0, m->experts - 1), "no such expert");
    require_ids(&call, plain.order, m->inputs, m->inputs,
                "the order names an input that is not there");
    if (begin(&call)) pack_expert(m, expert, &plain);
    return finish(&call, false);
}

static PyObject *py_to_int8(PyObject *module, PyObject *arguments) {
    PyObject *matrix, *codes, *units;
    Quantization q = {.rows = ANY, .width = ANY};
    PARSE("OffOO", &matrix, &q.peak, &q.run_length, &codes, &units);
    q.matrix = take(&call, matrix, "matrix", FLOATS, READ, &q.rows, &q.width);
    q.codes = take(&call, codes, "codes", BYTES, WRITE, &q.rows, &q.width);
    q.units = take(&call, units, "units", FLOATS, WRITE, &q.rows, &(int){1});
    require(&call, q.width % RUN == 0, "the width must be a whole number of runs");
    if (begin(&call)) quantize_int8(&q);
    return finish(&call, false);
}

static PyObject *py_to_int4(PyObject *module, PyObject *arguments) {
    PyObject *matrix, *importance, *codes, *scales, *zeros, *units;
    Quantization q = {.rows = ANY, .width = ANY};
    PARSE("OOffOOOO", &matrix, &importance, &q.peak, &q.run_length, &codes, &scales, &zeros,
          &units);
    q.matrix = take(&call, matrix, "matrix", FLOATS, READ, &q.rows, &q.width);
    int runs = q.width / RUN;
    q.importance = take(&call, importance, "importance", FLOATS, READ, &q.width, NULL);
    q.codes = take(&call, codes, "codes", BYTES, WRITE, &q.rows, &(int){q.width / 2});
    q.scales = take(&call, scales, "scales", FLOATS, WRITE, &q.rows, &runs);
    q.zeros = take(&call, zeros, "zeros", BYTES, WRITE, &q.rows, &runs);
    q.units = take(&call, units, "units", FLOATS, WRITE, &q.rows, &(int){1});
    require(&call, q.width % RUN == 0, "the width must be a whole number of runs");
    if (begin(&call)) quantize_int4(&q);
    return finish(&call, false);
}

static PyObject *py_multiply(PyObject *module, PyObject *arguments) {
    Matrix *m;
    PyObject *x, *y, *norm, *experts;
    Product p = {.pairs = ANY};
    int adds, rows = ANY;
    PARSE("O&OOOfOpf", as_matrix, &m, &x, &y, &norm, &p.norm.eps, &experts, &adds, &p.scale);
    p.matrix = m, p.adds = adds;
    p.x = take(&call, x, "x", FLOATS, READ, &rows, &m->inputs);
    p.y = take(&call, y, "y", FLOATS, WRITE, &p.pairs, &(int){result_width(m)});
    p.norm.weight = take(&call, norm, "norm", FLOATS, OPTIONAL, &m->inputs, NULL);
    p.experts = take(&call, experts, "experts", INTS, OPTIONAL, &p.pairs, NULL);
    p.pairs_per_input = p.experts && rows > 0 ? MAX(p.pairs / rows, 1) : 1;
    require(&call, p.pairs == rows * p.pairs_per_input, "the rows of x and y do not match");
    require_ids(&call, p.experts, p.pairs, m->experts, "no such expert");
    return finish(&call, begin(&call) && !multiply(&p));
}

static PyObject *py_normalize(PyObject *module, PyObject *arguments) {
    PyObject *x, *y, *norm;
    RowJob job = {.rows = ANY, .width = ANY};
    PARSE("OOOf", &x, &y, &norm, &job.norm.eps);
    job.norm.weight = take(&call, norm, "norm", FLOATS, READ, &job.width, NULL);
    job.x = take(&call, x, "x", FLOATS, READ, &job.rows, &job.width);
    job.y = take(&call, y, "y", FLOATS, WRITE, &job.rows, &job.width);
    if (begin(&call)) normalize_rows(&job);
    return finish(&call, false);
}

static PyObject *py_gate(PyObject *module, PyObject *arguments) {
    PyObject *x, *y;
    RowJob job = {.rows = ANY, .width = ANY};
    PARSE("OO", &x, &y);
    job.y = take(&call, y, "y", FLOATS, WRITE, &job.rows, &job.width);
    job.x = take(&call, x, "x", FLOATS, READ, &job.rows, &(int){2 * job.width});
    if (begin(&call)) gate_rows(&job);
    return finish(&call, false);
}

static PyObject *py_route(PyObject *module, PyObject *arguments) {
    PyObject *logits, *chosen, *shares;
    RouteJob job = {.rows = ANY, .experts = ANY, .slots = ANY};
    int renormalize;
    PARSE("OOOp", &logits, &chosen, &shares, &renormalize);
    job.renormalize = renormalize;
    job.logits = take(&call, logits, "logits", FLOATS, READ, &job.rows, &job.experts);
    job.chosen = take(&call, chosen, "experts", INTS, WRITE, &job.rows, &job.slots);
    job.shares = take(&call, shares, "shares", FLOATS, WRITE, &job.rows, &job.slots);
    require(&call, within(job.slots, 1, job.experts), "there are more slots than experts, or none");
    if (begin(&call)) route(&job);
    return finish(&call, false);
}

static PyObject *py_mix(PyObject *module, PyObject *arguments) {
    PyObject *residual, *outputs, *shares;
    MixJob job = {.rows = ANY, .slots = ANY, .width = ANY};
    int pairs = ANY;
    PARSE("OOOf", &residual, &outputs, &shares, &job.scale);
    job.residual = take(&call, residual, "residual", FLOATS, WRITE, &job.rows, &job.width);
    job.shares = take(&call, shares, "shares", FLOATS, READ, &job.rows, &job.slots);
    job.outputs = take(&call, outputs, "outputs", FLOATS, READ, &pairs, &job.width);
    require(&call, pairs == (int64_t)job.rows * job.slots, "each share needs one row of outputs");
    if (begin(&call)) mix(&job);
    return finish(&call, false);
}

/* Reads (heads, kv_heads, head_dim, window, narrow, scale). */
static int as_attention(PyObject *shape, void *attention) {
    Attention *a = attention;
    int narrow;
    if (!PyArg_ParseTuple(shape, "iiiipf", &a->heads, &a->kv_heads, &a->head_dim, &a->window,
                          &narrow, &a->scale))
        return false;
    a->narrow = narrow;
    Call call = {0};
    require(&call, within(a->head_dim, 2, MAX_HEAD_DIM) && a->head_dim % 2 == 0,
            "the head size must be even and at most 256");
    require(&call, within(a->heads, 1, 4096) && a->kv_heads > 0 && a->heads % a->kv_heads == 0,
            "the KV heads must divide the heads");
    return require(&call, a->window >= 0, "the window is negative");
}

static int block_words(const Attention *a) { return a->kv_heads * page_words(a); }

static PyObject *py_block_words(PyObject *module, PyObject *arguments) {
    Attention a;
    return PyArg_ParseTuple(arguments, "O&", as_attention, &a) ? PyLong_FromLong(block_words(&a))
                                                               : NULL;
}

static void require_places(Call *call, const Attention *a, int sequences, int blocks, int reach) {
    require_ids(call, a->sequence_of_row, a->rows, sequences, "a row names no sequence");
    for (int row = 0; row < a->rows && !call->failed; row++) {
        int position = a->positions[row], used = position / BLOCK_TOKENS + 1;
        if (position < 0) continue;
        require(call, position < reach, "a position is beyond the rotary table");
        require(call, used <= a->table_width, "a position is beyond its block table");
        bool next_covers_it = row + 1 < a->rows && a->positions[row + 1] > position &&
                              a->sequence_of_row[row + 1] == a->sequence_of_row[row];
        if (!next_covers_it)
            require_ids(call, blocks_of(a, row), used, blocks, "a block is outside the cache");
    }
}

static PyObject *py_attend(PyObject *module, PyObject *arguments) {
    PyObject *rotary, *query_norm, *key_norm;
    PyObject *qkv, *positions, *sequences, *tables, *cache, *output;
    Attention a = {.rows = ANY, .table_width = ANY};
    int reach = ANY, sequence_count = ANY, blocks = ANY;
    PARSE("O&OOfOfOOOOOO", as_attention, &a, &rotary, &query_norm, &a.query_norm.eps, &key_norm,
          &a.key_norm.eps, &qkv, &positions, &sequences, &tables, &cache, &output);
    int qkv_width = (a.heads + 2 * a.kv_heads) * a.head_dim;
    a.rotary = take(&call, rotary, "rotary", FLOATS, READ, &reach, &a.head_dim);
    a.query_norm.weight =
        take(&call, query_norm, "query norm", FLOATS, OPTIONAL, &a.head_dim, NULL);
    a.key_norm.weight = take(&call, key_norm, "key norm", FLOATS, OPTIONAL, &a.head_dim, NULL);
    a.qkv = take(&call, qkv, "qkv", FLOATS, READ, &a.rows, &qkv_width);
    a.positions = take(&call, positions, "positions", INTS, READ, &a.rows, NULL);
    a.sequence_of_row = take(&call, sequences, "sequences", INTS, READ, &a.rows, NULL);
    a.block_tables = take(&call, tables, "tables", INTS, READ, &sequence_count, &a.table_width);
    a.cache = take(&call, cache, "cache", INTS, WRITE, &blocks, &(int){block_words(&a)});
    a.output = take(&call, output, "output", FLOATS, WRITE, &a.rows, &(int){a.heads * a.head_dim});
    require_places(&call, &a, sequence_count, blocks, reach);
    return finish(&call, begin(&call) && !attend(&a));
}

static Logits take_logits(Call *call, PyObject *array, int tokens) {
    Logits logits = {.rows = ANY, .width = ANY, .tokens = tokens};
    logits.values = take(call, array, "logits", FLOATS, READ, &logits.rows, &logits.width);
    require(call, within(tokens, 1, logits.width), "there are more tokens than logits, or none");
    return logits;
}

static PyObject *py_best(PyObject *module, PyObject *arguments) {
    PyObject *array, *chosen;
    int tokens;
    PARSE("OiO", &array, &tokens, &chosen);
    Logits logits = take_logits(&call, array, tokens);
    int32_t *best = take(&call, chosen, "chosen", INTS, WRITE, &logits.rows, NULL);
    if (begin(&call)) choose_best(logits, best);
    return finish(&call, false);
}

static PyObject *py_draw(PyObject *module, PyObject *arguments) {
    PyObject *array, *temperature, *min_p, *top_k, *top_p, *surprise, *uniform, *chosen, *surprises;
    int tokens;
    PARSE("OiOOOOOOOO", &array, &tokens, &temperature, &min_p, &top_k, &top_p, &surprise, &uniform,
          &chosen, &surprises);
    Draws d = {take_logits(&call, array, tokens)};
    int *rows = &d.logits.rows;
    d.temperature = take(&call, temperature, "temperature", FLOATS, READ, rows, NULL);
    d.min_p = take(&call, min_p, "min_p", FLOATS, READ, rows, NULL);
    d.top_k = take(&call, top_k, "top_k", INTS, READ, rows, NULL);
    d.top_p = take(&call, top_p, "top_p", FLOATS, READ, rows, NULL);
    d.max_surprise = take(&call, surprise, "max_surprise", FLOATS, READ, rows, NULL);
    d.uniform = take(&call, uniform, "uniform", FLOATS, READ, rows, NULL);
    d.chosen = take(&call, chosen, "chosen", INTS, WRITE, rows, NULL);
    d.surprises = take(&call, surprises, "surprises", FLOATS, WRITE, rows, NULL);
    return finish(&call, begin(&call) && !draw(&d));
}

static PyObject *py_score(PyObject *module, PyObject *arguments) {
    PyObject *array, *targets, *logprobs, *top_ids, *top_logprobs;
    int tokens;
    PARSE("OiOOOO", &array, &tokens, &targets, &logprobs, &top_ids, &top_logprobs);
    Scores s = {take_logits(&call, array, tokens), .top = ANY};
    int *rows = &s.logits.rows;
    s.targets = take(&call, targets, "targets", INTS, READ, rows, NULL);
    s.logprobs = take(&call, logprobs, "logprobs", FLOATS, WRITE, rows, NULL);
    s.top_ids = take(&call, top_ids, "top ids", INTS, WRITE, rows, &s.top);
    s.top_logprobs = take(&call, top_logprobs, "top logprobs", FLOATS, WRITE, rows, &s.top);
    require(&call, s.top <= tokens, "more top tokens are asked for than there are");
    require_ids(&call, s.targets, *rows, s.logits.width, "a target has no logit");
    if (begin(&call)) score(&s);
    return finish(&call, false);
}

#define METHOD(name) {#name, py_##name, METH_VARARGS, NULL}

static PyMethodDef methods[] = {
    METHOD(instruction_sets), METHOD(use_threads), METHOD(keep_freed_memory),
    METHOD(new_matrix),       METHOD(pack_expert), METHOD(multiply),
    METHOD(normalize),        METHOD(gate),        METHOD(route),
    METHOD(mix),              METHOD(block_words), METHOD(attend),
    METHOD(best),             METHOD(draw),        METHOD(score),
    METHOD(to_int8),          METHOD(to_int4),     {NULL},
};

PyMODINIT_FUNC INIT_OF(MODULE)(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, NAME_OF(MODULE), NULL, -1, methods};
    return PyModule_Create(&definition);
}
