/* The heart of every product, in vectors: a tile of sums that fills most of the registers. */

#ifdef SPARE_REGISTERS
enum { TILE_ROWS = 5 };
#else
enum { TILE_ROWS = 6 };
#endif
enum { VECTORS = LANES / 4, STRIP = VECTORS * LANES }; /* the columns of a tile */
enum { ROW_UNIT = 1, WORD_UNIT = 1, ROWS_AT_ONCE = 4 * TILE_ROWS };
/* A task's most columns, words of depth in one pass, and rows. Its panel and sums fit the second level of cache. */
enum { WIDEST = 64, DEPTH_WORDS = 768, BAND = 32 * ROWS_AT_ONCE };

static inline void claim_units(void) {}

static inline void release_units(void) {}

/* Rows past the `live` ones repeat the last, and are not stored. */
static ALWAYS_INLINE void tile(int rows, int vectors, int live, Sum *sums, int64_t sums_stride, int accumulate,
                               const Operand *x, int64_t stride, const Word *strip, int words) {
    Sums total[TILE_ROWS][VECTORS];
    const Word *row[TILE_ROWS];
    UNROLL for (int i = 0; i < rows; i++) {
        row[i] = (const Word *)(x + MIN(i, live - 1) * stride);
        UNROLL for (int j = 0; j < vectors; j++)
            total[i][j] = accumulate ? ((Sums *)(sums + MIN(i, live - 1) * sums_stride))[j] : (Sums){0};
    }
    PRAGMA(GCC unroll 2)
    for (int64_t k = 0; k < words; k++, strip += STRIP) {
        Words w[VECTORS];
        UNROLL for (int j = 0; j < vectors; j++) w[j] = ((Words *)strip)[j];
        UNROLL for (int i = 0; i < rows; i++) {
            const Words broadcast = (Words)WIDE(set1_epi32)(row[i][k]);
            UNROLL for (int j = 0; j < vectors; j++) total[i][j] = add_dots(total[i][j], w[j], broadcast);
        }
    }
    UNROLL for (int i = 0; i < rows; i++)
        UNROLL for (int j = 0; j < vectors; j++)
            if (i < live) ((Sums *)(sums + i * sums_stride))[j] = total[i][j];
}

/* sums (+)= x @ strip, for up to a strip's columns. Those are rounded up to whole vectors. */
static __attribute__((noinline)) void multiply_strip(Sum *sums, int64_t sums_stride, int accumulate, int rows,
                                                     int columns, const Operand *x, int64_t stride, const Word *strip,
                                                     int words) {
    for (int live; rows; rows -= live, sums += live * sums_stride, x += live * stride) {
        live = rows > TILE_ROWS && rows <= 8 ? 4 : MIN(TILE_ROWS, rows); /* A tile of one or two would be wasteful. */
        UNROLL for (int vectors = 1; vectors <= VECTORS; vectors++) {
            if (vectors != PARTS(columns, LANES)) continue;
            if (live > 4) tile(TILE_ROWS, vectors, live, sums, sums_stride, accumulate, x, stride, strip, words);
            else tile(4, vectors, live, sums, sums_stride, accumulate, x, stride, strip, words);
        }
    }
}
