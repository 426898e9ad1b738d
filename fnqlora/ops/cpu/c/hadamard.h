/* The rotation of `formats/int8.py`. */

/* Each lane's neighbour at a distance of 1, 2, 4 or 8. */
static ALWAYS_INLINE Floats neighbours(Floats x, int distance) {
    if (distance == 1) return WIDE(permute_ps)(x, 0xB1);
    if (distance == 2) return WIDE(permute_ps)(x, 0x4E);
#ifdef __AVX512BW__
    return distance == 4 ? _mm512_shuffle_f32x4(x, x, 0xB1) : _mm512_shuffle_f32x4(x, x, 0x4E);
#else
    return _mm256_permute2f128_ps(x, x, 1);
#endif
}

/* The stages between whole vectors. */
static ALWAYS_INLINE void butterflies(Floats x[], int count) {
    UNROLL for (int stage = 0; stage < 3; stage++)
        UNROLL for (int i = 0; i < count; i++) {
            const int other = i | 1 << stage;
            if (other == i || other >= count) continue;
            const Floats sum = x[i] + x[other], difference = x[i] - x[other];
            x[i] = sum, x[other] = difference;
        }
}

/* A block times the Hadamard matrix of ones and minus ones, which is 8 times the rotation. */
static ALWAYS_INLINE void hadamard(Floats x[IN_BLOCK]) {
    static const float signs[4][16] = {{1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1},
                                       {1, 1, -1, -1, 1, 1, -1, -1, 1, 1, -1, -1, 1, 1, -1, -1},
                                       {1, 1, 1, 1, -1, -1, -1, -1, 1, 1, 1, 1, -1, -1, -1, -1},
                                       {1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1, -1, -1, -1, -1}};
    UNROLL for (int stage = 0; 1 << stage < LANES; stage++)
        UNROLL for (int i = 0; i < IN_BLOCK; i++)
            x[i] = WIDE(fmadd_ps)(x[i], *(Floats *)signs[stage], neighbours(x[i], 1 << stage));
    butterflies(x, IN_BLOCK);
}
