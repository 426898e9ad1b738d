/* One block of 4-bit codes, looked up in registers. */

#ifdef __AVX512BW__
typedef struct {
    Floats values;
} Levels;

static inline Levels load_levels(const Weight *w) { return (Levels){w->levels ? *(Floats *)w->levels : (Floats){0}}; }

static ALWAYS_INLINE void decode_floats(Floats out[IN_BLOCK], const uint8_t *codes, const Levels *levels, float scale) {
    const Floats table = levels->values * scale;
    UNROLL for (int i = 0; i < IN_BLOCK; i++) { /* A lane's lowest four bits choose its entry. */
        const Register bytes = _mm512_cvtepu8_epi64(_mm_loadl_epi64((__m128i *)(codes + 8 * i)));
        out[i] = _mm512_permutexvar_ps(bytes >> 4 | bytes << 32, table);
    }
}
#else
/* Shuffles of bytes are the quick ones in AVX2, so each plane holds one byte of every level. */
typedef struct {
    __m256i planes[4];
} Levels;

static inline Levels load_levels(const Weight *w) {
    union { uint8_t bytes[4][32]; Levels levels; } table = {0};
    for (int i = 0; i < 128 && w->levels; i++)
        table.bytes[i / 32][i % 32] = ((uint8_t *)w->levels)[i % 16 * 4 + i / 32];
    return table.levels;
}

static ALWAYS_INLINE void decode_floats(Floats out[IN_BLOCK], const uint8_t *codes, const Levels *levels, float scale) {
    const __m256i order =
        _mm256_setr_epi8(0, 0, 1, 1, 4, 4, 5, 5, 8, 8, 9, 9, 12, 12, 13, 13, /* undoes the unpacking */
                         2, 2, 3, 3, 6, 6, 7, 7, 10, 10, 11, 11, 14, 14, 15, 15);
    UNROLL for (int half = 0; half < 2; half++) {
        const __m128i bytes = _mm_loadu_si128((__m128i *)codes + half);
        const __m256i twice = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bytes), order);
        const __m256i nibbles = _mm256_srli_epi16(twice, 12) | (twice & _mm256_set1_epi16(0x0F00));
        __m256i b[4];
        UNROLL for (int i = 0; i < 4; i++) b[i] = _mm256_shuffle_epi8(levels->planes[i], nibbles);
        const __m256i low[2] = {_mm256_unpacklo_epi8(b[0], b[1]), _mm256_unpackhi_epi8(b[0], b[1])};
        const __m256i high[2] = {_mm256_unpacklo_epi8(b[2], b[3]), _mm256_unpackhi_epi8(b[2], b[3])};
        UNROLL for (int i = 0; i < 2; i++) {
            out[4 * half + 2 * i] = (Floats)_mm256_unpacklo_epi16(low[i], high[i]) * scale;
            out[4 * half + 2 * i + 1] = (Floats)_mm256_unpackhi_epi16(low[i], high[i]) * scale;
        }
    }
}
#endif

static ALWAYS_INLINE void decode_reals(Real out[BLOCK], const uint8_t *codes, const Levels *levels, float scale) {
#ifdef NATIVE_BFLOAT16 /* Rounding the 16 entries is less work than rounding the 64 weights. */
    const Floats entries = levels->values * scale;
    const Register twice = (Register)_mm512_cvtne2ps_pbh(entries, entries);
    UNROLL for (int i = 0; i < 2; i++) {
        const Words bytes = (Words)_mm512_cvtepu8_epi32(_mm_loadu_si128((__m128i *)codes + i));
        ((Words *)out)[i] = (Words)_mm512_permutexvar_epi16((Register)(bytes >> 4 | bytes << 16), twice);
    }
#else
    Floats values[IN_BLOCK];
    decode_floats(values, codes, levels, scale);
    UNROLL for (int i = 0; i < IN_BLOCK; i++) store(out + i * LANES, values[i]);
#endif
}

static inline void prefetch_block(const Weight *w, int64_t block) {
    __builtin_prefetch(w->data + BLOCK / 2 * block);
    if (w->scalers) __builtin_prefetch(w->scalers + block);
}
