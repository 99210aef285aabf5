/* The order in which a thread reads the KV cache, and the prefetcher that runs ahead of it.
 *
 * A sequence is cut into KV tiles of KV_TILE tokens, counted from position 0. Adjacent rows that
 * share a tile's blocks read it together: the rows of one prompt, or of a shared prefix. */

#define KV_TILE_BLOCKS 4 /* a tile must divide `kernels.interface.WINDOW_TILE` */
#define KV_TILE (KV_TILE_BLOCKS * BLOCK_TOKENS)
#define STREAMS 4 /* pages fetched side by side; memory delivers a single one more slowly */

/* The rows that one thread takes for one KV head. */
typedef struct {
    const Attention *attention;
    int kv_head, first_row, end_row, last_position;
} RowGroup;

/* The tile that starts at token `start`, as read by the rows from `first_row` up to `end_row`. */
typedef struct {
    int start, first_row, end_row, blocks;
    const word *pages[KV_TILE_BLOCKS];
} KvTile;

/* Walks a row group's pages ahead of attention. A step prefetches one line of each stream. */
typedef struct {
    const RowGroup *group;
    KvTile kv;
    int block;
    const word *streams[STREAMS];
    int offset;        /* in each of them */
    int pending, pace; /* steps: still to take during this tile, and to take at once */
} Prefetcher;

INLINE int first_seen(const Attention *a, int row) {
    return a->window ? MAX(a->positions[row] + 1 - a->window, 0) : 0;
}

INLINE KvTile before_tiles(const RowGroup *g) { return (KvTile){.end_row = g->first_row}; }

/* Moves on to the row group's next tile. Returns false after the last. */
bool next_kv_tile(const RowGroup *group, KvTile *kv);

INLINE Prefetcher new_prefetcher(const RowGroup *g) { return (Prefetcher){g, before_tiles(g)}; }

/* Schedules this many more `pages`, spread over the next `calls` of `prefetch_some`. */
void plan_prefetch(Prefetcher *ahead, int pages, int calls);
void prefetch_some(Prefetcher *ahead);
