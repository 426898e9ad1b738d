/* out = x @ W.T + x @ a.T @ b.T for few rows of x, as in generation, where reading and decoding W is most of the work.

   Four rows of W are decoded at a time, in their own order, and meet each row of x in dot products.
   A row's result depends neither on the other rows nor on the threads. */

enum { MAX_TOKENS = 64, STRIPE = 4 * BAND, RUN = 4096 / sizeof(Real) }; /* rows of x, rows of W and columns at once */
enum { IN_REGISTERS = LANES == 16 ? TOKENS : 1 }; /* the most tokens for which decoded weights are not stored */
enum { AHEAD = 4096 }; /* the fewest bytes between what is read and what is fetched */
enum { AS_REAL, AS_BFLOAT16, AS_FLOAT16, AS_CODES }; /* how a weight is stored */

/* Where a token's rows are. */
typedef struct {
    const Real *x;
    Real *u, *out;
} Token;

/* Some columns of four rows of W, and in the first such run those rows of b. */
typedef struct {
    const char *rows[BAND];
    const float *scales[BAND];
    const Real *b[BAND];
    int64_t start, depth, first_rank, rank;
    const char *ahead; /* later rows, to fetch from memory meanwhile */
    const Levels *levels;
} Band;

static ALWAYS_INLINE int64_t in_bytes(int stored, int64_t weights) {
    return stored == AS_CODES ? weights / 2 : stored == AS_REAL ? weights * sizeof(Real) : 2 * weights;
}

/* The band's block from column `k` on, of one row that is not stored as `Real`. */
static ALWAYS_INLINE void read_block(Real out[BLOCK], int stored, const Band *band, int row, int64_t k) {
    const char *first = band->rows[row] + in_bytes(stored, k);
    if (stored == AS_CODES) {
        decode_reals(out, (const uint8_t *)first, band->levels, band->scales[row][k / BLOCK]);
        return;
    }
    UNROLL for (int j = 0; j < IN_BLOCK; j++)
        store(out + j * LANES, load_16_bits(first + 2 * j * LANES, stored == AS_FLOAT16));
}

static ALWAYS_INLINE void prefetch_ahead(int stored, const Band *band, int64_t k) {
    UNROLL for (int line = 0; line < in_bytes(stored, BAND * BLOCK); line += 64)
        __builtin_prefetch(band->ahead + in_bytes(stored, BAND * k) + line);
}

/* totals += u @ b.T + x @ rows.T, for `count` tokens. */
static ALWAYS_INLINE void add_dot_products(int count, int stored, __m128 totals[], const Token *tokens,
                                           const Band *band) {
    Floats sums[TOKENS][BAND] = {0};
    const Real *x[TOKENS];
    UNROLL for (int t = 0; t < count; t++) x[t] = tokens[t].x + band->start;
    for (int64_t k = 0; k < band->rank; k += 8)
        UNROLL for (int t = 0; t < count; t++) {
            const Words u = eight_words(tokens[t].u + band->first_rank + k);
            UNROLL for (int i = 0; i < BAND; i++)
                sums[t][i] = add_real_dots(sums[t][i], eight_words(band->b[i] + k), u);
        }
    for (int64_t k = 0; k < band->depth; k += BLOCK) {
        prefetch_ahead(stored, band, k);
        UNROLL for (int i = 0; i < BAND && stored != AS_REAL; i++) {
            Words block[BLOCK / IN_VECTOR];
            read_block((Real *)block, stored, band, i, k);
            UNROLL for (int j = 0; j < BLOCK / IN_VECTOR; j++)
                UNROLL for (int t = 0; t < count; t++)
                    sums[t][i] = add_real_dots(sums[t][i], block[j], ((Words *)(x[t] + k))[j]);
        }
        UNROLL for (int j = 0; j < BLOCK && stored == AS_REAL; j += IN_VECTOR) {
            Words inputs[TOKENS];
            UNROLL for (int t = 0; t < count; t++) inputs[t] = *(Words *)(x[t] + k + j);
            UNROLL for (int i = 0; i < BAND; i++) {
                Words weights = *(Words *)((const Real *)band->rows[i] + k + j);
                KEEP_IN_REGISTER(weights); /* or it is loaded again for each token */
                UNROLL for (int t = 0; t < count; t++) sums[t][i] = add_real_dots(sums[t][i], weights, inputs[t]);
            }
        }
    }
    UNROLL for (int t = 0; t < count; t++) totals[t] += totals_of(sums[t]);
}

static void multiply_reals(int64_t count, __m128 totals[], const Token *tokens, const Band *band) {
    for (int64_t t = 0; t < count; t += TOKENS)
        FOR_SO_MANY(count - t, add_dot_products, AS_REAL, totals + t, tokens + t, band);
}

static ALWAYS_INLINE void multiply_stored(int stored, int64_t count, __m128 totals[], const Token *tokens, Band *band) {
    _Alignas(64) Real decoded[BAND][RUN + 64 / sizeof(Real)];
    if (count <= IN_REGISTERS) {
        FOR_SO_MANY(IN_REGISTERS > 1 ? count : 1, add_dot_products, stored, totals, tokens, band);
        return;
    }
    for (int64_t k = 0; k < band->depth; k += BLOCK) {
        prefetch_ahead(stored, band, k);
        UNROLL for (int i = 0; i < BAND; i++) read_block(decoded[i] + k, stored, band, i, k);
    }
    for (int i = 0; i < BAND; i++) band->ahead = band->rows[i] = (const char *)decoded[i];
    multiply_reals(count, totals, tokens, band);
}

/* One layer, shared among the threads of the enclosing region, which do not wait for each other at its end.
   It takes the tokens' u from `first_rank` on, and writes their results from `column` on. */
static void multiply_layer(const Layer *layer, int dense_as, int64_t count, const Token *tokens, int64_t inner,
                           int64_t rank, int64_t first_rank, int64_t column) {
    const Weight *w = &layer->weight;
    const Levels levels = load_levels(w);
    const int stored = w->levels ? AS_CODES : dense_as;
    const int64_t stripe = layer->rows < 4 * STRIPE ? BAND : STRIPE, blocks = inner / BLOCK;
    const int64_t distance = MAX(AHEAD, in_bytes(stored, 2 * BAND * inner));
    float scales[STRIPE * blocks];

    PRAGMA(omp for schedule(static) nowait)
    for (int64_t top = 0; top < layer->rows; top += stripe) {
        const int64_t stop = MIN(top + stripe, layer->rows);
        if (stored == AS_CODES) block_scales(scales, w, (layer->top + top) * blocks, (stop - top) * blocks);
        for (int64_t first = top; first < stop; first += BAND) {
            __m128 totals[MAX_TOKENS];
            for (int64_t t = 0; t < count; t++) totals[t] = _mm_setzero_ps();
            for (int64_t start = 0; start < inner; start += RUN) {
                Band band = {.start = start, .depth = MIN(RUN, inner - start), .levels = &levels};
                band.first_rank = first_rank, band.rank = layer->b && !start ? rank : 0;
                UNROLL for (int i = 0; i < BAND; i++) {
                    const int64_t row = MIN(first + i, stop - 1);
                    band.rows[i] = (const char *)w->data + in_bytes(stored, (layer->top + row) * inner + start);
                    band.scales[i] = scales + (row - top) * blocks + start / BLOCK, band.b[i] = layer->b + row * rank;
                }
                band.ahead = band.rows[0] + in_bytes(stored, (BAND - 1) * start) + distance;
                if (stored == AS_CODES) multiply_stored(AS_CODES, count, totals, tokens, &band);
                else if (stored == AS_REAL || sizeof(Real) == 2) multiply_reals(count, totals, tokens, &band);
                else if (stored == AS_BFLOAT16) multiply_stored(AS_BFLOAT16, count, totals, tokens, &band);
                else multiply_stored(AS_FLOAT16, count, totals, tokens, &band);
            }
            for (int64_t t = 0; t < count; t++) store_four(tokens[t].out + column + first, totals[t], stop - first);
        }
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
