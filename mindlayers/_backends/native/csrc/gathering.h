/* Kernels in which each result is picked from known places: resizing, padding and tables. */

/* The arrays are dense as (outer, length, inner). Output j sums weights[t][j] *
 * x[sources[t][j]]. */
typedef struct {
    const float *x, *weights;
    float *y;
    const idx *sources;
    idx length, outputs, inner, terms, rows, rows_each;
} resample_job;

static void resample_task(const void *given, idx item, int worker) {
    const resample_job job = *(const resample_job *)given;
    const idx first = item * job.rows_each, end = MIN(first + job.rows_each, job.rows);
    for (idx row = first, count; row < end; row += count) {
        const idx start = row % job.outputs;
        const float *x = job.x + row / job.outputs * job.length * job.inner;
        count = MIN(end - row, job.outputs - start);
        for (idx t = 0; t < job.terms && job.inner == 1; t++) {
            const idx *sources = job.sources + t * job.outputs + start;
            const float *weights = job.weights ? job.weights + t * job.outputs + start : 0;
            float *y = job.y + row;
            if (!weights)
                for (idx i = 0; i < count; i++) y[i] = x[sources[i]];
            else if (!t)
                for (idx i = 0; i < count; i++) y[i] = x[sources[i]] * weights[i];
            else
                for (idx i = 0; i < count; i++) y[i] += x[sources[i]] * weights[i];
        }
        for (idx i = start; i < start + count && job.inner > 1; i++) {
            float *y = job.y + (row + i - start) * job.inner;
            if (!job.weights) copy_floats(y, x + job.sources[i] * job.inner, job.inner);
            else
                EACH_VECTOR(job.inner, {
                    vf sum = {0};
                    for (idx at = i; at < job.terms * job.outputs; at += job.outputs)
                        sum +=
                            load_part(x + job.sources[at] * job.inner + j, left) * job.weights[at];
                    store_part(y + j, sum, left);
                });
        }
    }
}

/* Resample along one axis. The operands are y, x, the sources, and the weights if there are any.
 * The integer is the axis. */
static void resample(call *c) {
    const array *y = operand(c, 0, F32, ANY), *x = operand(c, 1, F32, y->rank);
    const array *table = operand(c, 2, ANY, 2);
    const idx axis = integer(c, 0, 0, y->rank - 1), entries = count_of(table);
    int order[MOST_AXES];
    axis_order(y->rank, c->arrays, 1, order);
    const array room = room_like(c, y, order);
    resample_job job = {(const float *)dense(c, x, order).data,
                        values_of(c, 3, F32, entries),
                        FLOATS(&room),
                        integers_of(c, table),
                        x->shape[axis],
                        y->shape[axis],
                        1,
                        table->shape[0],
                        0,
                        0};
    REQUIRE(table->shape[1] == job.outputs && (job.weights || job.terms == 1));
    for (int i = 0; i < y->rank; i++) REQUIRE(i == axis || x->shape[i] == y->shape[i]);
    for (idx i = 0; i < entries; i++) REQUIRE(0 <= job.sources[i] && job.sources[i] < job.length);
    for (int i = 0; order[i] != axis; i++) job.inner *= y->shape[order[i]];
    job.rows = count_of(y) / job.inner, job.rows_each = CEIL(8192, job.inner);
    share(threads_for(c, (double)count_of(y) * MOVING_COST * job.terms),
          CEIL(job.rows, job.rows_each), resample_task, &job);
    deliver(c, y, &room);
}

enum { PAD_CONSTANT, PAD_REFLECT, PAD_REPLICATE, PAD_CIRCULAR, PAD_SYMMETRIC, PAD_MIRROR };

/* Give the input position that a padded position reads, or -1 if it holds the constant. */
static idx padding_source(int mode, idx place, idx length) {
    if (0 <= place && place < length) return place;
    if (mode == PAD_CONSTANT || (mode == PAD_MIRROR && (place < -length || place >= 2 * length)))
        return -1;
    if (mode == PAD_REPLICATE) return place < 0 ? 0 : length - 1;
    const idx period = mode == PAD_CIRCULAR  ? length
                       : mode == PAD_REFLECT ? MAX(2 * length - 2, 1)
                                             : 2 * length;
    const idx phase = (place % period + period) % period;
    return phase < length ? phase : period - phase - (mode != PAD_REFLECT);
}

/* The axes are in memory order, innermost first. Both arrays are dense. */
typedef struct {
    walk w;
    float *padded, *plain, value;
    const idx *sources[MOST_AXES];
    idx first, end, rows_each, rows; /* `first` to `end` of a row are one run of the input */
    int is_backward;
} pad_job;

static void pad_task(const void *given, idx item, int worker) {
    const pad_job *job = given;
    const walk *w = &job->w;
    const idx *inner = job->sources[0], width = w->shape[0], first = job->first, end = job->end;
    idx index[MOST_AXES];
    index_at(w, 1, item * job->rows_each, index);
    for (idx row = item * job->rows_each; row < MIN((item + 1) * job->rows_each, job->rows);
         row++, advance(w, 1, index)) {
        float *padded = job->padded + row * width, *plain = job->plain;
        for (int i = 1; i < w->rank && plain; i++)
            plain = job->sources[i][index[i]] < 0
                        ? 0
                        : plain + job->sources[i][index[i]] * w->stride[0][i];
        if (!plain) {
            if (!job->is_backward) fill_floats(padded, job->value, width);
            continue;
        }
        float *run = first < end ? plain + inner[first] : plain;
        if (!job->is_backward) copy_floats(padded + first, run, end - first);
        else
            EACH_VECTOR(end - first, {
                store_part(run + j, load_part(run + j, left) + load_part(padded + first + j, left),
                           left);
            });
        for (idx i = first ? 0 : end; i < width; i = i + 1 == first ? end : i + 1)
            if (!job->is_backward) padded[i] = inner[i] < 0 ? job->value : plain[inner[i]];
            else if (inner[i] >= 0) plain[inner[i]] += padded[i];
    }
}

/* Pad an array, or compute the gradient of padding. The operands are the result and the input. The
 * integers are whether this is the gradient, the mode, and the padding before each axis. The real
 * is the constant. */
static void pad(call *c) {
    const array *result = operand(c, 0, F32, ANY), *given = operand(c, 1, F32, result->rank);
    pad_job job = {.is_backward = (int)integer(c, 0, 0, 1),
                   .value = (float)real(c, 0),
                   .w.rank = result->rank};
    const int mode = (int)integer(c, 1, 0, PAD_MIRROR);
    int order[MOST_AXES], outermost_padded = 0;
    REQUIRE(result->rank);
    axis_order(result->rank, c->arrays, 1, order);
    const array room = room_like(c, result, order), source = dense(c, given, order);
    const array *padded = job.is_backward ? &source : &room;
    const array *plain = job.is_backward ? &room : &source;
    for (int i = 0; i < result->rank; i++) {
        const idx size = job.w.shape[i] = padded->shape[order[i]], length = plain->shape[order[i]];
        const idx before = integer(c, 2 + order[i], -MOST_VALUES, MOST_VALUES);
        idx *sources = temporary(c, size, sizeof *sources);
        for (idx at = 0; at < size; at++) sources[at] = padding_source(mode, at - before, length);
        job.sources[i] = sources, job.w.stride[0][i] = plain->stride[order[i]];
        if (!i) {
            job.first = MIN(MAX(before, 0), size);
            job.end = MAX(MIN(before + length, size), job.first);
        }
        if (before || size != length) outermost_padded = i;
    }
    job.padded = FLOATS(padded);
    job.plain = FLOATS(plain);
    job.rows = count_of(padded) / job.w.shape[0];
    job.rows_each = 1;
    /* Rows that add to the same inputs have to be in one item. */
    for (int i = 1; job.is_backward && i <= outermost_padded; i++) job.rows_each *= job.w.shape[i];
    job.rows_each *= CEIL(8192, job.rows_each * job.w.shape[0]);
    if (job.is_backward) memset(room.data, 0, 4 * count_of(&room));
    share(threads_for(c, (double)count_of(padded) * MOVING_COST), CEIL(job.rows, job.rows_each),
          pad_task, &job);
    deliver(c, result, &room);
}

typedef struct {
    matrix table;
    float *rows;
    const idx *ids;
    idx count, each;
} table_job;

static idx *checked_ids(call *c, const array *given, idx rows) {
    idx *ids = integers_of(c, given);
    for (idx i = count_of(given); i--;)
        REQUIRE(-rows <= ids[i] && ids[i] < rows), ids[i] += ids[i] < 0 ? rows : 0;
    return ids;
}

/* Copy between an array and chosen positions of a larger one. The operands are the part, the whole,
 * and the positions. The integers are the axis, and whether the part is written into the whole (1)
 * or read from it (0). */
static void pick(call *c) {
    const array *part = operand(c, 0, ANY, ANY), *whole = operand(c, 1, ANY, part->rank);
    const array *given = operand(c, 2, ANY, 1);
    const int axis = (int)integer(c, 0, 0, part->rank - 1), puts = (int)integer(c, 1, 0, 1);
    const idx *positions = checked_ids(c, given, whole->shape[axis]), count = given->shape[0];
    REQUIRE(part->shape[axis] == count);
    for (idx i = 0, run; i < count; i += run) {
        for (run = 1; i + run < count && positions[i + run] == positions[i] + run;) run++;
        const array here = narrowed(part, axis, i, run, 1);
        const array there = narrowed(whole, axis, positions[i], run, 1);
        puts ? copy_array(c, &there, &here) : copy_array(c, &here, &there);
    }
}

static void take_task(const void *given, idx item, int worker) {
    const table_job job = *(const table_job *)given;
    for (idx i = item * job.each; i < MIN((item + 1) * job.each, job.count); i++) {
        float *y = job.rows + i * job.table.depth;
        const idx size = SIZE_OF(job.table.type);
        const idx later = job.ids[MIN(i + 2, job.count - 1)] * job.table.column_step * size;
        for (idx at = 0; at < MIN(job.table.depth * size, 2048); at += 64)
            __builtin_prefetch(job.table.data + later + at);
#define TAKE(kind) \
    if (job.table.type == kind) \
        EACH_VECTOR(job.table.depth, { \
            const vf v = column_values(kind, &job.table, job.ids[i], j, left); \
            store_part(y + j, kind == I8 ? v * job.table.scales[job.ids[i]] : v, left); \
        });
        TAKE(F32)
        TAKE(U16)
        TAKE(F16)
        TAKE(I8)
#undef TAKE
    }
}

/* Look up rows of a table. The operands are the rows (the result), the table, the ids, and the
 * scales of an int8 table. */
static void take_rows(call *c) {
    const array table = with_rows(c, operand(c, 1, ANY, 2)), *ids = operand(c, 2, ANY, ANY);
    const idx count = count_of(ids), width = table.shape[1];
    table_job job = {{table.data, table.type, width, table.shape[0], 1, table.stride[0],
                      values_of(c, 3, F32, table.shape[0]), 0, 0, 0},
                     result_of(c, 0, F32, times(c, count, width)),
                     checked_ids(c, ids, table.shape[0]),
                     count,
                     CEIL(8192, width)};
    REQUIRE(job.rows
            && (table.type == F32 || table.type == U16 || table.type == F16
                || (table.type == I8 && job.table.scales)));
    share(threads_for(c, (double)count * width * MOVING_COST), CEIL(count, job.each), take_task,
          &job);
}

/* Each item owns some rows of the table, and adds to them in the order of the ids. */
static void scatter_task(const void *given, idx item, int worker) {
    const table_job job = *(const table_job *)given;
    const idx first = item * job.each, end = MIN(first + job.each, job.table.columns);
    const idx width = job.table.depth;
    float *table = (float *)job.table.data;
    memset(table + first * width, 0, 4 * (end - first) * width);
    for (idx i = 0; i < job.count; i++)
        if (first <= job.ids[i] && job.ids[i] < end) {
            float *to = table + job.ids[i] * width;
            EACH_VECTOR(width, {
                store_part(to + j,
                           load_part(to + j, left) + load_part(job.rows + i * width + j, left),
                           left);
            });
        }
}

/* Add rows into a table of zeros. The operands are the table (the result), the rows and the ids. */
static void scatter_add_rows(call *c) {
    const array *table = operand(c, 0, F32, 2), *ids = operand(c, 2, ANY, ANY);
    const idx count = count_of(ids), rows = table->shape[0], width = table->shape[1];
    const int threads = threads_for(c, (double)(count + rows) * width * MOVING_COST);
    const table_job job = {
        floats_as_matrix(result_of(c, 0, F32, rows * width), width, rows, 1, width),
        values_of(c, 1, F32, times(c, count, width)), checked_ids(c, ids, rows), count,
        CEIL(rows, 4 * threads)};
    REQUIRE(job.rows);
    share(threads, CEIL(rows, job.each), scatter_task, &job);
}
