/* The few vector operations that differ between instruction sets.
 *
 * build.c is compiled once for each set, with ISA_AVX2, ISA_AVX512 (with VNNI),
 * ISA_AVX512 and ISA_BF16, or none of them. All else is written with the compiler's vector types.
 */

#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if ISA_AVX2 || ISA_AVX512
#include <immintrin.h>
#endif

#if ISA_AVX512
#define LANES 16
#define INTRINSIC(name) _mm512_##name
typedef __m512i native_ints;
#elif ISA_AVX2
#define LANES 8
#define INTRINSIC(name) _mm256_##name
typedef __m256i native_ints;
#else
#define LANES 4
#endif

#ifdef EMULATED /* the tests' build for a processor without AVX-512; it need only compile quickly */
#define INLINE static
#define UNROLLED
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define NATIVE_AVX512 ISA_AVX512
#endif

#define CACHE_LINE 64
#define ALIGNED _Alignas(CACHE_LINE)
#define LOG2_E 1.44269504088896341f

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))

/* What one lane holds: a float, two 16-bit values or four bytes. */
typedef uint32_t __attribute__((may_alias)) word;

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE floats load(const float *from) { return *(const floats *)from; }
INLINE void store(float *to, floats x) { *(floats *)to = x; }
INLINE words load_words(const word *from) { return *(const words *)from; }
INLINE void store_words(word *to, words x) { *(words *)to = x; }
INLINE words splat_word(uint32_t x) { return x + (words){0}; }
INLINE floats splat(float x) { return x - (floats){0}; }
INLINE floats to_floats(words x) { return __builtin_convertvector((ints)x, floats); }
INLINE floats magnitude(floats x) { return (floats)((words)x & 0x7fffffff); }

INLINE floats choose(ints mask, floats yes, floats no) {
    return (floats)((mask & (ints)yes) | (~mask & (ints)no));
}

INLINE ints lane_numbers(void) {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return *(const ints *)numbers;
}

/* Prefetches memory that will soon be needed. */
INLINE void prefetch(const void *from, ptrdiff_t bytes) {
    for (ptrdiff_t i = 0; i < bytes; i += CACHE_LINE) __builtin_prefetch((const char *)from + i);
    __asm__ volatile(""); /* or GCC drops the calls to a function that only prefetches */
}

typedef uint8_t lane_bytes __attribute__((vector_size(LANES), aligned(1), may_alias));

/* A byte into each lane. */
INLINE words load_bytes(const uint8_t *from) {
#if ISA_AVX2 /* the compiler would convert them one by one */
    return (words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)from));
#elif NATIVE_AVX512
    return (words)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)from));
#else
    return __builtin_convertvector(*(const lane_bytes *)from, words);
#endif
}

/* Stores the low byte of each lane. */
INLINE void store_low_bytes(uint8_t *to, words x) {
#if NATIVE_AVX512 /* the compiler would move them one by one */
    _mm_storeu_si128((__m128i *)to, _mm512_cvtepi32_epi8((__m512i)x));
#elif ISA_AVX2
    __m256i bytes = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
    __m128i low = _mm256_castsi256_si128(bytes), high = _mm256_extracti128_si256(bytes, 1);
    _mm_storel_epi64((__m128i *)to, _mm_unpacklo_epi32(low, high));
#else
    *(lane_bytes *)to = __builtin_convertvector(x, lane_bytes);
#endif
}

/* The low 16 bits of each lane of `a`, and then of `b`. */
INLINE words low_halves(words a, words b) {
#if NATIVE_AVX512
    words even_places = 0x20000 + 0x40004 * (words)lane_numbers();
    return (words)_mm512_permutex2var_epi16((__m512i)a, (__m512i)even_places, (__m512i)b);
#elif ISA_AVX2
    __m256i mixed = _mm256_packus_epi32((__m256i)(a & 0xffff), (__m256i)(b & 0xffff));
    return (words)_mm256_permute4x64_epi64(mixed, 0xd8);
#else
    typedef uint16_t halves __attribute__((vector_size(2 * LANES)));
    union {
        halves parts[2];
        words whole;
    } both = {{__builtin_convertvector(a, halves), __builtin_convertvector(b, halves)}};
    return both.whole;
#endif
}

#if NATIVE_AVX512
INLINE __mmask16 first_lanes(int count) { return (1 << MAX(count, 0)) - 1; }
#endif

/* The first `count` floats, however many that is; `filler` stands in for the rest. */
INLINE floats load_first(const float *from, int count, float filler) {
    if (count >= LANES) return load(from);
#if NATIVE_AVX512
    return _mm512_mask_loadu_ps(splat(filler), first_lanes(count), from);
#else
    floats x = splat(filler);
    for (int lane = 0; lane < count; lane++) x[lane] = from[lane];
    return x;
#endif
}

INLINE void store_first(float *to, int count, floats x) {
    if (count >= LANES) store(to, x);
#if NATIVE_AVX512
    else _mm512_mask_storeu_ps(to, first_lanes(count), x);
#else
    else if (count > 0) memcpy(to, &x, sizeof(float) * count);
#endif
}

#ifdef INTRINSIC

/* If either is NaN, `larger` and `smaller` return the second. */
INLINE floats larger(floats a, floats b) { return INTRINSIC(max_ps)(a, b); }
INLINE floats smaller(floats a, floats b) { return INTRINSIC(min_ps)(a, b); }
INLINE floats multiply_add(floats a, floats b, floats c) { return INTRINSIC(fmadd_ps)(a, b, c); }
INLINE words nearest_ints(floats x) { return (words)INTRINSIC(cvtps_epi32)(x); }

INLINE words multiply_shorts(words a, words b) {
    return (words)INTRINSIC(madd_epi16)((native_ints)a, (native_ints)b);
}

#else

INLINE floats larger(floats a, floats b) { return choose(a > b, a, b); }
INLINE floats smaller(floats a, floats b) { return choose(a < b, a, b); }
INLINE floats multiply_add(floats a, floats b, floats c) { return a * b + c; }
INLINE words nearest_ints(floats x) { return (words)(x + 0x1.8p23f) - (words)splat(0x1.8p23f); }

INLINE words multiply_shorts(words a, words b) {
    ints low = ((ints)(a << 16) >> 16) * ((ints)(b << 16) >> 16);
    return (words)low + (words)(((ints)a >> 16) * ((ints)b >> 16));
}

#endif

/* Dot products within each lane, added to `sum`. They name their instructions, because left to
 * itself GCC regroups and copies a tile's sums until it runs out of registers. */
#if defined(INTRINSIC) && !defined(EMULATED)
#define ACCUMULATE(instruction, a, b, otherwise)                                                   \
    __asm__(instruction " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#else
#define ACCUMULATE(instruction, a, b, otherwise) sum = (words)(otherwise)
#endif

INLINE words dot_floats(words sum, words a, words b) {
    ACCUMULATE("vfmadd231ps", a, b, multiply_add((floats)a, (floats)b, (floats)sum));
    return sum;
}

INLINE words dot_shorts(words sum, words a, words b) {
#if ISA_AVX512
    ACCUMULATE("vpdpwssd", a, b, _mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b));
#elif ISA_AVX2
    __asm__("vpaddd %1, %0, %0" : "+v"(sum) : "v"(multiply_shorts(a, b)));
#else
    sum += multiply_shorts(a, b);
#endif
    return sum;
}

#if ISA_BF16
INLINE words dot_bfloats(words sum, words a, words b) {
    ACCUMULATE("vdpbf16ps", a, b, _mm512_dpbf16_ps((__m512)sum, (__m512bh)a, (__m512bh)b));
    return sum;
}
#endif

#ifdef INTRINSIC
/* Unsigned bytes `a` times signed ones `b`. AVX2 keeps two 16-bit sums a lane, which may wrap. */
INLINE words dot_bytes(words sum, words a, words b) {
#if ISA_AVX512
    ACCUMULATE("vpdpbusd", a, b, _mm512_dpbusd_epi32((__m512i)sum, (__m512i)a, (__m512i)b));
#else
    __asm__("vpaddw %1, %0, %0" : "+v"(sum) : "v"(_mm256_maddubs_epi16((__m256i)a, (__m256i)b)));
#endif
    return sum;
}
#endif

/* Each lane's partner `distance` lanes away, a power of two. */
INLINE floats partners(floats x, int distance) {
#if NATIVE_AVX512 /* the compiler would move them one by one */
    if (distance == 8) return _mm512_shuffle_f32x4(x, x, 0x4e);
    if (distance == 4) return _mm512_shuffle_f32x4(x, x, 0xb1);
    return distance == 2 ? _mm512_permute_ps(x, 0x4e) : _mm512_permute_ps(x, 0xb1);
#else
    floats swapped;
    UNROLLED for (int lane = 0; lane < LANES; lane++) swapped[lane] = x[lane ^ distance];
    return swapped;
#endif
}

INLINE float sum_of_lanes(floats x) {
    UNROLLED for (int distance = LANES / 2; distance; distance /= 2) x += partners(x, distance);
    return x[0];
}

INLINE float largest_lane(floats x) {
    UNROLLED for (int distance = LANES / 2; distance; distance /= 2)
        x = larger(x, partners(x, distance));
    return x[0];
}

/* 2^x for x up to 128, within 3 parts in 10^7, or if `roughly` 3 in 10^6. Exactly 1 at 0, and 0
 * from -127 down. NaN stays NaN. */
INLINE floats bounded_power_of_two(floats x, bool roughly) {
    const float rounder = 0x1.8p23f + 127; /* adding it puts the biased exponent in the low bits */
    static const float series[2][5] = {
        {1.32646304e-3f, 9.67150368e-3f, 5.55073395e-2f, 2.40222424e-1f, 6.93147004e-1f},
        {0, 9.58285580e-3f, 5.59064677e-2f, 2.40240988e-1f, 6.93124189e-1f},
    };
    x = larger(splat(-127), x);
    floats whole = x + rounder, fraction = x - (whole - rounder);
    floats y = splat(series[roughly][roughly]);
    UNROLLED for (int i = roughly + 1; i < 5; i++)
        y = multiply_add(y, fraction, splat(series[roughly][i]));
    return multiply_add(y, fraction, splat(1)) * (floats)((words)whole << 23);
}

INLINE floats power_of_two(floats x) { return bounded_power_of_two(smaller(splat(128), x), false); }

INLINE floats silu(floats x) { return x / (1 + power_of_two(x * -LOG2_E)); }

/* Calls `tile(rows, ...)` with a constant row count, so that its sums stay in registers. */
#define TILE_ROWS 6
#define WITH_CONSTANT_ROWS(tile, rows, ...)                                                        \
    switch (rows) {                                                                                \
    case 1: tile(1, __VA_ARGS__); break;                                                           \
    case 2: tile(2, __VA_ARGS__); break;                                                           \
    case 3: tile(3, __VA_ARGS__); break;                                                           \
    case 4: tile(4, __VA_ARGS__); break;                                                           \
    case 5: tile(5, __VA_ARGS__); break;                                                           \
    default: tile(6, __VA_ARGS__);                                                                 \
    }
