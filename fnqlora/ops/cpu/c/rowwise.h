/* A row at a time. rowwise.py has the formulas, and cuda/kernels/rowwise.py the same kernels for CUDA. */

#define EACH_ROW(width) PARALLEL_FOR(rows * (width)) for (int64_t row = 0; row < rows; row++)

void norm(int64_t threads, int64_t rows, const Real *x, const Real *weight, Real *out, int64_t width, double eps,
          double offset) {
    EACH_ROW(width) {
        const Real *in = x + row * width;
        float squares = 0;
        PRAGMA(omp simd reduction(+ : squares))
        for (int64_t i = 0; i < width; i++) squares += widen(in[i]) * widen(in[i]);
        const float scale = 1 / sqrtf(squares / width + (float)eps);
        PRAGMA(omp simd)
        for (int64_t i = 0; i < width; i++)
            out[row * width + i] = narrow(widen(in[i]) * scale * (widen(weight[i]) + (float)offset));
    }
}

void norm_backward(int64_t threads, int64_t rows, const Real *grad, const Real *x, const Real *weight, Real *out,
                   int64_t width, double eps, double offset) {
    EACH_ROW(width) {
        const Real *in = x + row * width, *g = grad + row * width;
        float squares = 0, along = 0;
        PRAGMA(omp simd reduction(+ : squares, along))
        for (int64_t i = 0; i < width; i++) {
            squares += widen(in[i]) * widen(in[i]);
            along += widen(g[i]) * (widen(weight[i]) + (float)offset) * widen(in[i]);
        }
        const float scale = 1 / sqrtf(squares / width + (float)eps), shrink = along * scale * scale / width;
        PRAGMA(omp simd)
        for (int64_t i = 0; i < width; i++)
            out[row * width + i] =
                narrow(scale * (widen(g[i]) * (widen(weight[i]) + (float)offset) - widen(in[i]) * shrink));
    }
}

void gate(int64_t threads, int64_t rows, const Real *x, Real *out, int64_t width, double linear, double cubic) {
    EACH_ROW(width) {
        const Real *in = x + 2 * row * width;
        PRAGMA(omp simd)
        for (int64_t i = 0; i < width; i++) {
            const float z = widen(in[i]);
            out[row * width + i] =
                narrow(z * sigmoid(z * ((float)linear + (float)cubic * z * z)) * widen(in[width + i]));
        }
    }
}

void gate_backward(int64_t threads, int64_t rows, const Real *grad, const Real *x, Real *out, int64_t width,
                   double linear, double cubic) {
    EACH_ROW(width) {
        const Real *in = x + 2 * row * width, *g = grad + row * width;
        PRAGMA(omp simd)
        for (int64_t i = 0; i < width; i++) {
            const float z = widen(in[i]), curve = (float)cubic * z * z, s = sigmoid(z * ((float)linear + curve));
            const float slope = s * (1 + z * (1 - s) * ((float)linear + 3 * curve));
            out[2 * row * width + i] = narrow(widen(g[i]) * widen(in[width + i]) * slope);
            out[(2 * row + 1) * width + i] = narrow(widen(g[i]) * z * s);
        }
    }
}

void rope(int64_t threads, int64_t rows, const Real *x, const Real *cosines, const Real *sines, Real *out,
          int64_t heads, int64_t turned, int64_t dim, int64_t half, double sign) {
    EACH_ROW(heads * dim) {
        const Real *c = cosines + 2 * half * row, *s = sines + 2 * half * row;
        memcpy(out + row * heads * dim, x + row * heads * dim, heads * dim * sizeof *x);
        for (int64_t at = row * heads * dim; at < (row * heads + turned) * dim; at += dim) {
            PRAGMA(omp simd)
            for (int64_t i = 0; i < half; i++) {
                const float first = widen(x[at + i]), second = widen(x[at + half + i]);
                const float cosine = widen(c[i]), sine = (float)sign * widen(s[i]);
                out[at + i] = narrow(first * cosine - second * sine);
                out[at + half + i] = narrow(second * cosine + first * sine);
            }
        }
    }
}

/* hashing.dropout's draw. */
static inline int kept(uint32_t seed, uint32_t feature, uint32_t threshold) {
    return seed * (mix(feature + 1) >> 1 | 1) >= threshold;
}

void dropout(int64_t threads, int64_t rows, const Real *x, const int64_t *seeds, Real *out, int64_t width,
             int64_t copies, int64_t threshold, double gain) {
    EACH_ROW(width)
        for (int64_t at = row; at < copies * rows; at += rows) {
            PRAGMA(omp simd)
            for (int32_t i = 0; i < (int32_t)width; i++) {
                const float value = widen(x[row * width + i]) * (float)gain;
                out[at * width + i] = narrow(kept(seeds[at], i, threshold) ? value : 0);
            }
        }
}

void dropout_backward(int64_t threads, int64_t rows, const Real *grad, const int64_t *seeds, Real *out,
                      int64_t width, int64_t copies, int64_t threshold, double gain) {
    EACH_ROW(width) {
        float sums[width];
        memset(sums, 0, sizeof sums);
        for (int64_t at = row; at < copies * rows; at += rows) {
            PRAGMA(omp simd)
            for (int32_t i = 0; i < (int32_t)width; i++) {
                const float value = widen(grad[at * width + i]) * (float)gain;
                sums[i] += kept(seeds[at], i, threshold) ? value : 0;
            }
        }
        for (int64_t i = 0; i < width; i++) out[row * width + i] = narrow(sums[i]);
    }
}

static ALWAYS_INLINE float finish_logit(Real raw, float scale, float cap) {
    return cap ? cap * (2 * sigmoid(widen(raw) * (2 * scale / cap)) - 1) : widen(raw) * scale;
}

static ALWAYS_INLINE void softmax_row(Real *tile, int32_t width, int32_t column, float scale, float cap, float *picked,
                                      float *peak, float *mass, float *decay) {
    float highest = *peak, sum = 0;
    PRAGMA(omp simd reduction(max : highest))
    for (int32_t i = 0; i < width; i++) {
        const float logit = finish_logit(tile[i], scale, cap);
        highest = MAX(highest, logit);
    }
    if (0 <= column && column < width) *picked = finish_logit(tile[column], scale, cap);
    PRAGMA(omp simd reduction(+ : sum))
    for (int32_t i = 0; i < width; i++) {
        const float logit = finish_logit(tile[i], scale, cap), any = odds(logit - highest);
        const float value = i == column ? 0 : any;
        sum += value, tile[i] = narrow(cap ? value * (1 - logit * logit * (1 / (cap * cap))) : value);
    }
    *decay = expf(*peak - highest), *mass = *mass * *decay + sum, *peak = highest;
}

/* `advance` in logprobs.py. The odds take the logits' place. */
void softmax(int64_t threads, int64_t rows, Real *logits, const int64_t *targets, float *picked, float *peak,
             float *mass, float *decay, int64_t width, int64_t start, double scale, double cap) {
    EACH_ROW(width) {
        Real *tile = logits + row * width;
        const int32_t column = targets[row] - start;
        if ((float)cap) softmax_row(tile, width, column, scale, cap, picked + row, peak + row, mass + row, decay + row);
        else softmax_row(tile, width, column, scale, 0, picked + row, peak + row, mass + row, decay + row);
    }
}
