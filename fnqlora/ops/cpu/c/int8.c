/* The products of `portable/int8.py`. Rows are a multiple of 64 long.

   Sums of integers are exact and the rest is done token by token, so a result depends on nothing but its token. */

#define INTEGERS

#include "common.h"
#include "vectors.h"
#include "weight.h"

#include "codes.h"
#include "hadamard.h"
#include "panel.h"

#include "int8_output.h"
#include "int8_rounding.h"
#include "matmul.h"

/* The codes x times w, or its transpose. This fills the output's `totals` itself. */
void int8_matmul(int64_t threads, int64_t tokens, int64_t inner, int64_t width, const int8_t *x, const int8_t *w,
                 int64_t transposed, const Output *out) {
    PARALLEL_FOR(tokens * inner / 4)
    for (int64_t token = 0; token < tokens; token++) {
        Words sums = {0};
        for (int64_t k = 0; k < inner; k += sizeof sums)
            sums = add_dots(sums, (Words)WIDE(set1_epi8)(1), *(Words *)(x + token * inner + k));
        int32_t total = 0;
        for (int i = 0; i < LANES; i++) total += sums[i];
        out->totals[token] = total;
    }
    const Term term = {inner, left_of(x, inner), right_of(w, transposed ? inner : width, transposed)};
    run_products(threads, 1, &(Product){tokens, width, *out, &term, 1});
}
