/* The threads and scratch memory that all kernels share. One kernel runs at a time.
 *
 * The pool balances by work stealing. Each thread, the caller too, starts with an equal range of
 * the items, so that from kernel to kernel it gets the rows in its own cache. Then it steals from
 * the ends of the other ranges. No thread waits for one that has not started, so a core lost to
 * another process costs only that core's part of the work. */

#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <time.h>

#ifdef __SSE__
#include <xmmintrin.h>
#endif

#define MAX_THREADS 1024
#define WORKER_SPIN_NANOSECONDS 300000 /* bridges the Python between two kernels */
#define CALLER_SPIN_NANOSECONDS 200000
#define HUGE_PAGE (2 << 20)

/* Does the items from `first` up to `end`. Results must not depend on how items are divided. */
typedef void Task(const void *job, int first, int end, int thread);

typedef struct {
    _Alignas(8) int first;
    int end;
} Range;

static struct {
    Task *task;
    const void *job;
    atomic_int most, threads;
    int started;
    ALIGNED atomic_int unfinished;
    ALIGNED atomic_int sleepers;
    struct {
        _Alignas(2 * CACHE_LINE) _Atomic Range untaken; /* lines are fetched in pairs */
    } queues[MAX_THREADS];
} pool = {.threads = 1, .started = 1};

static pthread_mutex_t sleep_mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake_up = PTHREAD_COND_INITIALIZER;

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void cpu_relax(void) {
#ifdef __SSE__
    _mm_pause();
#endif
}

/* Empties the queue of `owner`, in shrinking ranges. Returns how many items this thread did. */
static int drain_queue(int owner, int thread) {
    _Atomic Range *queue = &pool.queues[owner].untaken;
    int done = 0;
    for (Range left = *queue; left.first < left.end;) {
        int count = MIN(CEIL_DIV(left.end - left.first, 3), pool.most);
        Range taken = left, rest = left;
        if (owner == thread) taken.end = rest.first = left.first + count;
        else taken.first = rest.end = left.end - count;
        if (!atomic_compare_exchange_weak(queue, &left, rest)) continue;
        pool.task(pool.job, taken.first, taken.end, thread);
        done += count;
        left = *queue;
    }
    return done;
}

static void run_job(int thread) {
#ifdef __SSE__
    unsigned modes = _mm_getcsr(); /* the same on every thread, and no slow subnormal results */
    _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON);
#endif
    int done = 0, threads = pool.threads;
    for (int i = 0; i < threads; i++) done += drain_queue((thread + i) % threads, thread);
    if (done) pool.unfinished -= done; /* only now may the job end, and the next begin */
#ifdef __SSE__
    _mm_setcsr(modes);
#endif
}

static bool has_work(int thread) {
    Range left = pool.queues[thread].untaken;
    return left.first < left.end;
}

static void await_job(int thread) {
    int64_t deadline = nanoseconds() + WORKER_SPIN_NANOSECONDS;
    while (!has_work(thread)) {
        cpu_relax();
        if (nanoseconds() < deadline) continue;
        pthread_mutex_lock(&sleep_mutex);
        pool.sleepers++;
        while (!has_work(thread)) pthread_cond_wait(&wake_up, &sleep_mutex);
        pool.sleepers--;
        pthread_mutex_unlock(&sleep_mutex);
        return;
    }
}

static void *work(void *number) {
    for (int thread = (int)(intptr_t)number;; run_job(thread)) await_job(thread);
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

/* Returns when all `count` items are done. A thread takes at most `most` at once. */
void pool_run(Task *task, const void *job, int count, int most) {
    pool.task = task;
    pool.job = job;
    pool.most = most;
    pool.unfinished = count;
    for (int64_t threads = pool.threads, thread = threads - 1; thread >= 0; thread--)
        pool.queues[thread].untaken =
            (Range){CEIL_DIV(count * thread, threads), CEIL_DIV(count * (thread + 1), threads)};
    if (count > 1 && pool.threads > 1 && pool.sleepers) {
        pthread_mutex_lock(&sleep_mutex);
        pthread_cond_broadcast(&wake_up);
        pthread_mutex_unlock(&sleep_mutex);
    }
    run_job(0);
    /* A thread that is this late has been preempted. Sleeping frees this core for it. */
    for (int64_t deadline = nanoseconds() + CALLER_SPIN_NANOSECONDS; pool.unfinished; cpu_relax())
        if (nanoseconds() > deadline) nanosleep(&(struct timespec){.tv_nsec = 10000}, NULL);
}

/* Aligned and zeroed memory, on huge pages if it is large. Give it back with `release_pages`. */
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

/* Aligned memory that lasts until the next call; NULL if there is none. */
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
