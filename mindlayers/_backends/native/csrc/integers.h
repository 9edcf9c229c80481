/* Exact products of 8-bit matrices, and the rounding of floats to 8 bits. */

enum { QUANTIZE_TASK = 16 << 10 };
typedef struct {
    const float *x;
    uint8_t *codes;
    idx count;
    float (*limits)[2], scale, zero;
} quantize_job;

static void limits_task(const void *given, idx item, int worker) {
    const quantize_job *job = given;
    const float *x = job->x + item * QUANTIZE_TASK;
    vf low = splat(0), high = splat(0), not_finite = splat(0);
    EACH_VECTOR(MIN(QUANTIZE_TASK, job->count - item * QUANTIZE_TASK), {
        const vf v = load_part(x + j, left);
        low = vmin(low, v), high = vmax(high, v), not_finite = (vf)((vi)not_finite | (vi)(v - v));
    });
    job->limits[item][0] = -max_lanes(-low), job->limits[item][1] = max_lanes(high);
    if (sum_lanes(not_finite) != 0) job->limits[item][1] = INFINITY;
}

static void codes_task(const void *given, idx item, int worker) {
    const quantize_job job = *(const quantize_job *)given;
    const idx first = item * QUANTIZE_TASK;
    EACH_VECTOR(MIN(QUANTIZE_TASK, job.count - first), {
        const vf whole = nearest_whole(load_part(job.x + first + j, left) / job.scale) + job.zero;
        store_bytes(job.codes + first + j, to_ints(vmin(splat(255), vmax(splat(0), whole))), left);
    });
}

/* Round x to unsigned bytes. The operands are the codes, the scale and the zero point (results),
 * and x. The call is declined if a value is not finite. */
static void quantize(call *c) {
    const idx count = count_of(operand(c, 3, F32, ANY)), items = CEIL(count, QUANTIZE_TASK);
    quantize_job job = {values_of(c, 3, F32, count),
                        result_of(c, 0, U8, count),
                        count,
                        temporary(c, items, 8),
                        0,
                        0};
    float *scale = result_of(c, 1, F32, 1), low = 0, high = 0;
    uint8_t *zero = result_of(c, 2, U8, 1);
    REQUIRE(job.codes && scale && zero);
    const int threads = threads_for(c, (double)count * MOVING_COST);
    share(threads, items, limits_task, &job);
    for (idx i = 0; i < items; i++)
        low = MIN(low, job.limits[i][0]), high = MAX(high, job.limits[i][1]);
    *scale = job.scale = low == high ? 1 : (high - low) / 255;
    REQUIRE(isfinite(job.scale) && job.scale > 0);
    *zero = (uint8_t)(job.zero = nearest_whole(splat(MIN(-low / job.scale, 255)))[0]);
    share(threads, items, codes_task, &job);
}

/* The left matrix is held as unsigned bytes and the right one as signed bytes, four to a word.
 * A panel ends with the sums of its columns. */
typedef struct {
    product p; /* for the rows of the result and of the addend, and for the epilogue */
    const uint32_t *a, *b, *row_sums, *b_zeros;
    const float *scales; /* null for a result of integers */
    uint32_t a_zero;
    idx words, width, rows_each, columns_each, across;
} integer_job;

enum { INTEGER_ROWS = MANY_REGISTERS ? 6 : 4 };

INLINE void integer_tile(const int has_vnni, const int vectors, const integer_job *job,
                         const uint32_t *const *a, const uint32_t *b, vu (*found)[MOST_VECTORS]) {
    enum { rows = INTEGER_ROWS };
    vu sums[rows][MOST_VECTORS];
    EACH_SUM sums[i][j] = (vu){0};
    for (idx k = 0; k < job->words; k++, b += job->width) {
        vu weights[MOST_VECTORS];
        __builtin_prefetch((const char *)((uintptr_t)b + 2048));
        UNROLL for (int j = 0; j < vectors; j++) weights[j] = load_words(b + j * VL);
        EACH_SUM
            sums[i][j] = add_byte_products(has_vnni, sums[i][j], a[i][k] + (vu){0}, weights[j]);
    }
    EACH_SUM found[i][j] = sums[i][j] - job->a_zero * load_words(b + j * VL);
}

static void integer_task(const void *given, idx item, int worker) {
    const integer_job *job = given;
    const product *p = &job->p;
    const idx top = item / job->across * job->rows_each;
    const idx bottom = MIN(top + job->rows_each, p->rows);
    const idx first = item % job->across * job->columns_each;
    const idx end = MIN(first + job->columns_each, p->columns);
    row_cursor at = cursor_at(p, top);
    for (idx row = top; row < bottom; row += INTEGER_ROWS) {
        const idx rows = MIN(INTEGER_ROWS, bottom - row);
        const uint32_t *a[INTEGER_ROWS];
        float *y[INTEGER_ROWS];
        idx addends[INTEGER_ROWS];
        for (idx i = 0; i < INTEGER_ROWS; i++)
            a[i] = job->a + (row + MIN(i, rows - 1)) * job->words;
        for (idx i = 0; i < rows; i++, next_row(p, &at)) y[i] = p->y + at.y, addends[i] = at.addend;
        for (idx n = first; n < end; n += job->width) {
            vu sums[INTEGER_ROWS][MOST_VECTORS];
            const uint32_t *panel = job->b + n * (job->words + 1);
#define BY_WIDTH(vectors) \
    if (job->width == (vectors) * VL && (vectors) <= MOST_VECTORS) { \
        if (VL == 16 && has_byte_products) \
            integer_tile(1, MIN(vectors, MOST_VECTORS), job, a, panel, sums); \
        else integer_tile(0, MIN(vectors, MOST_VECTORS), job, a, panel, sums); \
    }
            BY_WIDTH(1)
            BY_WIDTH(2)
            BY_WIDTH(3)
            BY_WIDTH(4)
#undef BY_WIDTH
            const uint32_t *b_zeros = job->b_zeros;
            const float *scales = job->scales;
            for (idx i = 0; i < rows; i++)
                EACH_VECTOR(MIN(job->width, end - n), {
                    vu sum = sums[i][j / VL];
                    if (b_zeros) sum -= load_words(b_zeros + n + j) * job->row_sums[row + i];
                    store_part(y[i] + n + j,
                               scales ? to_floats((vi)sum) * load_part(scales + n + j, left)
                                      : (vf)sum,
                               left);
                });
        }
        for (idx i = 0; i < rows; i++) finish_row(&p->then, y[i], addends[i], first, end);
    }
}

typedef struct {
    const array *b;
    uint32_t *room;
    idx words, width;
} integer_pack_job;

static void integer_pack_task(const void *given, idx item, int worker) {
    const integer_pack_job *job = given;
    const array *b = job->b;
    const idx first = item * job->width, count = MIN(job->width, b->shape[1] - first);
    const uint32_t flip = b->type == U8 ? 128 : 0;
    uint32_t *panel = job->room + first * (job->words + 1), *sums = panel + job->words * job->width;
    memset(panel, 0, 4 * (job->words + 1) * job->width);
    for (idx k = 0; k < b->shape[0]; k++) {
        const char *from = b->data + k * b->stride[0] + first * b->stride[1];
        uint32_t *to = panel + k / 4 * job->width;
        for (idx j = 0; j < count; j += VL) {
            vu codes = {0};
            if (b->stride[1] == 1) codes = (vu)load_uint8(from + j, count - j);
            else
                for (idx i = 0; i < MIN(VL, count - j); i++)
                    codes[i] = (uint8_t)from[(j + i) * b->stride[1]];
            codes ^= flip;
            store_words(to + j, load_words(to + j) | codes << k % 4 * 8);
            store_words(sums + j, load_words(sums + j) + (codes ^ 128) - 128);
        }
    }
}

static const uint32_t *integer_panels(call *c, const array *b, const array *store, idx words,
                                      idx width) {
    integer_pack_job job = {b, find_prepared(c, store, b, FORM_INTEGER_PANELS), words, width};
    if (job.room) return job.room;
    const idx count = times(c, words + 1, ROUND_UP(b->shape[1], width));
    job.room = store ? room_for_prepared(c, count, 4) : temporary(c, count, 4);
    share(threads_for(c, 4. * count * MOVING_COST), CEIL(b->shape[1], width), integer_pack_task,
          &job);
    if (store) keep_prepared(c, store, b, FORM_INTEGER_PANELS, job.room);
    return job.room;
}

/* Give one number for each column, from an operand that has either that or one number for all. */
static const array *for_each_column(call *c, idx place, int type, idx columns, array *spread) {
    const array *given = optional(c, place, type, ANY);
    if (!given) return 0;
    *spread = spread_over(c, given, &(array){.rank = 1, .shape = {columns}});
    *spread = dense(c, spread, 0);
    return spread;
}

static void read_left_bytes(call *c, integer_job *job, const array *given) {
    const idx depth = job->p.depth, rows = job->p.rows, bytes = 4 * job->words;
    const uint8_t *a = (const uint8_t *)dense(c, given, 0).data, flip = given->type == I8 ? 128 : 0;
    const array *zero = optional(c, 8, ANY, ANY);
    REQUIRE(!zero || count_of(zero) == 1);
    job->a_zero = (uint32_t)(zero ? *integers_of(c, zero) : 0) + flip;
    if (flip || bytes != depth || (uintptr_t)a % 4) {
        uint8_t *padded = memset(temporary(c, rows, bytes), 0, rows * bytes);
        for (idx r = 0; r < rows; r++)
            for (idx k = 0; k < depth; k++) padded[r * bytes + k] = a[r * depth + k] ^ flip;
        a = padded;
    }
    job->a = (const uint32_t *)a;
    if (!job->b_zeros) return;
    uint32_t *sums = temporary(c, rows, 4);
    for (idx r = 0; r < rows; r++) {
        vu lanes = {0};
        EACH_VECTOR(depth, lanes += (vu)load_uint8(a + r * bytes + j, left));
        sums[r] = -(uint32_t)depth * job->a_zero;
        for (int i = 0; i < VL; i++) sums[r] += lanes[i];
    }
    job->row_sums = sums;
}

/* Multiply two 8-bit matrices. The operands are y, a, b, a bias, an addend, the store of b, the two
 * scales, and the two zero points. */
static void integer_matmul(call *c) {
    const array *y = operand(c, 0, ANY, ANY), *a = operand(c, 1, ANY, ANY);
    const array *b = operand(c, 2, ANY, 2);
    const array *addend = optional(c, 4, F32, ANY);
    const int last = a->rank - 1;
    const idx depth = b->shape[0], columns = b->shape[1];
    REQUIRE((a->type == U8 || a->type == I8) && (b->type == U8 || b->type == I8)
            && (y->type == F32 || y->type == I32));
    REQUIRE(last >= 0 && y->rank == a->rank && a->shape[last] == depth
            && y->shape[last] == columns);
    REQUIRE(!memcmp(y->shape, a->shape, last * sizeof(idx)));
    formula f;
    array room = room_like(c, y, 0), extra, spread;
    integer_job job = {.p = {.columns = columns, .depth = depth},
                       .words = CEIL(depth, 4),
                       .width = panel_width(columns)};
    job.p.then = read_epilogue(c, &f, values_of(c, 3, F32, columns), 0);
    if (addend) extra = spread_over(c, addend, y), extra = dense(c, &extra, 0);
    set_rows(&job.p, &room, &room, addend ? &extra : 0);
    if (y->type == F32) {
        const float *a_scale = values_of(c, 6, F32, 1);
        REQUIRE(a_scale && for_each_column(c, 7, F32, columns, &spread));
        float *scales = temporary(c, columns, 4);
        EACH_VECTOR(columns, {
            store_part(scales + j, load_part(FLOATS(&spread) + j, left) * *a_scale, left);
        });
        job.scales = scales;
    }
    const idx *b_zeros = for_each_column(c, 9, ANY, columns, &spread) ? integers_of(c, &spread) : 0;
    if (b_zeros || b->type == U8) {
        uint32_t *shifted = temporary(c, columns + VL, 4);
        for (idx n = 0; n < columns; n++)
            shifted[n] = (uint32_t)(b_zeros ? b_zeros[n] : 0) - (b->type == U8 ? 128 : 0);
        job.b_zeros = shifted;
    }
    read_left_bytes(c, &job, a);
    job.b = integer_panels(c, b, optional(c, 5, I64, 1), job.words, job.width);
    const int threads = threads_for(c, (double)MAX(job.p.rows, 6) * columns * (job.words + 16));
    const idx panel_count = CEIL(columns, job.width), wanted = threads == 1 ? 1 : 4 * threads;
    const idx across = MAX(CEIL(panel_count, MAX(BLOCK_FLOATS / (job.words * job.width), 1)),
                           job.p.rows > columns ? 1 : wanted);
    job.columns_each = CEIL(panel_count, across) * job.width;
    job.across = CEIL(columns, job.columns_each);
    job.rows_each = ROUND_UP(CEIL(job.p.rows, CEIL(wanted, job.across)), INTEGER_ROWS);
    share(threads, CEIL(job.p.rows, job.rows_each) * job.across, integer_task, &job);
    deliver(c, y, &room);
}
