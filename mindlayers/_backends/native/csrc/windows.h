/* Windows that slide over images. An image here is (batch, channels, depth, height, width), and
 * the kernels work with its channels innermost, so that all arithmetic is on vectors of them. */

#define LONGEST_REACH (1 << 20)

/* On each axis, tap t of output o reads input o * stride + t * dilation - before. */
typedef struct {
    idx kernel[3], stride[3], dilation[3], before[3], after[3], taps;
} window;
enum { WINDOW_INTEGERS = 15 };

static const int CHANNELS_LAST[5] = {1, 4, 3, 2, 0};

/* The first integers of the call are five for each of the three axes. */
static window read_window(call *c) {
    window w = {.taps = 1};
    for (int i = 0; i < 3; i++) {
        w.kernel[i] = integer(c, 5 * i, 1, LONGEST_REACH);
        w.stride[i] = integer(c, 5 * i + 1, 1, LONGEST_REACH);
        w.dilation[i] = integer(c, 5 * i + 2, 1, LONGEST_REACH);
        w.before[i] = integer(c, 5 * i + 3, -LONGEST_REACH, LONGEST_REACH);
        w.after[i] = integer(c, 5 * i + 4, -LONGEST_REACH, LONGEST_REACH);
        w.taps = times(c, w.taps, w.kernel[i]);
        REQUIRE((w.kernel[i] - 1) * w.dilation[i] <= LONGEST_REACH);
    }
    REQUIRE(w.taps <= LONGEST_REACH);
    return w;
}

/* View an array with one to three spatial axes as one with three. */
static array as_image(call *c, const array *a) {
    REQUIRE(3 <= a->rank && a->rank <= 5);
    array image = *a;
    const int added = 5 - a->rank;
    image.rank = 5;
    for (int i = 2; i < 5; i++) {
        image.shape[i] = i < 2 + added ? 1 : a->shape[i - added];
        image.stride[i] = i < 2 + added ? 0 : a->stride[i - added];
    }
    if (image.shape[1] == 1) image.stride[1] = 1;
    return image;
}

static array image_operand(call *c, idx place) { return as_image(c, operand(c, place, F32, ANY)); }

static array with_channels_last(call *c, const array *image) {
    return image->stride[1] == 1 ? *image : dense(c, image, CHANNELS_LAST);
}

static array room_with_channels_last(call *c, const array *image) {
    return image->stride[1] == 1 ? *image : room_like(c, image, CHANNELS_LAST);
}

INLINE idx pixels_of(const array *image) {
    return image->shape[2] * image->shape[3] * image->shape[4];
}

INLINE idx pixel_offset(const array *image, idx n, const idx *at) {
    return n * image->stride[0] + at[0] * image->stride[2] + at[1] * image->stride[3]
           + at[2] * image->stride[4];
}

/* Find row number `row` of a batch of images. It returns the sample, and sets `at` to the row's
 * first pixel. */
INLINE idx row_place(const array *image, idx row, idx *at) {
    at[2] = 0, at[1] = row % image->shape[3], row /= image->shape[3];
    at[0] = row % image->shape[2];
    return row / image->shape[2];
}

/* How far each tap lies from the first, in row-major order of the taps. */
static idx *tap_offsets(call *c, const window *w, const array *image) {
    idx *offsets = temporary(c, w->taps, sizeof *offsets), *next = offsets;
    for (idx d = 0; d < w->kernel[0]; d++)
        for (idx r = 0; r < w->kernel[1]; r++)
            for (idx s = 0; s < w->kernel[2]; s++)
                *next++ = pixel_offset(
                    image, 0, (idx[]){d * w->dilation[0], r * w->dilation[1], s * w->dilation[2]});
    return offsets;
}

/* Where each tap of one output reads, as an address. Taps in the padding read `outside`. */
static void find_taps(const window *w, const array *x, idx n, const idx *at, const float *outside,
                      const float **taps) {
    for (idx d = 0, z = at[0] * w->stride[0] - w->before[0]; d < w->kernel[0];
         d++, z += w->dilation[0])
        for (idx r = 0, y = at[1] * w->stride[1] - w->before[1]; r < w->kernel[1];
             r++, y += w->dilation[1]) {
            const int has_row =
                (uint64_t)z < (uint64_t)x->shape[2] && (uint64_t)y < (uint64_t)x->shape[3];
            const float *row = has_row ? FLOATS(x) + pixel_offset(x, n, (idx[]){z, y, 0}) : 0;
            for (idx s = 0, i = at[2] * w->stride[2] - w->before[2]; s < w->kernel[2];
                 s++, i += w->dilation[2])
                *taps++ =
                    row && (uint64_t)i < (uint64_t)x->shape[4] ? row + i * x->stride[4] : outside;
        }
}

/* Move the taps on to output `column` of their row. Away from the edges they only shift. */
INLINE void move_taps(const window *w, const array *x, idx n, idx *at, idx column,
                      const float *outside, const float **taps) {
    const idx start = column * w->stride[2] - w->before[2], shift = w->stride[2] * x->stride[4];
    at[2] = column;
    if (!column || start < w->stride[2]
        || start + (w->kernel[2] - 1) * w->dilation[2] >= x->shape[4])
        find_taps(w, x, n, at, outside, taps);
    else
        for (idx t = 0; t < w->taps; t++) taps[t] = taps[t] == outside ? outside : taps[t] + shift;
}

typedef struct {
    array padded;
    idx first[3], count[3];
} margin_job;

static void margin_task(const void *given, idx item, int worker) {
    const margin_job *job = given;
    const array *p = &job->padded;
    const idx channels = p->shape[1], width = p->shape[4];
    for (idx d = 0; d < p->shape[2]; d++)
        for (idx r = 0; r < p->shape[3]; r++) {
            float *row = FLOATS(p) + pixel_offset(p, item, (idx[]){d, r, 0});
            const int has_values = (uint64_t)(d - job->first[0]) < (uint64_t)job->count[0]
                                   && (uint64_t)(r - job->first[1]) < (uint64_t)job->count[1];
            const idx start = has_values ? job->first[2] : width;
            const idx end = has_values ? start + job->count[2] : width;
            fill_floats(row, 0, start * channels);
            fill_floats(row + end * channels, 0, (width - end) * channels);
        }
}

/* The part of x that the outputs read, with its channels innermost and with its padding. */
static array padded_source(call *c, const array *x, const window *w, const array *y) {
    margin_job job = {.padded = *x};
    array inside = *x, *padded = &job.padded;
    idx count = times(c, x->shape[0], x->shape[1]);
    int is_padded = 0, is_empty = 0;
    for (int i = 0; i < 3; i++) {
        const idx size = padded->shape[2 + i] =
            times(c, y->shape[2 + i] - 1, w->stride[i]) + (w->kernel[i] - 1) * w->dilation[i] + 1;
        const idx skipped = MAX(-w->before[i], 0);
        job.first[i] = MAX(w->before[i], 0);
        job.count[i] = MIN(size - job.first[i], x->shape[2 + i] - skipped);
        is_padded |= job.count[i] != size;
        is_empty |= job.count[i] <= 0;
        count = times(c, count, size);
        if (!is_empty) inside = narrowed(&inside, 2 + i, skipped, job.count[i], 1);
    }
    if (!is_padded) return with_channels_last(c, &inside);
    REQUIRE(count <= 16 * (count_of(x) + count_of(y)) + (1 << 22));
    padded->data = temporary(c, count, 4);
    set_dense_strides(padded, CHANNELS_LAST);
    if (is_empty) return memset(padded->data, 0, 4 * count), *padded;
    share(1, x->shape[0], margin_task, &job);
    array middle = *padded;
    for (int i = 0; i < 3; i++) middle = narrowed(&middle, 2 + i, job.first[i], job.count[i], 1);
    copy_array(c, &middle, &inside);
    return *padded;
}

/* One convolution. The weight is (out, in / groups, *kernel), and the images have channels last. */
typedef struct {
    array x, y, addend, weight;
    const array *store;
    window w;
    idx groups;
    epilogue then;
} convolution;

/* A weight's values in the order (*kernel, in, out), which makes it the right-hand matrix. */
static const int TAPS_FIRST[5] = {0, 1, 4, 3, 2};
