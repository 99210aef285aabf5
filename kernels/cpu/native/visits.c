#include "visits.h"

#define LINE_WORDS (CACHE_LINE / (int)sizeof(word))

static bool sees(const Attention *a, int row, int start) {
    return a->positions[row] >= start && first_seen(a, row) < start + SPAN;
}

static bool share_span(const Attention *a, int row, int other, int start) {
    if (a->sequence_of_row[row] == a->sequence_of_row[other]) return true;
    return MIN(a->positions[row], a->positions[other]) >= start + SPAN - 1 &&
           !memcmp(blocks_of(a, row) + start / BLOCK_TOKENS,
                   blocks_of(a, other) + start / BLOCK_TOKENS, sizeof(int32_t) * SPAN_BLOCKS);
}

bool next_visit(const Crew *crew, Visit *visit) {
    const Attention *a = crew->attention;
    int row = visit->end_row, start = visit->start;
    for (; row == crew->end_row || !sees(a, row, start); row++) {
        if (row < crew->end_row) continue;
        if ((start += SPAN) > crew->last_position) return false;
        row = crew->first_row - 1;
    }
    int end = row + 1, last = a->positions[row];
    for (; end < crew->end_row && sees(a, end, start) && share_span(a, row, end, start); end++)
        last = MAX(last, a->positions[end]);
    *visit = (Visit){start, row, end, MIN((last - start) / BLOCK_TOKENS + 1, SPAN_BLOCKS)};
    const int32_t *blocks = blocks_of(a, row) + start / BLOCK_TOKENS;
    for (int i = 0; i < visit->blocks; i++) visit->pages[i] = page_of(a, blocks[i], crew->kv_head);
    return true;
}

/* At the end it stays on the last page. */
static const word *next_page(Scout *scout) {
    if (scout->block + 1 < scout->visit.blocks) scout->block++;
    else if (next_visit(scout->crew, &scout->visit)) scout->block = 0;
    return scout->visit.pages[scout->block];
}

void set_pace(Scout *scout, int pages, int pauses) {
    scout->owed += CEIL_DIV(pages * page_words(scout->crew->attention), STREAMS * LINE_WORDS);
    scout->pace = CEIL_DIV(scout->owed, pauses);
}

void pause_to_fetch(Scout *scout) {
    const int end = page_words(scout->crew->attention);
    int offset = scout->offset, steps = MIN(scout->pace, scout->owed);
    for (scout->owed -= steps; steps; steps--) {
        for (int i = 0; !offset && i < STREAMS; i++) scout->streams[i] = next_page(scout);
        UNROLLED for (int i = 0; i < STREAMS; i++) fetch(scout->streams[i] + offset, CACHE_LINE);
        if ((offset += LINE_WORDS) >= end) offset = 0;
    }
    scout->offset = offset;
}
