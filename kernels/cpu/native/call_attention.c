/* The module's functions for attention. */

/* Reads (heads, kv_heads, head_dim, window, precision, reads_only, scale, pairs, pair_distance). */
static int as_attention(PyObject *shape, void *attention) {
    Attention *a = attention;
    int precision, reads_only;
    if (!PyArg_ParseTuple(shape, "iiiiipfii", &a->heads, &a->kv_heads, &a->head_dim, &a->window,
                          &precision, &reads_only, &a->scale, &a->pairs, &a->pair_distance))
        return false;
    a->precision = precision, a->reads_only = reads_only;
    Call call = {0};
    require(&call, within(a->head_dim, 2, MAX_HEAD_DIM) && a->head_dim % 2 == 0,
            "the head size must be even and at most 512");
    require(&call, a->pairs >= 0 && within(a->pair_distance, a->pairs, a->head_dim / 2),
            "the pairs that RoPE turns do not fit in a head");
    require(&call, within(a->heads, 1, 4096) && a->kv_heads > 0 && a->heads % a->kv_heads == 0,
            "the KV heads must divide the heads");
    require(&call, within(precision, FLOAT_CACHE, INT8_CACHE), "unknown precision");
    return require(&call, a->window >= 0, "the window is negative");
}

static int block_words(const Attention *a) { return a->kv_heads * page_words(a); }

static PyObject *py_block_words(PyObject *module, PyObject *arguments) {
    Attention a;
    return PyArg_ParseTuple(arguments, "O&", as_attention, &a) ? PyLong_FromLong(block_words(&a))
                                                               : NULL;
}

static void require_slots(Call *call, const Attention *a, int sequences, int blocks, int reach) {
    require_ids(call, a->sequence_of_row, a->rows, sequences, "a row names no sequence");
    for (int row = 0; row < a->rows && !call->failed; row++) {
        int position = a->positions[row], used = position / BLOCK_TOKENS + 1;
        if (position < 0) continue;
        require(call, !a->pairs || position < reach, "a position is beyond the rotary table");
        require(call, used <= a->table_width, "a position is beyond its block table");
        bool next_covers_it = row + 1 < a->rows && a->positions[row + 1] > position &&
                              a->sequence_of_row[row + 1] == a->sequence_of_row[row];
        if (!next_covers_it)
            require_ids(call, blocks_of(a, row), used, blocks, "a block is outside the cache");
    }
}

static PyObject *py_attend(PyObject *module, PyObject *arguments) {
    PyObject *rotary, *rotation, *sinks, *query_norm, *key_norm, *value_norm;
    PyObject *qkv, *positions, *sequences, *tables, *cache, *output;
    Attention a = {.rows = ANY, .table_width = ANY};
    int reach = ANY, sequence_count = ANY, blocks = ANY;
    PARSE("O&OOOOfOfOfOOOOOO", as_attention, &a, &rotary, &rotation, &sinks, &query_norm,
          &a.query_norm.eps, &key_norm, &a.key_norm.eps, &value_norm, &a.value_norm.eps, &qkv,
          &positions, &sequences, &tables, &cache, &output);
    int qkv_width = qkv_heads(&a) * a.head_dim;
    if (a.pairs)
        a.rotary = take(&call, rotary, "rotary", FLOATS, READ, &reach, &(int){2 * a.pairs});
    a.rotation = take_rotation(&call, rotation, a.head_dim);
    a.sinks = take(&call, sinks, "sinks", FLOATS, OPTIONAL, &a.heads, NULL);
    a.query_norm.weight =
        take(&call, query_norm, "query norm", FLOATS, OPTIONAL, &a.head_dim, NULL);
    a.key_norm.weight = take(&call, key_norm, "key norm", FLOATS, OPTIONAL, &a.head_dim, NULL);
    a.value_norm.weight =
        take(&call, value_norm, "value norm", FLOATS, OPTIONAL, &a.head_dim, NULL);
    a.qkv = take(&call, qkv, "qkv", FLOATS, READ, &a.rows, &qkv_width);
    a.positions = take(&call, positions, "positions", INTS, READ, &a.rows, NULL);
    a.sequence_of_row = take(&call, sequences, "sequences", INTS, READ, &a.rows, NULL);
    a.block_tables = take(&call, tables, "tables", INTS, READ, &sequence_count, &a.table_width);
    a.cache = take(&call, cache, "cache", INTS, WRITE, &blocks, &(int){block_words(&a)});
    a.output = take(&call, output, "output", FLOATS, WRITE, &a.rows, &(int){a.heads * a.head_dim});
    require_slots(&call, &a, sequence_count, blocks, reach);
    return finish(&call, begin(&call) && !attend(&a));
}
