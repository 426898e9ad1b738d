/* One step of a product in vectors: each lane of the sums gains the dot product of two words. */

#if defined INTEGERS /* The instructions want one side unsigned: that is the panel. */
typedef Words Sums;

static ALWAYS_INLINE Sums add_dots(Sums sums, Words w, Words x) {
#if defined __AVX512VNNI__
    ACCUMULATE(vpdpbusd, sums, w, x);
#elif defined __AVXVNNI__
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(w), "x"(x));
#else /* This adds pairs in 16 bits first, which int8_quantize leaves room for. */
#define SPARE_REGISTERS
    const Register dots = WIDE(madd_epi16)(WIDE(maddubs_epi16)((Register)w, (Register)x), WIDE(set1_epi16)(1));
    ACCUMULATE(vpaddd, sums, dots, sums);
#endif
    return sums;
}
#else
typedef Floats Sums;
#define add_dots add_real_dots
#if defined BFLOAT16 && !defined NATIVE_BFLOAT16
#define SPARE_REGISTERS
#endif
#endif
