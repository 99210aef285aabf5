/* The threads and scratch memory that all kernels share. One kernel runs at a time. */
#pragma once

#include <stddef.h>

#define MAX_THREADS 1024

/* Does the items from `first` up to `end`. Results must not depend on how items are divided. */
typedef void Task(const void *job, int first, int end, int thread);

void pool_resize(int threads);
int pool_threads(void);

/* Returns when all `count` items are done. A thread takes at most `most` at once. */
void pool_run(Task *task, const void *job, int count, int most);

/* Aligned memory that lasts until the next call; NULL if there is none. */
void *pool_scratch(size_t bytes);

/* Aligned and zeroed memory, on huge pages if it is large. Give it back with `release_pages`. */
void *reserve_pages(size_t bytes);
void release_pages(void *pages, size_t bytes);
