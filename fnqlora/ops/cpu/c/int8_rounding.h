/* Rotating tokens and weights, and rounding them to 8 bits. */

static inline void store_codes(int8_t *codes, const Floats *x, float gain) {
    const Register a = WIDE(packs_epi32)(WIDE(cvtps_epi32)(x[0] * gain), WIDE(cvtps_epi32)(x[1] * gain));
    const Register b = WIDE(packs_epi32)(WIDE(cvtps_epi32)(x[2] * gain), WIDE(cvtps_epi32)(x[3] * gain));
#ifdef __AVX512BW__ /* Packing works within 128 bits. */
    const Register order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    *(Words *)codes = (Words)_mm512_permutexvar_epi32(order, _mm512_packs_epi16(a, b));
#else
    const Register order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    *(Words *)codes = (Words)_mm256_permutevar8x32_epi32(_mm256_packs_epi16(a, b), order);
#endif
}

/* Of the magnitudes of floats. As an integer, a NaN is larger than any number, and so is not lost. */
static inline Words larger(Words a, Words b) {
    return (Words)WIDE(max_epi32)((Register)(a & INT32_MAX), (Register)(b & INT32_MAX));
}

static inline float largest(Words magnitudes, float at_least) {
    Float peak = {.value = at_least};
    for (int i = 0; i < LANES; i++) peak.bits = MAX(peak.bits, (uint32_t)magnitudes[i]);
    return peak.value;
}

/* codes * steps = rotate(x) * scales, to 8 bits for each code and each pair's sum. `scales` may be null. */
void int8_quantize(int64_t threads, int64_t tokens, const Real *x, int64_t stride, int64_t width, const float *scales,
                   int8_t *codes, float *steps) {
    PARALLEL_FOR(tokens * width)
    for (int64_t token = 0; token < tokens; token++) {
        Floats rotated[width / LANES];
        Words peaks = {0};
        for (int64_t start = 0; start < width; start += BLOCK) {
            Floats block[IN_BLOCK];
            UNROLL for (int i = 0; i < IN_BLOCK; i++) block[i] = load(x + token * stride + start + i * LANES);
            hadamard(block);
            UNROLL for (int i = 0; i < IN_BLOCK; i++) {
                if (scales) block[i] *= ((Floats *)(scales + start))[i];
                rotated[start / LANES + i] = block[i];
                peaks = larger(peaks, larger((Words)block[i], (Words)(block[i] + neighbours(block[i], 1))));
            }
        }
        const float peak = largest(peaks, 8e-30f); /* like the blocks, 8 times its value */
        steps[token] = peak / (8 * 127);
        for (int64_t i = 0; i < width / LANES; i += 4)
            store_codes(codes + token * width + i * LANES, rotated + i, 1 / peak * 127);
    }
}

/* 64 times the rotation, on both sides, of a weight's square block from the flat index `at`. */
static ALWAYS_INLINE void rotate_square(Floats square[BLOCK][IN_BLOCK], Words peaks[BLOCK], const Weight *w,
                                        const Levels *levels, int64_t at, int64_t stride) {
    for (int i = 0; i < BLOCK; i++, at += stride) {
        Floats row[IN_BLOCK];
        if (w->levels) {
            prefetch_block(w, at / BLOCK + 2);
            decode_floats(row, w->data + at / 2, levels, block_scale(w, at / BLOCK));
        } else {
            const Real *values = (const Real *)w->data + at;
            UNROLL for (int j = 0; j < IN_BLOCK; j++)
                __builtin_prefetch(values + BLOCK + j * LANES), row[j] = load(values + j * LANES);
        }
        hadamard(row);
        UNROLL for (int j = 0; j < IN_BLOCK; j++) square[i][j] = row[j];
    }
    UNROLL for (int apart = 1; apart <= 8; apart *= 8) /* Down the columns, three stages at a time. */
        for (int group = 0; group < 8; group++)
            for (int j = 0; j < IN_BLOCK; j++) {
                const int top = apart == 1 ? 8 * group : group;
                Floats column[8];
                UNROLL for (int i = 0; i < 8; i++) column[i] = square[top + i * apart][j];
                butterflies(column, 8);
                UNROLL for (int i = 0; i < 8; i++) {
                    square[top + i * apart][j] = column[i];
                    if (apart == 8) peaks[top + i * apart] = larger(peaks[top + i * apart], (Words)column[i]);
                }
            }
}

/* `formats/int8.py`'s codes and scales of a multiple of 64 rows, from the flat index `first` of a weight.
   `room` is to work in: (workers, 64, width). */
void int8_encode(int64_t threads, const Weight *w, int64_t first, int64_t rows, int64_t width, float *room,
                 int64_t workers, int8_t *codes, float *scales) {
    const Levels levels = load_levels(w);
    ask_for_huge_pages(codes, rows * width);
    PARALLEL_FOR(rows * width)
    for (int64_t worker = 0; worker < workers; worker++) {
        Floats(*squares)[BLOCK][IN_BLOCK] = (void *)(room + worker * BLOCK * width);
        for (int64_t top = worker * BLOCK; top < rows; top += workers * BLOCK) {
            Words peaks[BLOCK] = {0};
            for (int64_t left = 0; left < width; left += BLOCK)
                rotate_square(squares[left / BLOCK], peaks, w, &levels, first + top * width + left, width);
            for (int64_t i = 0; i < BLOCK; i++) {
                const float peak = largest(peaks[i], 64e-30f);
                scales[top + i] = peak / (64 * 127);
                for (int64_t left = 0; left < width; left += 4 * LANES)
                    store_codes(codes + (top + i) * width + left, &squares[left / BLOCK][i][left % BLOCK / LANES],
                                1 / peak * 127);
            }
        }
    }
}
