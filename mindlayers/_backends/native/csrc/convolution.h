/* Convolution and its gradients, in one to three dimensions, with any groups. */

typedef struct {
    product p;
    matrix b;
    const float *weights;
    idx ins, outs, weights_each, rows_each, down;
    float *room;
} group_job;

static product product_of_group(const group_job *job, idx group) {
    product p = job->p;
    p.a += group * job->ins, p.y += group * job->outs;
    if (p.then.bias) p.then.bias += group * job->outs;
    if (p.then.addend) p.then.addend += group * job->outs;
    return p;
}

/* Neighbouring items read the same pixels, for one group after another. */
static void group_task(const void *given, idx item, int worker) {
    const group_job *job = given;
    const idx groups = job->down, group = item % groups, top = item / groups * job->rows_each;
    const product p = product_of_group(job, group);
    const panels weights = packed_at(job->weights + group * job->weights_each, p.depth, p.columns);
    multiply_block(&p, &weights, 0, 0, top, MIN(top + job->rows_each, p.rows), 0, p.columns);
}

static const float *packed_filters(call *c, const convolution *v, idx depth, idx outs) {
    float *values = find_prepared(c, v->store, &v->weight, FORM_TAPS + 16 * v->groups);
    if (values) return values;
    const idx each = times(c, depth, ROUND_UP(outs, panel_width(outs)));
    const idx count = times(c, each, v->groups);
    const array weight = v->w.taps == 1 ? v->weight : dense(c, &v->weight, TAPS_FIRST);
    const idx depth_step = v->w.taps == 1 ? weight.stride[1] : weight.shape[0];
    values = v->store ? room_for_prepared(c, count, 4) : temporary(c, count, 4);
    for (idx group = 0; group < v->groups; group++) {
        const matrix b = floats_as_matrix(FLOATS(&weight) + group * outs * weight.stride[0], depth,
                                          outs, depth_step, weight.stride[0]);
        pack_together(c, &b, values + group * each);
    }
    if (v->store) keep_prepared(c, v->store, &v->weight, FORM_TAPS + 16 * v->groups, values);
    return values;
}

/* Each output pixel is a row of the product, and each tap is a segment of that row. */
static void convolve_directly(call *c, const convolution *v) {
    const array x = padded_source(c, &v->x, &v->w, &v->y), *y = &v->y;
    group_job job = {.ins = v->weight.shape[1], .outs = y->shape[1] / v->groups, .down = v->groups};
    product *p = &job.p;
    *p = (product){.a = FLOATS(&x),
                   .y = FLOATS(y),
                   .rows = y->shape[0] * pixels_of(y),
                   .columns = job.outs,
                   .depth = v->w.taps * job.ins,
                   .step = 1,
                   .run = job.ins,
                   .then = v->then};
    p->axes[0] = (row_axis){y->shape[0], x.stride[0], y->stride[0], v->addend.stride[0]};
    for (int i = 0; i < 3; i++)
        p->axes[1 + i] = (row_axis){y->shape[2 + i], x.stride[2 + i] * v->w.stride[i],
                                    y->stride[2 + i], v->addend.stride[2 + i]};
    window segments = v->w;
    if (x.stride[4] * v->w.dilation[2] == job.ins) /* A row of taps is then one run. */
        p->run *= segments.kernel[2], segments.taps /= segments.kernel[2], segments.kernel[2] = 1;
    p->segments = tap_offsets(c, &segments, &x);
    if (v->groups == 1 && has_few_columns(p)) {
        const matrix b = floats_as_matrix((const float *)dense(c, &v->weight, CHANNELS_LAST).data,
                                          p->depth, job.outs, 1, p->depth);
        multiply(c, p, 0, &b);
        return;
    }
    job.weights = packed_filters(c, v, p->depth, job.outs);
    job.weights_each = packed_count(p->depth, job.outs);
    p->has_cold_panels = v->store && job.weights_each > BLOCK_FLOATS / 4;
    if (v->groups == 1) {
        const panels weights = packed_at(job.weights, p->depth, job.outs);
        multiply(c, p, &weights, 0);
        return;
    }
    job.rows_each = 96;
    const int threads =
        threads_for(c, (double)p->rows * p->depth * ROUND_UP(job.outs, VL) * v->groups);
    share(threads, CEIL(p->rows, job.rows_each) * v->groups, group_task, &job);
}

/* Whether whole groups fit side by side in one vector, each with as many outputs as inputs. */
INLINE int has_narrow_groups(const convolution *v) {
    return v->groups >= 4 && v->x.shape[1] == v->y.shape[1] && v->weight.shape[1] < VL
           && VL % v->weight.shape[1] == 0;
}

INLINE int is_depthwise(const convolution *v) {
    return has_narrow_groups(v) && v->weight.shape[1] == 1;
}

/* Convolve by the quickest method. `y` and the addend must have their channels innermost. */
static void run_convolution(call *c, const convolution *given) {
    const block *kept = c->temporaries;
    convolution v = *given;
    const int size = winograd_size(&v);
    if (size || has_narrow_groups(&v)) v.x = with_channels_last(c, &v.x);
    if (has_narrow_groups(&v)) convolve_depthwise(c, &v);
    else if (!size || !convolve_by_winograd(c, &v, size)) convolve_directly(c, &v);
    release_temporaries(c, kept);
}

/* Read the window, and check that the shapes agree. `narrow` is the input of the forward
 * convolution, and `wide` is its output. */
static void check_convolution(call *c, convolution *v, const array *narrow, const array *wide) {
    const idx *weight = v->weight.shape;
    v->w = read_window(c), v->groups = integer(c, WINDOW_INTEGERS, 1, weight[0]);
    REQUIRE(narrow->shape[0] == wide->shape[0] && weight[0] % v->groups == 0
            && wide->shape[1] == weight[0]);
    REQUIRE(narrow->shape[1] == weight[1] * v->groups
            && !memcmp(weight + 2, v->w.kernel, sizeof v->w.kernel));
}

/* Read a convolution's operands: y, x, the weight, a bias, an addend, and the weight's store. */
static array begin_convolution(call *c, convolution *v, formula *f) {
    const array y = image_operand(c, 0), *addend = optional(c, 4, F32, ANY);
    *v = (convolution){.x = image_operand(c, 1),
                       .y = room_with_channels_last(c, &y),
                       .weight = image_operand(c, 2),
                       .store = optional(c, 5, I64, 1)};
    v->then = read_epilogue(c, f, values_of(c, 3, F32, y.shape[1]), WINDOW_INTEGERS + 1);
    if (addend) {
        v->addend = spread_over(c, addend, c->arrays[0]), v->addend = as_image(c, &v->addend);
        v->addend = with_channels_last(c, &v->addend), v->then.addend = FLOATS(&v->addend);
    }
    return y;
}

static void convolve(call *c) {
    convolution v;
    formula f;
    const array y = begin_convolution(c, &v, &f);
    check_convolution(c, &v, &v.x, &y);
    run_convolution(c, &v);
    deliver(c, &y, &v.y);
}

/* The weight with its inputs and outputs exchanged within each group. */
static array exchanged_weight(call *c, const convolution *v) {
    const array *w = &v->weight;
    if (v->groups == 1) return with_axes_swapped(w, 0, 1);
    const idx outs = w->shape[0] / v->groups, ins = w->shape[1];
    if (outs == 1 && ins == 1) return *w;
    array from = {
        w->data, F32, 6, {v->groups, ins, outs}, {outs * w->stride[0], w->stride[1], w->stride[0]}};
    for (int i = 2; i < 5; i++) from.shape[i + 1] = w->shape[i], from.stride[i + 1] = w->stride[i];
    array to = from, exchanged = *w;
    to.data = exchanged.data = temporary(c, count_of(w), 4);
    set_dense_strides(&to, 0), copy_array(c, &to, &from);
    exchanged.shape[0] = v->groups * ins, exchanged.shape[1] = outs;
    set_dense_strides(&exchanged, 0);
    return exchanged;
}

/* Along one axis, narrow a transposed convolution to the outputs whose position modulo the stride
 * is `phase`. Those outputs are an ordinary convolution by some of the taps, in reverse. It returns
 * 0 if no tap reaches them. */
static int narrow_to_phase(convolution *part, const window *w, int axis, idx phase) {
    const idx stride = w->stride[axis], dilation = w->dilation[axis];
    const idx reach = phase + w->before[axis];
    const idx outputs = CEIL(part->y.shape[2 + axis] - phase, stride);
    part->y = narrowed(&part->y, 2 + axis, phase, outputs, stride);
    if (part->then.addend) part->addend = narrowed(&part->addend, 2 + axis, phase, outputs, stride);
    idx last = w->kernel[axis] - 1, gap = 1;
    while (last >= 0 && (reach - last * dilation) % stride) last--;
    if (last < 0) return 0;
    while (gap <= last && gap * dilation % stride) gap++;
    const idx taps = last / gap + 1;
    part->weight = narrowed(&part->weight, 2 + axis, last, taps, -gap);
    part->w.kernel[axis] = taps;
    part->w.stride[axis] = 1;
    part->w.dilation[axis] = taps > 1 ? gap * dilation / stride : 1;
    part->w.before[axis] = (last * dilation - reach) / stride, part->w.taps *= taps;
    return 1;
}

static void finish_empty_phase(const convolution *v) {
    for (idx row = 0; row < v->y.shape[0] * v->y.shape[2] * v->y.shape[3]; row++) {
        idx at[3];
        for (const idx n = row_place(&v->y, row, at); at[2] < v->y.shape[4]; at[2]++) {
            float *y = FLOATS(&v->y) + pixel_offset(&v->y, n, at);
            fill_floats(y, 0, v->y.shape[1]);
            finish_row(&v->then, y, pixel_offset(&v->addend, n, at), 0, v->y.shape[1]);
        }
    }
}

/* The transposed convolution. Its operands are those of `convolve`, with the gradient as x. */
static void convolve_input_gradient(call *c) {
    convolution v;
    formula f;
    const array y = begin_convolution(c, &v, &f);
    check_convolution(c, &v, &y, &v.x);
    const char *given = v.weight.data;
    v.x = with_channels_last(c, &v.x), v.weight = exchanged_weight(c, &v);
    if (v.weight.data != given) v.store = 0;
    idx phase[3];
#define EACH_PHASE(i) for (phase[i] = 0; phase[i] < MIN(v.w.stride[i], y.shape[2 + i]); phase[i]++)
    EACH_PHASE(0)
        EACH_PHASE(1)
            EACH_PHASE(2) {
                convolution part = v;
                int has_taps = 1;
                part.w.taps = 1;
                for (int i = 0; i < 3; i++) has_taps &= narrow_to_phase(&part, &v.w, i, phase[i]);
                if (part.then.addend) part.then.addend = FLOATS(&part.addend);
                has_taps ? run_convolution(c, &part) : finish_empty_phase(&part);
            }
#undef EACH_PHASE
    deliver(c, &y, &v.y);
}

static void group_gradient_task(const void *given, idx group, int worker) {
    const group_job *job = given;
    const product p = product_of_group(job, group);
    matrix b = job->b;
    b.data += 4 * group * job->outs;
    multiply_alone(&p, &b, job->room + worker * job->weights_each);
}

/* A small gradient has too few rows to share out, so each item sums some of the image's rows. */
static void partial_gradient_task(const void *given, idx item, int worker) {
    const group_job *job = given;
    const idx segments = job->p.depth / job->p.run, first = segments * item / job->down;
    product p = job->p;
    matrix b = job->b;
    p.segments += first;
    p.y += item * p.rows * p.columns;
    b.data += 4 * first * p.run * b.depth_step;
    b.depth = p.depth = (segments * (item + 1) / job->down - first) * p.run;
    multiply_alone(&p, &b, job->room + worker * job->weights_each);
}

/* Each tap and input channel is a row of the product, and the pixels are its depth. */
static void weight_gradient_directly(call *c, const convolution *v, float *taps) {
    const array x = padded_source(c, &v->x, &v->w, &v->y), g = dense(c, &v->y, CHANNELS_LAST);
    const idx all_outs = g.shape[1], segment_count = g.shape[0] * g.shape[2] * g.shape[3];
    group_job job = {.ins = v->weight.shape[1], .outs = all_outs / v->groups};
    product *p = &job.p;
    *p = (product){.a = FLOATS(&x),
                   .y = taps,
                   .rows = v->w.taps * job.ins,
                   .columns = job.outs,
                   .depth = segment_count * g.shape[4],
                   .step = x.stride[4] * v->w.stride[2],
                   .run = g.shape[4]};
    p->axes[3] = (row_axis){job.ins, 1, all_outs, 0};
    for (int i = 2; i >= 0; i--)
        p->axes[i] = (row_axis){v->w.kernel[i], x.stride[2 + i] * v->w.dilation[i],
                                p->axes[i + 1].size * p->axes[i + 1].y, 0};
    idx *segments = temporary(c, segment_count, sizeof *segments), at[3];
    for (idx row = 0; row < segment_count; row++) {
        const idx n = row_place(&g, row, at);
        segments[row] =
            pixel_offset(&x, n, (idx[]){at[0] * v->w.stride[0], at[1] * v->w.stride[1], 0});
    }
    p->segments = segments;
    job.b = floats_as_matrix(FLOATS(&g), p->depth, job.outs, all_outs, 1);
    const idx count = p->rows * p->columns;
    job.down = v->groups > 1       ? v->groups
               : count <= 64 << 10 ? MIN(MIN(p->depth / 1024, segment_count), 16)
                                   : 1;
    if (job.down <= 1) {
        multiply(c, p, 0, &job.b);
        return;
    }
    const int threads =
        threads_for(c, (double)p->depth * p->rows * ROUND_UP(job.outs, VL) * v->groups);
    job.weights_each = MAX(BLOCK_FLOATS, (MOST_DEPTH + VL) * MOST_VECTORS * VL);
    job.room = temporary(c, job.weights_each, 4 * threads);
    if (v->groups > 1) {
        share(threads, v->groups, group_gradient_task, &job);
        return;
    }
    p->y = temporary(c, count, 4 * job.down);
    share(threads, job.down, partial_gradient_task, &job);
    EACH_VECTOR(count, {
        vf sum = {0};
        for (idx i = 0; i < job.down; i++) sum += load_part(p->y + i * count + j, left);
        store_part(taps + j, sum, left);
    });
}

/* The gradient of a convolution's weight. The operands are that gradient (the result), the gradient
 * of y, and x. */
static void convolve_weight_gradient(call *c) {
    convolution v = {
        .weight = image_operand(c, 0), .y = image_operand(c, 1), .x = image_operand(c, 2)};
    check_convolution(c, &v, &v.x, &v.y);
    const array taps = room_like(c, &v.weight, TAPS_FIRST);
    const int uses_winograd = winograd_size(&v) == 4;
    v.y = with_channels_last(c, &v.y);
    if (uses_winograd || is_depthwise(&v)) v.x = with_channels_last(c, &v.x);
    if (is_depthwise(&v)) depthwise_weight_gradient(c, &v, FLOATS(&taps));
    else if (!uses_winograd || !weight_gradient_by_winograd(c, &v, FLOATS(&taps)))
        weight_gradient_directly(c, &v, FLOATS(&taps));
    deliver(c, &v.weight, &taps);
}
