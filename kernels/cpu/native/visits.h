/* The order in which a thread reads the KV cache, and the fetching that runs ahead of it.
 *
 * History is cut into spans of SPAN tokens, counted from position 0. Adjacent rows that have a
 * span's blocks in common visit it together: a prompt's own rows, and sharers of a prefix. */
#pragma once

#include "cache.h"

#define SPAN_BLOCKS 4
#define SPAN (SPAN_BLOCKS * BLOCK_TOKENS)
#define STREAMS 4 /* pages fetched side by side; memory delivers a single one more slowly */

/* The rows that one thread takes for one KV head. */
typedef struct {
    const Attention *attention;
    int kv_head, first_row, end_row, last_position;
} Crew;

/* The rows from `first_row` up to `end_row` at the span that starts with token `start`. */
typedef struct {
    int start, first_row, end_row, blocks;
    const word *pages[SPAN_BLOCKS];
} Visit;

/* Goes through a crew's pages before the crew does, fetching a cache line of each stream a step. */
typedef struct {
    const Crew *crew;
    Visit visit;
    int block;
    const word *streams[STREAMS];
    int offset;     /* in each of them */
    int owed, pace; /* steps: still to take during this visit, and to take at once */
} Scout;

INLINE int first_seen(const Attention *a, int row) {
    return a->window ? MAX(a->positions[row] + 1 - a->window, 0) : 0;
}

INLINE Visit before_first_visit(const Crew *crew) { return (Visit){.end_row = crew->first_row}; }

/* Moves on to the crew's next visit, span by span. Returns false after the last. */
bool next_visit(const Crew *crew, Visit *visit);

INLINE Scout new_scout(const Crew *crew) { return (Scout){crew, before_first_visit(crew)}; }

/* Has this many more `pages` fetched, spread over the coming `pauses`. */
void set_pace(Scout *scout, int pages, int pauses);
void pause_to_fetch(Scout *scout);
