/* Products of the form out (+)= x1 @ W1 + x2 @ W2 + ..., such as a layer with its adapter, or the gradient of several.

   A task is some columns for a band of rows. It decodes its part of each W into a panel, which stays in cache, and
   rounds once, when all its terms are summed. Each sum has one order, whatever the threads and the other rows.
   The including file defines `Output` and `Ending`, which say what becomes of the sums. */

typedef struct {
    int64_t depth;
    Left x;
    Right w;
} Term;

typedef struct {
    int64_t rows, width;
    Output out;
    const Term *terms;
    int64_t count;
} Product;

enum { PANEL_WORDS = WIDEST * DEPTH_WORDS, MOST_PIECES = 4 };

/* What one pass over the rows takes of a term. */
typedef struct {
    Left x;
    int depth;
    Panel panel;
} Piece;

static inline void prefetch_output(const Output *out, int64_t first_row, int rows, int64_t first_column, int columns) {
    for (int64_t row = first_row; row < first_row + rows; row++)
        for (int j = 0; j < columns; j += 64 / sizeof(Real))
            __builtin_prefetch(out->values + row * out->stride + first_column + j, 1);
}

static void run_task(const Product *p, int64_t first_row, int rows, int64_t first_column, int columns) {
    _Alignas(64) Word room[PANEL_WORDS];
    _Alignas(64) Sum kept[BAND * WIDEST];
    const int pitch = ROUND_UP(columns, BLOCK);
    Ending ending;
    prepare_ending(&ending, &p->out, first_column, columns);

    const Term *term = p->terms, *end = term + p->count;
    for (int64_t start = 0, pass = 0; term < end; pass++) {
        Piece pieces[MOST_PIECES];
        int count = 0;
        for (int used = 0; term < end && count < MOST_PIECES && used < DEPTH_WORDS; count++) {
            const int depth = MIN(term->depth - start, (DEPTH_WORDS - used) * PER_WORD);
            const Left x = {term->x.values + start * term->x.step, term->x.stride, term->x.step};
            pieces[count] =
                (Piece){x, depth, fill_panel(room + used * pitch, &term->w, start, depth, first_column, columns)};
            used += pieces[count].panel.depth, start += depth;
            if (start == term->depth) term++, start = 0;
        }

        for (int row = 0; row < rows; row += ROWS_AT_ONCE) {
            const int live = MIN(ROWS_AT_ONCE, rows - row), is_last = term == end;
            Sum *sums = kept + (is_last && !pass ? 0 : row * pitch);
            if (is_last) prefetch_output(&p->out, first_row + row, live, first_column, columns);
            for (int i = 0; i < count; i++) {
                Left x = pieces[i].x;
                x.values += (first_row + row) * x.stride;
                multiply(sums, pitch, pass || i, live, columns, x, pieces[i].depth, pieces[i].panel);
            }
            for (int i = 0; i < live && is_last; i++)
                finish_row(&ending, &p->out, first_row + row + i, first_column, columns, sums + i * pitch);
        }
    }
}

static inline int64_t work_of(const Product *p) {
    int64_t depth = 0;
    for (int i = 0; i < p->count; i++) depth += p->terms[i].depth;
    return depth * ROUND_UP(p->width, 16) * (p->rows + 16);
}

/* They must not write to the same place, nor read what another writes. Each has a term that is at least one deep. */
static void run_products(int64_t threads, int64_t count, const Product products[]) {
    int64_t work = 0;
    for (int64_t i = 0; i < count; i++) work += work_of(products + i);

    PRAGMA(omp parallel num_threads(threads) if (work > 1 << 20))
    {
        claim_units();
        for (const Product *p = products; p < products + count; p++) {
            /* Tasks are as large as they can be while there are enough to go round, as each band decodes its own. */
            const int64_t wanted = threads > 1 ? 8 * threads * work_of(p) / work : 1;
            int64_t bands = PARTS(p->rows, BAND), columns = WIDEST;
            while (columns > BLOCK && bands * PARTS(p->width, columns) < wanted) columns /= 2;
            const int64_t panels = PARTS(p->width, columns);
            while (bands * panels < wanted && (bands * panels % threads || panels < threads) && p->rows > 96 * bands)
                bands++;
            const int64_t rows = ROUND_UP(PARTS(p->rows, bands), ROWS_AT_ONCE);

            PRAGMA(omp for schedule(dynamic) nowait)
            for (int64_t task = 0; task < PARTS(p->rows, rows) * panels; task++) {
                const int64_t row = task / panels * rows, column = task % panels * columns;
                run_task(p, row, MIN(rows, p->rows - row), column, MIN(columns, p->width - column));
            }
        }
        release_units();
    }
}
