/* Dot products of a band of four rows with a few tokens, as generation's kernels make them. */

enum { BAND = 4, TOKENS = LANES == 16 ? 4 : 3, IN_VECTOR = sizeof(Words) / sizeof(Real) };

/* Calls `function` with a constant first argument, which is `count`, so that its sums stay in registers. */
#define FOR_SO_MANY(count, function, ...)      \
    ((count) == 1   ? function(1, __VA_ARGS__) \
     : (count) == 2 ? function(2, __VA_ARGS__) \
     : (count) == 3 ? function(3, __VA_ARGS__) \
                    : function(TOKENS, __VA_ARGS__))

/* `count` values, and zeros after them. */
static ALWAYS_INLINE Words first_words(const Real *x, int64_t count) {
    if (count >= IN_VECTOR) return *(Words *)x;
    Words words = {0};
    memcpy(&words, x, count * sizeof(Real));
    return words;
}

/* The sum of each one's lanes. */
static ALWAYS_INLINE __m128 totals_of(const Floats sums[BAND]) {
    const __m256 a = fold(sums[0]), b = fold(sums[1]), c = fold(sums[2]), d = fold(sums[3]);
    const __m256 ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
    const __m256 cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
    const __m256 halves = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xEE);
    return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}

/* Eight values, and zeros after them. */
static ALWAYS_INLINE Words eight_words(const Real *x) {
    const __m256i low = sizeof(Real) == 2 ? _mm256_zextsi128_si256(_mm_loadu_si128((__m128i *)x)) : *(__m256i_u *)x;
#ifdef __AVX512BW__
    return (Words)_mm512_zextsi256_si512(low);
#else
    return (Words)low;
#endif
}

static ALWAYS_INLINE Floats load_16_bits(const void *x, int float16) {
#ifdef __AVX512BW__
    const __m256i bits = _mm256_loadu_si256(x);
    return float16 ? (Floats)_mm512_cvtph_ps(bits) : (Floats)((Words)_mm512_cvtepu16_epi32(bits) << 16);
#else
    const __m128i bits = _mm_loadu_si128(x);
    return float16 ? (Floats)_mm256_cvtph_ps(bits) : (Floats)((Words)_mm256_cvtepu16_epi32(bits) << 16);
#endif
}

/* Or fewer, if there is no room for four. */
static ALWAYS_INLINE void store_four(Real *restrict out, __m128 x, int64_t room) {
    if (room < 4) {
        for (int i = 0; i < room; i++) out[i] = narrow(x[i]);
        return;
    }
    PRAGMA(omp simd)
    for (int i = 0; i < 4; i++) out[i] = narrow(x[i]);
}
