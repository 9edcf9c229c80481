/* Scaled dot-product attention on (batch, heads, length, features), and its gradients.
 *
 * The scores exist for a few queries at a time, and the backward pass computes them again.
 */

enum { QUERIES_AT_ONCE = 48 };

typedef struct {
    array query, key, value, mask, y; /* `y` is the result, or its gradient in the backward pass */
    array d_query, d_key, d_value;
    idx heads, queries, keys, features, values, stride; /* `stride` separates rows of scores */
    idx parts, queries_each, room_each;
    int is_causal, has_dropout;
    float scale, survivor_scale, *room;
    draw d;
} attention_job;

/* Keys and values may have fewer heads than the queries. Neighbouring heads then share one. */
INLINE float *head_of(const attention_job *job, const array *a, idx head) {
    const idx own = a->shape[1] == job->heads ? head % job->heads
                                              : head % job->heads / (job->heads / a->shape[1]);
    return FLOATS(a) + head / job->heads * a->stride[0] + own * a->stride[1];
}

INLINE matrix rows_of_head(const attention_job *job, const array *a, idx head) {
    return floats_as_matrix(head_of(job, a, head), a->shape[2], a->shape[3], a->stride[2], 1);
}

INLINE matrix columns_of_head(const attention_job *job, const array *a, idx head) {
    return floats_as_matrix(head_of(job, a, head), a->shape[3], a->shape[2], 1, a->stride[2]);
}

/* Turn the raw scores of `count` queries, from `first` on, into attention weights: scale them, mask
 * them and take the softmax. */
static void weigh_scores(const attention_job *job, idx head, idx first, idx count, idx seen,
                         float *scores) {
    const array *mask = &job->mask;
    const float scale = job->scale;
    for (idx r = 0; r < count; r++) {
        float *row = scores + r * job->stride;
        const idx at = head / job->heads * mask->stride[0] + head % job->heads * mask->stride[1]
                       + (first + r) * mask->stride[2];
#define ADD_TO_SCORES(term) \
    EACH_VECTOR(seen, store_part(row + j, load_part(row + j, left) * scale + (term), left))
        if (!mask->data) scale_row(row, seen, scale);
        else if (mask->type == BOOL)
            ADD_TO_SCORES(only(load_uint8(mask->data + at + j, left) == 0, splat(-INFINITY)));
        else ADD_TO_SCORES(load_part(FLOATS(mask) + at + j, left));
#undef ADD_TO_SCORES
        float *future = row + MIN(first + r + 1, seen);
        if (job->is_causal)
            EACH_VECTOR(row + seen - future, {
                store_part(future + j, load_part(future + j, left) - INFINITY, left);
            });
    }
    softmax_rows(scores, scores, count, seen, job->stride, 1);
}

/* Apply the dropout of one query to its weights, and to their gradients if those are given. */
static void drop_weights(const attention_job *job, idx head, idx query, idx seen, float *to,
                         const float *weights, float *gradients, uint8_t *keep) {
    fill_mask(&job->d, ((uint64_t)head * job->queries + query) * job->keys, seen, keep);
    EACH_VECTOR(seen, {
        const vi is_kept = load_uint8(keep + j, left) != 0;
        store_part(to + j, only(is_kept, load_part(weights + j, left) * job->survivor_scale), left);
        if (gradients)
            store_part(gradients + j,
                       only(is_kept, load_part(gradients + j, left) * job->survivor_scale), left);
    });
}

INLINE idx panels_room(const attention_job *job) {
    const idx widest = MAX(job->features, job->values);
    return (job->keys + MOST_VECTORS * VL) * ROUND_UP(widest + MOST_VECTORS * VL, VL);
}

static void attention_task(const void *given, idx item, int worker) {
    const attention_job *job = given;
    /* With a causal mask, later queries take longer, so the parts of a head take turns at its
     * blocks of queries. */
    const idx head = item / job->parts, part = item % job->parts, each = job->queries_each;
    float *room = job->room + worker * job->room_each, *scores = room + 2 * panels_room(job);
    matrix keys = columns_of_head(job, &job->key, head);
    matrix values = rows_of_head(job, &job->value, head);
    const int packs = job->queries > FEW_ROWS;
    panels key_panels, value_panels;
    if (packs) {
        key_panels = pack_all(&keys, room);
        value_panels = pack_all(&values, room + panels_room(job));
    }
    for (idx first = part * each; first < job->queries; first += job->parts * each) {
        const idx count = MIN(each, job->queries - first);
        const idx seen = job->is_causal ? MIN(first + count, job->keys) : job->keys;
        const product to_scores =
            plain_product(head_of(job, &job->query, head) + first * job->query.stride[2],
                          job->query.stride[2], scores, job->stride, count, seen, job->features);
        const product to_result = plain_product(
            scores, job->stride, head_of(job, &job->y, head) + first * job->y.stride[2],
            job->y.stride[2], count, job->values, seen);
        packs ? multiply_panels(&to_scores, &key_panels, 0, 0)
              : multiply_by_dots(&to_scores, &keys, 0, count, 0, seen);
        weigh_scores(job, head, first, count, seen, scores);
        for (idx r = 0; r < count && job->has_dropout; r++)
            drop_weights(job, head, first + r, seen, scores + r * job->stride,
                         scores + r * job->stride, 0, (uint8_t *)(scores + each * job->stride));
        values.depth = seen;
        packs ? multiply_panels(&to_result, &value_panels, 0, 0)
              : multiply_alone(&to_result, &values, room);
    }
}

/* Read the operands from `first` on: the query, the key, the value, a mask, and a draw for dropout.
 * The first integer says whether the attention is causal. The reals are the scale of the scores,
 * and the scale of the weights that dropout keeps. */
static attention_job plan_attention(call *c, const array *y, idx first) {
    attention_job job = {.query = with_rows(c, operand(c, first, F32, 4)),
                         .key = with_rows(c, operand(c, first + 1, F32, 4)),
                         .value = with_rows(c, operand(c, first + 2, F32, 4)),
                         .y = with_rows(c, y)};
    const idx *q = job.query.shape, *k = job.key.shape, *v = job.value.shape;
    REQUIRE(k[0] == q[0] && q[1] % k[1] == 0 && k[3] == q[3] && !memcmp(k, v, 3 * sizeof *k));
    REQUIRE(!memcmp(y->shape, q, 3 * sizeof *q) && y->shape[3] == v[3]);
    job.heads = q[1], job.queries = q[2], job.keys = k[2], job.features = q[3], job.values = v[3];
    /* With an odd number of cache lines in each row, the rows fall into different sets of the
     * cache. */
    job.stride = ROUND_UP(job.keys, 16) | 16;
    const array *mask = optional(c, first + 3, ANY, 4);
    if (mask) {
        REQUIRE(mask->type == BOOL || mask->type == F32);
        array across = *mask;
        across.shape[3] = job.keys;
        across = spread_over(c, mask, &across);
        across = with_rows(c, &across);
        job.mask = spread_over(c, &across, &(array){.rank = 4, .shape = {q[0], q[1], q[2], k[2]}});
    }
    job.is_causal = (int)integer(c, 0, 0, 1), job.has_dropout = optional(c, first + 4, U64, 1) != 0;
    job.scale = (float)real(c, 0), job.survivor_scale = (float)real(c, 1);
    if (job.has_dropout) job.d = read_draw(c, first + 4);
    job.queries_each = CEIL(job.queries, CEIL(job.queries, QUERIES_AT_ONCE));
    if (job.queries_each < job.queries) job.queries_each = ROUND_UP(job.queries_each, 6);
    times(c, job.keys + 64, MAX(MAX(job.features, job.values) + 80, job.queries_each));
    return job;
}

static int threads_for_attention(const call *c, const attention_job *job) {
    return threads_for(c, (double)job->query.shape[0] * job->heads * MAX(job->queries, 6)
                              * job->keys * (job->features + job->values + 32));
}

static void attention(call *c) {
    const array *y = operand(c, 0, F32, 4);
    attention_job job = plan_attention(c, y, 1);
    const int threads = threads_for_attention(c, &job);
    const idx heads = y->shape[0] * job.heads;
    job.parts =
        threads == 1 ? 1 : MIN(CEIL(2 * threads, heads), CEIL(job.queries, job.queries_each));
    job.room_each = 2 * panels_room(&job) + (job.queries_each + 1) * job.stride;
    job.room = temporary(c, job.room_each, 4 * threads);
    share(threads, heads * job.parts, attention_task, &job);
    deliver(c, y, &job.y);
}

/* Add the transpose of (count, seen) weights, times `count` rows, to the gradient of keys or
 * values. */
static void add_transposed(const attention_job *job, const float *weights, idx count, idx seen,
                           matrix rows, idx first, const array *total, idx head, float *room) {
    product p = plain_product(weights, 1, head_of(job, total, head), total->stride[2], seen,
                              rows.columns, count);
    p.step = job->stride, p.accumulates = 1;
    rows.data += 4 * first * rows.depth_step, rows.depth = count;
    const panels packed = pack_all(&rows, room);
    multiply_panels(&p, &packed, 0, 0);
}

static void attention_backward_task(const void *given, idx head, int worker) {
    const attention_job *job = given;
    const idx each = job->queries_each, size = panels_room(job), stride = job->stride;
    float *room = job->room + worker * job->room_each, *weights = room + 3 * size;
    float *d_scores = weights + each * stride;
    float *dropped = d_scores + each * stride, *keep = dropped + each * stride;
    float *spare = keep + stride;
    const matrix across[] = {columns_of_head(job, &job->key, head),
                             columns_of_head(job, &job->value, head)};
    const matrix down = rows_of_head(job, &job->key, head);
    const panels keys = pack_all(&across[0], room), values = pack_all(&across[1], room + size);
    const panels key_rows = pack_all(&down, room + 2 * size);
    const matrix queries = rows_of_head(job, &job->query, head);
    const matrix gradients = rows_of_head(job, &job->y, head);
    for (idx k = 0; k < job->keys; k++) {
        fill_floats(head_of(job, &job->d_key, head) + k * job->d_key.stride[2], 0, job->features);
        fill_floats(head_of(job, &job->d_value, head) + k * job->d_value.stride[2], 0, job->values);
    }
    for (idx first = 0; first < job->queries; first += each) {
        const idx count = MIN(each, job->queries - first);
        const idx seen = job->is_causal ? MIN(first + count, job->keys) : job->keys;
        product p = plain_product((const float *)queries.data + first * queries.depth_step,
                                  queries.depth_step, weights, stride, count, seen, job->features);
        multiply_panels(&p, &keys, 0, 0);
        weigh_scores(job, head, first, count, seen, weights);
        p = plain_product((const float *)gradients.data + first * gradients.depth_step,
                          gradients.depth_step, d_scores, stride, count, seen, job->values);
        multiply_panels(&p, &values, 0, 0);
        for (idx r = 0, at = 0; r < count; r++, at += stride) {
            if (job->has_dropout)
                drop_weights(job, head, first + r, seen, dropped + at, weights + at, d_scores + at,
                             (uint8_t *)keep);
            softmax_gradient(d_scores + at, d_scores + at, weights + at, seen);
            scale_row(d_scores + at, seen, job->scale);
        }
        p = plain_product(d_scores, stride,
                          head_of(job, &job->d_query, head) + first * job->d_query.stride[2],
                          job->d_query.stride[2], count, job->features, seen);
        multiply_panels(&p, &key_rows, 0, 0);
        add_transposed(job, d_scores, count, seen, queries, first, &job->d_key, head, spare);
        add_transposed(job, job->has_dropout ? dropped : weights, count, seen, gradients, first,
                       &job->d_value, head, spare);
    }
}

/* The gradients of attention. The operands are the gradients of the query, the key and the value
 * (results), the gradient of y, and then those that plan_attention reads. */
static void attention_backward(call *c) {
    attention_job job = plan_attention(c, operand(c, 3, F32, 4), 4);
    array *results[] = {&job.d_query, &job.d_key, &job.d_value};
    for (int i = 0; i < 3; i++) {
        *results[i] = *operand(c, i, F32, 4);
        REQUIRE(same_shape(results[i], c->arrays[4 + i])
                && (results[i]->stride[3] == 1 || results[i]->shape[3] == 1));
    }
    REQUIRE(job.key.shape[1] == job.heads);
    const int threads = threads_for_attention(c, &job);
    job.room_each =
        3 * panels_room(&job) + (3 * job.queries_each + 1) * job.stride
        + job.queries_each * ROUND_UP(MAX(job.features, job.values) + MOST_VECTORS * VL, VL);
    job.room = temporary(c, job.room_each, 4 * threads);
    share(threads, job.query.shape[0] * job.heads, attention_backward_task, &job);
}
