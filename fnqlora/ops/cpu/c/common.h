/* library.py builds each .c file into a library, once for each dtype, and passes only int64_t, double and pointers. */

#include <math.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

#define PRAGMA(text) _Pragma(#text)
/* Waking the other threads costs more than a small kernel does. */
#define PARALLEL_FOR(work) PRAGMA(omp parallel for num_threads(threads) if ((work) > 1 << 15))
#define UNROLL PRAGMA(GCC unroll 16)
#define ALWAYS_INLINE inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define PARTS(size, part) (((size) + (part) - 1) / (part))
#define ROUND_UP(size, unit) (PARTS(size, unit) * (unit))

enum { BLOCK = 64 }; /* weights that share a scale, or a rotation */

typedef union {
    uint32_t bits;
    float value;
} Float;

/* `Real` is the model's dtype. Whichever that is, sums and all arithmetic but products are in float32. */
#ifdef BFLOAT16
typedef uint16_t Real;

static inline float widen(Real x) { return (Float){(uint32_t)x << 16}.value; }

/* To the nearest, with ties to even, as torch rounds. */
static inline Real narrow(float x) {
    const uint32_t bits = (Float){.value = x}.bits, rounded = bits + 0x7FFF + (bits >> 16 & 1);
    return (x == x ? rounded : 0x7FC00000) >> 16;
}
#else
typedef float Real;

static inline float widen(Real x) { return x; }

static inline Real narrow(float x) { return x; }
#endif

/* exp(t) = 2^n exp(t - n ln 2), in operations that vectorise, as libm's does not. It saturates at t = +-80. */
static inline float exponential(float x) {
    const float above = x < -80 ? -80 : x, t = above > 80 ? 80 : above;
    const int32_t n = (int32_t)(t * 1.44269504f + 128.5f) - 128;
    const float r = t - n * 0.693359375f + n * 2.12194440e-4f;
    const float high = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
    return (Float){(n + 127) << 23}.value * (1 + r * (1 + r * (0.5f + r * (1.f / 6 + r * high))));
}

/* exp(x), or 0 where that is negligible: products of such weights would be subnormal, which is slow. */
static inline float odds(float x) {
    const float value = exponential(x);
    return x < -50 ? 0 : value;
}

static inline float sigmoid(float x) { return 1 / (1 + exponential(-x)); }

/* hashing.mix */
static inline uint32_t mix(uint32_t word) {
    for (int round = 0; round < 2; round++) word = (word ^ word >> 16) * 0x45D9F3B;
    return word ^ word >> 16;
}

/* Faulting in a large fresh buffer by small pages costs more than filling it. */
static inline void ask_for_huge_pages(void *buffer, int64_t bytes) {
#ifdef MADV_HUGEPAGE
    if (bytes >= 1 << 25) madvise((void *)((uintptr_t)buffer & ~4095), bytes, MADV_HUGEPAGE);
#endif
}
