/* The gradients of attention.h's queries, keys and values, by the same tasks and tiles. */

/* `dk` and `dv` are the task's own sums, as (keys, dim). */
static void attend_queries_backward(const Attention *a, const Task *t, int64_t first, float scale,
                                    const Real *all_grads, Real *dq, float *dk, float *dv) {
    const int queries = MIN(QUERIES, t->queries - first), width = ROUND_UP(queries, 16);
    const int dim = a->dim, window = a->window;
    const int64_t own = first + t->keys - t->queries, stride = a->heads * dim, at = t->at + first * stride;
    const Real *query = t->q + first * a->q_stride, *grad = all_grads + at;
    Room rooms[5];
    Scores scores, dweights;
    Weights weights = {0}, dscores = {0};
    ByFeature dqueries;
    _Alignas(64) float totals[QUERIES], centres[QUERIES] = {0};
    for (int j = 0; j < QUERIES; j++) totals[j] = j < queries ? t->lse[first + j] : INFINITY;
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
        multiply(*scores, QUERIES, 0, count, width, left_of(t->k + key * a->kv_stride, a->kv_stride), dim,
                 q_transposed);
        multiply(*dweights, QUERIES, 0, count, width, left_of(t->v + key * a->kv_stride, a->kv_stride), dim,
                 g_transposed);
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
        multiply(dv + key * dim, dim, 1, count, dim, left_of(*weights, QUERIES), padded_depth(queries), g);
        multiply(dk + key * dim, dim, 1, count, dim, left_of(*dscores, QUERIES), padded_depth(queries), q);
        const Panel ds = panel_of_tile(rooms[4], dscores, count, width);
        multiply(*dqueries, QUERIES, 1, dim, width, left_of(t->flipped + key * dim, KEYS), padded_depth(count), ds);
    }
    store_transposed(dq + at, stride, dqueries, dim, queries);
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
                    for (int64_t head = 0; head < group; head++)
                        total += *(Floats *)(in + head * of_head + key * dim + i);
                    store((is_values ? dv : dk) + (key * a->key_heads + key_head) * dim + i, total);
                }
        }
    }
}
