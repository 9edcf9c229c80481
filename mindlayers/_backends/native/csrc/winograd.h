/* 3 x 3 convolution by Winograd's method, which needs a quarter of the multiplications.
 *
 * Tiles of 4 x 4 outputs use the points 0, +-P, +-Q and infinity, which lose fewer digits than the
 * usual 1 and 2. Tiles of 2 x 2 use 0, +-1 and infinity.
 */

#define P 0.625f
#define Q 1.5f

INLINE void transform_inputs(const int size, const vf *d, vf *r) {
    if (size == 2) {
        r[0] = d[2] - d[0], r[1] = d[2] + d[1], r[2] = d[2] - d[1], r[3] = d[3] - d[1];
        return;
    }
    const vf a = d[4] - Q * Q * d[2], b = d[3] - Q * Q * d[1], c = d[4] - P * P * d[2];
    const vf e = d[3] - P * P * d[1];
    r[0] = a - P * P * (d[2] - Q * Q * d[0]);
    r[1] = a + P * b, r[2] = a - P * b, r[3] = c + Q * e, r[4] = c - Q * e;
    r[5] = (d[5] - Q * Q * d[3]) - P * P * b;
}

#define AT_ZERO (float)(1. / (P * P * Q * Q))
#define AT_P (float)(1. / (2. * P * P * (P * P - Q * Q)))
#define AT_Q (float)(1. / (2. * Q * Q * (Q * Q - P * P)))

INLINE void transform_weights(const int size, const vf *g, vf *u) {
    if (size == 2) {
        u[0] = -g[0];
        u[1] = 0.5f * (g[0] + g[2] + g[1]);
        u[2] = 0.5f * (g[0] + g[2] - g[1]);
        u[3] = g[2];
        return;
    }
    const vf a = g[0] + P * P * g[2], b = g[0] + Q * Q * g[2];
    u[0] = AT_ZERO * g[0], u[1] = AT_P * (a + P * g[1]), u[2] = AT_P * (a - P * g[1]);
    u[3] = AT_Q * (b + Q * g[1]), u[4] = AT_Q * (b - Q * g[1]), u[5] = g[2];
}

INLINE void transform_products(const int size, const vf *m, vf *y) {
    const vf a = m[1] + m[2], b = m[1] - m[2];
    if (size == 2) {
        y[0] = m[0] + a, y[1] = b + m[3];
        return;
    }
    const vf c = m[3] + m[4], e = m[3] - m[4];
    y[0] = m[0] + a + c, y[1] = P * b + Q * e;
    y[2] = P * P * a + Q * Q * c, y[3] = m[5] + P * P * P * b + Q * Q * Q * e;
}

/* The transposes of transform_products and transform_weights, for tiles of 4 x 4. They give the
 * gradient of the weights. */
INLINE void spread_gradients(const vf *y, vf *m) {
    const vf a = y[0] + P * P * y[2], b = P * y[1] + P * P * P * y[3];
    const vf c = y[0] + Q * Q * y[2], e = Q * y[1] + Q * Q * Q * y[3];
    m[0] = y[0], m[1] = a + b, m[2] = a - b, m[3] = c + e, m[4] = c - e, m[5] = y[3];
}

INLINE void collect_weights(const vf *u, vf *g) {
    const vf a = AT_P * (u[1] + u[2]), b = AT_Q * (u[3] + u[4]);
    g[0] = AT_ZERO * u[0] + a + b, g[1] = AT_P * P * (u[1] - u[2]) + AT_Q * Q * (u[3] - u[4]);
    g[2] = P * P * a + Q * Q * b + u[5];
}

#undef AT_Q
#undef AT_P
#undef AT_ZERO
#undef Q
#undef P

/* Each of the (size + 2)^2 products has a plane of inputs and a plane of results, with a row for
 * each tile of a block. Rows are padded to whole vectors. */
typedef struct {
    const convolution *v;
    int size;
    idx ins, outs, in_row, out_row, across, per_image, tiles, block, plane, room_each;
    const float *zeros, *taps;
    float *weights, *room;
    idx first, count; /* the block, where all threads work on the same one */
    _Atomic int *is_spoilt;
} winograd_job;

INLINE idx tile_corner(const winograd_job *job, idx tile, idx *at) {
    const idx within = tile % job->per_image;
    at[0] = 0, at[1] = within / job->across * job->size, at[2] = within % job->across * job->size;
    return tile / job->per_image;
}

INLINE void find_patch(const int span, const winograd_job *job, const array *x, idx n, idx top,
                       idx left, const float *(*patch)[6]) {
    UNROLL for (int i = 0; i < span; i++)
        UNROLL for (int j = 0; j < span; j++) {
            const int is_inside = (uint64_t)(top + i) < (uint64_t)x->shape[3]
                                  && (uint64_t)(left + j) < (uint64_t)x->shape[4];
            patch[i][j] = is_inside ? FLOATS(x) + pixel_offset(x, n, (idx[]){0, top + i, left + j})
                                    : job->zeros;
        }
}

INLINE void tile_inputs_of(const int size, const winograd_job *job, idx tile, float *to) {
    const int span = size + 2;
    const idx plane = job->plane;
    const float *patch[6][6];
    idx at[3];
    const idx n = tile_corner(job, tile, at);
    find_patch(span, job, &job->v->x, n, at[1] - job->v->w.before[1], at[2] - job->v->w.before[2],
               patch);
    EACH_VECTOR(job->ins, {
        vf half[6][6], d[6], e[6];
        UNROLL for (int r = 0; r < span; r++) {
            UNROLL for (int s = 0; s < span; s++) d[s] = load_part(patch[r][s] + j, left);
            transform_inputs(size, d, e);
            UNROLL for (int s = 0; s < span; s++) half[s][r] = e[s];
        }
        float *target = to + j;
        for (int s = 0; s < span; s++) {
            transform_inputs(size, half[s], e);
            UNROLL for (int r = 0; r < span; r++, target += plane) store(target, e[r]);
        }
    });
}

static void tile_inputs(const winograd_job *job, idx tile, float *to) {
    job->size == 4 ? tile_inputs_of(4, job, tile, to) : tile_inputs_of(2, job, tile, to);
}

INLINE void tile_outputs_of(const int size, const winograd_job *job, idx tile, const float *from) {
    const int span = size + 2;
    const convolution *v = job->v;
    const epilogue then = v->then;
    idx at[3];
    const idx n = tile_corner(job, tile, at), plane = job->plane;
    const idx rows = MIN(size, v->y.shape[3] - at[1]), columns = MIN(size, v->y.shape[4] - at[2]);
    const idx y_row = v->y.stride[3], y_column = v->y.stride[4], addend_row = v->addend.stride[3];
    const idx addend_column = v->addend.stride[4];
    float *y = FLOATS(&v->y) + pixel_offset(&v->y, n, at);
    const float *addend = then.addend ? then.addend + pixel_offset(&v->addend, n, at) : 0;
    vi spoilt = {0};
    EACH_VECTOR(job->outs, {
        vf half[4][6], m[6], e[4];
        const vf bias = then.bias ? load_part(then.bias + j, left) : splat(0);
        const float *source = from + j;
        for (int s = 0; s < span; s++) {
            UNROLL for (int r = 0; r < span; r++, source += plane) m[r] = load_part(source, left);
            transform_products(size, m, e);
            UNROLL for (int r = 0; r < size; r++) half[r][s] = e[r];
        }
        for (int r = 0; r < rows; r++) {
            transform_products(size, half[r], e);
            UNROLL for (int s = 0; s < size; s++)
                if (s < columns) {
                    vf sum = e[s] + bias;
                    spoilt |= (vi)(e[s] - e[s]);
                    if (addend)
                        sum += load_part(addend + r * addend_row + s * addend_column + j, left);
                    store_part(y + r * y_row + s * y_column + j,
                               vmin(splat(then.high), vmax(splat(then.low), sum)), left);
                }
        }
    });
    if (sum_lanes((vf)spoilt) != 0) *job->is_spoilt = 1;
    if (!then.formula) return;
    float *pixels[16];
    for (idx i = 0; i < rows * columns; i++)
        pixels[i] = y + i / columns * y_row + i % columns * y_column;
    transform_rows(then.formula, pixels, rows * columns, 0, job->outs);
}

static void tile_outputs(const winograd_job *job, idx tile, const float *from) {
    job->size == 4 ? tile_outputs_of(4, job, tile, from) : tile_outputs_of(2, job, tile, from);
}

INLINE void weights_of(const int size, const winograd_job *job, idx in) {
    const int span = size + 2;
    const idx ins = job->ins, outs = job->outs, width = panel_width(outs);
    const idx plane = packed_count(ins, outs) + VL;
    EACH_VECTOR(outs, {
        vf half[6][3], g[3], u[6];
        UNROLL for (int r = 0; r < 3; r++) {
            UNROLL for (int s = 0; s < 3; s++)
                g[s] = load_part(job->taps + ((r * 3 + s) * ins + in) * outs + j, left);
            transform_weights(size, g, u);
            UNROLL for (int s = 0; s < span; s++) half[s][r] = u[s];
        }
        float *target = job->weights + j / width * width * ins + in * width + j % width;
        for (int s = 0; s < span; s++) {
            transform_weights(size, half[s], u);
            UNROLL for (int r = 0; r < span; r++, target += plane) store(target, u[r]);
        }
    });
}

static void weights_task(const void *given, idx item, int worker) {
    const winograd_job *job = given;
    job->size == 4 ? weights_of(4, job, item) : weights_of(2, job, item);
}

static void multiply_plane(const winograd_job *job, idx which, const float *inputs, float *results,
                           idx count) {
    product p =
        plain_product(inputs, job->in_row, results, job->out_row, count, job->outs, job->ins);
    const panels weights = packed_at(
        job->weights + which * (packed_count(job->ins, job->outs) + VL), job->ins, job->outs);
    p.has_cold_panels = 1;
    multiply_panels(&p, &weights, 0, 0);
}

/* Each product overwrites the inputs of the one before, so that the two share their memory. */
static void block_task(const void *given, idx item, int worker) {
    const winograd_job *job = given;
    const idx first = item * job->block, count = MIN(job->block, job->tiles - first);
    const idx plane = job->plane;
    float *results = job->room + worker * job->room_each, *inputs = results + plane;
    for (idx t = 0; t < count; t++) tile_inputs(job, first + t, inputs + t * job->in_row);
    for (idx i = 0; i < (job->size + 2) * (job->size + 2); i++)
        multiply_plane(job, i, inputs + i * plane, results + i * plane, count);
    for (idx t = 0; t < count; t++) tile_outputs(job, first + t, results + t * job->out_row);
}

static void shared_inputs_task(const void *given, idx item, int worker) {
    const winograd_job *job = given;
    tile_inputs(job, job->first + item, job->room + item * job->in_row);
}

static void shared_plane_task(const void *given, idx item, int worker) {
    const winograd_job *job = given;
    float *inputs = job->room + item * job->plane;
    multiply_plane(job, item, inputs, inputs + job->room_each, job->count);
}

static void shared_outputs_task(const void *given, idx item, int worker) {
    const winograd_job *job = given;
    tile_outputs(job, job->first + item, job->room + job->room_each + item * job->out_row);
}

/* Choose the size of tile that is quickest, or 0 for a direct convolution. With few tiles, most
 * time goes on the weights: they grow with the tile, and are transformed at every call unless they
 * are constant. */
static int winograd_size(const convolution *v) {
    const window *w = &v->w;
    const idx *shape = v->y.shape, ins = v->x.shape[1];
    if (v->groups != 1 || w->kernel[0] != 1 || w->before[0] || shape[2] != 1 || ins < 16
        || shape[1] < 16)
        return 0;
    for (int i = 1; i < 3; i++)
        if (w->kernel[i] != 3 || w->stride[i] != 1 || w->dilation[i] != 1) return 0;
    const idx large = shape[0] * CEIL(shape[3], 4) * CEIL(shape[4], 4);
    const idx small = shape[0] * CEIL(shape[3], 2) * CEIL(shape[4], 2);
    const idx overhead = v->store ? 12 : 32; /* as a number of tiles */
    const double direct = 9. * (shape[0] * shape[3] * shape[4] + overhead / 2) * 0.8;
    const double by_large = 36. * (large + overhead), by_small = 16. * (small + overhead);
    return MIN(by_large, by_small) >= direct ? 0 : by_large < by_small * 1.05 ? 4 : 2;
}

static winograd_job plan_tiles(call *c, const convolution *v, int size, _Atomic int *is_spoilt) {
    winograd_job job = {
        .v = v, .size = size, .ins = v->x.shape[1], .outs = v->y.shape[1], .is_spoilt = is_spoilt};
    job.in_row = ROUND_UP(job.ins, VL), job.out_row = ROUND_UP(job.outs, VL);
    job.across = CEIL(v->y.shape[4], size), job.per_image = CEIL(v->y.shape[3], size) * job.across;
    job.tiles = v->y.shape[0] * job.per_image, job.zeros = zeros(c, MAX(job.ins, job.outs));
    return job;
}

/* Convolve by Winograd's method. It returns 0 if a value was not finite, as the method would spread
 * that over a whole tile. */
static int convolve_by_winograd(call *c, const convolution *v, int size) {
    _Atomic int is_spoilt = 0;
    winograd_job job = plan_tiles(c, v, size, &is_spoilt);
    const idx planes = (size + 2) * (size + 2), widest = MAX(job.in_row, job.out_row);
    if (!(job.weights = find_prepared(c, v->store, &v->weight, FORM_WINOGRAD + size))) {
        const idx count = times(c, planes, packed_count(job.ins, job.outs) + VL);
        job.taps = (const float *)dense(c, &v->weight, TAPS_FIRST).data;
        job.weights = v->store ? room_for_prepared(c, count, 4) : temporary(c, count, 4);
        share(threads_for(c, (double)count * MOVING_COST), job.ins, weights_task, &job);
        if (v->store) keep_prepared(c, v->store, &v->weight, FORM_WINOGRAD + size, job.weights);
    }
    const int threads = threads_for(c, (double)planes * (job.tiles + 12) * job.ins * job.outs);
    const idx most = job.ins * job.outs <= 64 * 64 ? 36 : 72;
    idx blocks = CEIL(job.tiles, most);
    const int shares_blocks = threads > 1 && job.tiles < 24 * threads + (most - 36) * threads;
    if (!shares_blocks) blocks = ROUND_UP(blocks, threads);
    job.block = MIN(job.tiles, ROUND_UP(CEIL(job.tiles, blocks), 2));
    /* The extra floats spread the planes over the cache's sets. */
    job.plane = job.block * widest + 16;
    job.room_each = times(c, planes + 1, job.plane);
    job.room = temporary(c, job.room_each, 4 * (shares_blocks ? 2 : threads));
    if (!shares_blocks) share(threads, CEIL(job.tiles, job.block), block_task, &job);
    else
        for (job.first = 0; job.first < job.tiles; job.first += job.block) {
            job.count = MIN(job.block, job.tiles - job.first);
            share(threads, job.count, shared_inputs_task, &job);
            share(threads, planes, shared_plane_task, &job);
            share(threads, job.count, shared_outputs_task, &job);
        }
    return !is_spoilt;
}

/* The gradient of the weights. Here `y` is the result's gradient. Each of a fixed number of lanes
 * sums its own blocks of tiles, so that the order of the sums does not depend on the threads. */

static void tile_gradients(const winograd_job *job, idx tile, float *to) {
    const idx plane = job->plane;
    const float *patch[6][6];
    idx at[3];
    const idx n = tile_corner(job, tile, at);
    find_patch(4, job, &job->v->y, n, at[1], at[2], patch);
    EACH_VECTOR(job->outs, {
        vf half[6][4], d[4], e[6];
        UNROLL for (int r = 0; r < 4; r++) {
            UNROLL for (int s = 0; s < 4; s++) d[s] = load_part(patch[r][s] + j, left);
            spread_gradients(d, e);
            UNROLL for (int s = 0; s < 6; s++) half[s][r] = e[s];
        }
        float *target = to + j;
        for (int s = 0; s < 6; s++) {
            spread_gradients(half[s], e);
            UNROLL for (int r = 0; r < 6; r++, target += plane) store(target, e[r]);
        }
    });
}

static void add_plane_gradient(const winograd_job *job, const float *room, idx which, idx count,
                               float *sums, int accumulates) {
    const float *inputs = room + which * job->plane;
    product p = plain_product(inputs, 1, sums + which * (job->ins * job->out_row + VL),
                              job->out_row, job->ins, job->out_row, count);
    const matrix gradients =
        floats_as_matrix(inputs + 36 * job->plane, count, job->out_row, job->out_row, 1);
    const panels where_they_lie = in_place(&gradients);
    p.step = job->in_row, p.accumulates = accumulates;
    multiply_panels(&p, &where_they_lie, 0, 0);
}

static void both_transforms(const winograd_job *job, idx tile, idx row, float *room) {
    tile_inputs(job, tile, room + row * job->in_row);
    tile_gradients(job, tile, room + 36 * job->plane + row * job->out_row);
}

INLINE idx sums_of_a_lane(const winograd_job *job) { return 36 * (job->ins * job->out_row + VL); }

static void lane_task(const void *given, idx item, int worker) {
    const winograd_job *job = given;
    const idx start = job->tiles * item / job->count, end = job->tiles * (item + 1) / job->count;
    float *room = job->room + worker * job->room_each;
    float *sums = job->weights + item * sums_of_a_lane(job);
    for (idx first = start; first < end; first += job->block) {
        const idx count = MIN(job->block, end - first);
        for (idx t = 0; t < count; t++) both_transforms(job, first + t, t, room);
        for (idx i = 0; i < 36; i++) add_plane_gradient(job, room, i, count, sums, first != start);
    }
}

static void shared_transforms_task(const void *given, idx item, int worker) {
    const winograd_job *job = given;
    both_transforms(job, job->first + item, item, job->room);
}

static void shared_gradient_task(const void *given, idx item, int worker) {
    const winograd_job *job = given;
    add_plane_gradient(job, job->room, item, MIN(job->block, job->tiles - job->first), job->weights,
                       job->first > 0);
}

static void collect_task(const void *given, idx in, int worker) {
    const winograd_job *job = given;
    const idx plane = job->ins * job->out_row + VL;
    vi spoilt = {0};
    EACH_VECTOR(job->outs, {
        vf half[3][6], u[6], g[3];
        for (int s = 0; s < 6; s++) {
            UNROLL for (int r = 0; r < 6; r++) {
                const float *source = job->weights + (s * 6 + r) * plane + in * job->out_row + j;
                u[r] = load(source);
                for (idx lane = 1; lane < job->count; lane++)
                    u[r] += load(source + lane * sums_of_a_lane(job));
            }
            collect_weights(u, g);
            UNROLL for (int r = 0; r < 3; r++) half[r][s] = g[r];
        }
        for (int r = 0; r < 3; r++) {
            collect_weights(half[r], g);
            UNROLL for (int s = 0; s < 3; s++) {
                spoilt |= (vi)(g[s] - g[s]);
                store_part((float *)job->taps + ((r * 3 + s) * job->ins + in) * job->outs + j, g[s],
                           left);
            }
        }
    });
    if (sum_lanes((vf)spoilt) != 0) *job->is_spoilt = 1;
}

/* Write the weight's gradient to `taps`, in the order of TAPS_FIRST. It returns 0 if a value was
 * not finite. */
static int weight_gradient_by_winograd(call *c, const convolution *v, float *taps) {
    _Atomic int is_spoilt = 0;
    winograd_job job = plan_tiles(c, v, 4, &is_spoilt);
    const int threads = threads_for(c, 36. * job.tiles * job.ins * job.outs);
    const int is_narrow = job.ins * job.outs <= 64 * 64;
    job.count = is_narrow ? MAX(1, MIN(8, job.tiles / 128)) : 1; /* the lanes */
    job.block = MIN(job.tiles, is_narrow ? 24 : 96), job.taps = taps;
    job.plane = job.block * MAX(job.in_row, job.out_row) + 16;
    job.room_each = times(c, 72, job.plane);
    job.weights = temporary(c, sums_of_a_lane(&job), 4 * job.count);
    job.room = temporary(c, job.room_each, 4 * MIN(threads, job.count));
    if (job.count > 1) share(threads, job.count, lane_task, &job);
    else
        for (job.first = 0; job.first < job.tiles; job.first += job.block) {
            share(threads, MIN(job.block, job.tiles - job.first), shared_transforms_task, &job);
            share(threads, 36, shared_gradient_task, &job);
        }
    share(threads, job.ins, collect_task, &job);
    return !is_spoilt;
}
