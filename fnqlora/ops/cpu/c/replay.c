/* Replaying what cpu/tape.py has recorded: calls of kernels, and the instructions of cpu/instructions.py. */

#define BFLOAT16 /* for `widen` and `narrow`: an instruction names its operands' types */

#include "common.h"

#include "instructions.h"

/* Integers and doubles are passed apart, and a function ignores those that it has no parameter for. That holds in the
   calling conventions of x86-64 and AArch64 outside Windows, so one type serves for every kernel. */
#define FIVE(x) x, x, x, x, x
#define FIVE_FROM(x, i) x[i], x[i + 1], x[i + 2], x[i + 3], x[i + 4]
typedef struct {
    void (*kernel)(int64_t threads, FIVE(int64_t), FIVE(int64_t), FIVE(int64_t), FIVE(int64_t), double, double, double,
                   double);
    int64_t integers[20];
    double reals[4];
} Call;

/* OpenMP's threads stay alive from one kernel to the next, and spin while they wait. */
void replay(int64_t threads, const Call *calls, int64_t count) {
    for (const Call *call = calls; call < calls + count; call++) {
        const int64_t *n = call->integers;
        const double *x = call->reals;
        call->kernel(threads, FIVE_FROM(n, 0), FIVE_FROM(n, 5), FIVE_FROM(n, 10), FIVE_FROM(n, 15),
                     x[0], x[1], x[2], x[3]);
    }
}
