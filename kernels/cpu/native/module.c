/* The Python module, named MODULE. The wrappers beside this folder are its only callers. */

#ifdef __GLIBC__
#include <malloc.h>
#endif

#define JOIN(first, second) first##second
#define INIT_OF(module) JOIN(PyInit_, module)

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

#define METHOD(name) {#name, py_##name, METH_VARARGS, NULL}

static PyMethodDef methods[] = {
    METHOD(instruction_sets), METHOD(use_threads), METHOD(keep_freed_memory),
    METHOD(new_matrix),       METHOD(pack_expert), METHOD(multiply),
    METHOD(normalize),        METHOD(gate),        METHOD(route),
    METHOD(mix),              METHOD(block_words), METHOD(attend),
    METHOD(best),             METHOD(draw),        METHOD(score),
    METHOD(to_int8),          METHOD(to_int4),     METHOD(soft_cap),
    METHOD(convolve),         METHOD(recur),       METHOD(state_floats),
    METHOD(edit),             METHOD(rotate),      METHOD(layer_norm),
    METHOD(attend_packed),    METHOD(average),     {NULL},
};

PyMODINIT_FUNC INIT_OF(MODULE)(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, NAME_OF(MODULE), NULL, -1, methods};
    return PyModule_Create(&definition);
}
