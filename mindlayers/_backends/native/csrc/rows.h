/* Work along the last axis: layer norm, softmax and cross-entropy. */

/* The job of every kernel here. Each uses only some of the fields. The arrays of rows are dense. */
typedef struct {
    const float *x, *gradient, *weight, *bias;
    float *y, *first, *second, *partial; /* `first` and `second` have one value for each row */
    const idx *labels;
    idx rows, width, each, ignored;
    int flag;
    double eps;
} rows_job;

#define EACH_ROW_OF(job, item) \
    for (idx row = (item) * (job).each; row < MIN(((item) + 1) * (job).each, (job).rows); row++)

static rows_job plan_rows(call *c, const array *x) {
    REQUIRE(x->rank >= 1);
    const idx width = x->shape[x->rank - 1];
    return (rows_job){.x = (const float *)dense(c, x, 0).data,
                      .rows = count_of(x) / width,
                      .width = width,
                      .each = ROUND_UP(CEIL(4096, width), 4)};
}

static void share_rows(call *c, const rows_job *job, task *work) {
    share(threads_for(c, (double)job->rows * (job->width + VL) * 2 * MOVING_COST),
          CEIL(job->rows, job->each), work, job);
}

/* Sum the body's `term` over a row. Long rows go in pieces, which keeps their sums accurate. */
#define SUM_ROW(total, width, ...) \
    do { \
        total = 0; \
        for (idx piece = 0; piece < (width); piece += 2048) { \
            vf partial = {0}; \
            EACH_VECTOR(MIN((width) - piece, 2048), { \
                const idx at = piece + j; \
                vf term; \
                __VA_ARGS__; \
                partial += term; \
            }); \
            total += sum_lanes(partial); \
        } \
    } while (0)

/* Normalise one row in double precision, for values whose squares a float cannot hold. */
NOINLINE void normalise_in_doubles(const rows_job *job, idx row) {
    const float *x = job->x + row * job->width;
    double mean = 0, squares = 0;
    for (idx i = 0; i < job->width && job->flag; i++) mean += x[i];
    mean /= job->width;
    for (idx i = 0; i < job->width; i++) squares += (x[i] - mean) * (x[i] - mean);
    const double rstd = 1 / sqrt(squares / job->width + job->eps);
    for (idx i = 0; i < job->width; i++)
        job->y[row * job->width + i] =
            (float)((x[i] - mean) * rstd * (job->weight ? job->weight[i] : 1)
                    + (job->bias ? job->bias[i] : 0));
    if (job->first) job->first[row] = (float)mean, job->second[row] = (float)rstd;
}

/* Normalise up to four rows. They share each loop, so that the core can overlap their sums. The
 * second pass also measures the rounding error of the mean, so a large mean loses no accuracy. */
INLINE void normalise_rows(const int rows, const rows_job *job, idx first) {
    const idx width = job->width;
    const float *x = job->x + first * width, *weight = job->weight, *bias = job->bias;
    float *y = job->y + first * width, mean[4] = {0}, rest[4], rstd[4];
    vf sums[4] = {{0}}, squares[4] = {{0}};
#define ROWS UNROLL for (int r = 0; r < rows; r++)
    if (job->flag) {
        EACH_VECTOR(width, ROWS sums[r] += load_part(x + r * width + j, left));
        ROWS mean[r] = sum_lanes(sums[r]) / width, sums[r] = splat(0);
    }
    EACH_VECTOR(width, {
        ROWS {
            const vf d = load_or(x + r * width + j, left, mean[r]) - mean[r];
            sums[r] += d, squares[r] += d * d;
        }
    });
    ROWS {
        rest[r] = job->flag ? sum_lanes(sums[r]) / width : 0;
        const float variance = sum_lanes(squares[r]) / width - rest[r] * rest[r];
        rstd[r] = 1 / sqrtf((variance < 0 ? 0 : variance) + (float)job->eps);
    }
    EACH_VECTOR(width, {
        const vf gain = weight ? load_part(weight + j, left) : splat(1);
        const vf shift = bias ? load_part(bias + j, left) : splat(0);
        ROWS
            store_part(y + r * width + j,
                       (load_part(x + r * width + j, left) - mean[r] - rest[r]) * rstd[r] * gain
                           + shift,
                       left);
    });
    ROWS
        if (!(rstd[r] > 1e-18f && rstd[r] < 1e15f)) normalise_in_doubles(job, first + r);
        else if (job->first) {
            job->first[first + r] = mean[r] + rest[r];
            job->second[first + r] = rstd[r];
        }
#undef ROWS
}

static void layer_norm_task(const void *given, idx item, int worker) {
    const rows_job job = *(const rows_job *)given;
    const idx end = MIN((item + 1) * job.each, job.rows);
    idx row = item * job.each;
    for (; job.width > 1 << 16 && row < end; row++) normalise_in_doubles(&job, row);
    for (; row + 4 <= end; row += 4) normalise_rows(4, &job, row);
    for (; row < end; row++) normalise_rows(1, &job, row);
}

/* Layer norm or RMS norm. The operands are y, the means and the reciprocal deviations (results), x,
 * a weight and a bias. The integer says whether the rows are centred, and the real is eps. */
static void layer_norm(call *c) {
    rows_job job = plan_rows(c, operand(c, 3, F32, ANY));
    job.y = result_of(c, 0, F32, job.rows * job.width);
    job.first = result_of(c, 1, F32, job.rows);
    job.second = result_of(c, 2, F32, job.rows);
    job.weight = values_of(c, 4, F32, job.width), job.bias = values_of(c, 5, F32, job.width);
    job.flag = (int)integer(c, 0, 0, 1), job.eps = real(c, 0);
    REQUIRE(job.y && !job.first == !job.second);
    share_rows(c, &job, layer_norm_task);
}

static void layer_norm_backward_task(const void *given, idx item, int worker) {
    const rows_job job = *(const rows_job *)given;
    float *d_weight = job.partial + 2 * item * job.width, *d_bias = d_weight + job.width;
    fill_floats(d_weight, 0, 2 * job.width);
    EACH_ROW_OF(job, item) {
        const float *x = job.x + row * job.width, *g = job.gradient + row * job.width;
        const float mean = job.first[row], rstd = job.second[row];
        vf pulls = {0}, stretches = {0};
#define READ \
    const vf normal = (load_or(x + j, left, mean) - mean) * rstd; \
    const vf gradient = load_part(g + j, left); \
    const vf scaled = job.weight ? gradient * load_part(job.weight + j, left) : gradient
        EACH_VECTOR(job.width, {
            READ;
            pulls += scaled, stretches += scaled * normal;
            store_part(d_weight + j, load_part(d_weight + j, left) + gradient * normal, left);
            store_part(d_bias + j, load_part(d_bias + j, left) + gradient, left);
        });
        const float pull = job.flag ? sum_lanes(pulls) / job.width : 0;
        const float stretch = sum_lanes(stretches) / job.width;
        EACH_VECTOR(job.width, {
            READ;
            store_part(job.y + row * job.width + j, (scaled - normal * stretch - pull) * rstd,
                       left);
        });
#undef READ
    }
}

/* The gradients of layer_norm. The operands are the gradients of x, the weight and the bias
 * (results), the gradient of y, x, the means, the reciprocal deviations and a weight. */
static void layer_norm_backward(call *c) {
    rows_job job = plan_rows(c, operand(c, 4, F32, ANY));
    const idx count = job.rows * job.width;
    float *results[] = {result_of(c, 1, F32, job.width), result_of(c, 2, F32, job.width)};
    job.y = result_of(c, 0, F32, count);
    job.gradient = values_of(c, 3, F32, count);
    job.weight = values_of(c, 7, F32, job.width);
    job.first = values_of(c, 5, F32, job.rows);
    job.second = values_of(c, 6, F32, job.rows);
    job.flag = (int)integer(c, 0, 0, 1);
    REQUIRE(job.y && results[0] && results[1] && job.gradient && job.first && job.second);
    job.each = MAX(job.each, 64);
    const idx items = CEIL(job.rows, job.each);
    job.partial = temporary(c, 2 * job.width, 4 * items);
    share_rows(c, &job, layer_norm_backward_task);
    sums_job totals = {.g = rows_in_chunks(items, 2 * job.width), .a = job.partial};
    sum_channels(c, &totals, 1);
    for (idx i = 0; i < job.width; i++)
        results[0][i] = (float)totals.first[i], results[1][i] = (float)totals.first[job.width + i];
}

/* Give a row's largest value. It may miss a NaN, but that NaN still makes the row's sum NaN. */
INLINE float row_maximum(const float *x, idx width) {
    vf most = splat(-INFINITY), other = most;
    idx at = 0;
    for (; at + 2 * VL <= width; at += 2 * VL)
        most = vmax(load(x + at), most), other = vmax(load(x + at + VL), other);
    EACH_VECTOR(width - at, most = vmax(load_or(x + at + j, left, -INFINITY), most));
    return max_lanes(vmax(most, other));
}

/* Write exp(x - most), and give the sum. */
INLINE float exponentials(float *y, const float *x, idx width, float most) {
    double total = 0;
    idx at = 0;
    while (at + 4 * VL <= width) {
        vf sum = {0};
        for (const idx end = MIN(at + 2048, width); at + 4 * VL <= end; at += 4 * VL) {
            vf terms[4];
            UNROLL for (int i = 0; i < 4; i++)
                terms[i] = exp_of_negative(load(x + at + i * VL) - most);
            UNROLL for (int i = 0; i < 4; i++) store(y + at + i * VL, terms[i]);
            sum += (terms[0] + terms[1]) + (terms[2] + terms[3]);
        }
        total += sum_lanes(sum);
    }
    if (at == width) return (float)total;
    vf sum = {0};
    EACH_VECTOR(width - at, {
        const vf term = exp_of_negative(load_or(x + at + j, left, -INFINITY) - most);
        sum += term, store_part(y + at + j, term, left);
    });
    return (float)(total + sum_lanes(sum));
}

INLINE void scale_row(float *y, idx width, float factor) {
    EACH_VECTOR(width, {
        store_part(y + j, load_part(y + j, left) * factor, left);
    });
}

/* Each pass covers a few rows before the next starts, so that they overlap in the core. With
 * `allows_empty`, a row of minus infinity gives zeros. */
static void softmax_rows(float *y, const float *x, idx rows, idx width, idx stride,
                         int allows_empty) {
    for (idx first = 0; first < rows; first += 8, x += 8 * stride, y += 8 * stride) {
        const idx count = MIN(8, rows - first);
        float most[8], total[8];
        for (idx r = 0; r < count; r++) most[r] = row_maximum(x + r * stride, width);
        for (idx r = 0; r < count && allows_empty; r++) most[r] = MAX(most[r], -FLT_MAX);
        for (idx r = 0; r < count; r++)
            total[r] = exponentials(y + r * stride, x + r * stride, width, most[r]);
        for (idx r = 0; r < count; r++)
            scale_row(y + r * stride, width, total[r] == 0 ? 0 : 1 / total[r]);
    }
}

static void softmax_task(const void *given, idx item, int worker) {
    const rows_job job = *(const rows_job *)given;
    const idx first = item * job.each * job.width;
    if (!job.flag) {
        softmax_rows(job.y + first, job.x + first, MIN(job.each, job.rows - item * job.each),
                     job.width, job.width, 0);
        return;
    }
    /* The largest term is 1. It is left out of the sum, where it would swamp tiny terms. */
    EACH_ROW_OF(job, item) {
        const float *x = job.x + row * job.width, most = row_maximum(x, job.width);
        vf largest = {0};
        double others;
        SUM_ROW(others, job.width, {
            const vf shifted = load_or(x + at, left, -INFINITY) - most;
            largest += truth(shifted == 0), term = only(shifted != 0, exp_of_negative(shifted));
        });
        const float log_total = log1pf((float)(others + (sum_lanes(largest) - 1)));
        EACH_VECTOR(job.width, {
            store_part(job.y + row * job.width + j, load_part(x + j, left) - most - log_total,
                       left);
        });
    }
}

/* Softmax. The operands are y and x. The integer says whether to give the logarithms. */
static void softmax(call *c) {
    const array *y = operand(c, 0, F32, ANY), *x = operand(c, 1, F32, ANY);
    const array room = room_like(c, y, 0);
    rows_job job = plan_rows(c, x);
    REQUIRE(same_shape(x, y));
    job.y = FLOATS(&room), job.flag = (int)integer(c, 0, 0, 1);
    share_rows(c, &job, softmax_task);
    deliver(c, y, &room);
}

static void softmax_gradient(float *to, const float *g, const float *y, idx width) {
    double mean;
    SUM_ROW(mean, width, term = load_part(g + at, left) * load_part(y + at, left));
    EACH_VECTOR(width, {
        store_part(to + j, (load_part(g + j, left) - (float)mean) * load_part(y + j, left), left);
    });
}

static void softmax_backward_task(const void *given, idx item, int worker) {
    const rows_job job = *(const rows_job *)given;
    EACH_ROW_OF(job, item) {
        const float *y = job.x + row * job.width, *g = job.gradient + row * job.width;
        float *to = job.y + row * job.width;
        if (!job.flag) {
            softmax_gradient(to, g, y, job.width);
            continue;
        }
        double total;
        SUM_ROW(total, job.width, term = load_part(g + at, left));
        EACH_VECTOR(job.width, {
            store_part(to + j, load_part(g + j, left) - vexp(load_part(y + j, left)) * (float)total,
                       left);
        });
    }
}

/* The gradient of softmax. The operands are the gradient of x (the result), the gradient of y, and
 * y. */
static void softmax_backward(call *c) {
    const array *d_x = operand(c, 0, F32, ANY), *g = operand(c, 1, F32, ANY);
    const array *y = operand(c, 2, F32, ANY), room = room_like(c, d_x, 0);
    rows_job job = plan_rows(c, y);
    REQUIRE(same_shape(d_x, y) && same_shape(g, y));
    job.y = FLOATS(&room);
    job.gradient = (const float *)dense(c, g, 0).data;
    job.flag = (int)integer(c, 0, 0, 1);
    share_rows(c, &job, softmax_backward_task);
    deliver(c, d_x, &room);
}

/* The label's own term stays out of the sum, so that a nearly certain answer keeps its tiny
 * loss. */
static void cross_entropy_task(const void *given, idx item, int worker) {
    const rows_job job = *(const rows_job *)given;
    EACH_ROW_OF(job, item) {
        const int counts = job.labels[row] != job.ignored;
        const idx label = counts ? job.labels[row] : 0;
        const float *x = job.x + row * job.width, most = row_maximum(x, job.width);
        const float gap = most - x[label];
        const float gain = !counts ? 0 : job.weight ? job.weight[label] : 1;
        float *odds = job.y ? job.y + row * job.width : 0;
        double others;
        SUM_ROW(others, job.width, {
            term = only(lanes() != (int32_t)(label - at),
                        exp_of_negative(load_or(x + at, left, -INFINITY) - most));
            if (odds) store_part(odds + at, term, left);
        });
        const float total = (float)others + exp_of_negative(splat(-gap))[0];
        job.first[row] =
            !counts ? 0 : (gap == 0 ? log1pf((float)others) : logf(total) + gap) * gain;
        if (odds) odds[label] = -(float)others, job.second[row] = gain / total;
    }
}

static idx *checked_labels(call *c, const array *given, idx classes, idx ignored) {
    idx *labels = integers_of(c, given);
    for (idx i = count_of(given); i--;)
        REQUIRE(labels[i] == ignored || (0 <= labels[i] && labels[i] < classes));
    return labels;
}

/* Cross-entropy of each row. The results are the losses and, if the gradient is wanted, a matrix
 * and a factor for each of its rows, whose product is that gradient. Then come the logits, the
 * labels and a weight for each class. The integer is the label to ignore. */
static void cross_entropy(call *c) {
    rows_job job = plan_rows(c, operand(c, 3, F32, 2));
    const array *labels = operand(c, 4, ANY, 1);
    job.first = result_of(c, 0, F32, job.rows);
    job.y = result_of(c, 1, F32, job.rows * job.width);
    job.second = result_of(c, 2, F32, job.rows);
    REQUIRE(job.first && !job.y == !job.second && labels->shape[0] == job.rows
            && job.width <= INT32_MAX);
    job.ignored = integer(c, 0, INT64_MIN, INT64_MAX);
    job.labels = checked_labels(c, labels, job.width, job.ignored);
    job.weight = values_of(c, 5, F32, job.width);
    share_rows(c, &job, cross_entropy_task);
}

/* Average the losses over the labels that count. The operands are the mean and its divisor
 * (results), the losses, the labels and a weight for each class. */
static void count_labels(call *c) {
    const array *given = operand(c, 3, ANY, ANY), *weights = optional(c, 4, F32, 1);
    const idx count = count_of(given), ignored = integer(c, 0, INT64_MIN, INT64_MAX);
    const idx *labels = checked_labels(c, given, weights ? weights->shape[0] : INT64_MAX, ignored);
    const float *losses = values_of(c, 2, F32, count);
    float *mean = result_of(c, 0, F32, 1);
    double *divisor = result_of(c, 1, F64, 1), total = 0, counted = 0;
    REQUIRE(losses && mean && divisor);
    for (idx i = 0; i < count; i++) {
        total += losses[i];
        if (labels[i] != ignored)
            counted += weights ? FLOATS(weights)[labels[i] * weights->stride[0]] : 1;
    }
    *divisor = counted == 0 ? 1 : counted, *mean = (float)(total / *divisor);
}
