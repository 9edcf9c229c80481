/* Sums over some axes, and the norms that are built from sums for each channel. Sums are
 * doubles. */

/* How dense values are cut into chunks that are summed separately. A planar chunk has the shape
 * (channels, length). Otherwise it is (length, channels), and the last chunk may be shorter. */
typedef struct {
    idx chunks, channels, length, total_length;
    int is_planar;
} grid;

/* Computes two sums for each chunk and channel: of a, and of a * (b - centre). If a is null, b -
 * centre is used in its place. If b is null, only the first sum is computed. */
typedef struct {
    grid g;
    const float *a, *b;
    const double *centres;
    idx centres_step, items, each, across;
    double *first, *second;
} sums_job;

enum { SUM_OF_A, MOMENTS_OF_B, A_TIMES_B };
enum { COLUMNS_AT_ONCE = 256 };

INLINE void add_terms(const int kind, vf a, vf b, const vd *centre, vd *first, vd *second) {
    UNROLL for (int half = 0; half < 2; half++) {
        const vd offset = (half ? high_half(b) : low_half(b)) - centre[half];
        const vd term = kind == MOMENTS_OF_B ? offset : half ? high_half(a) : low_half(a);
        first[half] += term;
        if (kind != SUM_OF_A) second[half] += term * offset;
    }
}

INLINE void sum_planar(const int kind, const sums_job *job, idx row) {
    const grid *g = &job->g;
    const double shift =
        job->centres ? job->centres[row / g->channels * job->centres_step + row % g->channels] : 0;
    const float *a = kind == MOMENTS_OF_B ? 0 : job->a + row * g->length;
    const float *b = kind == SUM_OF_A ? 0 : job->b + row * g->length;
    const vd centre[2] = {shift - (vd){0}, shift - (vd){0}};
    vd first[2] = {{0}}, second[2] = {{0}};
    /* The centre is one of the values, so a float holds it exactly. */
    const float filler = kind == MOMENTS_OF_B ? (float)shift : 0;
    EACH_VECTOR(g->length, {
        add_terms(kind, kind == MOMENTS_OF_B ? splat(0) : load_part(a + j, left),
                  kind == SUM_OF_A ? splat(0) : load_or(b + j, left, filler), centre, first,
                  second);
    });
    job->first[row] = sum_doubles(first[0] + first[1]);
    if (kind != SUM_OF_A) job->second[row] = sum_doubles(second[0] + second[1]);
}

INLINE void sum_interleaved(const int kind, const sums_job *job, idx item) {
    const grid *g = &job->g;
    const idx chunk = item / job->across, start = item % job->across * COLUMNS_AT_ONCE;
    const idx count = MIN(COLUMNS_AT_ONCE, g->channels - start);
    vd centres[COLUMNS_AT_ONCE / VL][2], first[COLUMNS_AT_ONCE / VL][2];
    vd second[COLUMNS_AT_ONCE / VL][2];
    const size_t bytes = 8 * ROUND_UP(count, VL);
    memset(centres, 0, bytes), memset(first, 0, bytes), memset(second, 0, bytes);
    if (job->centres) memcpy(centres, job->centres + chunk * job->centres_step + start, 8 * count);
    const idx end = MIN((chunk + 1) * g->length, g->total_length), step = g->channels;
    for (idx top = chunk * g->length; top < end; top += 8)
        EACH_VECTOR(count, {
            vd sums[2] = {first[j / VL][0], first[j / VL][1]};
            vd products[2] = {second[j / VL][0], second[j / VL][1]};
            for (idx at = top * step + start + j; at < MIN(top + 8, end) * step; at += step)
                add_terms(kind, kind == MOMENTS_OF_B ? splat(0) : load_part(job->a + at, left),
                          kind == SUM_OF_A ? splat(0) : load_part(job->b + at, left),
                          centres[j / VL], sums, products);
            first[j / VL][0] = sums[0], first[j / VL][1] = sums[1];
            if (kind != SUM_OF_A) second[j / VL][0] = products[0], second[j / VL][1] = products[1];
        });
    memcpy(job->first + chunk * g->channels + start, first, 8 * count);
    if (kind != SUM_OF_A) memcpy(job->second + chunk * g->channels + start, second, 8 * count);
}

static void sums_task(const void *given, idx item, int worker) {
    const sums_job job = *(const sums_job *)given;
#define SUMS(kind) \
    for (idx at = item * job.each; at < MIN((item + 1) * job.each, job.items); at++) \
        job.g.is_planar ? sum_planar(kind, &job, at) : sum_interleaved(kind, &job, at)
    if (!job.b) SUMS(SUM_OF_A);
    else if (!job.a) SUMS(MOMENTS_OF_B);
    else SUMS(A_TIMES_B);
#undef SUMS
}

/* Compute the job's sums. With `joins_chunks`, the totals over all chunks are left in the first
 * chunk's place. */
static void sum_channels(call *c, sums_job *job, int joins_chunks) {
    const grid *g = &job->g;
    const idx count = g->chunks * g->channels;
    job->first = temporary(c, count, job->b ? 16 : 8), job->second = job->first + count;
    job->across = CEIL(g->channels, COLUMNS_AT_ONCE);
    job->items = g->is_planar ? count : g->chunks * job->across;
    job->each = CEIL(8192, g->length * (g->is_planar ? 1 : MIN(g->channels, COLUMNS_AT_ONCE)));
    share(threads_for(c, (double)count * g->length * MOVING_COST), CEIL(job->items, job->each),
          sums_task, job);
    for (idx chunk = 1; joins_chunks && chunk < g->chunks; chunk++)
        for (idx i = 0; i < g->channels; i++) {
            job->first[i] += job->first[chunk * g->channels + i];
            if (job->b) job->second[i] += job->second[chunk * g->channels + i];
        }
}

INLINE grid rows_in_chunks(idx rows, idx channels) {
    const idx length = MAX(256, 16384 / channels);
    return (grid){CEIL(rows, length), channels, length, rows, 0};
}

/* Sum x over the axes on which y has size 1, and divide by the real. The operands are y and x. */
static void sum(call *c) {
    const array *y = operand(c, 0, F32, ANY), *given = operand(c, 1, F32, y->rank);
    int order[MOST_AXES], runs = 0, starts_summed = 0, was_summed = -1;
    idx sizes[MOST_AXES] = {1, 1, 1};
    axis_order(y->rank, c->arrays + 1, 1, order);
    /* Merge neighbouring axes that are all summed or all kept. */
    for (int i = 0; i < y->rank; i++) {
        const idx size = given->shape[order[i]];
        const int is_summed = y->shape[order[i]] == 1;
        REQUIRE(is_summed || y->shape[order[i]] == size);
        if (size == 1) continue;
        if (!runs) starts_summed = is_summed;
        if (is_summed != was_summed) sizes[runs++] = 1, was_summed = is_summed;
        sizes[runs - 1] *= size;
    }
    if (runs > 3) {
        int next = 0;
        for (int is_summed = 1; is_summed >= 0; is_summed--)
            for (int axis = y->rank - 1; axis >= 0; axis--)
                if ((y->shape[axis] == 1) == is_summed) order[next++] = axis;
        starts_summed = 1;
        sizes[1] = count_of(y);
        sizes[0] = count_of(given) / sizes[1];
        sizes[2] = 1;
    }
    sums_job job = {.a = (const float *)dense(c, given, order).data};
    if (starts_summed) job.g = (grid){sizes[2], sizes[1], sizes[0], 0, 1};
    else
        job.g = sizes[2] == 1 ? rows_in_chunks(sizes[1], sizes[0])
                              : (grid){sizes[2], sizes[0], sizes[1], sizes[2] * sizes[1], 0};
    sum_channels(c, &job, starts_summed || sizes[2] == 1);
    const array room = room_like(c, y, order);
    const double divisor = real(c, 0);
    const idx count = count_of(y);
    if (divisor == 1)
        for (idx i = 0; i < count; i++) FLOATS(&room)[i] = (float)job.first[i];
    else
        for (idx i = 0; i < count; i++) FLOATS(&room)[i] = (float)(job.first[i] / divisor);
    deliver(c, y, &room);
}

/* Computes y = (x - centre) * rstd * x_factor + g * g_factor + offset, where the five coefficients
 * are per channel. rstd and x_factor stay apart, as their product could underflow. */
typedef struct {
    grid g;
    const float *x, *gradient;
    float *y, *centre, *rstd, *x_factor, *g_factor, *offset;
    float low, high;
    idx step, rows, each; /* `step` separates the coefficients of two chunks */
} affine_job;

static void affine_task(const void *given, idx item, int worker) {
    const affine_job job = *(const affine_job *)given;
    const idx width = job.g.is_planar ? job.g.length : job.g.channels;
    const idx per_chunk = job.g.is_planar ? job.g.channels : job.g.length;
    idx chunk = item * job.each / per_chunk, within = item * job.each % per_chunk;
    for (idx row = item * job.each; row < MIN((item + 1) * job.each, job.rows); row++) {
        const idx at = chunk * job.step + (job.g.is_planar ? within : 0), start = row * width;
#define AFFINE(NUMBER) \
    EACH_VECTOR(width, { \
        vf y = (load_part(job.x + start + j, left) - NUMBER(centre)) * NUMBER(rstd) \
                   * NUMBER(x_factor) \
               + NUMBER(offset); \
        if (job.gradient) y += load_part(job.gradient + start + j, left) * NUMBER(g_factor); \
        store_part(job.y + start + j, vmin(splat(job.high), vmax(splat(job.low), y)), left); \
    })
#define ONE(name) name
#define EACH(name) load_part(job.name + at + j, left)
        if (job.g.is_planar) {
            const float centre = job.centre[at], rstd = job.rstd[at], x_factor = job.x_factor[at];
            const float g_factor = job.g_factor[at], offset = job.offset[at];
            AFFINE(ONE);
        } else AFFINE(EACH);
#undef EACH
#undef ONE
#undef AFFINE
        if (++within == per_chunk) within = 0, chunk++;
    }
}

/* A norm of (batch, channels, ...). With no groups, its statistics are for each channel over the
 * batch. Otherwise they are for each group of each sample, and a chunk is a sample. */
typedef struct {
    affine_job affine;
    array room;
    int order[MOST_AXES];
    idx groups, sets, per_group, statistics, terms;
    const float *weight, *bias;
    double eps;
} norm;

/* Prepare a norm. The call's reals are the lower and upper limits of the result, and eps. */
static norm plan_norm(call *c, const array *y, const array *x, idx groups, idx weight_place) {
    REQUIRE(x->rank >= 2 && same_shape(x, y));
    const idx samples = x->shape[0], channels = x->shape[1];
    const idx pixels = count_of(x) / (samples * channels);
    norm n = {.groups = groups,
              .sets = groups ? samples : 1,
              .per_group = groups ? channels / groups : 1};
    REQUIRE(!groups || channels % groups == 0);
    n.statistics = n.sets * channels / n.per_group, n.terms = count_of(x) / n.statistics;
    n.weight = values_of(c, weight_place, F32, channels);
    n.bias = values_of(c, weight_place + 1, F32, channels);
    affine_job *job = &n.affine;
    job->low = (float)real(c, 0), job->high = (float)real(c, 1), n.eps = real(c, 2);
    const int is_planar = pixels > 1 && (channels == 1 || y->stride[1] != 1);
    channels_last_order(x->rank, n.order);
    for (int i = 0; i < x->rank && is_planar; i++) n.order[i] = x->rank - 1 - i;
    job->g = is_planar || groups ? (grid){samples, channels, pixels, samples * pixels, is_planar}
                                 : rows_in_chunks(samples * pixels, channels);
    n.room = room_like(c, y, n.order);
    job->y = FLOATS(&n.room);
    job->x = (const float *)dense(c, x, n.order).data;
    job->step = groups ? channels : 0, job->centre = zeros(c, 5 * n.sets * channels);
    job->x_factor = job->centre + n.sets * channels;
    job->g_factor = job->x_factor + n.sets * channels;
    job->offset = job->g_factor + n.sets * channels, job->rstd = job->offset + n.sets * channels;
    return n;
}

/* The centre is rounded to a float, and the offset makes up for that. */
static void set_affine(affine_job *job, idx at, double centre, double rstd, double x_factor,
                       double g_factor, double offset) {
    job->centre[at] = (float)centre;
    job->rstd[at] = (float)rstd;
    job->x_factor[at] = (float)x_factor;
    job->g_factor[at] = (float)g_factor;
    job->offset[at] =
        (float)(job->centre[at] == centre ? offset
                                          : offset + (job->centre[at] - centre) * rstd * x_factor);
}

static void finish_norm(call *c, norm *n, const array *y) {
    affine_job *job = &n->affine;
    const idx width = job->g.is_planar ? job->g.length : job->g.channels;
    job->rows = count_of(y) / width, job->each = CEIL(8192, width);
    share(threads_for(c, (double)count_of(y) * MOVING_COST), CEIL(job->rows, job->each),
          affine_task, job);
    deliver(c, y, &n->room);
}

static void set_normalising(norm *n, idx at, double mean, double variance) {
    const idx channel = at % n->affine.g.channels;
    set_affine(&n->affine, at, mean, 1 / sqrt(variance + n->eps),
               n->weight ? n->weight[channel] : 1, 0, n->bias ? n->bias[channel] : 0);
}

/* Batch norm or group norm, from the statistics of x. The operands are y, the means and the
 * variances (results), x, a weight and a bias. The integer is the number of groups, or 0. */
static void channel_norm(call *c) {
    const array *y = operand(c, 0, F32, ANY), *x = operand(c, 3, F32, ANY);
    norm n = plan_norm(c, y, x, integer(c, 0, 0, MOST_VALUES), 4);
    const grid *g = &n.affine.g;
    double *means = result_of(c, 1, F64, n.statistics);
    double *variances = result_of(c, 2, F64, n.statistics);
    double *centres = temporary(c, n.sets * g->channels, 8);
    REQUIRE(means && variances);
    /* Centring on one of the group's own values keeps the squares small. */
    for (idx at = 0; at < n.sets * g->channels; at++) {
        const idx first = at / n.per_group * n.per_group, sample = first / g->channels;
        const float value =
            n.affine.x[g->is_planar ? first * g->length
                                    : sample * g->length * g->channels + first % g->channels];
        centres[at] = isfinite(value) ? value : 0;
    }
    sums_job job = {.g = *g, .b = n.affine.x, .centres = centres, .centres_step = n.affine.step};
    sum_channels(c, &job, !n.groups);
    for (idx s = 0; s < n.statistics; s++) {
        const idx first = s * n.per_group, end = first + n.per_group;
        double total = 0, squares = 0;
        for (idx at = first; at < end; at++) total += job.first[at], squares += job.second[at];
        const double shift = total / n.terms, variance = squares / n.terms - shift * shift;
        means[s] = centres[first] + shift, variances[s] = variance < 0 ? 0 : variance;
        for (idx at = first; at < end; at++) set_normalising(&n, at, means[s], variances[s]);
    }
    finish_norm(c, &n, y);
}

/* The gradients of channel_norm. The operands are the gradients of x, the weight and the bias
 * (results), the gradient of y, x, the means, the variances and a weight. */
static void channel_norm_backward(call *c) {
    const array *d_x = operand(c, 0, F32, ANY), *gradient = operand(c, 3, F32, ANY);
    norm n = plan_norm(c, d_x, operand(c, 4, F32, ANY), integer(c, 0, 0, MOST_VALUES), 7);
    const idx channels = n.affine.g.channels;
    const double *means = values_of(c, 5, F64, n.statistics);
    const double *variances = values_of(c, 6, F64, n.statistics);
    float *d_weight = result_of(c, 1, F32, channels), *d_bias = result_of(c, 2, F32, channels);
    REQUIRE(same_shape(gradient, d_x) && means && variances && d_weight && d_bias);
    double *centres = temporary(c, n.sets * channels, 8);
    double *totals = memset(temporary(c, channels, 16), 0, 16 * channels);
    for (idx at = 0; at < n.sets * channels; at++) centres[at] = means[at / n.per_group];
    n.affine.gradient = (const float *)dense(c, gradient, n.order).data;
    sums_job job = {.g = n.affine.g,
                    .a = n.affine.gradient,
                    .b = n.affine.x,
                    .centres = centres,
                    .centres_step = n.affine.step};
    sum_channels(c, &job, !n.groups);
    for (idx s = 0; s < n.statistics; s++) {
        const idx first = s * n.per_group, end = first + n.per_group;
        const double rstd = 1 / sqrt(variances[s] + n.eps);
        double pull = 0, stretch = 0;
        for (idx at = first; at < end; at++) {
            const double weight = n.weight ? n.weight[at % channels] : 1;
            pull += weight * job.first[at], stretch += weight * job.second[at];
            totals[at % channels] += job.second[at] * rstd;
            totals[channels + at % channels] += job.first[at];
        }
        for (idx at = first; at < end; at++)
            set_affine(&n.affine, at, means[s], rstd, -stretch * rstd * rstd / n.terms,
                       (n.weight ? n.weight[at % channels] : 1) * rstd, -pull * rstd / n.terms);
    }
    for (idx i = 0; i < channels; i++)
        d_weight[i] = (float)totals[i], d_bias[i] = (float)totals[channels + i];
    finish_norm(c, &n, d_x);
}

/* Batch norm with given statistics. The operands are y, x, the means, the variances, a weight and a
 * bias. */
static void fixed_norm(call *c) {
    const array *y = operand(c, 0, F32, ANY);
    norm n = plan_norm(c, y, operand(c, 1, F32, ANY), 0, 4);
    const float *means = values_of(c, 2, F32, n.statistics);
    const float *variances = values_of(c, 3, F32, n.statistics);
    REQUIRE(means && variances);
    for (idx at = 0; at < n.statistics; at++) set_normalising(&n, at, means[at], variances[at]);
    finish_norm(c, &n, y);
}
