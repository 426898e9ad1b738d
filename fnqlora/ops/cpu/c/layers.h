/* The products of linear layers with adapters, and of stacks of experts. portable/matmul.py and grouped.py have the
   formulas. Matrices are contiguous unless they come with strides. */

static inline Left transposed_left(const Real *x, int64_t stride) { return (Left){x, 1, stride}; }

static inline Output output_of(Real *out, int64_t stride) { return (Output){out, stride, 1, 0}; }

static inline Right frozen(const Weight *weight, int64_t top, int64_t inner, int transposed) {
    return (Right){*weight, top * inner, inner, transposed};
}

/* Independent products, gathered for one round of the threads. */
typedef struct {
    Product *products;
    Term *terms;
    int64_t count;
} Round;

#define ROUND(name, most_products, most_terms) \
    Product name##_products[most_products];    \
    Term name##_terms[most_terms];             \
    Round name = {name##_products, name##_terms}

static inline void add_product(Round *round, int64_t rows, int64_t width, Output out) {
    round->products[round->count++] = (Product){rows, width, out, round->terms};
}

/* To the latest product. */
static inline void add_term(Round *round, int64_t depth, Left x, Right w) {
    *round->terms++ = (Term){depth, x, w};
    round->products[round->count - 1].count++;
}

/* du = grad @ b, and db.T = u.T @ grad, which fills whole vectors. u and du have the same stride. */
static void add_lora_backward(Round *round, int64_t tokens, int64_t width, int64_t rank, const Real *grad,
                              int64_t grad_stride, const Real *u, Real *du, int64_t u_stride, const Real *b, Real *db) {
    add_product(round, tokens, rank, output_of(du, u_stride));
    add_term(round, width, left_of(grad, grad_stride), right_of(b, rank, 0));
    add_product(round, rank, width, (Output){db, 1, rank, 0});
    add_term(round, tokens, transposed_left(u, u_stride), right_of(grad, grad_stride, 0));
}

/* out = a @ b. One of b's strides is 1. */
void thin(int64_t threads, int64_t rows, int64_t depth, int64_t width, const Real *a, int64_t a_stride, int64_t a_step,
          const Real *b, int64_t b_stride, int64_t b_step, Real *out) {
    const Term term = {depth, {a, a_stride, a_step}, right_of(b, b_step == 1 ? b_stride : b_step, b_step != 1)};
    run_products(threads, 1, &(Product){rows, width, output_of(out, width), &term, 1});
}

/* out = x @ W.T + u @ b.T, for each layer. Those that have a `b` take the next of `u`'s matrices, which lie `apart`. */
void project(int64_t threads, int64_t tokens, const Real *x, const Projection *p, const Real *u, int64_t apart,
             int64_t u_stride, Real *out, int64_t out_stride) {
    ROUND(round, p->count, 2 * p->count);
    for (const Layer *layer = p->layers; layer < p->layers + p->count; out += layer++->rows) {
        add_product(&round, tokens, layer->rows, output_of(out, out_stride));
        add_term(&round, p->inner, left_of(x, p->inner), frozen(&layer->weight, layer->top, p->inner, 1));
        if (layer->b) add_term(&round, p->rank, left_of(u, u_stride), right_of(layer->b, p->rank, 1)), u += apart;
    }
    run_products(threads, round.count, round.products);
}

/* out (+)= grad @ W + du @ a. */
void project_backward(int64_t threads, int64_t tokens, const Real *grad, int64_t width, const Projection *p,
                      const Real *du, Real *out, int64_t accumulate) {
    ROUND(round, 1, p->count + 1);
    add_product(&round, tokens, p->inner, (Output){out, p->inner, 1, accumulate});
    for (const Layer *layer = p->layers; layer < p->layers + p->count; grad += layer++->rows)
        add_term(&round, layer->rows, left_of(grad, width), frozen(&layer->weight, layer->top, p->inner, 0));
    if (p->a) add_term(&round, p->ranks, left_of(du, p->ranks), right_of(p->a, p->inner, 0));
    run_products(threads, round.count, round.products);
}

typedef struct {
    int64_t start, rows; /* its columns of the gradient */
    const Real *b;
    Real *db;
} Adapted;

void lora_backward(int64_t threads, int64_t count, int64_t tokens, int64_t rank, const Real *grad, int64_t width,
                   const Adapted *layers, const Real *u, Real *du, int64_t apart, int64_t u_stride) {
    ROUND(round, 2 * count, 2 * count);
    for (const Adapted *l = layers; l < layers + count; l++, u += apart, du += apart)
        add_lora_backward(&round, tokens, l->rows, rank, grad + l->start, width, u, du, u_stride, l->b, l->db);
    run_products(threads, round.count, round.products);
}

/* A stack of experts. Each has the rows from its bound to the next. */
typedef struct {
    Weight weight;
    int64_t count, inner, width, rank;
    const int32_t *bounds;
    const Real *a, *b; /* (count, rank, inner) and (count, width, rank), or null */
    const Real *lora_input;
    Real *u; /* to work in: (rows, rank) */
} Experts;

#define EACH_EXPERT(s)                                    \
    for (int64_t e = 0, first, tokens; e < s->count; e++) \
        if (first = s->bounds[e], tokens = s->bounds[e + 1] - first)

/* u = lora_input @ a.T */
static void experts_down(int64_t threads, const Experts *s) {
    ROUND(round, s->count, s->count);
    EACH_EXPERT(s) {
        add_product(&round, tokens, s->rank, output_of(s->u + first * s->rank, s->rank));
        add_term(&round, s->inner, left_of(s->lora_input + first * s->inner, s->inner),
                 right_of(s->a + e * s->rank * s->inner, s->inner, 1));
    }
    run_products(threads, round.count, round.products);
}

void experts(int64_t threads, const Experts *s, const Real *x, Real *out) {
    const int64_t inner = s->inner, width = s->width, rank = s->rank;
    if (s->a) experts_down(threads, s);
    ROUND(round, s->count, 2 * s->count);
    EACH_EXPERT(s) {
        add_product(&round, tokens, width, output_of(out + first * width, width));
        add_term(&round, inner, left_of(x + first * inner, inner), frozen(&s->weight, e * width, inner, 1));
        if (s->a)
            add_term(&round, rank, left_of(s->u + first * rank, rank), right_of(s->b + e * width * rank, rank, 1));
    }
    run_products(threads, round.count, round.products);
}

/* The adapter's input has its gradient in `d_dropped`, or if that is null in `dx`. `du` is to work in.
   An expert that has no rows leaves its part of `da` and `db` as it is. */
void experts_backward(int64_t threads, const Experts *s, const Real *grad, Real *du, Real *dx, Real *d_dropped,
                      Real *da, Real *db) {
    const int64_t inner = s->inner, width = s->width, rank = s->rank;
    if (s->a) {
        experts_down(threads, s);
        ROUND(round, 2 * s->count, 2 * s->count);
        EACH_EXPERT(s)
            add_lora_backward(&round, tokens, width, rank, grad + first * width, width, s->u + first * rank,
                              du + first * rank, rank, s->b + e * width * rank, db + e * width * rank);
        run_products(threads, round.count, round.products);
    }
    ROUND(round, 3 * s->count, 3 * s->count);
    EACH_EXPERT(s) {
        add_product(&round, tokens, inner, output_of(dx + first * inner, inner));
        add_term(&round, width, left_of(grad + first * width, width), frozen(&s->weight, e * width, inner, 0));
        if (!s->a) continue;
        if (d_dropped) add_product(&round, tokens, inner, output_of(d_dropped + first * inner, inner));
        add_term(&round, rank, left_of(du + first * rank, rank), right_of(s->a + e * rank * inner, inner, 0));
        add_product(&round, rank, inner, output_of(da + e * rank * inner, inner));
        add_term(&round, tokens, transposed_left(du + first * rank, rank),
                 right_of(s->lora_input + first * inner, inner, 0));
    }
    run_products(threads, round.count, round.products);
}
