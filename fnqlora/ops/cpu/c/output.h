/* Where the sums of a floating-point product go. */

/* Its value [i][j] is at i * stride + j * step. */
typedef struct {
    Real *values;
    int64_t stride, step, accumulate;
} Output;

typedef int Ending; /* Nothing has to be worked out for a task. */

static inline void prepare_ending(Ending *ending, const Output *out, int64_t first_column, int columns) {}

static inline void finish_row(const Ending *ending, const Output *out, int64_t row, int64_t first_column, int columns,
                              const float *sums) {
    Real *target = out->values + row * out->stride + first_column * out->step;
    int j = 0;
    for (; out->step == 1 && j + LANES <= columns; j += LANES)
        store_or_add(target + j, *(Floats *)(sums + j), out->accumulate);
    for (; j < columns; j++)
        target[j * out->step] = narrow(out->accumulate ? sums[j] + widen(target[j * out->step]) : sums[j]);
}
