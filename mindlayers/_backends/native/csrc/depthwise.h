/* Convolution in which each channel, or each group of a few channels, has a filter of its own. */

typedef struct {
    const convolution *v;
    const float *zeros, **taps;
    float *weights; /* (taps, inputs of a group, channels) */
    idx rows, rows_each;
} depthwise_job;

/* Compute one row of outputs, one output at a time. This works for any window. */
static void filter_row(const depthwise_job *job, idx n, idx *at, float *y, const float **taps) {
    const convolution *v = job->v;
    const idx channels = v->y.shape[1], count = v->w.taps, ins = v->weight.shape[1];
    const vi group = lanes() & (int32_t)-ins;
    for (idx column = 0; column < v->y.shape[4]; column++, y += v->y.stride[4]) {
        move_taps(&v->w, &v->x, n, at, column, job->zeros, taps);
        idx first = 0;
        for (; first + 4 * VL <= channels; first += 4 * VL) {
            vf sums[4] = {{0}};
            const float *weights = job->weights + first;
            for (idx t = 0; t < count; t++) {
                vf x[4];
                UNROLL for (int i = 0; i < 4; i++) x[i] = load(taps[t] + first + i * VL);
                for (int32_t in = 0; in < ins; in++, weights += channels)
                    UNROLL for (int i = 0; i < 4; i++)
                        sums[i] +=
                            (ins == 1 ? x[i] : permute(x[i], group + in)) * load(weights + i * VL);
            }
            UNROLL for (int i = 0; i < 4; i++) store(y + first + i * VL, sums[i]);
        }
        EACH_VECTOR(channels - first, {
            vf sum = {0};
            for (idx t = 0; t < count; t++)
                for (int32_t in = 0; in < ins; in++)
                    sum += permute(load_part(taps[t] + first + j, left), group + in)
                           * load_part(job->weights + (t * ins + in) * channels + first + j, left);
            store_part(y + first + j, sum, left);
        });
        finish_row(&v->then, y, v->then.addend ? pixel_offset(&v->addend, n, at) : 0, 0, channels);
    }
}

/* A 3 x 3 window along one row, for one vector of channels. The weights stay in registers, and
 * each input is loaded once, to feed up to three running sums. */
INLINE void slide_filter(const int stride, const convolution *v, const float *const *rows,
                         const idx *steps, const float *weights, float *y, idx j, idx left) {
    const idx width = v->x.shape[4], outputs = v->y.shape[4], y_step = v->y.stride[4];
    const vf bias = v->then.bias ? load_part(v->then.bias + j, left) : splat(0);
    const vf low = splat(v->then.low), high = splat(v->then.high);
    const float *top = rows[0] + j, *middle = rows[1] + j, *bottom = rows[2] + j;
    const idx top_step = steps[0], middle_step = steps[1], bottom_step = steps[2];
    vf f[9], a, b, d;
    UNROLL for (int i = 0; i < 9; i++) f[i] = load_part(weights + i * v->y.shape[1] + j, left);
    idx i = -v->w.before[2];
#define NEXT_COLUMN \
    do { \
        if ((uint64_t)i < (uint64_t)width) { \
            a = load_part(top + i * top_step, left); \
            b = load_part(middle + i * middle_step, left); \
            d = load_part(bottom + i * bottom_step, left); \
        } else a = b = d = splat(0); \
        i++; \
    } while (0)
#define ADD(sum, s) ((sum) + a * f[s] + b * f[3 + (s)] + d * f[6 + (s)])
#define BEGIN (a * f[0] + b * f[3] + d * f[6])
    NEXT_COLUMN;
    vf now = BEGIN, next = now;
    if (stride == 1) {
        NEXT_COLUMN;
        now = ADD(now, 1), next = BEGIN;
    }
    y += j;
    for (idx o = 0; o < outputs; o++, y += y_step) {
        if (stride == 2) {
            NEXT_COLUMN;
            now = ADD(now, 1);
        }
        NEXT_COLUMN;
        store_part(y, vmin(high, vmax(low, ADD(now, 2) + bias)), left);
        if (stride == 1) now = ADD(next, 1), next = BEGIN;
        else now = BEGIN;
    }
#undef BEGIN
#undef ADD
#undef NEXT_COLUMN
}

static void filter_row_by_nine(const depthwise_job *job, idx n, const idx *at, float *y) {
    convolution v = *job->v;
    const idx channels = v.y.shape[1];
    const float *rows[3];
    idx steps[3];
    for (idx r = 0, row = at[1] * v.w.stride[1] - v.w.before[1]; r < 3;
         r++, row += v.w.dilation[1]) {
        const int is_inside = (uint64_t)row < (uint64_t)v.x.shape[3];
        rows[r] = is_inside ? FLOATS(&v.x) + pixel_offset(&v.x, n, (idx[]){0, row, 0}) : job->zeros;
        steps[r] = is_inside ? v.x.stride[4] : 0;
    }
    const int is_plain = !v.then.addend && !v.then.formula;
    if (!is_plain) v.then = (epilogue){.low = -INFINITY, .high = INFINITY};
    if (v.w.stride[2] == 1)
        EACH_VECTOR(channels, {
            slide_filter(1, &v, rows, steps, job->weights, y, j, left);
        });
    else EACH_VECTOR(channels, slide_filter(2, &v, rows, steps, job->weights, y, j, left));
    for (idx column = 0; !is_plain && column < v.y.shape[4]; column++)
        finish_row(&job->v->then, y + column * v.y.stride[4],
                   pixel_offset(&v.addend, n, (idx[]){0, at[1], column}), 0, channels);
}

static void depthwise_task(const void *given, idx item, int worker) {
    const depthwise_job *job = given;
    const convolution *v = job->v;
    const window *w = &v->w;
    const int has_nine = w->kernel[0] == 1 && !w->before[0] && v->y.shape[2] == 1
                         && w->kernel[1] == 3 && w->kernel[2] == 3 && w->stride[2] <= 2
                         && w->dilation[2] == 1 && v->weight.shape[1] == 1;
    for (idx row = item * job->rows_each; row < MIN((item + 1) * job->rows_each, job->rows);
         row++) {
        idx at[3];
        const idx n = row_place(&v->y, row, at);
        float *y = FLOATS(&v->y) + pixel_offset(&v->y, n, at);
        if (has_nine) filter_row_by_nine(job, n, at, y);
        else filter_row(job, n, at, y, job->taps + worker * ROUND_UP(w->taps, 16));
    }
}

static depthwise_job plan_depthwise(call *c, const convolution *v, int threads) {
    const idx *shape = v->y.shape;
    return (depthwise_job){v,
                           zeros(c, shape[1]),
                           temporary(c, ROUND_UP(v->w.taps, 16), 8 * threads),
                           0,
                           shape[0] * shape[2] * shape[3],
                           CEIL(4096, shape[1] * shape[4])};
}

static void convolve_depthwise(call *c, const convolution *v) {
    const int threads = threads_for(c, (double)count_of(&v->y)
                                           * (2 * v->w.taps * v->weight.shape[1] + MOVING_COST));
    depthwise_job job = plan_depthwise(c, v, threads);
    if (!(job.weights = find_prepared(c, v->store, &v->weight, FORM_DEPTHWISE))) {
        array taps_first = v->weight;
        set_dense_strides(&taps_first, TAPS_FIRST);
        job.weights = v->store ? room_for_prepared(c, count_of(&v->weight), 4)
                               : temporary(c, count_of(&v->weight), 4);
        taps_first.data = (char *)job.weights;
        copy_array(c, &taps_first, &v->weight);
        if (v->store) keep_prepared(c, v->store, &v->weight, FORM_DEPTHWISE, job.weights);
    }
    share(threads, CEIL(job.rows, job.rows_each), depthwise_task, &job);
}

/* Here `y` is the result's gradient. Each item sums its own rows. */
static void depthwise_gradient_task(const void *given, idx item, int worker) {
    const depthwise_job *job = given;
    const convolution *v = job->v;
    const idx channels = v->y.shape[1], count = v->w.taps;
    const float **taps = job->taps + worker * ROUND_UP(count, 16);
    float *sums = job->weights + item * count * channels;
    fill_floats(sums, 0, count * channels);
    for (idx row = item * job->rows_each; row < MIN((item + 1) * job->rows_each, job->rows);
         row++) {
        idx at[3];
        const idx n = row_place(&v->y, row, at);
        const float *g = FLOATS(&v->y) + pixel_offset(&v->y, n, at);
        for (idx column = 0; column < v->y.shape[4]; column++, g += v->y.stride[4]) {
            move_taps(&v->w, &v->x, n, at, column, job->zeros, taps);
            for (idx t = 0; t < count; t++) {
                float *sum = sums + t * channels;
                const float *x = taps[t];
                EACH_VECTOR(channels, {
                    store_part(sum + j,
                               load_part(sum + j, left)
                                   + load_part(x + j, left) * load_part(g + j, left),
                               left);
                });
            }
        }
    }
}

static void depthwise_weight_gradient(call *c, const convolution *v, float *taps) {
    const int threads = threads_for(c, (double)count_of(&v->y) * 4 * v->w.taps);
    depthwise_job job = plan_depthwise(c, v, threads);
    job.rows_each = MAX(CEIL(256, v->y.shape[4]), CEIL(job.rows, 256));
    const idx items = CEIL(job.rows, job.rows_each), count = count_of(&v->weight);
    job.weights = temporary(c, count, 4 * items);
    share(threads, items, depthwise_gradient_task, &job);
    EACH_VECTOR(count, {
        vf sum = {0};
        for (idx i = 0; i < items; i++) sum += load_part(job.weights + i * count + j, left);
        store_part(taps + j, sum, left);
    });
}
