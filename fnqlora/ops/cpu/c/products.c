/* The products of training, in floating point. */

#include "common.h"
#include "vectors.h"
#include "weight.h"

#include "codes.h"
#include "output.h"
#include "panel.h"

#include "attention.h"
#include "matmul.h"

#include "attention_backward.h"
#include "layers.h"
