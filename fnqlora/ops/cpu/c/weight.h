/* A frozen matrix: values, or 4-bit codes in blocks of 64. A byte's first code is its high half. */

/* packed.KernelWeight */
typedef struct {
    const uint8_t *data;
    const float *levels; /* null if the data are values */
    const uint8_t *scalers; /* null if the factors are the scales themselves */
    const float *table; /* null for formats/nf4.py's linear scales, which have one offset */
    const float *factors, *offsets;
    int64_t group; /* a power of two */
} Weight;

static inline float block_scale(const Weight *w, int64_t block) {
    const int64_t group = block >> __builtin_ctzll(w->group);
    if (!w->scalers) return w->factors[block];
    if (!w->table) return (int8_t)w->scalers[block] / w->factors[group] + *w->offsets;
    /* It is rounded, and not fused with the sum. */
    const volatile float product = w->table[w->scalers[block]] * w->factors[group];
    return product + w->offsets[group];
}

typedef struct {
    Weight weight;
    int64_t top, rows;
    const Real *b; /* (rows, rank), or null */
} Layer;

/* Layers that share their input. `a` joins those of the layers with a `b`. cpu/weights.py writes it. */
typedef struct {
    int64_t inner, rank, ranks;
    const Real *a;
    int64_t count;
    Layer layers[];
} Projection;
