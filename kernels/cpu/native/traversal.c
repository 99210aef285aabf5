/* Walking the KV tiles, as traversal.h describes them. */

#define LINE_WORDS (CACHE_LINE / (int)sizeof(word))

static bool sees(const Attention *a, int row, int start) {
    return a->positions[row] >= start && first_seen(a, row) < start + KV_TILE;
}

static bool share_tile(const Attention *a, int row, int other, int start) {
    if (a->sequence_of_row[row] == a->sequence_of_row[other]) return true;
    return MIN(a->positions[row], a->positions[other]) >= start + KV_TILE - 1 &&
           !memcmp(blocks_of(a, row) + start / BLOCK_TOKENS,
                   blocks_of(a, other) + start / BLOCK_TOKENS, sizeof(int32_t) * KV_TILE_BLOCKS);
}

bool next_kv_tile(const RowGroup *group, KvTile *kv) {
    const Attention *a = group->attention;
    int row = kv->end_row, start = kv->start;
    for (; row == group->end_row || !sees(a, row, start); row++) {
        if (row < group->end_row) continue;
        if ((start += KV_TILE) > group->last_position) return false;
        row = group->first_row - 1;
    }
    int end = row + 1, last = a->positions[row];
    for (; end < group->end_row && sees(a, end, start) && share_tile(a, row, end, start); end++)
        last = MAX(last, a->positions[end]);
    *kv = (KvTile){start, row, end, MIN((last - start) / BLOCK_TOKENS + 1, KV_TILE_BLOCKS)};
    const int32_t *blocks = blocks_of(a, row) + start / BLOCK_TOKENS;
    for (int i = 0; i < kv->blocks; i++) kv->pages[i] = page_of(a, blocks[i], group->kv_head);
    return true;
}

/* At the end it stays on the last page. */
static const word *next_page(Prefetcher *ahead) {
    if (ahead->block + 1 < ahead->kv.blocks) ahead->block++;
    else if (next_kv_tile(ahead->group, &ahead->kv)) ahead->block = 0;
    return ahead->kv.pages[ahead->block];
}

void plan_prefetch(Prefetcher *ahead, int pages, int calls) {
    ahead->pending += CEIL_DIV(pages * page_words(ahead->group->attention), STREAMS * LINE_WORDS);
    ahead->pace = CEIL_DIV(ahead->pending, calls);
}

void prefetch_some(Prefetcher *ahead) {
    const int end = page_words(ahead->group->attention);
    int offset = ahead->offset, steps = MIN(ahead->pace, ahead->pending);
    for (ahead->pending -= steps; steps; steps--) {
        for (int i = 0; !offset && i < STREAMS; i++) ahead->streams[i] = next_page(ahead);
        UNROLLED for (int i = 0; i < STREAMS; i++) prefetch(ahead->streams[i] + offset, CACHE_LINE);
        if ((offset += LINE_WORDS) >= end) offset = 0;
    }
    ahead->offset = offset;
}
