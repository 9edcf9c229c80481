/* Products of matrices, of stacks of them, and with weights that are stored in fewer bits. */

/* Describe the rows of a product, which run along all but the last axis of these arrays. It returns
 * 0 if that takes more than four axes. */
static int set_rows(product *p, const array *a, const array *y, const array *addend) {
    int used = 0;
    for (int i = 0; i < 4; i++) p->axes[i] = (row_axis){1, 0, 0, 0};
    p->rows = 1;
    for (int i = y->rank - 2; i >= 0; i--) {
        const row_axis axis = {y->shape[i], a->stride[i], y->stride[i],
                               addend ? addend->stride[i] : 0};
        row_axis *inner = &p->axes[4 - MAX(used, 1)];
        p->rows *= axis.size;
        if (axis.size == 1) continue;
        if (used && axis.a == inner->a * inner->size && axis.y == inner->y * inner->size
            && axis.addend == inner->addend * inner->size)
            inner->size *= axis.size;
        else if (used == 4) return 0;
        else p->axes[4 - ++used] = axis;
    }
    p->a = FLOATS(a), p->y = FLOATS(y), p->then.addend = addend ? FLOATS(addend) : 0;
    return 1;
}

/* An array broadcast to the shape of another. */
static array spread_over(call *c, const array *from, const array *shaped) {
    array to = *shaped;
    to.type = from->type;
    broadcast_view(c, from, &to);
    return to;
}

/* The codes are (columns, blocks, bytes). Their last block may run past the depth. */
static matrix coded_matrix(call *c, const array *given, idx depth, int bits) {
    REQUIRE(given->type == U8 && given->rank == 3 && (bits == 2 || bits == 4 || bits == 8));
    const idx columns = given->shape[0], blocks = given->shape[1];
    const idx each = given->shape[2] * 8 / bits;
    REQUIRE(each >= VL && !(each & (each - 1)) && depth <= blocks * each);
    matrix b = {dense(c, given, 0).data, bits, depth, columns, 1,
                blocks * each,           0,    0,     blocks,  __builtin_ctzll(each)};
    b.scales = values_of(c, 6, F32, columns * blocks);
    b.zeros = values_of(c, 7, F32, columns * blocks);
    REQUIRE(b.scales);
    return b;
}

static matrix read_matrix(call *c, const array *given, idx depth, int bits) {
    if (bits) return coded_matrix(c, given, depth, bits);
    REQUIRE(given->rank == 2 && given->shape[0] == depth);
    const int type = given->type;
    matrix b = {given->data,
                type,
                depth,
                given->shape[1],
                depth > 1 ? given->stride[0] : 1,
                given->stride[1],
                0,
                0,
                0,
                0};
    REQUIRE(type == F32 || ((type == U16 || type == F16 || type == I8) && b.depth_step == 1));
    if (type == I8) REQUIRE(b.scales = values_of(c, 6, F32, b.columns));
    return b;
}

enum {
    FORM_PANELS = 1,
    FORM_INTEGER_PANELS,
    FORM_TAPS,
    FORM_DEPTHWISE,
    FORM_WINOGRAD /* plus the tile's size */
};

static void multiply_by_matrix(call *c, const array *y, const array *left, const array *right,
                               const array *addend, epilogue then) {
    const int last = left->rank - 1;
    const array *store = optional(c, 5, I64, 1);
    const matrix b = read_matrix(c, right, left->shape[last], (int)integer(c, 0, 0, 8));
    REQUIRE(y->shape[last] == b.columns && !memcmp(y->shape, left->shape, last * sizeof(idx)));
    array a = *left, room = y->stride[last] == 1 || b.columns == 1 ? *y : room_like(c, y, 0), extra;
    if (addend) extra = spread_over(c, addend, y), extra = with_rows(c, &extra);
    product p = {.columns = b.columns, .depth = b.depth, .run = b.depth, .then = then};
    if (!set_rows(&p, &a, &room, addend ? &extra : 0)) {
        a = dense(c, &a, 0), room = room_like(c, y, 0);
        if (addend) extra = dense(c, &extra, 0);
        set_rows(&p, &a, &room, addend ? &extra : 0);
    }
    p.step = b.depth > 1 ? a.stride[last] : 1;
    const idx count = times(c, b.depth, ROUND_UP(b.columns, panel_width(b.columns)));
    const int may_prepare = store && b.type == F32 && !suits_dots(&p, &b, 1);
    float *values = may_prepare ? find_prepared(c, store, right, FORM_PANELS) : 0;
    if (may_prepare && !values && is_worth_preparing(c, store, 4 * count)) {
        pack_together(c, &b, values = room_for_prepared(c, count, 4));
        keep_prepared(c, store, right, FORM_PANELS, values);
    }
    /* Whether a weight has been prepared yet must not change how its sums are rounded. */
    if (may_prepare && !values && suits_dots(&p, &b, 0))
        pack_together(c, &b, values = temporary(c, count, 4));
    const panels ready = packed_at(values, b.depth, b.columns);
    p.has_cold_panels = values && count > BLOCK_FLOATS / 4;
    multiply(c, &p, values ? &ready : 0, &b);
    deliver(c, y, &room);
}

typedef struct {
    walk stack;
    product p;
    matrix b;
    float *room;
    idx room_each, each;
} stack_job;

static void pick_from_stack(const stack_job *job, idx position, product *p, matrix *b) {
    idx index[MOST_AXES];
    index_at(&job->stack, 0, position, index);
    *p = job->p, *b = job->b;
    p->y += offset_at(&job->stack, 0, 0, index), p->a += offset_at(&job->stack, 1, 0, index);
    b->data += 4 * offset_at(&job->stack, 2, 0, index);
    if (p->then.addend) p->then.addend += offset_at(&job->stack, 3, 0, index);
}

static void stack_task(const void *given, idx item, int worker) {
    const stack_job *job = given;
    for (idx at = item * job->each; at < MIN((item + 1) * job->each, job->stack.count); at++) {
        product p;
        matrix b;
        pick_from_stack(job, at, &p, &b);
        multiply_alone(&p, &b, job->room + worker * job->room_each);
    }
}

static void multiply_stacks(call *c, const array *y, const array *a, const array *b,
                            const array *addend, epilogue then) {
    REQUIRE(a->rank >= 2 && b->rank >= 2 && y->rank >= 2 && b->type == F32);
    const idx *a_size = a->shape + a->rank - 2, *b_size = b->shape + b->rank - 2;
    const idx *y_size = y->shape + y->rank - 2;
    const idx *a_step = a->stride + a->rank - 2, *b_step = b->stride + b->rank - 2;
    REQUIRE(a_size[1] == b_size[0] && y_size[0] == a_size[0] && y_size[1] == b_size[1]);
    const array room = room_like(c, y, 0);
    array stacks[] = {room, *a, *b, room};
    if (addend) stacks[3] = spread_over(c, addend, y), stacks[3] = with_rows(c, &stacks[3]);
    stack_job job = {.p = plain_product(FLOATS(a), a_step[0], FLOATS(&room), y_size[1], y_size[0],
                                        y_size[1], a_size[1]),
                     .b = floats_as_matrix(FLOATS(b), b_size[0], b_size[1], b_step[0], b_step[1])};
    job.p.step = a_step[1], job.p.then = then, job.p.axes[3].addend = stacks[3].stride[y->rank - 2];
    job.p.then.addend = addend ? FLOATS(&stacks[3]) : 0;
    for (int i = 0; i < 4; i++) stacks[i].rank -= 2;
    plan_walk(c, &job.stack, 4, (const array *[]){&stacks[0], &stacks[1], &stacks[2], &stacks[3]});
    const double cost = (double)MAX(y_size[0], 6) * ROUND_UP(y_size[1], VL) * (a_size[1] + 8);
    const int threads = threads_for(c, cost * job.stack.count);
    if (job.stack.count >= 4 * threads || threads_for(c, cost) == 1) {
        job.each = 1 + (idx)(1e5 / cost), job.room_each = room_to_multiply(&job.p);
        job.room = temporary(c, job.room_each, 4 * threads);
        share(threads, CEIL(job.stack.count, job.each), stack_task, &job);
    } else
        for (idx at = 0; at < job.stack.count; at++) {
            product p;
            matrix one;
            const block *kept = c->temporaries;
            pick_from_stack(&job, at, &p, &one);
            multiply(c, &p, 0, &one);
            release_temporaries(c, kept);
        }
    deliver(c, y, &room);
}

/* Multiply matrices. The operands are y, a, b, a bias, an addend, the store of b, and b's scales
 * and zero points. The first integer is the number of bits in b's codes, or 0 if b is not coded. */
static void matmul(call *c) {
    const array *y = operand(c, 0, F32, ANY), *a = operand(c, 1, F32, ANY);
    const array *b = operand(c, 2, ANY, ANY);
    const array *addend = optional(c, 4, F32, ANY);
    REQUIRE(y->rank >= 1);
    formula f;
    const epilogue then = read_epilogue(c, &f, values_of(c, 3, F32, y->shape[y->rank - 1]), 1);
    if (a->rank == y->rank && (b->rank == 2 || integer(c, 0, 0, 8)))
        multiply_by_matrix(c, y, a, b, addend, then);
    else multiply_stacks(c, y, a, b, addend, then);
}
