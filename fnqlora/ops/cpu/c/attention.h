/* Causal attention over packed examples, by FlashAttention's tiling. A task is one head of one example.

   A tile of scores has a row for each key and a column for each query. So the softmax works down its columns, with no
   sum across a vector, and each product finds its operands in the order that it reads them. */

enum { QUERIES = 64, KEYS = 64, WIDEST_HEAD = 256 };

/* cpu/attention.py writes this. q, k and v are (tokens, heads, dim), and dim is a multiple of 16. */
typedef struct {
    const int32_t *bounds; /* (2, examples + 1): where each example's queries begin, and where its keys do */
    int64_t examples, heads, key_heads, dim, window;
    const Real *q, *k, *v;
    int64_t q_stride, kv_stride; /* between tokens */
    Real *out;
    float *lse; /* (heads, tokens) */
    Real *flipped; /* to work in: (key heads, tiles, dim, KEYS), where each example begins a tile */
    int64_t tiles;
} Attention;

/* Each pointer is to the example's first token, and to the task's head. */
typedef struct {
    const Real *q, *k, *v;
    Real *flipped;
    float *lse;
    int64_t queries, keys, first_key;
    int64_t at; /* the index of its first query in `out` */
} Task;

static Task locate(const Attention *a, int64_t example, int64_t head) {
    const int32_t *queries = a->bounds + example, *keys = queries + a->examples + 1;
    const int64_t key_head = head / (a->heads / a->key_heads), at = keys[0] * a->kv_stride + key_head * a->dim;
    return (Task){
        a->q + queries[0] * a->q_stride + head * a->dim, a->k + at, a->v + at,
        a->flipped + (key_head * a->tiles + keys[0] / KEYS + example) * a->dim * KEYS,
        a->lse + head * a->bounds[a->examples] + queries[0],
        queries[1] - queries[0], keys[1] - keys[0], keys[0], (queries[0] * a->heads + head) * a->dim,
    };
}

/* out[j][i] = in[i][j], for rows of `in` in whole vectors. */
static void store_transposed(Real *out, int64_t stride, const float in[][QUERIES], int rows, int columns) {
    for (int j = 0; j < columns; j += 8)
        for (int i = 0; i < rows; i += LANES) {
            __m256 lines[LANES / 8][8];
            UNROLL for (int part = 0; part < LANES / 8; part++)
                load_transposed(lines[part], &in[i + 8 * part][j], sizeof *in);
            for (int n = 0; n < MIN(8, columns - j); n++) {
                union { __m256 parts[LANES / 8]; Floats whole; } line;
                UNROLL for (int part = 0; part < LANES / 8; part++) line.parts[part] = lines[part][n];
                store(out + (j + n) * stride + i, line.whole);
            }
        }
}

/* Each example's keys or values, a tile at a time, with a row for each feature. Shared among the region's threads. */
static void flip(const Attention *a, int of_values) {
    PRAGMA(omp for schedule(dynamic))
    for (int64_t task = 0; task < a->examples * a->key_heads; task++) {
        const Task t = locate(a, task / a->key_heads, task % a->key_heads * (a->heads / a->key_heads));
        const Real *x = of_values ? t.v : t.k;
        for (int64_t key = 0; key < t.keys; key += KEYS)
            for (int first = 0; first < a->dim; first += QUERIES) {
                const int features = MIN(QUERIES, a->dim - first);
                _Alignas(64) float tile[KEYS][QUERIES] = {0};
                for (int i = 0; i < MIN(KEYS, t.keys - key); i++)
                    for (int j = 0; j < features; j += LANES)
                        *(Floats *)&tile[i][j] = load(x + (key + i) * a->kv_stride + first + j);
                store_transposed(t.flipped + key * a->dim + first * KEYS, KEYS, tile, KEYS, features);
            }
    }
}

/* A tile of `count` keys from `key`, for `queries` of which the first has the key `own` as its own. */
#define EACH_KEY_TILE(a, own, queries)                                              \
    for (int64_t key = MAX(0, own - a->window + 1) / KEYS * KEYS, count;            \
         count = MIN(KEYS, own + queries - key), count > 0; key += KEYS)

/* Of a key that is `ahead` of the first query's own. */
static inline int is_seen(int ahead, int query, int window) { return (uint32_t)(query - ahead) < (uint32_t)window; }

/* The depth of a product over a tile's keys, for which the flipped ones are padded already. */
static inline int padded_depth(int count) { return ROUND_UP(count, WORD_UNIT * PER_WORD); }

static inline Panel panel_of(Word *room, const Real *x, int64_t stride, int transposed, int depth, int columns) {
    const Right right = right_of(x, stride, transposed);
    return fill_panel(room, &right, 0, depth, 0, columns);
}

/* Of a tile whose rows past the keys' `count` are zeroed here. */
static inline Panel panel_of_tile(Word *room, Real tile[KEYS][QUERIES], int count, int width) {
    const Panel panel = {room, KEYS / PER_WORD};
    memset(tile + count, 0, (padded_depth(count) - count) * sizeof *tile);
    put_interleaved(panel, 0, 0, *tile, QUERIES, padded_depth(count) / PER_WORD, width);
    return panel;
}

typedef Word Room[WIDEST_HEAD * QUERIES / PER_WORD] __attribute__((aligned(64)));
typedef float Scores[KEYS][QUERIES] __attribute__((aligned(64)));
typedef float ByFeature[WIDEST_HEAD][QUERIES] __attribute__((aligned(64)));
typedef Real Weights[KEYS][QUERIES] __attribute__((aligned(64)));

static inline void store_row(Real *out, const float *row, int width) {
    for (int j = 0; j < width; j += LANES) store(out + j, *(Floats *)(row + j));
}

static inline void scale_columns(ByFeature x, int dim, int width, const float *factors) {
    for (int i = 0; i < dim; i++)
        for (int j = 0; j < width; j += LANES) *(Floats *)&x[i][j] *= *(Floats *)&factors[j];
}

static void attend_queries(const Attention *a, const Task *t, int64_t first, float scale) {
    const int queries = MIN(QUERIES, t->queries - first), width = ROUND_UP(queries, 16);
    const int dim = a->dim, window = a->window;
    const int64_t own = first + t->keys - t->queries;
    Room of_queries, of_weights;
    Scores scores;
    Weights weights;
    ByFeature mixed;
    _Alignas(64) float peaks[QUERIES], masses[QUERIES] = {0}, highest[QUERIES], decay[QUERIES];
    for (int j = 0; j < QUERIES; j++) peaks[j] = highest[j] = -1e30f;
    memset(mixed, 0, dim * sizeof *mixed);
    const Panel q = panel_of(of_queries, t->q + first * a->q_stride, a->q_stride, 1, dim, queries);

    EACH_KEY_TILE(a, own, queries) {
        multiply(*scores, QUERIES, 0, count, width, left_of(t->k + key * a->kv_stride, a->kv_stride), dim, q);
        for (int i = 0; i < count; i++) {
            const int ahead = key + i - own;
            PRAGMA(omp simd)
            for (int j = 0; j < width; j++) {
                const float score = scores[i][j] * scale;
                scores[i][j] = is_seen(ahead, j, window) ? score : -INFINITY;
                highest[j] = scores[i][j] > highest[j] ? scores[i][j] : highest[j];
            }
        }
        PRAGMA(omp simd)
        for (int j = 0; j < width; j++)
            decay[j] = odds(peaks[j] - highest[j]), masses[j] *= decay[j], peaks[j] = highest[j];
        for (int i = 0; i < count; i++) {
            PRAGMA(omp simd)
            for (int j = 0; j < width; j++) masses[j] += scores[i][j] = odds(scores[i][j] - peaks[j]);
            store_row(weights[i], scores[i], width);
        }
        scale_columns(mixed, dim, width, decay);
        const Panel p = panel_of_tile(of_weights, weights, count, width);
        multiply(*mixed, QUERIES, 1, dim, width, left_of(t->flipped + key * dim, KEYS), padded_depth(count), p);
    }
    for (int j = 0; j < queries; j++) t->lse[first + j] = peaks[j] + logf(masses[j]), masses[j] = 1 / masses[j];
    scale_columns(mixed, dim, width, masses);
    store_transposed(a->out + t->at + first * a->heads * dim, a->heads * dim, mixed, dim, queries);
}

#define ATTENTION_REGION(a) \
    PRAGMA(omp parallel num_threads(threads) if (a->bounds[2 * a->examples + 1] * a->heads * a->dim > 1 << 12))

void attend(int64_t threads, const Attention *a, double scale) {
    ATTENTION_REGION(a) {
        flip(a, 1);
        claim_units();
        PRAGMA(omp for schedule(dynamic) nowait)
        for (int64_t task = 0; task < a->examples * a->heads; task++) {
            const Task t = locate(a, task / a->heads, task % a->heads);
            for (int64_t first = 0; first < t.queries; first += QUERIES) attend_queries(a, &t, first, scale);
        }
        release_units();
    }
}
