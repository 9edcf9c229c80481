/* Max and average pooling, and their gradients. */

enum { POOL_MAX, POOL_AVERAGE, POOL_AVERAGE_WITH_PADDING };

typedef struct {
    array x, y, winners; /* `winners` has no data unless a backward pass needs it */
    window w;
    int kind;
    idx divisor, rows, rows_each, channels_each, across;
    const float *outside, **taps;
} pool_job;

/* Count the taps that an average divides by: those in the input, and perhaps those in the
 * padding. */
static float divisor_at(const pool_job *job, const idx *at) {
    const window *w = &job->w;
    idx count = 1;
    for (int i = 0; i < 3 && !job->divisor; i++) {
        const int is_padded = job->kind == POOL_AVERAGE_WITH_PADDING;
        const idx start = at[i] * w->stride[i] - w->before[i], step = w->dilation[i];
        const idx low = is_padded ? -w->before[i] : 0;
        const idx high = job->x.shape[2 + i] + (is_padded ? w->after[i] : 0);
        const idx first = start >= low ? 0 : CEIL(low - start, step);
        const idx end = start + (w->kernel[i] - 1) * step < high ? w->kernel[i]
                        : high > start                           ? CEIL(high - start, step)
                                                                 : 0;
        count *= MAX(end - first, 1);
    }
    return job->divisor ? job->divisor : count;
}

/* Write the maximum of each channel, and its "winner": the first tap that holds the maximum or a
 * NaN. A tap in the padding never wins. */
INLINE void find_winners(const pool_job *job, const float *const *taps, float *y, char *winners,
                         idx channels) {
    const idx count = job->w.taps;
    idx first = 0;
    while (first < count - 1 && taps[first] == job->outside) first++;
    EACH_VECTOR(channels, {
        vf most = load_part(taps[first] + j, left), winner = (vf)splat_int((int32_t)first);
        for (idx t = first + 1; t < count; t++) {
            const vf v = load_part(taps[t] + j, left);
            const vi stays = (v <= most) | (most != most);
            most = choose(stays, most, v);
            winner = choose(stays, winner, (vf)splat_int((int32_t)t));
        }
        store_part(y + j, most, left), store_bytes(winners + j, (vi)winner, left);
    });
}

static void pool_task(const void *given, idx item, int worker) {
    const pool_job own = *(const pool_job *)given, *job = &own;
    const idx count = job->w.taps, channels = job->y.shape[1];
    const float **taps = job->taps + worker * ROUND_UP(count, 16);
    for (idx row = item * job->rows_each; row < MIN((item + 1) * job->rows_each, job->rows);
         row++) {
        idx at[3];
        const idx n = row_place(&job->y, row, at);
        for (idx column = 0; column < job->y.shape[4]; column++) {
            move_taps(&job->w, &job->x, n, at, column, job->outside, taps);
            float *y = FLOATS(&job->y) + pixel_offset(&job->y, n, at);
            if (job->kind == POOL_MAX) {
                if (job->winners.data)
                    find_winners(job, taps, y,
                                 job->winners.data + pixel_offset(&job->winners, n, at), channels);
                else
                    EACH_VECTOR(channels, {
                        vf most = load_part(taps[0] + j, left);
                        for (idx t = 1; t < count; t++)
                            most = maximum(load_part(taps[t] + j, left), most);
                        store_part(y + j, most, left);
                    });
                continue;
            }
            const float divisor = divisor_at(job, at);
            EACH_VECTOR(channels, {
                vf mean = {0};
                /* Summing in pieces keeps a long sum accurate. */
                for (idx first = 0; first < count; first += 128) {
                    vf sum = {0};
                    for (idx t = first; t < MIN(first + 128, count); t++)
                        sum += load_part(taps[t] + j, left);
                    mean += sum / divisor;
                }
                store_part(y + j, mean, left);
            });
        }
    }
}

/* Prepare a pooling. The integers are the window, the kind of pooling, and a fixed divisor or 0. */
static pool_job plan_pool(call *c, array x, array y, const array *winners, int threads) {
    pool_job job = {
        .x = x, .y = y, .w = read_window(c), .kind = (int)integer(c, WINDOW_INTEGERS, 0, 2)};
    REQUIRE(x.shape[0] == y.shape[0] && x.shape[1] == y.shape[1]);
    job.divisor = integer(c, WINDOW_INTEGERS + 1, 0, MOST_VALUES);
    job.rows = y.shape[0] * y.shape[2] * y.shape[3];
    job.rows_each = CEIL(4096, y.shape[1] * y.shape[4]);
    job.taps = temporary(c, ROUND_UP(job.w.taps, 16), 8 * threads);
    float *outside = temporary(c, x.shape[1], 4);
    fill_floats(outside, job.kind == POOL_MAX ? -INFINITY : 0, x.shape[1]), job.outside = outside;
    if (winners) {
        job.winners = as_image(c, winners);
        REQUIRE(same_shape(&job.winners, &y) && job.w.taps < 256);
    }
    return job;
}

/* Pool an image. The operands are y, the winners if they are wanted, and x. */
static void pool(call *c) {
    const array y = image_operand(c, 0), x = image_operand(c, 2);
    const int threads = threads_for(c, (double)(count_of(&x) + count_of(&y)) * MOVING_COST);
    const pool_job job = plan_pool(c, with_channels_last(c, &x), room_with_channels_last(c, &y),
                                   optional(c, 1, U8, ANY), threads);
    REQUIRE(!job.winners.data || job.winners.stride[1] == 1);
    share(threads, CEIL(job.rows, job.rows_each), pool_task, &job);
    deliver(c, &y, &job.y);
}

/* Windows may overlap, so one item takes some channels of one whole sample. */
static void pool_backward_task(const void *given, idx item, int worker) {
    const pool_job *job = given;
    const idx n = item / job->across, first = item % job->across * job->channels_each;
    const idx count = job->w.taps;
    const idx channels = MIN(job->channels_each, job->y.shape[1] - first);
    const float **taps = job->taps + worker * ROUND_UP(count, 16);
    float *sample = FLOATS(&job->x) + n * job->x.stride[0];
    if (job->across == 1) memset(sample, 0, 4 * pixels_of(&job->x) * channels);
    else
        for (idx pixel = 0; pixel < pixels_of(&job->x); pixel++)
            fill_floats(sample + pixel * job->x.shape[1] + first, 0, channels);
    idx at[3];
    for (at[0] = 0; at[0] < job->y.shape[2]; at[0]++)
        for (at[1] = 0; at[1] < job->y.shape[3]; at[1]++)
            for (idx column = 0; column < job->y.shape[4]; column++) {
                move_taps(&job->w, &job->x, n, at, column, job->outside, taps);
                const float *g = FLOATS(&job->y) + pixel_offset(&job->y, n, at) + first;
                const char *winners =
                    job->kind == POOL_MAX
                        ? job->winners.data + pixel_offset(&job->winners, n, at) + first
                        : 0;
                const float divisor = winners ? 1 : divisor_at(job, at);
                EACH_VECTOR(channels, {
                    const vf gradient =
                        winners ? load_part(g + j, left) : load_part(g + j, left) / divisor;
                    const vi winner = winners ? load_uint8(winners + j, left) : (vi){0};
                    for (idx t = 0; t < count; t++)
                        if (taps[t] != job->outside) {
                            float *to = (float *)taps[t] + first + j;
                            store_part(to,
                                       load_part(to, left)
                                           + only(winner == (winners ? (int32_t)t : 0), gradient),
                                       left);
                        }
                });
            }
}

/* The gradient of pooling. The operands are the gradient of x (the result), the winners of max
 * pooling, and the gradient of y. */
static void pool_backward(call *c) {
    const array x = image_operand(c, 0), g = image_operand(c, 2);
    const int threads = threads_for(c, (double)(count_of(&x) + count_of(&g)) * MOVING_COST);
    pool_job job = plan_pool(c, room_like(c, &x, CHANNELS_LAST), with_channels_last(c, &g),
                             optional(c, 1, U8, ANY), threads);
    REQUIRE(job.kind != POOL_MAX || job.winners.data);
    if (job.winners.data) job.winners = with_channels_last(c, &job.winners);
    job.channels_each = ROUND_UP(CEIL(x.shape[1], CEIL(threads, x.shape[0])), 16);
    job.across = CEIL(x.shape[1], job.channels_each);
    share(threads, x.shape[0] * job.across, pool_backward_task, &job);
    deliver(c, &x, &job.x);
}
