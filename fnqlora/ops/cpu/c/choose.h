/* From a row of logits to its token. portable/choice.py has the formulas. */

/* choice.Choice. Each has a value for each row, or is null. */
typedef struct {
    const uint8_t *seen;
    const int64_t *slots;
    const float *penalty, *temperature;
    const int64_t *low, *high, *step;
    const float *top_k, *top_p;
} Choice;

static float largest(const float *x, int32_t count) {
    float peak = -INFINITY;
    PRAGMA(omp simd reduction(max : peak))
    for (int32_t i = 0; i < count; i++) peak = x[i] > peak ? x[i] : peak;
    return peak;
}

static int32_t argmax(const float *x, int32_t count) {
    const float peak = largest(x, count);
    int32_t first = count - 1;
    PRAGMA(omp simd reduction(min : first))
    for (int32_t i = 0; i < count; i++) first = MIN(first, x[i] == peak ? i : count);
    return first;
}

/* The total weight of the logits above `bar`. Without weights, their number. */
static float above(const float *x, const float *weights, int32_t count, float bar) {
    float total = 0;
    if (weights) {
        PRAGMA(omp simd reduction(+ : total))
        for (int32_t i = 0; i < count; i++) total += weights[i] * (x[i] > bar);
    } else {
        PRAGMA(omp simd reduction(+ : total))
        for (int32_t i = 0; i < count; i++) total += x[i] > bar;
    }
    return total;
}

/* The lowest bar with no more than `allowed` above it. No logit is above 0, and floats' bits are in order. */
static float lowest_bar(const float *x, const float *weights, int32_t count, float allowed) {
    uint32_t fits = 0, too_low = (Float){.value = INFINITY}.bits + 1;
    while (too_low - fits > 1) {
        const uint32_t middle = (fits + too_low) / 2;
        *(above(x, weights, count, -(Float){middle}.value) <= allowed ? &fits : &too_low) = middle;
    }
    return -(Float){fits}.value;
}

/* The lowest logit that is kept. */
static float least_kept(const float *x, const float *weights, int32_t count, float top_k, float top_p) {
    const float by_k = top_k < count ? lowest_bar(x, 0, count, top_k - 1) : -INFINITY;
    if (top_p >= 1) return by_k;
    const float mass = above(x, weights, count, by_k) + (MIN(top_k, count) - above(x, 0, count, by_k)) * odds(by_k);
    const float by_p = lowest_bar(x, weights, count, top_p * mass);
    return MAX(by_k, by_p);
}

static inline float gumbel(uint32_t place, uint32_t low, uint32_t high) {
    return -logf(-logf(((mix(mix(place ^ low) ^ high) >> 9) + 0.5f) / (1 << 23)));
}

static int32_t draw(float *x, float *weights, int32_t count, const Choice *c, int64_t row) {
    const float peak = largest(x, count), temperature = c->temperature[row];
    PRAGMA(omp simd)
    for (int32_t i = 0; i < count; i++) weights[i] = odds(x[i] = (x[i] - peak) / temperature);
    const float least = c->top_k ? least_kept(x, weights, count, c->top_k[row], c->top_p[row]) : -INFINITY;

    const int32_t side = sqrt(count - 1) + 1, runs = PARTS(count, side);
    const uint32_t first = 2 * side * c->step[row], low = c->low[row], high = c->high[row];
    float scores[side];
    for (int32_t run = 0; run < runs; run++) {
        const int32_t start = run * side;
        const float mass = above(x + start, weights + start, MIN(side, count - start), nextafterf(least, -INFINITY));
        scores[run] = logf(mass) + gumbel(first + run, low, high);
    }
    const int32_t start = argmax(scores, runs) * side, length = MIN(side, count - start);
    for (int32_t i = 0; i < length; i++)
        scores[i] = x[start + i] < least ? -INFINITY : x[start + i] + gumbel(first + side + i, low, high);
    return start + argmax(scores, length);
}

/* `room` is (2, rows, count), to work in. */
void choose(int64_t threads, int64_t rows, int64_t count, const Real *logits, const Choice *c, float *room,
            int64_t *tokens) {
    PARALLEL_FOR((rows - 1) * count)
    for (int64_t row = 0; row < rows; row++) {
        float *x = room + row * count;
        PRAGMA(omp simd)
        for (int64_t i = 0; i < count; i++) x[i] = widen(logits[row * count + i]);
        if (c->seen) {
            const uint8_t *seen = c->seen + c->slots[row] * count;
            const float penalty = c->penalty[row];
            PRAGMA(omp simd)
            for (int64_t i = 0; i < count; i++) x[i] = !seen[i] ? x[i] : x[i] < 0 ? x[i] * penalty : x[i] / penalty;
        }
        const int draws = c->temperature && c->temperature[row];
        tokens[row] = draws ? draw(x, x + rows * count, count, c, row) : argmax(x, count);
    }
}
