/* The module's functions for packed sequences. */

#define MAX_PACKED_LENGTH (1 << 20)

static void take_sequences(Call *call, PyObject *starts, int rows, PackedJob *job) {
    int count = ANY;
    job->starts = take(call, starts, "starts", INTS, READ, &count, NULL);
    if (call->failed) return;
    job->sequences = count - 1;
    require(call, count && !job->starts[0] && job->starts[count - 1] == rows,
            "the sequences must cover the rows");
    for (int i = 1; i < count; i++) {
        int64_t length = (int64_t)job->starts[i] - job->starts[i - 1];
        require(call, 1 <= length && length <= MAX_PACKED_LENGTH, "a length is out of range");
        job->longest = MAX(job->longest, length);
    }
}

static PyObject *py_attend_packed(PyObject *module, PyObject *arguments) {
    PyObject *qkv, *starts, *output;
    PackedJob job = {.width = ANY};
    int narrow, rows = ANY;
    PARSE("ipOOO", &job.heads, &narrow, &qkv, &starts, &output);
    job.narrow = narrow;
    job.y = take(&call, output, "output", FLOATS, WRITE, &rows, &job.width);
    job.x = take(&call, qkv, "qkv", FLOATS, READ, &rows, &(int){3 * job.width});
    take_sequences(&call, starts, rows, &job);
    if (require(&call, job.heads > 0 && job.width % job.heads == 0, "the heads must fill a row"))
        job.head_dim = job.width / job.heads;
    require(&call, within(job.head_dim, 1, MAX_HEAD_DIM), "the head size must be at most 512");
    require(&call, (int64_t)job.sequences * job.heads <= LARGEST_SIZE, "there are too many heads");
    return finish(&call, begin(&call) && !attend_packed(&job));
}

static PyObject *py_average(PyObject *module, PyObject *arguments) {
    PyObject *x, *starts, *means;
    PackedJob job = {.width = ANY};
    int rows = ANY;
    PARSE("OOO", &x, &starts, &means);
    job.x = take(&call, x, "x", FLOATS, READ, &rows, &job.width);
    take_sequences(&call, starts, rows, &job);
    job.y = take(&call, means, "means", FLOATS, WRITE, &job.sequences, &job.width);
    return run_rows(&call, average_task, &job, job.sequences);
}
