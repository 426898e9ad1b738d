/* out = x @ W.T + x @ a.T @ b.T for few rows of x, as in generation, where reading and decoding W is most of the work.

   Four rows of W are decoded at a time, in their own order, and meet each row of x in dot products.
   A row's result depends neither on the other rows nor on the threads. */

enum { BAND = 4, TOKENS = 3, RUN = 1024 }; /* rows of W, rows of x, and columns at once */
enum { MAX_TOKENS = 64, IN_VECTOR = sizeof(Words) / sizeof(Real) };
enum { AS_REAL, AS_BFLOAT16, AS_FLOAT16 }; /* how a dense weight is stored */

/* Where a token's rows are. */
typedef struct {
    const Real *x;
    Real *u, *out;
} Token;

/* The sum of each one's lanes. */
static inline __m128 totals_of(const __m256 sums[BAND]) {
    const __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(sums[0], sums[1]), _mm256_hadd_ps(sums[2], sums[3]));
    return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}

/* totals += x @ rows.T, for `count` tokens. `ahead` is later rows, to fetch from memory meanwhile, or null. */
static ALWAYS_INLINE void add_dot_products(int count, __m128 totals[], const Token *tokens, int64_t start,
                                           const Real *rows[BAND], int64_t depth, const Real *ahead) {
    Floats sums[TOKENS][BAND] = {0};
    for (int64_t k = 0; k < depth; k += IN_VECTOR) {
        Words inputs[TOKENS];
        UNROLL for (int line = 0; line < BAND * sizeof(Words) / 64; line++)
            if (ahead) __builtin_prefetch((const char *)(ahead + BAND * k) + 64 * line);
        UNROLL for (int t = 0; t < count; t++) inputs[t] = *(Words *)(tokens[t].x + start + k);
        UNROLL for (int i = 0; i < BAND; i++) {
            Words weights = *(Words *)(rows[i] + k);
            KEEP_IN_REGISTER(weights); /* or it is loaded again for each token */
            UNROLL for (int t = 0; t < count; t++) sums[t][i] = add_real_dots(sums[t][i], weights, inputs[t]);
        }
    }
    UNROLL for (int t = 0; t < count; t++) {
        __m256 folded[BAND];
        UNROLL for (int i = 0; i < BAND; i++) folded[i] = fold(sums[t][i]);
        totals[t] += totals_of(folded);
    }
}

static inline __m256 eight_of(int stored, const void *x) {
    if (stored == AS_FLOAT16) return _mm256_cvtph_ps(_mm_loadu_si128(x));
    return (__m256)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(x)), 16);
}

static inline __m256 load_eight(const Real *x) {
    return sizeof(Real) == 2 ? eight_of(AS_BFLOAT16, x) : _mm256_loadu_ps((const float *)x);
}

/* u @ b.T, for one token and `live` rows of b. */
static inline __m128 low_rank_term(const Real *u, const Real *b, int64_t rank, int live) {
    __m256 sums[BAND] = {0};
    for (int64_t k = 0; k < rank; k += 8)
        UNROLL for (int i = 0; i < BAND; i++)
            sums[i] += load_eight(u + k) * load_eight(b + MIN(i, live - 1) * rank + k);
    return totals_of(sums);
}

/* `depth` weights from the flat index `at`, where they are or else in `room`. Later rows are fetched meanwhile. */
static inline const Real *read_row(Real *room, const Weight *w, const Levels *levels, int stored, int64_t at,
                                   int64_t depth, int64_t inner) {
    if (!w->levels && stored == AS_REAL) return (const Real *)w->data + at;
    for (int64_t k = 0; k < depth && w->levels; k += BLOCK) {
        __builtin_prefetch(w->data + (at + k + 2 * BAND * inner) / 2);
        decode_reals(room + k, w, levels, (at + k) / BLOCK);
    }
    for (int64_t k = 0; k < depth && !w->levels; k += 32) {
        const __m128i *halves = (const __m128i *)(w->data + 2 * (at + k));
        __builtin_prefetch((const char *)halves + 4 * BAND * inner);
        UNROLL for (int i = 0; i < 4; i++) _mm256_storeu_ps((float *)room + k + 8 * i, eight_of(stored, halves + i));
    }
    return room;
}

/* One layer, shared among the threads of the enclosing region, which do not wait for each other at its end.
   It takes the tokens' u from `first_rank` on, and writes their results from `column` on. */
static void multiply_layer(const Layer *layer, int stored, int64_t count, const Token *tokens, int64_t inner,
                           int64_t rank, int64_t first_rank, int64_t column) {
    const Weight w = layer->weight;
    const Levels levels = load_levels(&w);
    _Alignas(64) Real decoded[BAND][RUN + 64 / sizeof(Real)];

    PRAGMA(omp for schedule(static) nowait)
    for (int64_t first = 0; first < layer->rows; first += BAND) {
        const int live = MIN(BAND, layer->rows - first);
        __m128 totals[MAX_TOKENS];
        for (int64_t t = 0; t < count; t++)
            totals[t] = layer->b ? low_rank_term(tokens[t].u + first_rank, layer->b + first * rank, rank, live)
                                 : _mm_setzero_ps();

        for (int64_t start = 0; start < inner; start += RUN) {
            const int64_t depth = MIN(RUN, inner - start);
            const Real *rows[BAND];
            for (int i = 0; i < BAND; i++) {
                const int64_t at = (layer->top + first + MIN(i, live - 1)) * inner + start;
                rows[i] = read_row(decoded[i], &w, &levels, stored, at, depth, inner);
            }
            const Real *ahead = rows[0] == decoded[0] ? 0 : rows[0] + 2 * BAND * inner + (BAND - 1) * start;
            int64_t t = 0;
            for (; t + 3 <= count; t += 3) add_dot_products(3, totals + t, tokens + t, start, rows, depth, ahead);
            if (count - t == 2) add_dot_products(2, totals + t, tokens + t, start, rows, depth, ahead);
            if (count - t == 1) add_dot_products(1, totals + t, tokens + t, start, rows, depth, ahead);
        }

        for (int64_t t = 0; t < count; t++)
            for (int i = 0; i < live; i++) tokens[t].out[column + first + i] = narrow(totals[t][i]);
    }
}

/* u = x @ a.T, for `rows` rows of `a` from `top` on. */
static void multiply_a(const Real *a, int64_t top, int64_t rows, int64_t count, const Token *tokens, int64_t inner) {
    Token into_u[MAX_TOKENS];
    for (int64_t t = 0; t < count; t++) into_u[t] = (Token){tokens[t].x, 0, tokens[t].u};
    multiply_layer(&(Layer){{(const uint8_t *)a}, top, rows}, AS_REAL, count, into_u, inner, 0, 0, 0);
}

/* x is contiguous, and its rows are a multiple of 64 long. The rank is a multiple of 8.
   u is (count, ranks), to work in. */
void few_rows(int64_t threads, int64_t count, const Real *x, const Projection *p, int64_t stored, Real *u, Real *out,
              int64_t width) {
    Token tokens[MAX_TOKENS];
    for (int64_t t = 0; t < count; t++) tokens[t] = (Token){x + t * p->inner, u + t * p->ranks, out + t * width};
    PRAGMA(omp parallel num_threads(threads) if (p->inner * width > 1 << 15))
    {
        if (p->ranks) {
            multiply_a(p->a, 0, p->ranks, count, tokens, p->inner);
            PRAGMA(omp barrier)
        }
        int64_t column = 0, first_rank = 0;
        for (const Layer *layer = p->layers; layer < p->layers + p->count; layer++) {
            multiply_layer(layer, stored, count, tokens, p->inner, p->rank, first_rank, column);
            column += layer->rows, first_rank += layer->b ? p->rank : 0;
        }
    }
}

/* The same where row r of the result is by the expert `chosen[r]`, and from row `r / repeats` of x.
   The projection's one layer is the first expert. Each that was chosen is read once, and no other. */
void few_experts(int64_t threads, int64_t rows, int64_t repeats, const int64_t *chosen, const Real *x,
                 const Projection *p, Real *u, Real *out) {
    const Layer first = p->layers[0];
    Token tokens[rows];
    int64_t experts[rows], starts[rows + 1], groups = 0, placed = 0;
    uint8_t is_placed[rows];
    memset(is_placed, 0, rows);
    for (int64_t leader = 0; leader < rows; leader++) {
        if (is_placed[leader]) continue;
        experts[groups] = chosen[leader], starts[groups] = placed;
        for (int64_t r = leader; r < rows && placed - starts[groups] < MAX_TOKENS; r++) {
            if (chosen[r] != chosen[leader]) continue;
            tokens[placed++] = (Token){x + r / repeats * p->inner, u + r * p->rank, out + r * first.rows};
            is_placed[r] = 1;
        }
        starts[++groups] = placed;
    }

    PRAGMA(omp parallel num_threads(threads) if (groups * p->inner * first.rows > 1 << 15))
    {
        if (p->a) {
            const int64_t rank = p->rank;
            for (int64_t g = 0; g < groups; g++)
                multiply_a(p->a, experts[g] * rank, rank, starts[g + 1] - starts[g], tokens + starts[g], p->inner);
            PRAGMA(omp barrier)
        }
        for (int64_t g = 0; g < groups; g++) {
            const int64_t top = experts[g] * first.rows;
            const Layer expert = {first.weight, top, first.rows, p->a ? first.b + top * p->rank : 0};
            multiply_layer(&expert, AS_REAL, starts[g + 1] - starts[g], tokens + starts[g], p->inner, p->rank, 0, 0);
        }
    }
}
