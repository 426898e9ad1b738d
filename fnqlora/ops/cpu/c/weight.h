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

/* Those of `count` blocks from `first` on. Within a group, linear scales vectorise. */
static inline void block_scales(float *restrict scales, const Weight *w, int64_t first, int64_t count) {
    if (!w->scalers || w->table) {
        for (int64_t i = 0; i < count; i++) scales[i] = block_scale(w, first + i);
        return;
    }
    for (int64_t done = 0, run; done < count; done += run) {
        const int64_t block = first + done;
        const float factor = w->factors[block >> __builtin_ctzll(w->group)], offset = *w->offsets;
        run = MIN(count - done, w->group - (block & (w->group - 1)));
        PRAGMA(omp simd)
        for (int64_t i = 0; i < run; i++) scales[done + i] = (int8_t)w->scalers[block + i] / factor + offset;
    }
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
