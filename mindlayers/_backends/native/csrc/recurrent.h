/* One direction of an RNN, a GRU or an LSTM, after the inputs have been multiplied by their weight.
 *
 * Sequences are dense (batch, steps, features), and the gates are in PyTorch's order. Beyond its
 * length, a sequence's state stands still and its output is zero.
 */

enum { CELL_TANH, CELL_RELU, CELL_GRU, CELL_LSTM };

typedef struct {
    int cell, is_reverse;
    idx batch, steps, width, gates, rows_each, units_each, columns_each, blocks, step;
    const idx *lengths;
    const float *bias;
    panels weights;
    float *y; /* the outputs, or their gradients in the backward pass */
    float *driven; /* the inputs' share of the gates, later replaced by the gates' values */
    /* What the backward pass needs of each step: the previous output, and the previous memory
     * (LSTM) or the hidden share of the new gate (GRU). */
    float *before, *kept;
    float *hidden[2], *memory, *fed; /* the states, or their gradients in the backward pass */
    float *d_driven, *d_fed;
} recurrent_job;

INLINE idx time_of(const recurrent_job *job, idx step) {
    return job->is_reverse ? job->steps - 1 - step : step;
}

/* Take one step for sequences `top` to `bottom` and units `first` to `end`. `first` starts a
 * panel. */
static void take_step(const recurrent_job *job, idx step, idx top, idx bottom, idx first, idx end) {
    const idx width = job->width, all = job->gates * width, t = time_of(job, step);
    const idx count = end - first;
    const float *old = job->hidden[step & 1];
    product p = plain_product(old, width, job->fed, all, job->batch, all, width);
    p.then.bias = job->bias;
    const idx parts = count == width ? job->blocks : job->gates;
    /* Steps alternate their direction, to start with the weights that are still in the cache. */
    for (idx turn = 0; turn < parts; turn++) {
        const idx part = step & 1 ? parts - 1 - turn : turn;
        const idx n = count == width ? part * job->columns_each : part * width + first;
        multiply_block(&p, &job->weights, 0, 0, top, bottom, n,
                       count == width ? MIN(n + job->columns_each, all) : n + count);
    }
    for (idx row = top; row < bottom; row++) {
        const idx state = row * width + first, place = (row * job->steps + t) * width + first;
        float *gates = job->driven + (row * job->steps + t) * all + first, *y = job->y + place;
        float *hidden = job->hidden[~step & 1] + state;
        const float *fed = job->fed + row * all + first;
        if (job->before) copy_floats(job->before + place, old + state, count);
        if (job->lengths && t >= job->lengths[row]) {
            copy_floats(hidden, old + state, count), fill_floats(y, 0, count);
            if (job->kept) fill_floats(job->kept + place, 0, count);
            continue;
        }
#define GATE(i) load_part(gates + (i) * width + j, left)
#define FED(i) load_part(fed + (i) * width + j, left)
#define SET_GATE(i, value) store_part(gates + (i) * width + j, value, left)
        if (job->cell == CELL_LSTM) {
            EACH_VECTOR(count, {
                UNROLL for (int i = 0; i < 4; i++)
                    SET_GATE(i, i == 2 ? vtanh(GATE(i) + FED(i)) : vsigmoid(GATE(i) + FED(i)));
            });
            if (job->kept) copy_floats(job->kept + place, job->memory + state, count);
            EACH_VECTOR(count, {
                const vf memory =
                    GATE(1) * load_part(job->memory + state + j, left) + GATE(0) * GATE(2);
                store_part(job->memory + state + j, memory, left);
                store_part(y + j, GATE(3) * vtanh(memory), left);
            });
        } else if (job->cell == CELL_GRU) {
            EACH_VECTOR(count, {
                UNROLL for (int i = 0; i < 2; i++) SET_GATE(i, vsigmoid(GATE(i) + FED(i)));
            });
            if (job->kept) copy_floats(job->kept + place, fed + 2 * width, count);
            EACH_VECTOR(count, {
                const vf fresh = vtanh(GATE(0) * FED(2) + GATE(2));
                SET_GATE(2, fresh);
                store_part(y + j, fresh + GATE(1) * (load_part(old + state + j, left) - fresh),
                           left);
            });
        } else
            EACH_VECTOR(count, {
                const vf value = job->cell == CELL_TANH ? vtanh(GATE(0) + FED(0))
                                                        : vmax(splat(0), GATE(0) + FED(0));
                SET_GATE(0, value), store_part(y + j, value, left);
            });
#undef SET_GATE
#undef FED
        copy_floats(hidden, y, count);
    }
}

static void sequences_task(const void *given, idx item, int worker) {
    const recurrent_job *job = given;
    for (idx step = 0; step < job->steps; step++)
        take_step(job, step, item * job->rows_each, MIN((item + 1) * job->rows_each, job->batch), 0,
                  job->width);
}

static void units_task(const void *given, idx item, int worker) {
    const recurrent_job *job = given;
    take_step(job, job->step, 0, job->batch, item * job->units_each,
              MIN((item + 1) * job->units_each, job->width));
}

/* Copy a state that is given, or else start it at zero. */
static float *first_state(call *c, idx place, idx count, float *to) {
    const float *given = values_of(c, place, F32, count);
    return given ? memcpy(to, given, 4 * count) : memset(to, 0, 4 * count);
}

/* Read what both passes share. Operand 3 is the gates, 6 is the weight and 7 is the lengths. The
 * integers are the kind of cell and the direction. */
static recurrent_job plan_recurrence(call *c) {
    const array *driven = operand(c, 3, F32, 3), *weight = operand(c, 6, F32, 2);
    const array *lengths = optional(c, 7, ANY, 1);
    recurrent_job job = {(int)integer(c, 0, 0, CELL_LSTM), (int)integer(c, 1, 0, 1),
                         driven->shape[0], driven->shape[1], weight->shape[1]};
    job.gates = job.cell == CELL_LSTM ? 4 : job.cell == CELL_GRU ? 3 : 1;
    REQUIRE(weight->shape[0] == job.gates * job.width && driven->shape[2] == weight->shape[0]
            && (!lengths || lengths->shape[0] == job.batch));
    const idx count = job.batch * job.steps * job.width;
    job.lengths = lengths ? integers_of(c, lengths) : 0;
    job.driven = result_of(c, 3, F32, count * job.gates);
    job.before = result_of(c, 4, F32, count), job.kept = result_of(c, 5, F32, count);
    return job;
}

static int threads_for_a_step(const call *c, const recurrent_job *job) {
    return threads_for(c, 2. * MAX(job->batch, 4) * job->gates * job->width * job->width);
}

/* Run the recurrence. The operands are y, the last output, the last memory, the gates, `before` and
 * `kept` if a backward pass needs them, the weight, the lengths, the first output, the first
 * memory, a bias, and the weight's store. */
static void recur(call *c) {
    recurrent_job job = plan_recurrence(c);
    const array *weight = c->arrays[6], *store = optional(c, 11, I64, 1);
    const idx width = job.width, state = job.batch * width, all = job.gates * width;
    const idx each = packed_count(width, all), panel = panel_width(all);
    float *last = result_of(c, 1, F32, state);
    float *weights = find_prepared(c, store, weight, FORM_PANELS + 16);
    job.y = result_of(c, 0, F32, state * job.steps);
    job.memory = result_of(c, 2, F32, state);
    job.bias = values_of(c, 10, F32, job.gates * width);
    REQUIRE(job.y && last && (job.memory || job.cell != CELL_LSTM));
    if (job.memory) first_state(c, 9, state, job.memory);
    job.hidden[0] = first_state(c, 8, state, temporary(c, state, 4));
    job.hidden[1] = temporary(c, state, 4);
    job.fed = temporary(c, state, 4 * job.gates);
    if (!weights) {
        weights = store ? room_for_prepared(c, each, 4) : temporary(c, each, 4);
        const matrix b =
            floats_as_matrix(FLOATS(weight), width, all, weight->stride[1], weight->stride[0]);
        pack_together(c, &b, weights);
        if (store) keep_prepared(c, store, weight, FORM_PANELS + 16, weights);
    }
    job.weights = packed_at(weights, width, all);
    job.columns_each = MAX(BLOCK_FLOATS / 2 / (width * panel), 1) * panel;
    job.blocks = CEIL(all, job.columns_each);
    /* If the threads split the units, each needs only a share of the weights in its cache. */
    const int by_units = width % panel ? 1 : (int)MIN(threads_for_a_step(c, &job), width / panel);
    const int by_rows =
        (int)MIN(threads_for(c, (double)state * job.steps * job.gates * (width + 64)), job.batch);
    if (by_units > 1
        && (by_units > by_rows
            || (by_units == by_rows && each > 2 * BLOCK_FLOATS
                && CEIL(width, panel) % by_units == 0))) {
        job.units_each = CEIL(CEIL(width, panel), by_units) * panel;
        for (job.step = 0; job.step < job.steps; job.step++)
            share(by_units, CEIL(width, job.units_each), units_task, &job);
    } else {
        job.rows_each = MIN(CEIL(job.batch, by_rows), 96);
        share(by_rows, CEIL(job.batch, job.rows_each), sequences_task, &job);
    }
    memcpy(last, job.hidden[job.steps & 1], 4 * state);
}

/* Turn the gradients of one sequence's state into those of its gates. The part that reaches the
 * previous output without passing through the weight is left in `d_hidden`. */
static void step_back(const recurrent_job *job, idx row, idx t) {
    const idx width = job->width, place = (row * job->steps + t) * width, all = job->gates * width;
    const float *gates = job->driven + place * job->gates;
    float *d_gates = job->d_driven + place * job->gates, *d_fed = job->d_fed + place * job->gates;
    float *d_hidden = job->hidden[0] + row * width;
    float *d_memory = job->memory ? job->memory + row * width : 0;
    if (job->lengths && t >= job->lengths[row]) {
        fill_floats(d_gates, 0, all), fill_floats(d_fed, 0, all);
        return;
    }
#define SET(to, i, value) store_part(to + (i) * width + j, value, left)
    EACH_VECTOR(width, {
        const vf d = load_part(d_hidden + j, left) + load_part(job->y + place + j, left);
        vf direct = {0};
        if (job->cell == CELL_LSTM) {
            const vf admit = GATE(0), forget = GATE(1), fresh = GATE(2), emit = GATE(3);
            const vf earlier = load_part(job->kept + place + j, left);
            const vf shown = vtanh(forget * earlier + admit * fresh);
            const vf pull = load_part(d_memory + j, left) + d * emit * (1 - shown * shown);
            SET(d_gates, 0, pull * fresh * admit * (1 - admit));
            SET(d_gates, 1, pull * earlier * forget * (1 - forget));
            SET(d_gates, 2, pull * admit * (1 - fresh * fresh));
            SET(d_gates, 3, d * shown * emit * (1 - emit));
            SET(d_memory, 0, pull * forget);
        } else if (job->cell == CELL_GRU) {
            const vf reset = GATE(0), update = GATE(1), fresh = GATE(2);
            direct = d * update;
            const vf d_fresh = (d - direct) * (1 - fresh * fresh);
            const vf d_reset =
                d_fresh * load_part(job->kept + place + j, left) * reset * (1 - reset);
            const vf d_update =
                d * (load_part(job->before + place + j, left) - fresh) * update * (1 - update);
            SET(d_gates, 0, d_reset), SET(d_gates, 1, d_update), SET(d_gates, 2, d_fresh);
            SET(d_fed, 0, d_reset), SET(d_fed, 1, d_update), SET(d_fed, 2, d_fresh * reset);
        } else
            SET(d_gates, 0,
                d * (job->cell == CELL_TANH ? 1 - GATE(0) * GATE(0) : truth(GATE(0) > 0)));
        SET(d_hidden, 0, direct);
    });
#undef SET
#undef GATE
}

static void sequences_backward_task(const void *given, idx item, int worker) {
    const recurrent_job *job = given;
    const idx top = item * job->rows_each, rows = MIN(job->rows_each, job->batch - top);
    const idx all = job->gates * job->width;
    for (idx step = job->steps; step--;) {
        const idx t = time_of(job, step);
        for (idx row = top; row < top + rows; row++) step_back(job, row, t);
        product p =
            plain_product(job->d_fed + (top * job->steps + t) * all, job->steps * all,
                          job->hidden[0] + top * job->width, job->width, rows, job->width, all);
        p.accumulates = 1;
        multiply_panels(&p, &job->weights, 0, 0);
    }
}

/* The gradients of the recurrence. The operands are the gradients of the gates, of the first output
 * and of the first memory (results); the gates, `before`, `kept`, the weight and the lengths; and
 * the gradients of the last output, of the last memory and of y. A GRU has one more result at the
 * end: the gradient of the product with the weight. */
static void recur_backward(call *c) {
    recurrent_job job = plan_recurrence(c);
    const array *weight = c->arrays[6];
    const idx state = job.batch * job.width, count = state * job.steps;
    job.d_driven = result_of(c, 0, F32, count * job.gates);
    job.d_fed = job.cell == CELL_GRU ? result_of(c, 11, F32, count * job.gates) : job.d_driven;
    job.hidden[0] = result_of(c, 1, F32, state);
    job.memory = result_of(c, 2, F32, state);
    job.y = values_of(c, 10, F32, count);
    REQUIRE(job.d_driven && job.d_fed && job.hidden[0] && job.y && job.before
            && (job.kept || job.gates == 1) && (job.memory || job.cell != CELL_LSTM));
    first_state(c, 8, state, job.hidden[0]);
    if (job.memory) first_state(c, 9, state, job.memory);
    const matrix b = floats_as_matrix(FLOATS(weight), weight->shape[0], job.width,
                                      weight->stride[0], weight->stride[1]);
    job.weights = pack_together(c, &b, temporary(c, packed_count(b.depth, b.columns), 4));
    const int threads =
        (int)MIN(threads_for(c, (double)count * job.gates * (job.width + 64)), job.batch);
    job.rows_each = MIN(CEIL(job.batch, threads), 96);
    share(threads, CEIL(job.batch, job.rows_each), sequences_backward_task, &job);
}
