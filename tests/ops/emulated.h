/* The AVX-512 and AMX instructions that the kernels use, in C and AVX2, after Intel's descriptions of them.

   It is included ahead of a kernel's source. EMULATE_DOTS adds the extensions for bfloat16 and int8. */

#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#define __AVX512BW__ 1
#ifdef EMULATE_DOTS
#define __AVX512BF16__ 1
#define __AVX512VNNI__ 1
#endif

typedef union {
    __m512i whole;
    __m512 floats;
    __m256i halves[2];
    __m256 float_halves[2];
    __m128 quarters[4];
    float f32[16];
    uint64_t u64[8];
    uint32_t u32[16];
    uint16_t u16[32];
    uint8_t u8[64];
    int8_t i8[64];
} Zmm;

#define ZMM(x) ((Zmm){(__m512i)(x)})
#define LOW(x) ((Zmm){.quarters = {(__m128)(x)}})
#define EACH(field, count, value) ({ Zmm out_ = {0}; for (int n_ = 0; n_ < count; n_++) out_.field[n_] = value; out_; })
#define BY_HALVES(name, a, b) \
    ({ Zmm a_ = ZMM(a), b_ = ZMM(b); EACH(halves, 2, _mm256_##name(a_.halves[n_], b_.halves[n_])).whole; })

/* The instructions for bfloat16 treat subnormal numbers as zeros. */
static inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }

static inline float from_bfloat16(uint16_t x) { return flushed((Zmm){.u32 = {(uint32_t)x << 16}}.f32[0]); }

static inline uint16_t to_bfloat16(float x) {
    const uint32_t bits = (Zmm){.f32 = {flushed(x)}}.u32[0];
    return isnan(x) ? bits >> 16 | 64 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

static inline float add_pair(float sum, const uint16_t *x, const uint16_t *y) {
    for (int i = 1; i >= 0; i--) sum = flushed(fmaf(from_bfloat16(x[i]), from_bfloat16(y[i]), sum));
    return sum;
}

static inline uint32_t add_four(uint32_t sum, const uint8_t *x, const int8_t *y) {
    return sum + x[0] * y[0] + x[1] * y[1] + x[2] * y[2] + x[3] * y[3];
}

#define APART static __attribute__((noinline, unused)) /* which keeps the build quick */
APART Zmm vdpbf16ps(Zmm sums, Zmm w, Zmm x) {
    return EACH(f32, 16, add_pair(sums.f32[n_], w.u16 + 2 * n_, x.u16 + 2 * n_));
}
APART Zmm vpdpbusd(Zmm sums, Zmm w, Zmm x) {
    return EACH(u32, 16, add_four(sums.u32[n_], w.u8 + 4 * n_, x.i8 + 4 * n_));
}
APART Zmm vpaddd(Zmm sums, Zmm w, Zmm x) { return EACH(u32, 16, w.u32[n_] + x.u32[n_]); }
APART Zmm vfmadd(Zmm a, Zmm b, Zmm c) { return EACH(f32, 16, fmaf(a.f32[n_], b.f32[n_], c.f32[n_])); }
APART Zmm vfmadd231ps(Zmm sums, Zmm w, Zmm x) { return vfmadd(w, x, sums); }
APART Zmm vpermd(Zmm index, Zmm table) { return EACH(u32, 16, table.u32[index.u32[n_] % 16]); }
APART Zmm vpermw(Zmm index, Zmm table) { return EACH(u16, 32, table.u16[index.u16[n_] % 32]); }
APART Zmm vpermilps(Zmm x, int order) { return EACH(u32, 16, x.u32[n_ / 4 * 4 + (order >> n_ % 4 * 2 & 3)]); }
APART Zmm vshuff32x4(Zmm a, Zmm b, int order) {
    return EACH(quarters, 4, (n_ < 2 ? a : b).quarters[order >> 2 * n_ & 3]);
}
APART Zmm vcvtne2ps2bf16(Zmm high, Zmm low) { return EACH(u16, 32, to_bfloat16((n_ < 16 ? low : high).f32[n_ % 16])); }
APART Zmm vcvtps2dq(Zmm x) { return EACH(halves, 2, _mm256_cvtps_epi32(x.float_halves[n_])); }
APART Zmm vcvtph2ps(Zmm x) { return EACH(float_halves, 2, _mm256_cvtph_ps((__m128i)x.quarters[n_])); }
APART Zmm vpmovzxbd(Zmm x) { return EACH(u32, 16, x.u8[n_]); }
APART Zmm vpmovzxbq(Zmm x) { return EACH(u64, 8, x.u8[n_]); }
APART Zmm vpmovzxwd(Zmm x) { return EACH(u32, 16, x.u16[n_]); }
APART Zmm vpbroadcastd(uint32_t x) { return EACH(u32, 16, x); }

#define ACCUMULATE(instruction, sums, w, x) sums = (__typeof__(sums))instruction(ZMM(sums), ZMM(w), ZMM(x)).whole
#define KEEP_IN_REGISTER(vector)

#undef _mm512_permute_ps
#undef _mm512_setr_epi32
#undef _mm512_shuffle_f32x4
#define _mm512_cvtepu16_epi32(x) vpmovzxwd((Zmm){.halves = {x}}).whole
#define _mm512_cvtepu8_epi32(x) vpmovzxbd(LOW(x)).whole
#define _mm512_cvtepu8_epi64(x) vpmovzxbq(LOW(x)).whole
#define _mm512_cvtne2ps_pbh(high, low) vcvtne2ps2bf16(ZMM(high), ZMM(low)).whole
#define _mm512_cvtneps_pbh(x) vcvtne2ps2bf16(ZMM(x), ZMM(x)).halves[0]
#define _mm512_cvtph_ps(x) vcvtph2ps((Zmm){.halves = {x}}).floats
#define _mm512_cvtps_epi32(x) vcvtps2dq(ZMM(x)).whole
#define _mm512_fmadd_ps(a, b, c) vfmadd(ZMM(a), ZMM(b), ZMM(c)).floats
#define _mm512_madd_epi16(a, b) BY_HALVES(madd_epi16, a, b)
#define _mm512_maddubs_epi16(a, b) BY_HALVES(maddubs_epi16, a, b)
#define _mm512_max_epi32(a, b) BY_HALVES(max_epi32, a, b)
#define _mm512_packs_epi16(a, b) BY_HALVES(packs_epi16, a, b)
#define _mm512_packs_epi32(a, b) BY_HALVES(packs_epi32, a, b)
#define _mm512_permute_ps(x, order) vpermilps(ZMM(x), order).floats
#define _mm512_permutexvar_epi16(index, table) vpermw(ZMM(index), ZMM(table)).whole
#define _mm512_permutexvar_epi32(index, table) vpermd(ZMM(index), ZMM(table)).whole
#define _mm512_permutexvar_ps(index, table) vpermd(ZMM(index), ZMM(table)).floats
#define _mm512_set1_epi16(x) vpbroadcastd((uint16_t)(x) * 0x10001u).whole
#define _mm512_set1_epi32(x) vpbroadcastd(x).whole
#define _mm512_set1_epi8(x) vpbroadcastd((uint8_t)(x) * 0x1010101u).whole
#define _mm512_setr_epi32(...) (Zmm){.u32 = {__VA_ARGS__}}.whole
#define _mm512_shuffle_f32x4(a, b, order) vshuff32x4(ZMM(a), ZMM(b), order).floats
#define _mm512_zextsi256_si512(x) (Zmm){.halves = {x, _mm256_setzero_si256()}}.whole

/* AMX. What the processor or the system would answer with a signal is a trap here too. */

static int permitted;
static __thread struct {
    uint8_t config[64];
    Zmm tiles[8][16];
} unit;

#define REQUIRE(condition) if (!(condition)) __builtin_trap()

static inline int rows_of(int tile) {
    REQUIRE(permitted && unit.config[0] == 1 && unit.config[48 + tile]);
    return unit.config[48 + tile];
}

static inline int bytes_of(int tile) { return unit.config[16 + 2 * tile] | unit.config[17 + 2 * tile] << 8; }

APART void ldtilecfg(const void *config) {
    memset(&unit, 0, sizeof unit);
    memcpy(unit.config, config, 64);
    for (int i = 1; i < 16; i++) REQUIRE(!unit.config[i]);
    for (int tile = 0; tile < 16; tile++)
        REQUIRE(bytes_of(tile) <= (tile < 8) * 64 && unit.config[48 + tile] <= (tile < 8) * 16);
}

APART void tilezero(int tile) { memset(unit.tiles[tile], 0, rows_of(tile) * sizeof(Zmm)); }

APART void tileloadd(int tile, const void *first, int64_t stride) {
    for (int i = 0; i < rows_of(tile); i++)
        memcpy(&unit.tiles[tile][i], (const char *)first + i * stride, bytes_of(tile));
}

APART void tilestored(int tile, void *first, int64_t stride) {
    for (int i = 0; i < rows_of(tile); i++) memcpy((char *)first + i * stride, &unit.tiles[tile][i], bytes_of(tile));
}

#define EACH_TERM(c, a, b)                                                                                        \
    REQUIRE(c != a && c != b && a != b);                                                                          \
    REQUIRE(rows_of(c) == rows_of(a) && bytes_of(c) == bytes_of(b) && bytes_of(a) == 4 * rows_of(b));             \
    Zmm *sums = unit.tiles[c], *left = unit.tiles[a], *right = unit.tiles[b];                                     \
    for (int m = 0; m < rows_of(c); m++)                                                                          \
        for (int k = 0; k < rows_of(b); k++)                                                                      \
            for (int n = 0; n < bytes_of(c) / 4; n++)

APART void tdpbf16ps(int c, int a, int b) {
    EACH_TERM(c, a, b) sums[m].f32[n] = add_pair(sums[m].f32[n], left[m].u16 + 2 * k, right[k].u16 + 2 * n);
}

/* The first operand is signed, and the second is not. */
APART void tdpbsud(int c, int a, int b) {
    EACH_TERM(c, a, b) sums[m].u32[n] = add_four(sums[m].u32[n], right[k].u8 + 4 * n, left[m].i8 + 4 * k);
}

#define TILE_CONFIGURE ldtilecfg
#define TILE_RELEASE() memset(&unit, 0, sizeof unit)
#define TILE_ZERO tilezero
#define TILE_LOAD tileloadd
#define TILE_STORE tilestored
#define TILE_MULTIPLY(instruction, sums, x, w) instruction(sums, x, w)

int may_use_amx(void) { return permitted = 1; }
