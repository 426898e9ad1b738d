/* The passes over a row, which any CPU can run, and generation's kernels. */

#include "common.h"
#include "weight.h"

#include "choose.h"
#include "decode.h"
#include "rowwise.h"

#ifdef __AVX2__
#include "vectors.h"

#include "bands.h"
#include "cached.h"
#include "codes.h"
#include "few_rows.h"
#endif
