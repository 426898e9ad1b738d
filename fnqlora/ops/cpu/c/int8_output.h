/* What becomes of an integer product's sums: out (+)= rotate(sums * scales) * steps + u @ v. */

enum { LARGEST_RANK = 128 };

typedef struct {
    Real *values;
    int64_t stride, accumulate;
    const float *steps; /* of the tokens */
    int32_t *totals; /* of each token's codes. A panel holds W + 128, so the sums are 128 times these too large. */
    const float *scales; /* of the output's columns, or null */
    int64_t rank;
    const Real *u; /* (tokens, rank) */
    int64_t u_stride;
    const Real *v; /* (rank, width) */
    int64_t v_stride, v_step;
} Output;

/* A task's columns of v. */
typedef struct {
    Floats v[WIDEST / BLOCK][LARGEST_RANK][IN_BLOCK];
} __attribute__((aligned(64))) Ending;

static inline void prepare_ending(Ending *ending, const Output *out, int64_t first_column, int columns) {
    for (int j = 0; j < columns; j++)
        for (int k = 0; k < out->rank; k++)
            ((float *)ending->v[j / BLOCK][k])[j % BLOCK] =
                widen(out->v[k * out->v_stride + (first_column + j) * out->v_step]);
}

static inline void finish_row(const Ending *ending, const Output *out, int64_t row, int64_t first_column, int columns,
                              const int32_t *sums) {
    const float step = out->steps[row] / 8;
    const int32_t excess = 128 * out->totals[row];
    for (int left = 0; left < columns; left += BLOCK) {
        Real *target = out->values + row * out->stride + first_column + left;
        Floats block[IN_BLOCK];
        UNROLL for (int j = 0; j < IN_BLOCK; j++) {
            block[j] = __builtin_convertvector(((Words *)(sums + left))[j] - excess, Floats) * step;
            if (out->scales) block[j] *= ((Floats *)(out->scales + first_column + left))[j];
        }
        hadamard(block);
        for (int k = 0; k < out->rank; k++) {
            const float u = widen(out->u[row * out->u_stride + k]);
            UNROLL for (int j = 0; j < IN_BLOCK; j++) block[j] += u * ending->v[left / BLOCK][k][j];
        }
        UNROLL for (int j = 0; j < IN_BLOCK; j++) store_or_add(target + j * LANES, block[j], out->accumulate);
    }
}
