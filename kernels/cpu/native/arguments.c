/* Python arrays as checked C pointers. No kernel runs on anything that was not checked here.
 *
 * A call takes all its arrays and states its conditions without looking at errors: after the first
 * they do nothing. `begin` then says whether to run, and `finish` cleans up either way. */

#include <pthread.h>

#define MAX_ARRAYS 16
#define LARGEST_SIZE (1 << 28) /* so that sums and small multiples of sizes fit an int */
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

static pthread_mutex_t one_kernel_at_a_time = PTHREAD_MUTEX_INITIALIZER;

static bool has_size(const Py_buffer *view, int axis, int *size) {
    if (*size == ANY && view->shape[axis] <= LARGEST_SIZE) *size = (int)view->shape[axis];
    return view->shape[axis] == *size;
}

/* The data of a contiguous array of this element and shape; NULL for an OPTIONAL None.
 * A size that is ANY is filled in. A one-dimensional array has no `columns`. */
void *take(Call *call, PyObject *array, const char *name, Element element, Access access, int *rows,
           int *columns) {
    if (call->failed || (access == OPTIONAL && array == Py_None)) return NULL;
    Py_buffer *view = &call->arrays[call->taken];
    int flags = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | (access == WRITE ? PyBUF_WRITABLE : 0);
    if ((call->failed = PyObject_GetBuffer(array, view, flags) < 0)) return NULL;
    call->taken++;
    bool right_element = view->format[0] == (char)element && !view->format[1];
    if (!right_element || (uintptr_t)view->buf % view->itemsize)
        PyErr_Format(PyExc_TypeError, "%s must hold aligned '%c' elements, not '%s'", name, element,
                     view->format);
    else if (view->ndim != (columns ? 2 : 1))
        PyErr_Format(PyExc_ValueError, "%s has %d dimensions", name, view->ndim);
    else if (!has_size(view, 0, rows))
        PyErr_Format(PyExc_ValueError, "%s has length %zd, not %d", name, view->shape[0], *rows);
    else if (columns && !has_size(view, 1, columns))
        PyErr_Format(PyExc_ValueError, "%s has width %zd, not %d", name, view->shape[1], *columns);
    else
        return view->buf;
    call->failed = true;
    return NULL;
}

/* Raises ValueError unless `condition` holds. Returns false after any failure. */
bool require(Call *call, bool condition, const char *message) {
    if (!call->failed && !condition) {
        PyErr_SetString(PyExc_ValueError, message);
        call->failed = true;
    }
    return !call->failed;
}

/* Requires 0 <= id < end of each id. */
void require_ids(Call *call, const int32_t *ids, ptrdiff_t count, int end, const char *message) {
    if (call->failed || !ids) return;
    int outside = 0;
    for (ptrdiff_t i = 0; i < count; i++) outside |= (uint32_t)ids[i] >= (uint32_t)end;
    require(call, !outside, message);
}

/* Reads a `kernels.activations.Activation`. */
static int as_activation(PyObject *tuple, void *activation) {
    Activation *f = activation;
    if (!PyArg_ParseTuple(tuple, "ffffp", &f->slope, &f->cubic, &f->limit, &f->offset,
                          &f->times_gate))
        return false;
    f->is_silu = f->slope == 1 && !f->cubic && isinf(f->limit) && !f->offset && f->times_gate;
    return true;
}

/* A rotation of rows of `length`, from its factors or None. */
static Rotation take_rotation(Call *call, PyObject *factors, int length) {
    Rotation r = {.width = ANY};
    r.factors = take(call, factors, "rotation", FLOATS, OPTIONAL, &r.width, NULL);
    bool fits = r.width >= MIN_ROTATION && !(r.width & (r.width - 1)) && length % r.width == 0;
    require(call, !r.factors || fits, "a rotation needs a power of two that divides the row");
    return r;
}

/* Unless a check failed, releases the GIL, locks the thread pool and returns true. */
bool begin(Call *call) {
    if (call->failed) return false;
    call->python = PyEval_SaveThread();
    pthread_mutex_lock(&one_kernel_at_a_time);
    return true;
}

/* Returns None, or NULL with the error set. */
PyObject *finish(Call *call, bool out_of_memory) {
    if (call->python) {
        pthread_mutex_unlock(&one_kernel_at_a_time);
        PyEval_RestoreThread(call->python);
    }
    while (call->taken) PyBuffer_Release(&call->arrays[--call->taken]);
    if (call->failed) return NULL;
    return out_of_memory ? PyErr_NoMemory() : Py_NewRef(Py_None);
}

/* Ends a call whose kernel is one `task` over the rows, and needs no scratch. */
static PyObject *run_rows(Call *call, Task *task, const void *job, int rows) {
    if (begin(call)) pool_run(task, job, rows, rows);
    return finish(call, false);
}
