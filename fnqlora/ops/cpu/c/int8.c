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
