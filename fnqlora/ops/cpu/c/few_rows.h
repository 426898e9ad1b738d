/* out = x @ W.T + x @ a.T @ b.T for few rows of x, as in generation, where reading and decoding W is most of the work.

   Four rows of W are decoded at a time, in their own order, and meet each row of x in dot products.
   A row's result depends neither on the other rows nor on the threads. */

enum { BAND = 4, TOKENS = 3, RUN = 1024 }; /* rows of W, rows of x, and columns at once */
enum { MAX_TOKENS = 64, IN_VECTOR = sizeof(Words) / sizeof(Real) };

/* The sum of each one's lanes. */
static inline __m128 totals_of(const __m256 sums[BAND]) {
    const __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(sums[0], sums[1]), _mm256_hadd_ps(sums[2], sums[3]));
    return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}

/* totals += x @ rows.T, for `tokens` rows of x. `ahead` is later rows, to fetch from memory meanwhile, or null. */
static ALWAYS_INLINE void add_dot_products(int tokens, __m128 totals[], const Real *x, int64_t stride,
                                           const Real *rows[BAND], int64_t depth, const Real *ahead) {
    Floats sums[TOKENS][BAND] = {0};
    for (int64_t k = 0; k < depth; k += IN_VECTOR) {
        Words inputs[TOKENS];
        UNROLL for (int line = 0; line < BAND * sizeof(Words) / 64; line++)
            if (ahead) __builtin_prefetch((const char *)(ahead + BAND * k) + 64 * line);
        UNROLL for (int t = 0; t < tokens; t++) inputs[t] = *(Words *)(x + t * stride + k);
        UNROLL for (int i = 0; i < BAND; i++) {
            Words weights = *(Words *)(rows[i] + k);
            KEEP_IN_REGISTER(weights); /* or it is loaded again for each token */
            UNROLL for (int t = 0; t < tokens; t++) sums[t][i] = add_real_dots(sums[t][i], weights, inputs[t]);
        }
    }
    UNROLL for (int t = 0; t < tokens; t++) {
        __m256 folded[BAND];
        UNROLL for (int i = 0; i < BAND; i++) folded[i] = fold(sums[t][i]);
        totals[t] += totals_of(folded);
    }
}

static inline __m256 load_eight(const Real *x) {
#ifdef BFLOAT16
    return (__m256)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((__m128i *)x)), 16);
#else
    return _mm256_loadu_ps(x);
#endif
}

/* u @ b.T, for one token and `live` rows of b. */
static inline __m128 low_rank_term(const Real *u, const Real *b, int64_t rank, int live) {
    __m256 sums[BAND] = {0};
    for (int64_t k = 0; k < rank; k += 8)
        UNROLL for (int i = 0; i < BAND; i++)
            sums[i] += load_eight(u + k) * load_eight(b + MIN(i, live - 1) * rank + k);
    return totals_of(sums);
}

/* One layer, shared among the threads of the enclosing region, which do not wait for each other at its end. */
static void multiply_layer(const Layer *layer, int64_t tokens, int64_t inner, const Real *x, int64_t rank,
                           const Real *u, int64_t u_stride, Real *out, int64_t out_stride) {
    const Weight w = layer->weight;
    const Levels levels = load_levels(&w);
    _Alignas(64) Real decoded[BAND][RUN + 64 / sizeof(Real)];

    PRAGMA(omp for schedule(static) nowait)
    for (int64_t first = 0; first < layer->rows; first += BAND) {
        const int live = MIN(BAND, layer->rows - first);
        __m128 totals[MAX_TOKENS];
        for (int64_t t = 0; t < tokens; t++)
            totals[t] = rank ? low_rank_term(u + t * u_stride, layer->b + first * rank, rank, live) : _mm_setzero_ps();

        for (int64_t start = 0; start < inner; start += RUN) {
            const int64_t depth = MIN(RUN, inner - start);
            const Real *rows[BAND];
            for (int i = 0; i < BAND; i++) {
                const int64_t at = (layer->top + first + MIN(i, live - 1)) * inner + start;
                rows[i] = w.levels ? decoded[i] : (const Real *)w.data + at;
                for (int64_t k = 0; k < depth && w.levels; k += BLOCK) {
                    __builtin_prefetch(w.data + (at + k + 2 * BAND * inner) / 2);
                    decode_reals(decoded[i] + k, &w, &levels, (at + k) / BLOCK);
                }
            }
            const Real *ahead = w.levels ? 0 : rows[0] + 2 * BAND * inner + (BAND - 1) * start, *inputs = x + start;
            int64_t t = 0;
            for (; t + 3 <= tokens; t += 3)
                add_dot_products(3, totals + t, inputs + t * inner, inner, rows, depth, ahead);
            if (tokens - t == 2) add_dot_products(2, totals + t, inputs + t * inner, inner, rows, depth, ahead);
            if (tokens - t == 1) add_dot_products(1, totals + t, inputs + t * inner, inner, rows, depth, ahead);
        }

        for (int64_t t = 0; t < tokens; t++)
            for (int i = 0; i < live; i++) out[t * out_stride + first + i] = narrow(totals[t][i]);
    }
}

/* x is contiguous, and its rows are a multiple of 64 long. The rank is a multiple of 8.
   u is (tokens, ranks), to work in. */
void few_rows(int64_t threads, int64_t tokens, const Real *x, const Projection *p, Real *u, Real *out,
              int64_t out_stride) {
    PRAGMA(omp parallel num_threads(threads) if (p->inner * out_stride > 1 << 15))
    {
        if (p->ranks) {
            const Layer a = {.weight.data = (const uint8_t *)p->a, .rows = p->ranks};
            multiply_layer(&a, tokens, p->inner, x, 0, 0, 0, u, p->ranks);
            PRAGMA(omp barrier)
        }
        int64_t column = 0, first_rank = 0;
        for (const Layer *layer = p->layers; layer < p->layers + p->count; layer++) {
            const int64_t rank = layer->b ? p->rank : 0;
            multiply_layer(layer, tokens, p->inner, x, rank, u + first_rank, p->ranks, out + column, out_stride);
            column += layer->rows, first_rank += rank;
        }
    }
}
