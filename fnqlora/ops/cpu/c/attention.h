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

/* out[j][i] = in[i][j] * factors[j], for columns of `in` in eights. */
static void store_transposed(Real *out, int64_t stride, const float in[][QUERIES], int rows, int columns, const float *factors) {
    for (int j = 0; j < columns; j += 8)
        for (int i = 0; i < rows; i += LANES) {
            union { __m256 parts[LANES / 8][8]; } lines;
            UNROLL for (int part = 0; part < LANES / 8; part++)
                load_transposed(lines.parts[part], &in[i + 8 * part][j], sizeof *in);
            for (int n = 0; n < MIN(8, columns - j); n++) {
                union { __m256 parts[LANES / 8]; Floats whole; } line;
                UNROLL for (int part = 0; part < LANES / 8; part++) line.parts[part] = lines.parts[part][n];
                store(out + (j + n) * stride + i, line.whole * factors[j + n]);
            }
        }
}

/* Each example's keys or values, a tile at a time, with a row for each feature. Shared among the region's threads. */
static void flip(const Attention *a, int of_values) {
    float ones[QUERIES];
    for (int i = 0; i < QUERIES; i++) ones[i] = 1;
    PRAGMA(omp for schedule(dynamic))
    for (int64_t task = 0; task < a->examples * a->key_heads; task++) {
        const Task t = locate(a, task / a->key_heads, task % a->key_heads * (a->heads / a->key_heads));
        const Real *x = of_values ? t.v : t.k;
        for (int64_t key = 0; key < t.keys; key += KEYS)
            for (int first = 0; first < a->dim; first += QUERIES) {
                const int features = MIN(QUERIES, a->dim - first);
                _Alignas(64) float tile[KEYS][QUERIES];
                for (int i = 0; i < KEYS; i++)
                    for (int j = 0; j < features; j += LANES)
                        *(Floats *)&tile[i][j] = key + i < t.keys ? load(x + (key + i) * a->kv_stride + first + j) : (Floats){0};
                store_transposed(t.flipped + key * a->dim + first * KEYS, KEYS, tile, KEYS, features, ones);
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

static void attend_queries(const Attention *a, const Task *t, int64_t first, float scale) {
    const int queries = MIN(QUERIES, t->queries - first), width = ROUND_UP(queries, 16), dim = a->dim, window = a->window;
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
        multiply(*scores, QUERIES, 0, count, width, (Left){t->k + key * a->kv_stride, a->kv_stride, 1}, dim, q);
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
        for (int j = 0; j < width; j++) decay[j] = odds(peaks[j] - highest[j]), masses[j] *= decay[j], peaks[j] = highest[j];
        for (int i = 0; i < count; i++) {
            PRAGMA(omp simd)
            for (int j = 0; j < width; j++) masses[j] += scores[i][j] = odds(scores[i][j] - peaks[j]);
            store_row(weights[i], scores[i], width);
        }
        for (int i = 0; i < dim; i++)
            for (int j = 0; j < width; j += LANES) *(Floats *)&mixed[i][j] *= *(Floats *)&decay[j];
        const Panel p = panel_of_tile(of_weights, weights, count, width);
        multiply(*mixed, QUERIES, 1, dim, width, (Left){t->flipped + key * dim, KEYS, 1}, padded_depth(count), p);
    }
    for (int j = 0; j < queries; j++) t->lse[first + j] = peaks[j] + logf(masses[j]), masses[j] = 1 / masses[j];
    store_transposed(a->out + t->at + first * a->heads * dim, a->heads * dim, mixed, dim, queries, masses);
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

/* `dk` and `dv` are the task's own sums, as (keys, dim). */
static void attend_queries_backward(const Attention *a, const Task *t, int64_t first, float scale, const Real *all_grads,
                                    Real *dq, float *dk, float *dv) {
    const int queries = MIN(QUERIES, t->queries - first), width = ROUND_UP(queries, 16), dim = a->dim, window = a->window;
    const int64_t own = first + t->keys - t->queries, stride = a->heads * dim, at = t->at + first * stride;
    const Real *query = t->q + first * a->q_stride, *grad = all_grads + at;
    Room rooms[5];
    Scores scores, dweights;
    Weights weights = {0}, dscores = {0};
    ByFeature dqueries;
    _Alignas(64) float totals[QUERIES], centres[QUERIES] = {0}, ones[QUERIES];
    for (int j = 0; j < QUERIES; j++) ones[j] = 1, totals[j] = j < queries ? t->lse[first + j] : INFINITY;
    for (int j = 0; j < queries; j++) {
        float centre = 0;
        PRAGMA(omp simd reduction(+ : centre))
        for (int i = 0; i < dim; i++) centre += widen(grad[j * stride + i]) * widen(a->out[at + j * stride + i]);
        centres[j] = centre;
    }
    memset(dqueries, 0, dim * sizeof *dqueries);
    const Panel q_transposed = panel_of(rooms[0], query, a->q_stride, 1, dim, queries);
    const Panel g_transposed = panel_of(rooms[1], grad, stride, 1, dim, queries);
    const Panel q = panel_of(rooms[2], query, a->q_stride, 0, queries, dim);
    const Panel g = panel_of(rooms[3], grad, stride, 0, queries, dim);

    EACH_KEY_TILE(a, own, queries) {
        multiply(*scores, QUERIES, 0, count, width, (Left){t->k + key * a->kv_stride, a->kv_stride, 1}, dim, q_transposed);
        multiply(*dweights, QUERIES, 0, count, width, (Left){t->v + key * a->kv_stride, a->kv_stride, 1}, dim, g_transposed);
        for (int i = 0; i < count; i++) {
            const int ahead = key + i - own;
            PRAGMA(omp simd)
            for (int j = 0; j < width; j++) {
                const float weight = odds(scores[i][j] * scale - totals[j]);
                scores[i][j] = is_seen(ahead, j, window) ? weight : 0;
                dweights[i][j] = scores[i][j] * (dweights[i][j] - centres[j]) * scale;
            }
            store_row(weights[i], scores[i], width);
            store_row(dscores[i], dweights[i], width);
        }
        multiply(dv + key * dim, dim, 1, count, dim, (Left){*weights, QUERIES, 1}, padded_depth(queries), g);
        multiply(dk + key * dim, dim, 1, count, dim, (Left){*dscores, QUERIES, 1}, padded_depth(queries), q);
        const Panel ds = panel_of_tile(rooms[4], dscores, count, width);
        multiply(*dqueries, QUERIES, 1, dim, width, (Left){t->flipped + key * dim, KEYS, 1}, padded_depth(count), ds);
    }
    store_transposed(dq + at, stride, dqueries, dim, queries, ones);
}

/* `sums` is to work in: (2, heads, keys + 16 * examples, dim), so that no two tasks write to one place. */
void attend_backward(int64_t threads, const Attention *a, double scale, const Real *grad, Real *dq, Real *dk, Real *dv,
                     float *sums) {
    const int64_t dim = a->dim, group = a->heads / a->key_heads;
    const int64_t of_head = (a->bounds[2 * a->examples + 1] + 16 * a->examples) * dim, of_values = a->heads * of_head;
    ATTENTION_REGION(a) {
        flip(a, 0);
        claim_units();
        PRAGMA(omp for schedule(dynamic))
        for (int64_t task = 0; task < a->examples * a->heads; task++) {
            const int64_t example = task / a->heads, head = task % a->heads;
            const Task t = locate(a, example, head);
            float *own = sums + head * of_head + (t.first_key + 16 * example) * dim;
            for (int i = 0; i < 2; i++) memset(own + i * of_values, 0, ROUND_UP(t.keys, 16) * dim * sizeof *own);
            for (int64_t first = 0; first < t.queries; first += QUERIES)
                attend_queries_backward(a, &t, first, scale, grad, dq, own, own + of_values);
        }
        release_units();

        PRAGMA(omp for schedule(dynamic) nowait)
        for (int64_t task = 0; task < 2 * a->examples * a->key_heads; task++) {
            const int64_t is_values = task % 2, key_head = task / 2 % a->key_heads, example = task / 2 / a->key_heads;
            const int32_t *keys = a->bounds + a->examples + 1 + example;
            const float *in = sums + is_values * of_values + key_head * group * of_head + 16 * example * dim;
            for (int64_t key = keys[0]; key < keys[1]; key++)
                for (int64_t i = 0; i < dim; i += LANES) {
                    Floats total = {0};
                    for (int64_t head = 0; head < group; head++) total += *(Floats *)(in + head * of_head + key * dim + i);
                    store((is_values ? dv : dk) + (key * a->key_heads + key_head) * dim + i, total);
                }
        }
    }
}
