/* Elementwise formulas. Each is a short list of steps. All the steps run on one run of values,
 * which is short enough to stay in the cache, before the next run starts.
 *
 * Steps read and write slots. The slots are the inputs, then the constants, then the steps'
 * results. True is 1 and false is 0. formulas.py writes the steps, and has the same names in the
 * same order.
 */

enum {
    F_COPY, F_ADD, F_SUBTRACT, F_MULTIPLY, F_DIVIDE, F_MAXIMUM, F_MINIMUM, F_LESS, F_LESS_EQUAL,
    F_EQUAL, F_NOT_EQUAL, F_WHERE, F_KEPT, F_NEGATIVE, F_ABS, F_SIGN, F_SQRT, F_EXP, F_LOG, F_LOG1P,
    F_TANH, F_SIGMOID, F_SILU, F_GELU, F_GELU_SLOPE, F_BFLOAT16, F_COUNT
};
enum {
    RUN = 256,
    MOST_INPUTS = MOST_WALKED - 1,
    MOST_CONSTANTS = 24,
    MOST_STEPS = 48,
    RUNS_HELD = 8
};
enum { MOST_SLOTS = MOST_INPUTS + MOST_CONSTANTS + RUNS_HELD };

typedef struct {
    int inputs, constants, count;
    struct {
        uint8_t op, to, from[3];
    } steps[MOST_STEPS];
    float values[MOST_CONSTANTS];
} formula;

/* A slot is read at `offset & mask`. A constant fills just one vector, so its mask is 0. */
typedef struct {
    const float *values;
    idx mask;
} slot;

/* Read a formula from the end of the call: five integers for each step, and the constants from the
 * reals. */
static void read_formula(call *c, formula *f, int inputs, idx first_integer, idx first_real) {
    const idx words = c->integer_count - first_integer, constants = c->real_count - first_real;
    REQUIRE(words >= 0 && words % 5 == 0 && words <= 5 * MOST_STEPS);
    REQUIRE(constants >= 0 && constants <= MOST_CONSTANTS && inputs <= MOST_INPUTS);
    f->inputs = inputs, f->constants = (int)constants, f->count = (int)(words / 5);
    for (int i = 0; i < constants; i++) f->values[i] = (float)c->reals[first_real + i];
    const int given = inputs + f->constants;
    uint64_t filled = ((uint64_t)1 << given) - 1;
    for (int s = 0; s < f->count; s++) {
        const idx at = first_integer + 5 * s;
        f->steps[s].op = integer(c, at, 0, F_COUNT - 1);
        for (int i = 0; i < 3; i++) {
            f->steps[s].from[i] = integer(c, at + 2 + i, 0, MOST_SLOTS - 1);
            REQUIRE(filled >> f->steps[s].from[i] & 1);
        }
        f->steps[s].to = integer(c, at + 1, given, given + RUNS_HELD - 1);
        filled |= (uint64_t)1 << f->steps[s].to;
    }
}

INLINE vf truth(vi mask) { return only(mask, splat(1)); }

static void apply_step(int op, float *to, slot first, slot second, slot third, idx count) {
#define READ(s) load_part(s.values + (j & s.mask), left)
#define STEP(code, value) \
    case code: \
        EACH_VECTOR(count, { \
            const vf a = READ(first), b = READ(second), other = READ(third); \
            (void)b, (void)other; \
            store_part(to + j, value, left); \
        }); \
        break;
/* These steps are long chains of dependent operations, so four vectors are computed together to
 * keep the core busy. */
#define LONG_STEP(code, value) \
    case code: { \
        idx at = 0; \
        for (; at + 4 * VL <= count; at += 4 * VL) { \
            vf found[4]; \
            UNROLL for (int i = 0; i < 4; i++) { \
                const vf a = load(first.values + ((at + i * VL) & first.mask)); \
                found[i] = value; \
            } \
            UNROLL for (int i = 0; i < 4; i++) store(to + at + i * VL, found[i]); \
        } \
        for (; at < count; at += VL) { \
            const vf a = load_part(first.values + (at & first.mask), count - at); \
            store_part(to + at, value, count - at); \
        } \
        break; \
    }
    switch (op) {
        STEP(F_COPY, a)
        STEP(F_ADD, a + b)
        STEP(F_SUBTRACT, a - b)
        STEP(F_MULTIPLY, a * b)
        STEP(F_DIVIDE, a / b)
        STEP(F_MAXIMUM, maximum(a, b))
        STEP(F_MINIMUM, minimum(a, b))
        STEP(F_LESS, truth(a < b))
        STEP(F_LESS_EQUAL, truth(a <= b))
        STEP(F_EQUAL, truth(a == b))
        STEP(F_NOT_EQUAL, truth(a != b))
        STEP(F_WHERE, choose(a != 0, b, other))
        STEP(F_KEPT, only(b != 0, a))
        STEP(F_NEGATIVE, -a)
        STEP(F_ABS, vabs(a))
        STEP(F_SIGN, choose(a != a, a, truth(a > 0) - truth(a < 0)))
        STEP(F_SQRT, vsqrt(a))
        STEP(F_BFLOAT16, rounded_to_bfloat16(a))
        LONG_STEP(F_EXP, vexp(a))
        LONG_STEP(F_LOG, vlog(a))
        LONG_STEP(F_LOG1P, vlog1p(a))
        LONG_STEP(F_TANH, vtanh(a))
        LONG_STEP(F_SIGMOID, vsigmoid(a))
        LONG_STEP(F_SILU, a / (1.f + vexp(-a)))
        LONG_STEP(F_GELU, vgelu(a))
        LONG_STEP(F_GELU_SLOPE, gelu_slope(a))
    }
#undef LONG_STEP
#undef STEP
#undef READ
}

typedef struct {
    slot slots[MOST_SLOTS];
    vf constants[MOST_CONSTANTS], held[RUNS_HELD][RUN / VL];
} desk;

static void set_desk(const formula *f, desk *d) {
    for (int i = 0; i < f->constants; i++) {
        d->constants[i] = splat(f->values[i]);
        d->slots[f->inputs + i] = (slot){(float *)&d->constants[i], 0};
    }
    for (int i = 0; i < RUNS_HELD; i++)
        d->slots[f->inputs + f->constants + i] = (slot){(float *)d->held[i], -1};
}

INLINE void run_formula(const formula *f, const desk *d, float *result, idx count) {
    for (int s = 0; s < f->count; s++) {
        const uint8_t *from = f->steps[s].from;
        float *to = s == f->count - 1 ? result : (float *)d->slots[f->steps[s].to].values;
        apply_step(f->steps[s].op, to, d->slots[from[0]], d->slots[from[1]], d->slots[from[2]],
                   count);
    }
}

/* Replace the values of some rows by a formula of them. */
static void transform_rows(const formula *f, float *const *rows, idx row_count, idx first,
                           idx count) {
    desk d;
    set_desk(f, &d);
    for (idx r = 0; r < row_count; r++)
        for (idx at = 0; at < count; at += RUN) {
            d.slots[0] = (slot){rows[r] + first + at, -1};
            run_formula(f, &d, rows[r] + first + at, MIN(RUN, count - at));
        }
}

static void read_run(float *to, const char *from, int type, idx step, idx count) {
#define CONVERT(code, kind) \
    case code: \
        if (!step) fill_floats(to, *(const kind *)from, count); \
        else for (idx i = 0; i < count; i++) to[i] = ((const kind *)from)[i * step]; \
        break;
    if (type == F32 && step == 1) copy_floats(to, (const float *)from, count);
    else if ((type == BOOL || type == U8) && step == 1)
        EACH_VECTOR(count, {
            store_part(to + j, to_floats(load_uint8(from + j, left)), left);
        });
    else switch (type) {
            CONVERT(F32, float)
            CONVERT(F64, double)
            CONVERT(BOOL, uint8_t)
            CONVERT(U8, uint8_t)
            CONVERT(I8, int8_t)
            CONVERT(I32, int32_t)
            CONVERT(I64, int64_t)
        }
#undef CONVERT
}

typedef struct {
    walk w;
    formula f;
    const array *arrays[MOST_WALKED];
} map_job;
enum { MAP_TASK = 32 * RUN };

/* Give `count` values of an input as floats, from position `start` of the walk on. They are copied
 * into `room` unless they can be read in place. */
static slot gather(const map_job *job, int which, idx start, idx count, float *room) {
    const walk *w = &job->w;
    const array *a = job->arrays[which];
    const idx step = w->stride[which][0], size = SIZE_OF(a->type);
    idx index[MOST_AXES];
    index_at(w, 0, start, index);
    for (idx done = 0; done < count;) {
        const idx run = MIN(w->shape[0] - index[0], count - done);
        const char *from = a->data + offset_at(w, which, 0, index) * size;
        if (run == count && step == 1 && a->type == F32) return (slot){(const float *)from, -1};
        if (run == count && !step) return read_run(room, from, a->type, 0, VL), (slot){room, 0};
        read_run(room + done, from, a->type, step, run);
        done += run, index[0] = 0, advance(w, 1, index);
    }
    return (slot){room, -1};
}

static void map_task(const void *given, idx item, int worker) {
    const map_job *job = given;
    const walk *w = &job->w;
    const array *y = job->arrays[0];
    vf rooms[MOST_INPUTS + 1][RUN / VL];
    desk d;
    set_desk(&job->f, &d);
    const idx row = w->shape[0], end = MIN((item + 1) * MAP_TASK, w->count);
    for (idx start = item * MAP_TASK, count; start < end; start += count) {
        count = MIN(RUN, end - start);
        /* Stopping at the end of a row lets the inputs be read in place. */
        if (w->rank > 1 && row >= RUN / 2) count = MIN(count, row - start % row);
        for (int i = 0; i < job->f.inputs; i++)
            d.slots[i] = gather(job, i + 1, start, count, (float *)rooms[i]);
        float *result = y->type == F32 ? FLOATS(y) + start : (float *)rooms[MOST_INPUTS];
        run_formula(&job->f, &d, result, count);
        if (y->type == BOOL)
            EACH_VECTOR(count, {
                store_bytes(y->data + start + j, (load_part(result + j, left) != 0) & 1, left);
            });
    }
}

/* Apply a formula. The operands are the result, which is dense in any order of axes, and then the
 * inputs, which are broadcast to it. */
static void map(call *c) {
    map_job job;
    const int count = (int)c->array_count;
    REQUIRE(c->array_count <= MOST_WALKED);
    const int type = (job.arrays[0] = maybe_empty(c, 0))->type;
    REQUIRE(type == F32 || type == BOOL);
    for (int i = 1; i < count; i++) {
        const int t = (job.arrays[i] = maybe_empty(c, i))->type;
        REQUIRE(t == F32 || t == F64 || t == BOOL || t == U8 || t == I8 || t == I32 || t == I64);
    }
    read_formula(c, &job.f, count - 1, 0, 0);
    REQUIRE(job.f.count);
    plan_walk(c, &job.w, count, job.arrays);
    if (!job.w.count) return;
    array copies[MOST_WALKED];
    int order[MOST_AXES], has_copies = 0;
    /* A transposing copy is far quicker than reading across rows. */
    for (int i = 1; i < count; i++)
        if (job.arrays[i]->type == F32 && ABS(job.w.stride[i][0]) > 4 && job.w.count >= 1024
            && same_shape(job.arrays[i], job.arrays[0])) {
            axis_order(job.arrays[0]->rank, c->arrays, 1, order);
            copies[i] = dense(c, job.arrays[i], order), job.arrays[i] = &copies[i], has_copies = 1;
        }
    if (has_copies) plan_walk(c, &job.w, count, job.arrays);
    for (idx i = 0, stride = 1; i < job.w.rank; stride *= job.w.shape[i++])
        REQUIRE(job.w.stride[0][i] == stride);
    share(threads_for(c, (double)job.w.count * MOVING_COST * count), CEIL(job.w.count, MAP_TASK),
          map_task, &job);
}
