/* Python arrays as checked C pointers. No kernel runs on anything that was not checked here.
 *
 * A call takes all its arrays and states its conditions without looking at errors: after the first
 * they do nothing. `begin` then says whether to run, and `finish` cleans up either way. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "simd.h"

#define MAX_ARRAYS 12
#define ANY (-1)

typedef struct {
    Py_buffer arrays[MAX_ARRAYS];
    int taken;
    bool failed;
    PyThreadState *python; /* while a kernel runs */
} Call;

#define QUOTE(name) #name
#define NAME_OF(module) QUOTE(module)

/* Starts a function's `call`. */
#define PARSE(format, ...)                                                                         \
    Call call = {0};                                                                               \
    if (!PyArg_ParseTuple(arguments, format, __VA_ARGS__)) return NULL

INLINE bool within(int value, int least, int most) { return least <= value && value <= most; }

typedef enum { FLOATS = 'f', INTS = 'i', BYTES = 'B' } Element;
typedef enum { READ, WRITE, OPTIONAL } Access;

/* The data of a contiguous array of this element and shape; NULL for an OPTIONAL None.
 * A size that is ANY is filled in. A one-dimensional array has no `columns`. */
void *take(Call *call, PyObject *array, const char *name, Element element, Access access, int *rows,
           int *columns);

/* Raises ValueError unless `condition` holds. Returns false after any failure. */
bool require(Call *call, bool condition, const char *message);

/* Requires 0 <= id < end of each id. */
void require_ids(Call *call, const int32_t *ids, ptrdiff_t count, int end, const char *message);

/* Unless a check failed, releases the GIL, locks the thread pool and returns true. */
bool begin(Call *call);

/* Returns None, or NULL with the error set. */
PyObject *finish(Call *call, bool out_of_memory);
