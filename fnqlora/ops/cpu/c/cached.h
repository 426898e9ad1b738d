/* Attention of one query for each sequence over its cells of a cache. portable/attention.py has the formula. */

enum { CHUNK = 64 }; /* keys whose scores are held at once */

static inline float dot(const Real *x, const Real *y, int64_t length) {
    Floats sums[16 / LANES] = {0};
    for (int64_t i = 0; i + 16 <= length; i += 16)
        UNROLL for (int j = 0; j < 16 / LANES; j++) sums[j] += load(x + i + j * LANES) * load(y + i + j * LANES);
    if (LANES < 16) sums[0] += sums[16 / LANES - 1];
    const __m256 eight = fold(sums[0]);
    const __m128 four = _mm256_castps256_ps128(eight) + _mm256_extractf128_ps(eight, 1);
    const __m128 two = four + _mm_movehl_ps(four, four);
    float total = two[0] + two[1];
    for (int64_t i = length & ~15; i < length; i++) total += widen(x[i]) * widen(y[i]);
    return total;
}

void cached_attention(int64_t threads, const Real *q, const Real *keys, const Real *values, const int32_t *table,
                      const int64_t *slots, const int64_t *lengths, const float *sinks, Real *out, int64_t q_stride,
                      int64_t table_stride, int64_t heads, int64_t key_heads, double scale, int64_t window, double cap,
                      int64_t has_sinks, int64_t dim, int64_t sequences) {
    PRAGMA(omp parallel for schedule(static) num_threads(threads) if (sequences * lengths[0] * heads * dim > 1 << 13))
    for (int64_t task = 0; task < sequences * heads; task++) {
        /* Heads are the slower index, so that a thread meets the same keys of a shared prompt again. */
        const int64_t sequence = task % sequences, head = task / sequences, length = lengths[sequence];
        const int64_t stride = key_heads * dim, offset = head / (heads / key_heads) * dim;
        const int32_t *cells = table + slots[sequence] * table_stride;
        const Real *query = q + sequence * q_stride + head * dim;
        float mixed[dim];
        memset(mixed, 0, sizeof mixed);
        float peak = has_sinks ? sinks[head] : -1e30f, mass = has_sinks, scores[CHUNK];

        for (int64_t start = length > window ? length - window : 0; start < length; start += CHUNK) {
            const int count = MIN(CHUNK, length - start);
            float highest = peak;
            for (int j = 0; j < count; j++) {
                const Real *key = keys + cells[start + j] * stride + offset;
                const Real *later = keys + cells[MIN(start + j + 4, length - 1)] * stride + offset;
                for (int64_t i = 0; i < dim; i += 64 / sizeof(Real))
                    __builtin_prefetch(later + i), __builtin_prefetch(values + (key - keys) + i);
                const float score = dot(query, key, dim) * (float)scale;
                scores[j] = cap ? (float)cap * tanhf(score / (float)cap) : score;
                highest = scores[j] > highest ? scores[j] : highest;
            }
            const float decay = odds(peak - highest);
            float sum = 0;
            PRAGMA(omp simd reduction(+ : sum))
            for (int j = 0; j < count; j++) sum += scores[j] = odds(scores[j] - highest);
            peak = highest, mass = mass * decay + sum;
            for (int64_t i = 0; i + 16 <= dim; i += 16) {
                Floats sums[16 / LANES];
                UNROLL for (int n = 0; n < 16 / LANES; n++) sums[n] = ((Floats *)(mixed + i))[n] * decay;
                for (int j = 0; j < count; j++) {
                    const Real *value = values + cells[start + j] * stride + offset + i;
                    UNROLL for (int n = 0; n < 16 / LANES; n++) sums[n] += scores[j] * load(value + n * LANES);
                }
                UNROLL for (int n = 0; n < 16 / LANES; n++) ((Floats *)(mixed + i))[n] = sums[n];
            }
            for (int64_t i = dim & ~15; i < dim; i++) {
                mixed[i] *= decay;
                for (int j = 0; j < count; j++)
                    mixed[i] += scores[j] * widen(values[cells[start + j] * stride + offset + i]);
            }
        }
        for (int64_t i = 0; i < dim; i++) out[(sequence * heads + head) * dim + i] = narrow(mixed[i] / mass);
    }
}
