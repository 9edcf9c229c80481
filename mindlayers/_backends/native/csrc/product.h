/* The one matrix product behind dense layers, convolutions, attention, recurrence and gradients.
 *
 * The left matrix is read where it lies, a few rows at a time, against a block of panels that stays
 * in the cache. How each sum is rounded depends on the sizes alone, and never on the threads.
 */

#define MOST_ROWS 8
#define TILE_ROWS(vectors) (MANY_REGISTERS && (vectors) < 4 ? 8 : 6)
#define BLOCK_FLOATS (VL == 16 ? 96 << 10 : 48 << 10) /* of panels, to fit the second-level cache */
#define MOST_DEPTH 1536
#define FEW_ROWS (MANY_REGISTERS ? 4 : 2) /* the most rows that are multiplied without panels */

/* What is done to each sum of a product: add the bias, add the addend, clamp, and apply the
 * formula. */
typedef struct {
    const float *bias, *addend;
    float low, high;
    int clamps;
    const formula *formula;
} epilogue;

/* The rows are numbered along up to four axes, the last of them fastest. Each axis has a stride in
 * the left matrix, in the result and in the addend. */
typedef struct {
    idx size, a, y, addend;
} row_axis;

/* A row's values lie `step` apart, in runs of `run`. If there are several runs, `segments` gives
 * where each starts. That makes a convolution a product without copying its input. */
typedef struct {
    const float *a;
    float *y;
    row_axis axes[4];
    idx rows, columns, depth, step, run;
    const idx *segments;
    int accumulates; /* whether the sums are added to what the result holds */
    int has_cold_panels; /* whether the next block of panels is worth fetching ahead */
    epilogue then;
} product;

INLINE product plain_product(const float *a, idx a_stride, float *y, idx y_stride, idx rows,
                             idx columns, idx depth) {
    return (product){.a = a,
                     .y = y,
                     .axes = {{1}, {1}, {1}, {rows, a_stride, y_stride, 0}},
                     .rows = rows,
                     .columns = columns,
                     .depth = depth,
                     .step = 1,
                     .run = depth};
}

typedef struct {
    idx index[4], a, y, addend;
} row_cursor;

INLINE row_cursor cursor_at(const product *p, idx row) {
    row_cursor at = {{0}, 0, 0, 0};
    for (int i = 3; i >= 0 && row; i--) {
        const row_axis *axis = &p->axes[i];
        if (row < axis->size) at.index[i] = row, row = 0;
        else at.index[i] = row % axis->size, row /= axis->size;
        at.a += at.index[i] * axis->a;
        at.y += at.index[i] * axis->y;
        at.addend += at.index[i] * axis->addend;
    }
    return at;
}

INLINE void next_row(const product *p, row_cursor *at) {
    UNROLL for (int i = 3; i >= 0; i--) {
        const row_axis *axis = &p->axes[i];
        at->a += axis->a, at->y += axis->y, at->addend += axis->addend;
        if (++at->index[i] < axis->size) return;
        at->index[i] = 0;
        at->a -= axis->size * axis->a;
        at->y -= axis->size * axis->y;
        at->addend -= axis->size * axis->addend;
    }
}

/* A few rows, and the part of the depth that they are multiplied over. */
typedef struct {
    const float *a[MOST_ROWS], *addend[MOST_ROWS];
    float *y[MOST_ROWS];
    const idx *segments;
    idx segment_count, start, run, step, depth_step;
    const char *ahead;
    idx ahead_step;
    int accumulates;
    epilogue then;
} strip;

#define EACH_SUM UNROLL for (int i = 0; i < rows; i++) UNROLL for (int j = 0; j < vectors; j++)

INLINE void finish_tile(const int rows, const int vectors, const strip *s, vf (*sums)[MOST_VECTORS],
                        idx n, idx last) {
#define LANES_OF(j) ((j) == vectors - 1 ? last : VL)
    if (s->accumulates)
        EACH_SUM sums[i][j] += load_part(s->y[i] + n + j * VL, LANES_OF(j));
    if (s->then.bias)
        EACH_SUM sums[i][j] += load_part(s->then.bias + n + j * VL, LANES_OF(j));
    if (s->then.addend)
        EACH_SUM sums[i][j] += load_part(s->addend[i] + n + j * VL, LANES_OF(j));
    if (s->then.clamps)
        EACH_SUM sums[i][j] = vmin(splat(s->then.high), vmax(splat(s->then.low), sums[i][j]));
    UNROLL for (int i = 0; i < rows; i++) {
        float *y = s->y[i] + n;
        UNROLL for (int j = 0; j < vectors; j++) store_part(y + j * VL, sums[i][j], LANES_OF(j));
    }
#undef LANES_OF
}

/* The sums of a tile stay in registers. `last` is the number of lanes in its last vector. */
INLINE void tile(const int rows, const int vectors, strip *s, const float *b, idx n, idx last) {
    vf sums[MOST_ROWS][MOST_VECTORS];
    const float *a[MOST_ROWS];
    const idx step = s->step, depth_step = s->depth_step, ahead_step = s->ahead_step;
    const char *ahead = s->ahead;
    EACH_SUM sums[i][j] = splat(0);
    UNROLL for (int i = 0; i < rows; i++) a[i] = s->a[i];
    idx segment = 0;
    do {
        idx at = s->segments[segment] + s->start, count = s->run;
        _Pragma("GCC unroll 2") do {
            /* This stops the compiler from keeping a moving pointer for each row. */
            __asm__("" : "+r"(at));
            __builtin_prefetch(ahead, 0, 2);
            if (vectors * VL > 32) __builtin_prefetch(ahead + 64, 0, 2);
            vf weights[MOST_VECTORS];
            UNROLL for (int j = 0; j < vectors; j++) weights[j] = load(b + j * VL);
            EACH_SUM sums[i][j] += splat(a[i][at]) * weights[j];
            ahead += ahead_step, at += step, b += depth_step;
        } while (--count);
    } while (++segment < s->segment_count);
    s->ahead = ahead;
#if VL == 16 && !defined(CHECKED_MEMORY) /* A masked vector costs no more than a whole one. */
    if (last >= VL) finish_tile(rows, vectors, s, sums, n, VL);
    else finish_tile(rows, vectors, s, sums, n, last & (VL - 1));
#else
    finish_tile(rows, vectors, s, sums, n, last);
#endif
}

typedef void tile_kernel(strip *, const float *, idx, idx);
#define TILE(rows, vectors) \
    static void tile_##rows##_##vectors(strip *s, const float *b, idx n, idx last) { \
        tile(rows, vectors, s, b, n, last); \
    }
#define SIX_TILES(v) TILE(1, v) TILE(2, v) TILE(3, v) TILE(4, v) TILE(5, v) TILE(6, v)
#define SIX_NAMES(v) tile_1_##v, tile_2_##v, tile_3_##v, tile_4_##v, tile_5_##v, tile_6_##v
SIX_TILES(1) SIX_TILES(2)
#if MANY_REGISTERS
SIX_TILES(3) SIX_TILES(4) TILE(7, 1) TILE(8, 1) TILE(7, 2) TILE(8, 2) TILE(7, 3) TILE(8, 3)
static tile_kernel *const tiles[][MOST_ROWS] = {{SIX_NAMES(1), tile_7_1, tile_8_1},
                                                {SIX_NAMES(2), tile_7_2, tile_8_2},
                                                {SIX_NAMES(3), tile_7_3, tile_8_3},
                                                {SIX_NAMES(4)}};
#else
static tile_kernel *const tiles[][MOST_ROWS] = {{SIX_NAMES(1)}, {SIX_NAMES(2)}};
#endif

/* The depth is summed in chunks, so that their panels fit the cache and long sums stay accurate. */
static idx chunk_depth(const product *p) {
    const idx most = p->step == 1 ? MOST_DEPTH : MOST_DEPTH / 4;
    if (p->depth <= most) return p->depth;
    if (p->run > most) return ROUND_UP(CEIL(p->run, CEIL(p->run, most)), VL);
    const idx segments = p->depth / p->run;
    return CEIL(segments, CEIL(segments, most / p->run)) * p->run;
}

/* Multiply rows `top` to `bottom` by columns `n` to `end`, which start a panel. The columns come
 * from `ready` if that is given. Otherwise they are packed from `b`, one chunk at a time. */
static void multiply_block(const product *p, const panels *ready, const matrix *b, float *room,
                           idx top, idx bottom, idx n, idx end) {
    static const idx one_segment = 0;
    const idx most = chunk_depth(p), width = ready ? ready->width : panel_width(b->columns);
    const idx tile_rows = TILE_ROWS(width / VL), strips = CEIL(bottom - top, tile_rows);
    strip s;
    s.step = p->step;
    for (idx k = 0, depth; k < p->depth; k += depth) {
        const idx segment = k ? k / p->run : 0;
        s.segments = p->segments ? p->segments + segment : &one_segment;
        s.start = (k - segment * p->run) * p->step;
        depth = MIN(most, most >= p->run ? p->depth - k : (segment + 1) * p->run - k);
        s.run = MIN(depth, p->run), s.segment_count = depth == s.run ? 1 : depth / s.run;
        s.accumulates = p->accumulates || k;
        s.then = k + depth == p->depth ? p->then : (epilogue){0};
        panels block = ready ? *ready : pack(b, k, depth, n, end, width, room);
        if (ready) block.data += n / width * block.panel_step + k * block.depth_step;
        s.depth_step = block.depth_step;
        const idx next = k + depth < p->depth
                             ? depth * block.depth_step
                             : CEIL(end - n, width) * block.panel_step - k * block.depth_step;
        s.ahead = (const char *)((uintptr_t)block.data + 4 * next);
        s.ahead_step =
            ready && p->has_cold_panels ? MIN(CEIL(4 * width, strips), width > 32 ? 128 : 64) : 0;
        if (!s.ahead_step) s.ahead = (const char *)block.data;
        row_cursor at = cursor_at(p, top);
        for (idx row = top, rows; row < bottom; row += rows) {
            /* The last two tiles share their rows, as a tile with very few would leave the core
             * idle. */
            const idx remaining = bottom - row;
            rows = remaining <= tile_rows      ? remaining
                   : remaining < 2 * tile_rows ? (remaining + 1) / 2
                                               : tile_rows;
            for (idx i = 0; i < rows; i++, next_row(p, &at)) {
                s.a[i] = p->a + at.a, s.y[i] = p->y + at.y;
                s.addend[i] = s.then.addend ? s.then.addend + at.addend : 0;
            }
            const float *panel = block.data;
            for (idx column = n; column < end; column += width, panel += block.panel_step) {
                const idx count = MIN(width, end - column), vectors = CEIL(count, VL);
                tiles[vectors - 1][rows - 1](&s, panel, column, count - (vectors - 1) * VL);
            }
            if (s.then.formula) transform_rows(s.then.formula, s.y, rows, n, end - n);
        }
    }
}

static idx block_columns(const product *p, idx width) {
    return MAX(BLOCK_FLOATS / (chunk_depth(p) * width), 1) * width;
}

/* The floats of `room` that multiply_alone needs. */
static idx room_to_multiply(const product *p) {
    const idx width = panel_width(p->columns);
    return chunk_depth(p) * MIN(block_columns(p, width), ROUND_UP(p->columns, width));
}

/* Compute a whole product on this thread, with panels. */
static void multiply_panels(const product *p, const panels *ready, const matrix *b, float *room) {
    const idx columns = block_columns(p, ready ? ready->width : panel_width(p->columns));
    for (idx n = 0; n < p->columns; n += columns)
        multiply_block(p, ready, b, room, 0, p->rows, n, MIN(n + columns, p->columns));
}

/* Multiply a few rows by weights that are contiguous along the depth. The speed of memory limits
 * this, so narrow weights are widened in registers, and four distant columns are read at once. */
INLINE void dots_of(const int type, const int rows, const product *p, const float *const *a,
                    float *const *y, const matrix *b, idx n, idx end) {
    const idx quarter = CEIL(end - n, 4), bits = type <= CODES_8 ? type : 8 * SIZE_OF(type);
    for (idx first = n; first < n + quarter; first++) {
        idx column[4];
        vf sums[FEW_ROWS][4];
        UNROLL for (int r = 0; r < 4; r++) column[r] = MIN(first + r * quarter, end - 1);
        UNROLL for (int i = 0; i < rows; i++)
            UNROLL for (int r = 0; r < 4; r++) sums[i][r] = splat(0);
        const idx *segment = type == F32 ? p->segments : 0;
        idx k = 0;
        do {
            const idx start = segment ? *segment++ : 0;
            EACH_VECTOR(p->run, {
                UNROLL for (int r = 0; r < 4; r++) {
                    __builtin_prefetch(
                        (const char *)((uintptr_t)b->data
                            + ((uint64_t)(column[r] * b->column_step + k + j) * bits >> 3) + 2048));
                    const vf weights = column_values(type, b, column[r], k + j, left);
                    UNROLL for (int i = 0; i < rows; i++)
                        sums[i][r] += load_part(a[i] + start + j, left) * weights;
                }
            });
        } while (segment && (k += p->run) < p->depth);
        UNROLL for (int i = 0; i < rows; i++) {
            const four totals = sum_each(sums[i]);
            UNROLL for (int r = 0; r < 4; r++)
                y[i][column[r]] = totals[r] * (type == I8 ? b->scales[column[r]] : 1);
        }
    }
}

/* Apply the epilogue to columns `n` to `end` of one row. */
static void finish_row(const epilogue *then, float *y, idx addend, idx n, idx end) {
    if (then->bias || then->addend || then->clamps)
        EACH_VECTOR(end - n, {
            vf v = load_part(y + n + j, left);
            if (then->bias) v += load_part(then->bias + n + j, left);
            if (then->addend) v += load_part(then->addend + addend + n + j, left);
            store_part(y + n + j,
                       then->clamps ? vmin(splat(then->high), vmax(splat(then->low), v)) : v, left);
        });
    if (then->formula) transform_rows(then->formula, &y, 1, n, end - n);
}

static void multiply_by_dots(const product *p, const matrix *given, idx top, idx bottom, idx n,
                             idx end) {
    const matrix b = *given;
    row_cursor at = cursor_at(p, top);
    for (idx row = top, rows; row < bottom; row += rows) {
        const float *a[FEW_ROWS];
        float *y[FEW_ROWS];
        idx addends[FEW_ROWS];
        rows = MIN(bottom - row, FEW_ROWS);
        for (idx i = 0; i < rows; i++, next_row(p, &at))
            a[i] = p->a + at.a, y[i] = p->y + at.y, addends[i] = at.addend;
        for (idx i = rows; i < FEW_ROWS; i++) a[i] = a[0], y[i] = y[0];
#define DOTS(type) \
    if (rows == 1) dots_of(type, 1, p, a, y, &b, n, end); \
    else if (rows == 2 || FEW_ROWS == 2) dots_of(type, 2, p, a, y, &b, n, end); \
    else dots_of(type, FEW_ROWS, p, a, y, &b, n, end)
        FOR_TYPE(b.type, DOTS)
#undef DOTS
        for (idx i = 0; i < rows; i++) finish_row(&p->then, y[i], addends[i], n, end);
    }
}

INLINE int has_few_columns(const product *p) {
    return p->columns <= 4 && p->depth >= 4 * VL && p->run >= VL;
}

/* Panels cost more than they save for a few rows, or for a few long columns. */
static int suits_dots(const product *p, const matrix *b, int is_prepared) {
    const int is_small = p->rows <= (is_prepared ? FEW_ROWS : 2 * FEW_ROWS) || has_few_columns(p);
    return is_small && b->depth_step == 1 && p->step == 1 && !p->accumulates;
}

static int suits_in_place(const product *p, const matrix *b) {
    const int is_small =
        b->depth * ABS(b->depth_step) <= 8 << 10 || b->depth_step <= MOST_VECTORS * VL;
    return reads_in_place(b)
           && (p->rows <= MOST_ROWS
               || (is_small && (p->rows <= 64 || (uintptr_t)b->data % sizeof(vf) == 0)));
}

/* Compute a whole product on this thread, by the quickest method. */
static void multiply_alone(const product *p, const matrix *b, float *room) {
    const panels where_it_lies = in_place(b);
    if (suits_dots(p, b, 0)) multiply_by_dots(p, b, 0, p->rows, 0, p->columns);
    else multiply_panels(p, suits_in_place(p, b) ? &where_it_lies : 0, b, room);
}

typedef struct {
    const product *p;
    const panels *ready;
    const matrix *b;
    float *room;
    idx room_each, rows_each, columns_each, across;
} product_job;

static void product_task(const void *given, idx item, int worker) {
    const product_job *job = given;
    const idx top = item / job->across * job->rows_each, n = item % job->across * job->columns_each;
    multiply_block(job->p, job->ready, job->b, job->room ? job->room + worker * job->room_each : 0,
                   top, MIN(top + job->rows_each, job->p->rows), n,
                   MIN(n + job->columns_each, job->p->columns));
}

static void dots_task(const void *given, idx item, int worker) {
    const product_job *job = given;
    const idx top = item / job->across * job->rows_each, n = item % job->across * job->columns_each;
    multiply_by_dots(job->p, job->b, top, MIN(top + job->rows_each, job->p->rows), n,
                     MIN(n + job->columns_each, job->p->columns));
}

static int threads_for_product(const call *c, const product *p) {
    return threads_for(c, (double)MAX(p->rows, 6) * ROUND_UP(p->columns, VL) * (p->depth + 8));
}

/* Compute a whole product on several threads. It reads the panels `ready` if they are given, and
 * otherwise `b`. */
static void multiply(call *c, const product *p, const panels *ready, const matrix *b) {
    const int threads = threads_for_product(c, p);
    if (!ready && threads == 1 && p->rows <= FEW_ROWS && suits_dots(p, b, 0)) {
        multiply_by_dots(p, b, 0, p->rows, 0, p->columns);
        return;
    }
    product_job job = {.p = p, .ready = ready, .b = b};
    if (!ready && suits_dots(p, b, 0)) {
        job.columns_each = ROUND_UP(CEIL(p->columns, 2 * threads), VL);
        if (p->rows > FEW_ROWS)
            job.columns_each = MIN(job.columns_each, ROUND_UP(CEIL(BLOCK_FLOATS, p->depth), VL));
        job.across = CEIL(p->columns, job.columns_each), job.rows_each = 16 * FEW_ROWS;
        share(threads, CEIL(p->rows, job.rows_each) * job.across, dots_task, &job);
        return;
    }
    const idx width = panel_width(p->columns), tile_rows = TILE_ROWS(width / VL);
    const idx wanted = threads == 1 ? 1 : 4 * threads, panel_count = CEIL(p->columns, width);
    const int is_tall = p->rows >= 8 * p->columns;
    panels own;
    if (!ready && suits_in_place(p, b)) own = in_place(b), job.ready = &own;
    idx across = CEIL(p->columns, block_columns(p, width));
    idx down = across == 1 ? 1 : CEIL(p->rows, MAX((512 << 10) / chunk_depth(p), 256));
    if (!is_tall) across = MIN(MAX(across, CEIL(wanted, down)), panel_count);
    job.columns_each = CEIL(panel_count, across) * width;
    job.across = CEIL(p->columns, job.columns_each);
    if (job.across * down < wanted && (job.ready || is_tall || job.across % threads))
        down = MAX(MIN(ROUND_UP(CEIL(job.ready || is_tall ? wanted : 1, job.across), threads),
                       p->rows / tile_rows / 2),
                   down);
    job.rows_each = ROUND_UP(CEIL(p->rows, down), tile_rows);
    if (!job.ready && down > 1 && p->depth <= (4 << 20) / p->columns) {
        own = pack_together(c, b, temporary(c, packed_count(p->depth, p->columns), 4));
        job.ready = &own;
    }
    if (!job.ready) {
        job.room_each = chunk_depth(p) * job.columns_each;
        job.room = temporary(c, job.room_each, 4 * threads);
    }
    share(threads, CEIL(p->rows, job.rows_each) * job.across, product_task, &job);
}

/* Read a call's epilogue. The first two reals are the limits of the clamp, and a formula may
 * follow. */
static epilogue read_epilogue(call *c, formula *f, const float *bias, idx first_integer) {
    epilogue then = {.bias = bias, .low = (float)real(c, 0), .high = (float)real(c, 1)};
    then.clamps = then.low != -INFINITY || then.high != INFINITY;
    read_formula(c, f, 1, first_integer, 2);
    then.formula = f->count ? f : 0;
    return then;
}
