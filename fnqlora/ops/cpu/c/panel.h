/* A part of a product's right side, laid out as the vector and the matrix units read it, and products with it.

   A word holds one float32, two bfloat16 or four int8, which are neighbours along the depth.
   A panel is a run of strips. A strip has a line for each word of the depth, with that word of each of its columns. */

#ifdef INTEGERS
typedef int8_t Operand;
typedef int32_t Sum;
#else
typedef Real Operand;
typedef float Sum;
#endif
typedef int32_t Word __attribute__((aligned(1), may_alias));
enum { PER_WORD = sizeof(Word) / sizeof(Operand), BLOCK_WORDS = BLOCK / PER_WORD };

#include "dots.h"

#ifdef AMX
#include "amx.h"
#else
#include "tile.h"
#endif

typedef struct {
    Word *words;
    int64_t depth; /* in words, of whole blocks */
} Panel;

/* The left side of a product. Its value [i][k] is at i * stride + k * step. */
typedef struct {
    const Operand *values;
    int64_t stride, step;
} Left;

/* The right side, stored in rows of `stride` from the flat index `first`. If it has codes, both are of whole blocks. */
typedef struct {
    Weight weight;
    int64_t first, stride;
    int64_t transposed; /* whether the stored rows are its columns */
} Right;

static inline Left left_of(const Operand *values, int64_t stride) { return (Left){values, stride, 1}; }

static inline Right right_of(const Operand *values, int64_t stride, int transposed) {
    return (Right){{(const uint8_t *)values}, 0, stride, transposed};
}

/* Word k of eight columns. */
static inline void put(Panel panel, int k, int column, __m256i words) {
#ifdef INTEGERS
    words ^= _mm256_set1_epi8(-128); /* adds 128 */
#endif
    _mm256_storeu_si256((__m256i *)(panel.words + (column / STRIP * panel.depth + k) * STRIP + column % STRIP), words);
}

/* A block whose rows become columns. */
static inline void put_transposed(Panel panel, int first_word, int first_column, const Operand *block, int64_t stride,
                                  int words, int columns) {
    for (int column = 0; column < columns; column += 8)
        for (int k = 0; k < words; k += 8) {
            __m256 lines[8];
            load_transposed(lines, block + column * stride + k * PER_WORD, stride * sizeof *block);
            UNROLL for (int i = 0; i < 8; i++) put(panel, first_word + k + i, first_column + column, (__m256i)lines[i]);
        }
}

/* A block whose rows lie along the depth. Those that share a word are interleaved. */
static inline void put_interleaved(Panel panel, int first_word, int first_column, const Operand *block, int64_t stride,
                                   int words, int columns) {
    /* Unpacking works within 128 bits, which these orders undo. */
    const __m256i order =
        PER_WORD == 4 ? _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7) : _mm256_setr_epi32(0, 1, 4, 5, 2, 3, 6, 7);
    for (int column = 0; column < columns; column += 8 * PER_WORD)
        for (int k = 0; k < words; k++) {
            __m256i rows[4], lines[4];
            UNROLL for (int i = 0; i < PER_WORD; i++) {
                lines[i] = _mm256_loadu_si256((__m256i *)(block + (k * PER_WORD + i) * stride + column));
                rows[i] = _mm256_permutevar8x32_epi32(lines[i], order);
            }
            if (PER_WORD == 2)
                lines[0] = _mm256_unpacklo_epi16(rows[0], rows[1]), lines[1] = _mm256_unpackhi_epi16(rows[0], rows[1]);
            if (PER_WORD == 4) {
                const __m256i a[2] = {_mm256_unpacklo_epi8(rows[0], rows[1]), _mm256_unpackhi_epi8(rows[0], rows[1])};
                const __m256i b[2] = {_mm256_unpacklo_epi8(rows[2], rows[3]), _mm256_unpackhi_epi8(rows[2], rows[3])};
                UNROLL for (int i = 0; i < 2; i++) {
                    lines[2 * i] = _mm256_unpacklo_epi16(a[i], b[i]);
                    lines[2 * i + 1] = _mm256_unpackhi_epi16(a[i], b[i]);
                }
            }
            UNROLL for (int i = 0; i < PER_WORD; i++)
                put(panel, first_word + k, first_column + column + 8 * i, lines[i]);
        }
}

/* Some rows of a block, from the flat index `at`, with zeros around them. `ahead` is the way to the next block. */
static inline void fetch(Operand block[BLOCK][BLOCK], const Right *w, const Levels *levels, int64_t at, int64_t ahead,
                         int rows, int length) {
    memset(block + rows, 0, (ROUND_UP(rows, MAX(16, WORD_UNIT * PER_WORD)) - rows) * sizeof *block);
    for (int i = 0; i < rows; i++, at += w->stride) {
#ifndef INTEGERS
        if (w->weight.levels) {
            prefetch_block(&w->weight, (at + ahead) / BLOCK);
            decode_reals(block[i], w->weight.data + at / 2, levels, block_scale(&w->weight, at / BLOCK));
            continue;
        }
#endif
        memset(block[i], 0, sizeof *block);
        memcpy(block[i], (const Operand *)w->weight.data + at, length * sizeof(Operand));
    }
}

/* `depth` values from `start` on, of each of `columns` from `first`. The panel needs room for whole blocks. */
static Panel fill_panel(Word *room, const Right *w, int64_t start, int depth, int64_t first, int columns) {
    const Panel panel = {room, PARTS(depth, BLOCK) * BLOCK_WORDS};
    const Levels levels = load_levels(&w->weight);
    const int height = w->transposed ? columns : depth, width = w->transposed ? depth : columns; /* as it is stored */
    const int64_t corner = w->first + (w->transposed ? first * w->stride + start : start * w->stride + first);
    _Alignas(64) Operand copy[BLOCK][BLOCK];

    for (int top = 0; top < height; top += BLOCK)
        for (int left = 0; left < width; left += BLOCK) {
            const int rows = MIN(BLOCK, height - top), length = MIN(BLOCK, width - left);
            const int64_t at = corner + top * w->stride + left;
            const int64_t ahead = left + BLOCK < width ? 2 * BLOCK : BLOCK * w->stride - left;
            const int is_whole = !w->weight.levels && rows == BLOCK && length == BLOCK;
            for (int i = 0; i < rows && is_whole; i++)
                for (int j = 0; j < BLOCK; j += 64 / sizeof(Operand))
                    __builtin_prefetch((const Operand *)w->weight.data + at + ahead + i * w->stride + j);
            if (!is_whole) fetch(copy, w, &levels, at, ahead, rows, length);
            const Operand *block = is_whole ? (const Operand *)w->weight.data + at : *copy;
            const int64_t stride = is_whole ? w->stride : BLOCK;
            const int words = ROUND_UP(PARTS(w->transposed ? length : rows, PER_WORD), WORD_UNIT);
            if (w->transposed) put_transposed(panel, left / PER_WORD, top, block, stride, words, ROUND_UP(rows, 16));
            else put_interleaved(panel, top / PER_WORD, left, block, stride, words, ROUND_UP(length, 16));
        }
    return panel;
}

/* sums (+)= x @ panel. The sums need room for their rows and columns rounded up to 16, where zeros are added. */
static void multiply(Sum *sums, int64_t sums_stride, int accumulate, int rows, int columns, Left x, int depth,
                     Panel panel) {
    const int words = ROUND_UP(PARTS(depth, PER_WORD), WORD_UNIT);
    _Alignas(64) Operand padded[ROWS_AT_ONCE * DEPTH_WORDS * PER_WORD];
    for (int row = 0; row < rows; row += ROWS_AT_ONCE) {
        const int live = MIN(ROWS_AT_ONCE, rows - row);
        const Operand *values = x.values + row * x.stride;
        int64_t stride = x.stride;
        if (x.step != 1 || live % ROW_UNIT || depth != words * PER_WORD) {
            stride = words * PER_WORD;
            memset(padded, 0, ROUND_UP(live, ROW_UNIT) * stride * sizeof *padded);
            for (int i = 0; i < live && x.step == 1; i++)
                memcpy(padded + i * stride, values + i * x.stride, depth * sizeof *padded);
            for (int i = 0; i < live && x.step != 1; i++)
                for (int k = 0; k < depth; k++) padded[i * stride + k] = values[i * x.stride + k * x.step];
            values = padded;
        }
        for (int column = 0; column < columns; column += STRIP)
            multiply_strip(sums + row * sums_stride + column, sums_stride, accumulate, live,
                           MIN(STRIP, columns - column), values, stride, panel.words + column * panel.depth, words);
    }
}
