// This machine's peak rates, as JSON: multiply-adds on registers alone, and reads from memory.
// Build with -O2 -march=native -pthread. Usage: peak THREADS
#include <immintrin.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#if defined(__AVX512BW__)
typedef __m512i Integers;
typedef __m512 Floats;
#define OP(name) _mm512_##name
#else
typedef __m256i Integers;
typedef __m256 Floats;
#define OP(name) _mm256_##name
#endif

enum { CHAINS = 12, ROUNDS = 1 << 20, TRIALS = 100, STREAMS = 4, BUFFER_BYTES = 256 << 20 };

// Makes the compiler forget a register's value, so that it can neither hoist nor drop work.
#define OPAQUE(value) __asm__ volatile("" : "+v"(value))

// Enough independent sums to fill the pipelines. Returns the operations done.
#define SATURATE(Sum, Factor, factor_bytes, next_sum)                       \
    Factor a = {0}, b = {0};                                                \
    Sum sums[CHAINS] = {0};                                                 \
    OPAQUE(b);                                                              \
    for (int round = 0; round < ROUNDS; round++) {                          \
        _Pragma("GCC unroll 12") for (int i = 0; i < CHAINS; i++) {         \
            Sum sum = sums[i];                                              \
            OPAQUE(a);                                                      \
            sum = next_sum;                                                 \
            OPAQUE(sum);                                                    \
            sums[i] = sum;                                                  \
        }                                                                   \
    }                                                                       \
    return 2.0 * ROUNDS * CHAINS * sizeof(Factor) / factor_bytes

static double multiply_int8(const Integers *unused) {
#if defined(__AVX512VNNI__)
    SATURATE(Integers, Integers, 1, _mm512_dpbusd_epi32(sum, a, b));
#elif defined(__AVXVNNI__)
    SATURATE(Integers, Integers, 1, _mm256_dpbusd_avx_epi32(sum, a, b));
#else
    // Widening each product to 32 bits would halve this rate, but a kernel may widen less often.
    SATURATE(Integers, Integers, 1, OP(add_epi16)(sum, OP(maddubs_epi16)(a, b)));
#endif
}

static double multiply_int16(const Integers *unused) {
#if defined(__AVX512VNNI__)
    SATURATE(Integers, Integers, 2, _mm512_dpwssd_epi32(sum, a, b));
#else
    SATURATE(Integers, Integers, 2, OP(add_epi32)(sum, OP(madd_epi16)(a, b)));
#endif
}

// bfloat16 where the machine multiplies it, and float32 elsewhere.
static double multiply_float(const Integers *unused) {
#if defined(__AVX512BF16__)
    SATURATE(Floats, Floats, 2, _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b));
#else
    SATURATE(Floats, Floats, 4, OP(fmadd_ps)(a, b, sum));
#endif
}

// Several streams at once keep more cache lines in flight than one does.
static double read_memory(const Integers *buffer) {
    size_t length = BUFFER_BYTES / sizeof(Integers) / STREAMS;
    Integers seen = {0};
    for (size_t i = 0; i < length; i++) {
        _Pragma("GCC unroll 4") for (int stream = 0; stream < STREAMS; stream++) {
            seen |= buffer[stream * length + i];
        }
    }
    OPAQUE(seen);
    return BUFFER_BYTES;
}

typedef double (*Probe)(const Integers *);
static const Probe PROBES[] = {multiply_int8, multiply_int16, multiply_float, read_memory};
static const char *const NAMES[] = {"int8_ops", "int16_ops", "float_ops", "memory_bytes"};
enum { PROBE_COUNT = sizeof PROBES / sizeof *PROBES };

typedef struct {
    pthread_t id;
    double rates[PROBE_COUNT][TRIALS];
} Thread;

static pthread_barrier_t together;

// CPU time, so that another process cannot make the machine look slower than it is.
static double thread_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static void *measure(void *argument) {
    Thread *thread = argument;
    Integers *buffer = aligned_alloc(4096, BUFFER_BYTES);
    memset(buffer, 1, BUFFER_BYTES);
    for (int trial = 0; trial < TRIALS; trial++) {
        for (int probe = 0; probe < PROBE_COUNT; probe++) {
            pthread_barrier_wait(&together);
            double start = thread_seconds();
            double work = PROBES[probe](buffer);
            thread->rates[probe][trial] = work / (thread_seconds() - start);
        }
    }
    free(buffer);
    return NULL;
}

int main(int argc, char **argv) {
    int count = argc > 1 ? atoi(argv[1]) : 1;
    Thread threads[count];
    pthread_barrier_init(&together, NULL, count);
    for (int i = 0; i < count; i++) pthread_create(&threads[i].id, NULL, measure, &threads[i]);
    for (int i = 0; i < count; i++) pthread_join(threads[i].id, NULL);
    for (int probe = 0; probe < PROBE_COUNT; probe++) {
        double best = 0;
        for (int trial = 0; trial < TRIALS; trial++) {
            double total = 0;
            for (int i = 0; i < count; i++) total += threads[i].rates[probe][trial];
            if (total > best) best = total;
        }
        printf("%s\"%s\": %.4g", probe ? ", " : "{", NAMES[probe], best);
    }
    puts("}");
}
