/* The module's functions that work row by row: norms, gates, routing and sampling. */

static PyObject *py_normalize(PyObject *module, PyObject *arguments) {
    PyObject *x, *y, *norm;
    RowJob job = {.rows = ANY, .width = ANY};
    PARSE("OOOf", &x, &y, &norm, &job.norm.eps);
    job.norm.weight = take(&call, norm, "norm", FLOATS, READ, &job.width, NULL);
    job.x = take(&call, x, "x", FLOATS, READ, &job.rows, &job.width);
    job.y = take(&call, y, "y", FLOATS, WRITE, &job.rows, &job.width);
    return run_rows(&call, normalize_task, &job, job.rows);
}

static PyObject *py_layer_norm(PyObject *module, PyObject *arguments) {
    PyObject *x, *y, *norm, *bias;
    RowJob job = {.rows = ANY, .width = ANY};
    PARSE("OOOfO", &x, &y, &norm, &job.norm.eps, &bias);
    job.norm.weight = take(&call, norm, "norm", FLOATS, READ, &job.width, NULL);
    job.bias = take(&call, bias, "bias", FLOATS, READ, &job.width, NULL);
    job.x = take(&call, x, "x", FLOATS, READ, &job.rows, &job.width);
    job.y = take(&call, y, "y", FLOATS, WRITE, &job.rows, &job.width);
    return run_rows(&call, layer_norm_task, &job, job.rows);
}

static PyObject *py_gate(PyObject *module, PyObject *arguments) {
    PyObject *x, *y;
    RowJob job = {.rows = ANY, .width = ANY};
    PARSE("OOO&", &x, &y, as_activation, &job.activation);
    job.y = take(&call, y, "y", FLOATS, WRITE, &job.rows, &job.width);
    job.x = take(&call, x, "x", FLOATS, READ, &job.rows, &(int){2 * job.width});
    return run_rows(&call, gate_task, &job, job.rows);
}

static PyObject *py_soft_cap(PyObject *module, PyObject *arguments) {
    PyObject *x, *y;
    RowJob job = {.rows = ANY, .width = ANY};
    PARSE("OOf", &x, &y, &job.cap);
    job.x = take(&call, x, "x", FLOATS, READ, &job.rows, &job.width);
    job.y = take(&call, y, "y", FLOATS, WRITE, &job.rows, &job.width);
    return run_rows(&call, soft_cap_task, &job, job.rows);
}

static PyObject *py_route(PyObject *module, PyObject *arguments) {
    PyObject *logits, *chosen, *weights, *bias;
    RouteJob job = {.rows = ANY, .experts = ANY, .slots = ANY};
    int renormalize;
    PARSE("OOOpO", &logits, &chosen, &weights, &renormalize, &bias);
    job.renormalize = renormalize;
    job.logits = take(&call, logits, "logits", FLOATS, READ, &job.rows, &job.experts);
    job.chosen = take(&call, chosen, "experts", INTS, WRITE, &job.rows, &job.slots);
    job.weights = take(&call, weights, "shares", FLOATS, WRITE, &job.rows, &job.slots);
    job.bias = take(&call, bias, "bias", FLOATS, OPTIONAL, &job.experts, NULL);
    require(&call, !job.bias || job.experts <= MAX_SIGMOID_EXPERTS, "there are too many experts");
    require(&call, within(job.slots, 1, job.experts), "there are more slots than experts, or none");
    return run_rows(&call, route_task, &job, job.rows);
}

static PyObject *py_mix(PyObject *module, PyObject *arguments) {
    PyObject *residual, *outputs, *weights;
    SumJob job = {.rows = ANY, .slots = ANY, .width = ANY};
    int pairs = ANY;
    PARSE("OOOf", &residual, &outputs, &weights, &job.scale);
    job.residual = take(&call, residual, "residual", FLOATS, WRITE, &job.rows, &job.width);
    job.weights = take(&call, weights, "shares", FLOATS, READ, &job.rows, &job.slots);
    job.outputs = take(&call, outputs, "outputs", FLOATS, READ, &pairs, &job.width);
    require(&call, pairs == (int64_t)job.rows * job.slots, "each share needs one row of outputs");
    return run_rows(&call, sum_task, &job, job.rows);
}

static void require_edits(Call *call, const Edits *e) {
    require(call, e->words >= CEIL_DIV(e->width, 32), "the masks are narrower than the logits");
    for (int row = 0; !call->failed && row < e->rows; row++) {
        int64_t count = (int64_t)e->biases[row] + e->seen[row];
        bool is_inside = (e->start[row] | e->biases[row] | e->seen[row]) >= 0 &&
                         e->start[row] + count <= e->entries;
        if (require(call, is_inside, "a row's entries lie outside the table"))
            require_ids(call, e->ids + e->start[row], count, e->width, "an entry has no logit");
        bool has_masks = within(e->allowed[row], NO_MASK, e->mask_count - 1) &&
                         within(e->asides[row], NO_MASK, e->mask_count - 1);
        require(call, has_masks, "there is no such mask");
    }
}

static PyObject *py_edit(PyObject *module, PyObject *arguments) {
    PyObject *logits, *ids, *amounts, *masks, *start, *biases, *seen, *divisor, *allowed, *asides;
    PARSE("OOOOOOOOOO", &logits, &ids, &amounts, &masks, &start, &biases, &seen, &divisor, &allowed,
          &asides);
    Edits e = {.rows = ANY, .width = ANY, .entries = ANY, .mask_count = ANY, .words = ANY};
    e.logits = take(&call, logits, "logits", FLOATS, WRITE, &e.rows, &e.width);
    e.ids = take(&call, ids, "ids", INTS, READ, &e.entries, NULL);
    e.amounts = take(&call, amounts, "amounts", FLOATS, READ, &e.entries, NULL);
    e.masks = take(&call, masks, "masks", INTS, READ, &e.mask_count, &e.words);
    e.start = take(&call, start, "start", INTS, READ, &e.rows, NULL);
    e.biases = take(&call, biases, "biases", INTS, READ, &e.rows, NULL);
    e.seen = take(&call, seen, "seen", INTS, READ, &e.rows, NULL);
    e.divisor = take(&call, divisor, "divisor", FLOATS, READ, &e.rows, NULL);
    e.allowed = take(&call, allowed, "allowed", INTS, READ, &e.rows, NULL);
    e.asides = take(&call, asides, "asides", INTS, READ, &e.rows, NULL);
    require_edits(&call, &e);
    return run_rows(&call, edit_task, &e, e.rows);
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
    return run_rows(&call, best_task, &(BestJob){logits, best}, logits.rows);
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
    return run_rows(&call, score_task, &s, s.logits.rows);
}
