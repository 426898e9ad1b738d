/* Attention of one query for each sequence over its cells of a cache. portable/attention.py has the formula.

   Heads that share their keys go through them together. A head's result does not depend on which others do. */

enum { CHUNK = 64, SPAN = 4 }; /* keys whose scores are held at once, and vectors of a value that are mixed at once */

/* Some neighbouring heads of one sequence, which have the same key head. */
typedef struct {
    const Real *q, *keys, *values;
    const int32_t *cells;
    const float *sinks; /* or null */
    Real *out;
    int64_t first, length, stride, dim;
    float scale, cap;
} Heads;

/* Of the keys from `start` on. Those past the last repeat it. */
static ALWAYS_INLINE void score_keys(int count, float scores[][CHUNK], const Heads *h, int64_t start, int keys) {
    for (int j = 0; j < keys; j += BAND) {
        const Real *rows[BAND];
        UNROLL for (int i = 0; i < BAND; i++) {
            const int64_t at = h->cells[MIN(start + j + i, h->length - 1)] * h->stride;
            const int64_t later = h->cells[MIN(start + j + i + 4 * BAND, h->length - 1)] * h->stride;
            rows[i] = h->keys + at;
            for (int64_t k = 0; k < h->dim; k += 64 / sizeof(Real))
                __builtin_prefetch(h->keys + later + k), __builtin_prefetch(h->values + at + k);
        }
        Floats sums[TOKENS][BAND] = {0};
        for (int64_t k = 0; k < h->dim; k += IN_VECTOR)
            UNROLL for (int i = 0; i < BAND; i++) {
                const Words key = first_words(rows[i] + k, h->dim - k);
                UNROLL for (int t = 0; t < count; t++)
                    sums[t][i] = add_real_dots(sums[t][i], key, first_words(h->q + t * h->dim + k, h->dim - k));
            }
        UNROLL for (int t = 0; t < count; t++) _mm_storeu_ps(scores[t] + j, totals_of(sums[t]) * h->scale);
    }
}

/* Turns the scores into weights, and updates the running softmax. Gives the factor for the earlier weights. */
static float weigh(float scores[CHUNK], int keys, float cap, float *peak, float *mass) {
    float highest = *peak, sum = 0;
    for (int j = 0; j < keys && cap; j++) scores[j] = cap * tanhf(scores[j] / cap);
    for (int j = keys; j < CHUNK; j++) scores[j] = -1e30f;
    PRAGMA(omp simd reduction(max : highest))
    for (int j = 0; j < CHUNK; j++) highest = scores[j] > highest ? scores[j] : highest;
    PRAGMA(omp simd reduction(+ : sum))
    for (int j = 0; j < CHUNK; j++) sum += scores[j] = odds(scores[j] - highest);
    const float decay = odds(*peak - highest);
    *peak = highest, *mass = *mass * decay + sum;
    return decay;
}

/* mixed += weights @ values, for `span` vectors from `column` on. */
static ALWAYS_INLINE void mix_values(int count, int span, float *mixed, const float weights[][CHUNK], const Heads *h,
                                     int64_t start, int keys, int64_t column) {
    Floats sums[TOKENS][SPAN] = {0};
    for (int j = 0; j < keys; j++)
        UNROLL for (int n = 0; n < span; n++) {
            const Floats value = load(h->values + h->cells[start + j] * h->stride + column + n * LANES);
            UNROLL for (int t = 0; t < count; t++) sums[t][n] += weights[t][j] * value;
        }
    UNROLL for (int t = 0; t < count; t++)
        UNROLL for (int n = 0; n < span; n++) ((Floats *)(mixed + t * h->dim + column))[n] += sums[t][n];
}

static ALWAYS_INLINE void attend_heads(int count, const Heads *h) {
    const int64_t dim = h->dim;
    float mixed[TOKENS * dim], scores[TOKENS][CHUNK], peak[TOKENS], mass[TOKENS];
    memset(mixed, 0, sizeof mixed);
    for (int t = 0; t < count; t++) peak[t] = h->sinks ? h->sinks[t] : -1e30f, mass[t] = h->sinks != 0;

    for (int64_t start = h->first; start < h->length; start += CHUNK) {
        const int keys = MIN(CHUNK, h->length - start);
        score_keys(count, scores, h, start, keys);
        for (int t = 0; t < count; t++) {
            const float decay = weigh(scores[t], keys, h->cap, peak + t, mass + t);
            for (int64_t i = 0; i < dim; i++) mixed[t * dim + i] *= decay;
        }
        int64_t i = 0;
        for (; i + SPAN * LANES <= dim; i += SPAN * LANES) mix_values(count, SPAN, mixed, scores, h, start, keys, i);
        for (; i + LANES <= dim; i += LANES) mix_values(count, 1, mixed, scores, h, start, keys, i);
        for (; i < dim; i++)
            for (int t = 0; t < count; t++)
                for (int j = 0; j < keys; j++)
                    mixed[t * dim + i] += scores[t][j] * widen(h->values[h->cells[start + j] * h->stride + i]);
    }
    for (int t = 0; t < count; t++)
        for (int64_t i = 0; i < dim; i++) h->out[t * dim + i] = narrow(mixed[t * dim + i] / mass[t]);
}

void cached_attention(int64_t threads, const Real *q, const Real *keys, const Real *values, const int32_t *table,
                      const int64_t *slots, const int64_t *lengths, const float *sinks, Real *out, int64_t q_stride,
                      int64_t table_stride, int64_t heads, int64_t key_heads, double scale, int64_t window, double cap,
                      int64_t has_sinks, int64_t dim, int64_t sequences) {
    /* A thread has a run of tasks, in which key heads change the slowest. So it meets a shared prompt's keys again. */
    const int64_t group = heads / key_heads, tasks = sequences * heads;
    PRAGMA(omp parallel for schedule(static) num_threads(threads) if (tasks * lengths[0] * dim > 1 << 13))
    for (int64_t part = 0; part < threads; part++)
        for (int64_t task = tasks * part / threads, stop = tasks * (part + 1) / threads; task < stop;) {
            const int64_t key_head = task / group / sequences, sequence = task / group % sequences;
            const int64_t head = key_head * group + task % group, length = lengths[sequence];
            const Heads h = {
                q + sequence * q_stride + head * dim, keys + key_head * dim, values + key_head * dim,
                table + slots[sequence] * table_stride, has_sinks ? sinks + head : 0,
                out + (sequence * heads + head) * dim, MAX(0, length - window), length,
                key_heads * dim, dim, scale, cap,
            };
            const int count = MIN(MIN(TOKENS, stop - task), group - task % group);
            FOR_SO_MANY(count, attend_heads, &h);
            task += count;
        }
}
