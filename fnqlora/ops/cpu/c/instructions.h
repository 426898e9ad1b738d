/* Small operations on strided tensors of any type, a row at a time. A row's result does not depend on the others. */

enum { DIMS = 5, LAST = DIMS - 1, RUN = 256, PARTIAL_SUMS = 16 };
enum { FLOAT32, BRAIN16, INT64, INT32, BOOL };
enum {
    COPY, ADD, SUB, MUL, CLAMP, WHERE, GREATER, EQUAL,
    DIV, POW, EXP, COS, SIN, TANH, RSQRT, SIGMOID, SILU, GELU, SOFTPLUS,
    TAKE, PUT, DOT, DOTS, SOFTMAX, TOPK,
};
static const int ITEM_SIZE[] = {4, 2, 8, 4, 1};

typedef struct {
    char *data;
    int64_t type, strides[DIMS];
} Operand;

typedef struct {
    int64_t code, in_floats, count, sizes[DIMS];
    int64_t parameters[4]; /* for each index, the stride and the size of its axis; DOTS and TOPK say theirs */
    Operand operands[]; /* the first is written */
} Instruction;

/* An operand along the last axis. */
typedef struct {
    char *data;
    int64_t type, stride;
} Row;

static inline Row advanced(Row row, int64_t count) {
    return (Row){row.data + count * row.stride * ITEM_SIZE[row.type], row.type, row.stride};
}

#define WALK(type, stride, statement)                \
    for (int64_t i = 0; i < count; i++) {            \
        type *x = (type *)row.data + i * (stride);   \
        statement;                                   \
    }
/* The usual strides have loops of their own, which vectorise. */
#define STRIDED(type, row, statement)                \
    if (row.stride == 1) WALK(type, 1, statement)    \
    else if (!row.stride) WALK(type, 0, statement)   \
    else WALK(type, row.stride, statement)           \
    break

#define ACCESSORS(Number, read, write)                                          \
    static void read(Number *restrict values, Row row, int64_t count) {         \
        switch (row.type) {                                                     \
        case FLOAT32: STRIDED(float, row, values[i] = *x);                      \
        case BRAIN16: STRIDED(Real, row, values[i] = widen(*x));                \
        case INT64: STRIDED(int64_t, row, values[i] = *x);                      \
        case INT32: STRIDED(int32_t, row, values[i] = *x);                      \
        case BOOL: STRIDED(uint8_t, row, values[i] = *x);                       \
        }                                                                       \
    }                                                                           \
    static void write(Row row, const Number *restrict values, int64_t count) {  \
        switch (row.type) {                                                     \
        case FLOAT32: STRIDED(float, row, *x = values[i]);                      \
        case BRAIN16: STRIDED(Real, row, *x = narrow(values[i]));               \
        case INT64: STRIDED(int64_t, row, *x = values[i]);                      \
        case INT32: STRIDED(int32_t, row, *x = values[i]);                      \
        case BOOL: STRIDED(uint8_t, row, *x = values[i] != 0);                  \
        }                                                                       \
    }
ACCESSORS(float, read_floats, write_floats)
ACCESSORS(int64_t, read_integers, write_integers)

/* The result takes the place of the first input. */
#define EACH(formula)                                                    \
    for (int64_t i = 0; i < count; i++) {                                \
        const __typeof__(**in) a = in[0][i], b = in[1][i], c = in[2][i]; \
        in[0][i] = formula;                                              \
    }                                                                    \
    break

#define OF_ANY_NUMBERS                                       \
    case ADD: EACH(a + b);                                   \
    case SUB: EACH(a - b);                                   \
    case MUL: EACH(a * b);                                   \
    case CLAMP: EACH(a < b ? MIN(b, c) : a > c ? c : a);     \
    case WHERE: EACH(a ? b : c);                             \
    case GREATER: EACH(a > b);                               \
    case EQUAL: EACH(a == b)

static void on_integers(const Instruction *op, const Row *rows, int64_t count) {
    int64_t in[3][RUN];
    for (int n = 1; n < op->count; n++) read_integers(in[n - 1], rows[n], count);
    switch (op->code) { OF_ANY_NUMBERS; }
    write_integers(rows[0], in[0], count);
}

static void on_floats(const Instruction *op, const Row *rows, int64_t count) {
    float in[3][RUN];
    for (int n = 1; n < op->count; n++) read_floats(in[n - 1], rows[n], count);
    switch (op->code) {
        OF_ANY_NUMBERS;
    case DIV: EACH(a / b);
    case POW: EACH(b == 2 ? a * a : powf(a, b));
    case EXP: EACH(expf(a));
    case COS: EACH(cosf(a));
    case SIN: EACH(sinf(a));
    case TANH: EACH(tanhf(a));
    case RSQRT: EACH(1 / sqrtf(a));
    case SIGMOID: EACH(sigmoid(a));
    case SILU: EACH(a * sigmoid(a));
    case GELU: EACH(a * sigmoid(a * (1.59576912f + 0.0713548163f * a * a)));
    case SOFTPLUS: EACH(a > 20 ? a : log1pf(expf(a)));
    }
    write_floats(rows[0], in[0], count);
}

/* TAKE adds the indices' offsets to what is read, and PUT to what is written. They cannot lead out of the tensor. */
static void move(const Instruction *op, const Row *rows, int64_t count) {
    const int64_t size = ITEM_SIZE[rows[0].type];
    int whole = rows[0].stride == 1 && rows[1].stride == 1;
    for (int n = 2; n < op->count; n++) whole &= !rows[n].stride;
    for (int64_t i = 0; i < (whole ? 1 : count); i++) {
        char *ends[2] = {advanced(rows[0], i).data, advanced(rows[1], i).data};
        for (int n = 2; n < op->count; n++) {
            const int64_t stride = op->parameters[2 * n - 4], length = op->parameters[2 * n - 3];
            const int64_t given = *(int64_t *)advanced(rows[n], i).data, index = given < 0 ? given + length : given;
            ends[op->code == TAKE] += MAX(0, MIN(index, length - 1)) * stride * size;
        }
        memmove(ends[0], ends[1], (whole ? count : 1) * size);
    }
}

static void dot(const Row *rows, int64_t length) {
    float x[RUN], y[RUN], sums[PARTIAL_SUMS] = {0};
    for (int64_t start = 0; start < length; start += RUN) {
        const int64_t count = MIN(RUN, length - start);
        read_floats(x, advanced(rows[1], start), count), read_floats(y, advanced(rows[2], start), count);
        for (int64_t i = count; i % PARTIAL_SUMS; i++) x[i] = y[i] = 0;
        for (int64_t i = 0; i < count; i += PARTIAL_SUMS)
            for (int j = 0; j < PARTIAL_SUMS; j++) sums[j] += x[i + j] * y[i + j];
    }
    UNROLL for (int half = PARTIAL_SUMS / 2; half; half /= 2)
        for (int j = 0; j < half; j++) sums[j] += sums[half + j];
    write_floats(rows[0], sums, 1);
}

/* A row of dot products, of `length` terms each, which lie a step apart in each input. */
static void dots(const Row *rows, int64_t count, int64_t length, const int64_t steps[2]) {
    float in[2][RUN], sums[RUN] = {0};
    for (int64_t j = 0; j < length; j++) {
        for (int n = 0; n < 2; n++) {
            Row row = rows[1 + n];
            row.data += j * steps[n] * ITEM_SIZE[row.type];
            read_floats(in[n], row, count);
        }
        for (int64_t i = 0; i < count; i++) sums[i] += in[0][i] * in[1][i];
    }
    write_floats(rows[0], sums, count);
}

static void softmax(const Row *rows, int64_t length) {
    float x[length], peak = -INFINITY, mass = 0;
    read_floats(x, rows[1], length);
    for (int64_t i = 0; i < length; i++) peak = MAX(peak, x[i]);
    for (int64_t i = 0; i < length; i++) mass += x[i] = expf(x[i] - peak);
    for (int64_t i = 0; i < length; i++) x[i] /= mass;
    write_floats(rows[0], x, length);
}

/* The largest first, and of equal ones the earliest. */
static void topk(const Row *rows, int64_t length, int64_t k) {
    float x[length], values[k];
    int64_t *indices = (int64_t *)rows[1].data;
    read_floats(x, rows[2], length);
    for (int64_t i = 0; i < length; i++) {
        int64_t place = MIN(i, k);
        for (; place && x[i] > values[place - 1]; place--)
            if (place < k) values[place] = values[place - 1], indices[place] = indices[place - 1];
        if (place < k) values[place] = x[i], indices[place] = i;
    }
    write_floats((Row){rows[0].data, rows[0].type, 1}, values, k);
}

static void execute_row(const Instruction *op, int64_t number) {
    const int64_t length = op->sizes[LAST];
    Row rows[4];
    for (int n = 0; n < op->count; n++)
        rows[n] = (Row){op->operands[n].data, op->operands[n].type, op->operands[n].strides[LAST]};
    for (int axis = LAST - 1; number; number /= op->sizes[axis--])
        for (int n = 0; n < op->count; n++)
            rows[n].data += number % op->sizes[axis] * op->operands[n].strides[axis] * ITEM_SIZE[rows[n].type];

    if (op->code == TAKE || op->code == PUT) move(op, rows, length);
    else if (op->code == DOT) dot(rows, length);
    else if (op->code == SOFTMAX) softmax(rows, length);
    else if (op->code == TOPK) topk(rows, length, op->parameters[0]);
    else
        for (int64_t start = 0; start < length; start += RUN) {
            const int64_t count = MIN(RUN, length - start);
            if (op->code == DOTS) dots(rows, count, op->parameters[0], op->parameters + 1);
            else (op->in_floats ? on_floats : on_integers)(op, rows, count);
            for (int n = 0; n < op->count; n++) rows[n] = advanced(rows[n], RUN);
        }
}

void execute(int64_t threads, const Instruction *op) {
    int64_t rows = 1;
    for (int axis = 0; axis < LAST; axis++) rows *= op->sizes[axis];
    PARALLEL_FOR(op->code == PUT || rows == 1 ? 0 : rows * op->sizes[LAST] / 2) /* Two rows may put to one place. */
    for (int64_t row = 0; row < rows; row++) execute_row(op, row);
}
