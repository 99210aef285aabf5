/* Threads take shrinking ranges from one counter, and the caller works too. Nobody waits for a
 * thread that has not started, so a core lost to another process costs only its share. */
#include "pool.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <time.h>

#include "simd.h"

#ifdef __SSE__
#include <xmmintrin.h>
#endif

#define WORKER_SPIN_NANOSECONDS 300000 /* bridges the Python between two kernels */
#define CALLER_SPIN_NANOSECONDS 200000
#define HUGE_PAGE (2 << 20)

static struct {
    Task *task;
    const void *job;
    int count;
    atomic_int most, threads;
    int started;
    ALIGNED atomic_int untaken;
    ALIGNED atomic_int unfinished;
    ALIGNED atomic_int sleepers;
} pool = {.threads = 1, .started = 1};

static pthread_mutex_t bedroom = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t alarm_bell = PTHREAD_COND_INITIALIZER;

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void relax(void) {
#ifdef __SSE__
    _mm_pause();
#endif
}

static void take_ranges(int thread) {
#ifdef __SSE__
    unsigned modes = _mm_getcsr(); /* the same on every thread, and no slow subnormal results */
    _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON);
#endif
    for (int left = pool.untaken; left > 0;) {
        int share = MIN(CEIL_DIV(left, 2 * pool.threads), pool.most);
        if (!atomic_compare_exchange_weak(&pool.untaken, &left, left - share)) continue;
        /* The job cannot end, nor the next begin, until this range is done. */
        pool.task(pool.job, pool.count - left, pool.count - left + share, thread);
        pool.unfinished -= share;
        left = pool.untaken;
    }
#ifdef __SSE__
    _mm_setcsr(modes);
#endif
}

static void await_job(int thread) {
    int64_t bedtime = nanoseconds() + WORKER_SPIN_NANOSECONDS;
    while (!pool.untaken || thread >= pool.threads) {
        relax();
        if (nanoseconds() < bedtime) continue;
        pthread_mutex_lock(&bedroom);
        pool.sleepers++;
        while (!pool.untaken || thread >= pool.threads) pthread_cond_wait(&alarm_bell, &bedroom);
        pool.sleepers--;
        pthread_mutex_unlock(&bedroom);
        return;
    }
}

static void *work(void *number) {
    for (int thread = (int)(intptr_t)number;; take_ranges(thread)) await_job(thread);
    return NULL;
}

void pool_resize(int threads) {
    for (pthread_t worker; pool.started < threads; pool.started++) {
        if (pthread_create(&worker, NULL, work, (void *)(intptr_t)pool.started)) break;
        pthread_detach(worker);
    }
    pool.threads = MIN(threads, pool.started);
}

/* A thread that has just been retired may still take a range, so it keeps its scratch. */
int pool_threads(void) { return pool.started; }

void pool_run(Task *task, const void *job, int count, int most) {
    pool.task = task;
    pool.job = job;
    pool.count = count;
    pool.most = most;
    pool.unfinished = count;
    pool.untaken = count;
    if (count > 1 && pool.threads > 1 && pool.sleepers) {
        pthread_mutex_lock(&bedroom);
        pthread_cond_broadcast(&alarm_bell);
        pthread_mutex_unlock(&bedroom);
    }
    take_ranges(0);
    /* A thread that is this late has lost its core. Sleeping lets it have ours. */
    for (int64_t patience = nanoseconds() + CALLER_SPIN_NANOSECONDS; pool.unfinished; relax())
        if (nanoseconds() > patience) nanosleep(&(struct timespec){.tv_nsec = 10000}, NULL);
}

void *pool_scratch(size_t bytes) {
    static void *scratch;
    static size_t size;
    if (!scratch || bytes > size) {
        release_pages(scratch, size);
        size = ROUND_UP(bytes + bytes / 2 + 1, HUGE_PAGE);
        scratch = reserve_pages(size);
    }
    return scratch;
}

void *reserve_pages(size_t bytes) {
    void *pages = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) return NULL;
#ifdef MADV_HUGEPAGE
    madvise(pages, bytes, MADV_HUGEPAGE);
#endif
    return pages;
}

void release_pages(void *pages, size_t bytes) {
    if (pages) munmap(pages, bytes);
}
