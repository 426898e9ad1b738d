/* The widest vectors that the CPU has: AVX-512's or AVX2's. */

#include <immintrin.h>

#ifdef __AVX512BW__
enum { LANES = 16 };
#define WIDE(name) _mm512_##name
typedef __m512i Register;
#else
enum { LANES = 8 };
#define WIDE(name) _mm256_##name
typedef __m256i Register;
#endif

#if defined BFLOAT16 && defined __AVX512BF16__
#define NATIVE_BFLOAT16
#endif

/* An instruction that adds to `sums`. With intrinsics GCC spills those. */
#ifndef ACCUMULATE
#define ACCUMULATE(instruction, sums, w, x) __asm__(#instruction " %2, %1, %0" : "+v"(sums) : "v"(w), "v"(x))
#define KEEP_IN_REGISTER(vector) __asm__("" : "+v"(vector))
#endif

#define VECTOR(type, count) type __attribute__((vector_size(sizeof(type) * (count)), aligned(1), may_alias))
typedef VECTOR(float, LANES) Floats;
typedef VECTOR(int32_t, LANES) Words;
typedef VECTOR(Real, LANES) Reals;
enum { IN_BLOCK = BLOCK / LANES };

static inline Floats load(const Real *x) {
#if !defined BFLOAT16
    return *(Floats *)x;
#elif defined __AVX512BW__
    return (Floats)((Words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((__m256i *)x)) << 16);
#else
    return (Floats)((Words)_mm256_cvtepu16_epi32(_mm_loadu_si128((__m128i *)x)) << 16);
#endif
}

static inline void store(Real *out, Floats x) {
#if defined NATIVE_BFLOAT16
    *(Reals *)out = (Reals)_mm512_cvtneps_pbh(x);
#elif defined BFLOAT16
    for (int i = 0; i < LANES; i++) out[i] = narrow(x[i]);
#else
    *(Floats *)out = x;
#endif
}

static inline void store_or_add(Real *out, Floats x, int accumulate) {
    if (accumulate) x += load(out);
    store(out, x);
}

/* Each lane of `sums` gains the products of the values in its word of `w` and of `x`. */
static ALWAYS_INLINE Floats add_real_dots(Floats sums, Words w, Words x) {
#if defined NATIVE_BFLOAT16
    ACCUMULATE(vdpbf16ps, sums, w, x);
    return sums;
#elif defined BFLOAT16
    sums = WIDE(fmadd_ps)((Floats)(w & ~0xFFFF), (Floats)(x & ~0xFFFF), sums);
    return WIDE(fmadd_ps)((Floats)(w << 16), (Floats)(x << 16), sums);
#else
    ACCUMULATE(vfmadd231ps, sums, w, x);
    return sums;
#endif
}

/* Eight lanes with the same total. */
static inline __m256 fold(Floats x) {
    union { Floats whole; __m256 parts[LANES / 8]; } lanes = {x};
    if (LANES > 8) lanes.parts[0] += lanes.parts[LANES / 8 - 1];
    return lanes.parts[0];
}

/* Eight words from each of eight rows that lie `stride` bytes apart, transposed. */
static inline void load_transposed(__m256 words[8], const void *first_row, int64_t stride) {
    const char *row = first_row;
    UNROLL for (int half = 0; half < 2; half++) {
        __m256 r[4];
        UNROLL for (int i = 0; i < 4; i++)
            r[i] = _mm256_loadu2_m128((float *)(row + (i + 4) * stride) + 4 * half,
                                      (float *)(row + i * stride) + 4 * half);
        const __m256 a = _mm256_unpacklo_ps(r[0], r[1]), b = _mm256_unpacklo_ps(r[2], r[3]);
        const __m256 c = _mm256_unpackhi_ps(r[0], r[1]), d = _mm256_unpackhi_ps(r[2], r[3]);
        words[4 * half] = _mm256_shuffle_ps(a, b, 0x44), words[4 * half + 1] = _mm256_shuffle_ps(a, b, 0xEE);
        words[4 * half + 2] = _mm256_shuffle_ps(c, d, 0x44), words[4 * half + 3] = _mm256_shuffle_ps(c, d, 0xEE);
    }
}
