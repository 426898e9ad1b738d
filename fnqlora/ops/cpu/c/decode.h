/* A whole run of blocks of 4-bit codes, on any CPU, with the very bits that the portable decoder gives. */

void decode(int64_t threads, const Weight *w, int64_t first, int64_t blocks, Real *out) {
    typedef float Four __attribute__((vector_size(16)));
    typedef uint64_t TwoPairs __attribute__((vector_size(16)));
    uint64_t pairs[256]; /* the two levels of each byte */
    for (int byte = 0; byte < 256; byte++)
        memcpy(pairs + byte, (float[]){w->levels[byte >> 4], w->levels[byte & 15]}, sizeof *pairs);
    ask_for_huge_pages(out, blocks * BLOCK * sizeof *out);
    PARALLEL_FOR(BLOCK * blocks)
    for (int64_t block = 0; block < blocks; block++) {
        const float scale = block_scale(w, first + block);
        const uint8_t *in = w->data + BLOCK / 2 * (first + block);
        union { Four fours[BLOCK / 4]; float each[BLOCK]; } values;
        UNROLL for (int i = 0; i < BLOCK / 4; i++)
            values.fours[i] = (Four)(TwoPairs){pairs[in[2 * i]], pairs[in[2 * i + 1]]} * scale;
        for (int i = 0; i < BLOCK; i++) out[BLOCK * block + i] = narrow(values.each[i]);
    }
}
