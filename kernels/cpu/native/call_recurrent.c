/* The module's functions for the convolution and the recurrence. */

/* Reads (x, positions, sequence_of_row, first_rows, slots, states, y). */
static void take_step(Call *call, PyObject *arrays, int inputs, int outputs, int64_t slot_floats,
                      RecurrentStep *step) {
    PyObject *x, *positions, *sequences, *first_rows, *slots, *states, *y;
    if (!require(call, slot_floats <= LARGEST_SIZE, "the state is too large")) return;
    if ((call->failed = !PyArg_ParseTuple(arrays, "OOOOOOO", &x, &positions, &sequences,
                                          &first_rows, &slots, &states, &y)))
        return;
    int slot_count = ANY;
    *step = (RecurrentStep){.rows = ANY, .sequences = ANY, .slot_floats = slot_floats};
    step->x = take(call, x, "x", FLOATS, READ, &step->rows, &inputs);
    step->y = take(call, y, "y", FLOATS, WRITE, &step->rows, &outputs);
    step->positions = take(call, positions, "positions", INTS, READ, &step->rows, NULL);
    step->sequence_of_row = take(call, sequences, "sequences", INTS, READ, &step->rows, NULL);
    step->slots = take(call, slots, "slots", INTS, READ, &step->sequences, &(int){2});
    step->first_rows =
        take(call, first_rows, "first rows", INTS, READ, &(int){step->sequences + 1}, NULL);
    step->states = take(call, states, "states", FLOATS, WRITE, &slot_count, &step->slot_floats);
    require_ids(call, step->sequence_of_row, step->rows, step->sequences,
                "a row names no sequence");
    require_ids(call, step->first_rows, step->sequences + 1, step->rows + 1,
                "a sequence has rows that are not there");
    require_ids(call, step->slots, 2 * step->sequences, slot_count, "a slot is outside the cache");
    for (int row = 0; row < step->rows && !call->failed; row++) {
        int sequence = step->sequence_of_row[row];
        if (step->positions[row] < 0) continue;
        require(call, within(row, step->first_rows[sequence], step->first_rows[sequence + 1] - 1),
                "a row lies outside its sequence");
        require(call, old_state(step, sequence) != new_state(step, sequence),
                "a sequence writes the slot that it reads");
    }
}

static PyObject *py_convolve(PyObject *module, PyObject *arguments) {
    PyObject *weight, *bias, *arrays;
    Convolution c = {.taps = ANY, .channels = ANY};
    PARSE("OOpO", &weight, &bias, &c.silu, &arrays);
    c.weight = take(&call, weight, "weight", FLOATS, READ, &c.taps, &c.channels);
    c.bias = take(&call, bias, "bias", FLOATS, READ, &c.channels, NULL);
    require(&call, within(c.taps, 2, MAX_TAPS), "a convolution must have from 2 to 16 taps");
    take_step(&call, arrays, c.channels, c.channels, (c.taps - 1LL) * c.channels, &c.step);
    return run_rows(&call, convolve_task, &c, c.step.rows);
}

/* Reads (key_heads, value_heads, key_dim, value_dim, least_step, most_step). */
static int as_recurrence(PyObject *shape, void *recurrence) {
    Recurrence *r = recurrence;
    if (!PyArg_ParseTuple(shape, "iiiiff", &r->key_heads, &r->value_heads, &r->key_dim,
                          &r->value_dim, &r->least_step, &r->most_step))
        return false;
    Call call = {0};
    require(&call, within(r->key_dim, 1, 4096) && within(r->value_dim, 1, 4096),
            "a head's size must be at most 4096");
    return require(&call,
                   within(r->value_heads, 1, 4096) && r->key_heads > 0 &&
                       r->value_heads % r->key_heads == 0,
                   "the key heads must divide the value heads");
}

static int64_t state_floats(const Recurrence *r) {
    return (int64_t)r->value_heads * head_floats(r);
}

static PyObject *py_state_floats(PyObject *module, PyObject *arguments) {
    Recurrence r;
    if (!PyArg_ParseTuple(arguments, "O&", as_recurrence, &r)) return NULL;
    return PyLong_FromLongLong(state_floats(&r));
}

static PyObject *py_recur(PyObject *module, PyObject *arguments) {
    PyObject *rates, *step_bias, *skip, *arrays;
    Recurrence r = {0};
    PARSE("O&OOOO", as_recurrence, &r, &rates, &step_bias, &skip, &arrays);
    r.rates = take(&call, rates, "rates", FLOATS, READ, &r.value_heads, NULL);
    r.step_bias = take(&call, step_bias, "step bias", FLOATS, READ, &r.value_heads, NULL);
    r.skip = take(&call, skip, "skip", FLOATS, OPTIONAL, &r.value_heads, NULL);
    take_step(&call, arrays, input_width(&r), value_width(&r), state_floats(&r), &r.step);
    return finish(&call, begin(&call) && !recur(&r));
}
