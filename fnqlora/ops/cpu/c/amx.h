/* The heart of every product, in AMX's matrix units: 2 x 2 tiles of 16 x 16 sums.

   Tiles 0 to 3 hold the sums, 4 and 5 rows of x, and 6 and 7 columns of the panel. Each has 16 rows of 16 words. */

#include <sys/syscall.h>
#include <unistd.h>

enum { STRIP = 32, ROW_UNIT = 16, WORD_UNIT = 16, ROWS_AT_ONCE = 32 };
/* As in tile.h. The units are so quick that x must come from the first level of cache, and so serve many columns. */
enum { WIDEST = 256, DEPTH_WORDS = 256, BAND = 16 * ROWS_AT_ONCE };

/* GCC's intrinsics do not tell it that they use memory, so it may drop or delay the stores that they read. */
#ifndef TILE_LOAD
#define TILE_CONFIGURE(config) __asm__ volatile("ldtilecfg (%0)" : : "r"(config) : "memory")
#define TILE_RELEASE() __asm__ volatile("tilerelease")
#define TILE_ZERO(tile) __asm__ volatile("tilezero %%tmm" #tile : :)
#define TILE_LOAD(tile, first, bytes) \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile : : "r"(first), "r"((int64_t)(bytes)) : "memory")
#define TILE_STORE(tile, first, bytes) \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" : : "r"(first), "r"((int64_t)(bytes)) : "memory")
#define TILE_MULTIPLY(instruction, sums, x, w) \
    __asm__ volatile(#instruction " %%tmm" #w ", %%tmm" #x ", %%tmm" #sums : :)

/* Linux ends a process that touches a tile before it has asked: ARCH_REQ_XCOMP_PERM, for XFEATURE_XTILEDATA. */
int may_use_amx(void) { return !syscall(SYS_arch_prctl, 0x1023, 18); }
#endif

#ifdef INTEGERS
#define ADD_TILE_DOTS(sums, x, w) TILE_MULTIPLY(tdpbsud, sums, x, w)
#else
#define ADD_TILE_DOTS(sums, x, w) TILE_MULTIPLY(tdpbf16ps, sums, x, w)
#endif

/* Each thread, for each kernel: other libraries shape the tiles in their own way. */
static inline void claim_units(void) {
    static const struct {
        uint8_t palette, start_row, reserved[14];
        uint16_t bytes[16];
        uint8_t rows[16];
    } config = {1, 0, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    TILE_CONFIGURE(&config);
}

static inline void release_units(void) { TILE_RELEASE(); }

/* Does `action(tile, offset of its sums)` for each tile that is in use. */
#define EACH_TILE_OF_SUMS(action)                           \
    do {                                                    \
        action(0, 0);                                       \
        if (wide) action(1, 16);                            \
        if (tall) action(2, 16 * sums_stride);              \
        if (tall && wide) action(3, 16 * sums_stride + 16); \
    } while (0)
#define ZERO_SUMS(tile, offset) TILE_ZERO(tile)
#define LOAD_SUMS(tile, offset) TILE_LOAD(tile, sums + (offset), sums_stride * sizeof(Sum))
#define STORE_SUMS(tile, offset) TILE_STORE(tile, sums + (offset), sums_stride * sizeof(Sum))

/* sums (+)= x @ strip, for up to 32 rows and columns. Both are rounded up to whole tiles. */
static void multiply_strip(Sum *sums, int64_t sums_stride, int accumulate, int rows, int columns, const Operand *x,
                           int64_t stride, const Word *strip, int words) {
    const int tall = rows > 16, wide = columns > 16;
    if (accumulate) EACH_TILE_OF_SUMS(LOAD_SUMS);
    else EACH_TILE_OF_SUMS(ZERO_SUMS);
    for (int k = 0; k < words; k += 16, x += 16 * PER_WORD, strip += 16 * STRIP) {
        TILE_LOAD(4, x, stride * sizeof *x);
        TILE_LOAD(6, strip, STRIP * sizeof *strip);
        ADD_TILE_DOTS(0, 4, 6);
        if (wide) TILE_LOAD(7, strip + 16, STRIP * sizeof *strip);
        if (wide) ADD_TILE_DOTS(1, 4, 7);
        if (tall) TILE_LOAD(5, x + 16 * stride, stride * sizeof *x);
        if (tall) ADD_TILE_DOTS(2, 5, 6);
        if (tall && wide) ADD_TILE_DOTS(3, 5, 7);
    }
    EACH_TILE_OF_SUMS(STORE_SUMS);
}
