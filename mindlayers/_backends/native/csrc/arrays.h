/* Walking over strided arrays, and copying them into the layout that a kernel needs. */

#define FLOATS(a) ((float *)(a)->data)
#define MOVING_COST 12 /* of reading and writing one value, in the units of threads_for */

enum { MOST_WALKED = 13 };

/* The plan for visiting several arrays of one shape together. The axes are in the first array's
 * memory order, innermost first. Neighbouring axes are merged if every array allows it. */
typedef struct {
    int rank;
    idx count, shape[MOST_AXES], stride[MOST_WALKED][MOST_AXES];
} walk;

static void plan_walk(call *c, walk *w, int count, const array *const *arrays) {
    const array *first = arrays[0];
    int order[MOST_AXES];
    axis_order(first->rank, (array *const *)arrays, 1, order);
    for (int n = 1; n < count; n++) REQUIRE(arrays[n]->rank <= first->rank);
    w->rank = 0, w->count = count_of(first);
    for (int i = 0; i < first->rank; i++) {
        const idx size = first->shape[order[i]];
        int joins = w->rank > 0;
        for (int n = 0; n < count; n++) {
            const int own = order[i] - (first->rank - arrays[n]->rank);
            const int repeats = own < 0 || arrays[n]->shape[own] == 1;
            REQUIRE(repeats || arrays[n]->shape[own] == size);
            const idx stride = w->stride[n][w->rank] = repeats ? 0 : arrays[n]->stride[own];
            joins = joins && stride == w->stride[n][w->rank - 1] * w->shape[w->rank - 1];
        }
        if (size != 1 && joins) w->shape[w->rank - 1] *= size;
        else if (size != 1) w->shape[w->rank++] = size;
    }
    if (w->rank) return;
    w->rank = 1, w->shape[0] = 1;
    for (int n = 0; n < count; n++) w->stride[n][0] = 1;
}

/* Turn a flat position into an index on the axes from `first` on. */
INLINE void index_at(const walk *w, int first, idx position, idx *index) {
    for (int i = first; i < w->rank; i++) {
        if (position < w->shape[i]) index[i] = position, position = 0;
        else index[i] = position % w->shape[i], position /= w->shape[i];
    }
}

INLINE idx offset_at(const walk *w, int which, int first, const idx *index) {
    idx offset = 0;
    for (int i = first; i < w->rank; i++) offset += index[i] * w->stride[which][i];
    return offset;
}

INLINE void advance(const walk *w, int first, idx *index) {
    for (int i = first; i < w->rank && ++index[i] == w->shape[i]; i++) index[i] = 0;
}

INLINE void copy_floats(float *to, const float *from, idx count) {
    EACH_VECTOR(count, store_part(to + j, load_part(from + j, left), left));
}

INLINE void fill_floats(float *to, float value, idx count) {
    EACH_VECTOR(count, store_part(to + j, splat(value), left));
}

/* to[j][i] = from[i][j], for up to VL rows and columns. */
INLINE void transpose_piece(float *to, idx to_step, const float *from, idx from_step, idx rows,
                            idx columns) {
    vf square[VL];
    UNROLL for (int i = 0; i < VL; i++)
        square[i] = i < rows ? load_part(from + i * from_step, columns) : splat(0);
    transpose_square(square);
    UNROLL for (int j = 0; j < VL; j++)
        if (j < columns) store_part(to + j * to_step, square[j], rows);
}

static void transpose_floats(float *to, idx to_step, const float *from, idx from_step, idx rows,
                             idx columns) {
    for (idx top = 0; top < rows; top += 64)
        for (idx j = 0; j < columns; j += VL)
            for (idx i = top; i < MIN(top + 64, rows); i += VL) {
                float *target = to + j * to_step + i;
                const float *source = from + i * from_step + j;
                if (rows - i >= VL && columns - j >= VL)
                    transpose_piece(target, to_step, source, from_step, VL, VL);
                else transpose_piece(target, to_step, source, from_step, rows - i, columns - j);
            }
}

/* The two innermost axes are copied together, in bands along the second. */
typedef struct {
    walk w;
    char *to;
    const char *from;
    idx size, band, bands, each, items;
    int transposes;
} copy_job;

static void copy_band(const copy_job *job, char *to, const char *from, idx rows) {
    const walk *w = &job->w;
    const idx count = w->shape[0], to_step = w->stride[0][0], from_step = w->stride[1][0];
    const idx to_row = w->stride[0][1], from_row = w->stride[1][1], size = job->size;
#define EACH_ROW for (idx r = 0; r < rows; r++, to += to_row * size, from += from_row * size)
#define ONE_BY_ONE(bytes) \
    EACH_ROW for (idx i = 0; i < count; i++) \
        memcpy(to + i * to_step * bytes, from + i * from_step * bytes, bytes)
    if (job->transposes)
        transpose_floats((float *)to, to_row, (const float *)from, from_step, count, rows);
    else if (size == 4 && to_step == 1 && from_step == 0)
        EACH_ROW fill_floats((float *)to, *(const float *)from, count);
    else if (size == 4 && to_step == 1 && from_step == 1 && count < 512)
        EACH_ROW copy_floats((float *)to, (const float *)from, count);
    else if (to_step == 1 && from_step == 1)
        EACH_ROW memmove(to, from, count * size);
    else if (size == 4) ONE_BY_ONE(4);
    else if (size == 8) ONE_BY_ONE(8);
    else if (size == 1) ONE_BY_ONE(1);
    else ONE_BY_ONE(size);
#undef ONE_BY_ONE
#undef EACH_ROW
}

static void copy_task(const void *given, idx item, int worker) {
    const copy_job *job = given;
    const walk *w = &job->w;
    idx index[MOST_AXES], at = item * job->each, band = at % job->bands;
    index_at(w, 2, at / job->bands, index);
    for (const idx end = MIN(at + job->each, job->items); at < end; at++) {
        index[1] = band * job->band;
        copy_band(job, job->to + offset_at(w, 0, 1, index) * job->size,
                  job->from + offset_at(w, 1, 1, index) * job->size,
                  MIN(job->band, w->shape[1] - index[1]));
        if (++band == job->bands) band = 0, advance(w, 2, index);
    }
}

INLINE void swap_axes_of_pair(walk *w, int a, int b) {
    idx *const rows[] = {w->shape, w->stride[0], w->stride[1]};
    for (int n = 0; n < 3; n++) {
        const idx kept = rows[n][a];
        rows[n][a] = rows[n][b], rows[n][b] = kept;
    }
}

/* Copy `from` into `to`, broadcasting it to that shape. */
static void copy_array(call *c, const array *to, const array *from) {
    copy_job job;
    walk *w = &job.w;
    REQUIRE(to->type == from->type);
    plan_walk(c, w, 2, (const array *[]){to, from});
    if (!w->count) return;
    job.to = to->data, job.from = from->data, job.size = SIZE_OF(to->type), job.transposes = 0;
    if (w->rank == 1) w->rank = 2, w->shape[1] = 1, w->stride[0][1] = w->stride[1][1] = 0;
    for (int i = 1;
         i < w->rank && job.size == 4 && w->stride[0][0] == 1 && ABS(w->stride[1][0]) > 1; i++)
        if (w->stride[1][i] == 1) {
            swap_axes_of_pair(w, 1, i);
            job.transposes = MIN(w->shape[0], VL) * MIN(w->shape[1], VL) >= VL * 2;
            break;
        }
    if (!job.transposes && w->shape[0] < 4 && w->shape[1] > w->shape[0]) swap_axes_of_pair(w, 0, 1);
    job.band = MIN(ROUND_UP(CEIL(8192, w->shape[0]), job.transposes ? VL : 1), w->shape[1]);
    job.bands = CEIL(w->shape[1], job.band);
    job.items = w->count / (w->shape[0] * w->shape[1]) * job.bands;
    job.each = CEIL(8192, job.band * w->shape[0]);
    share(threads_for(c, (double)w->count * MOVING_COST), CEIL(job.items, job.each), copy_task,
          &job);
}

static void copy(call *c) { copy_array(c, maybe_empty(c, 0), maybe_empty(c, 1)); }

INLINE int same_shape(const array *a, const array *b) {
    return a->rank == b->rank && !memcmp(a->shape, b->shape, a->rank * sizeof(idx));
}

static int has_strides_of(const array *a, const array *b) {
    for (int i = 0; i < a->rank; i++)
        if (a->shape[i] > 1 && a->stride[i] != b->stride[i]) return 0;
    return 1;
}

/* Whether the array has no gaps when its axes are in `order`, innermost first. A null order is
 * row-major. */
static int is_dense(const array *a, const int *order) {
    array wanted = *a;
    set_dense_strides(&wanted, order);
    return has_strides_of(a, &wanted);
}

/* Give memory that is dense in this order: the array's own if it is, and otherwise a temporary. */
static array room_like(call *c, const array *a, const int *order) {
    array room = *a;
    set_dense_strides(&room, order);
    if (!has_strides_of(a, &room)) room.data = temporary(c, count_of(a), SIZE_OF(a->type));
    return room;
}

static array dense(call *c, const array *a, const int *order) {
    const array room = room_like(c, a, order);
    if (room.data != a->data) copy_array(c, &room, a);
    return room;
}

/* Copy a result into its array, if room_like gave it temporary memory. */
static void deliver(call *c, const array *result, const array *room) {
    if (room->data != result->data) copy_array(c, result, room);
}

/* The array itself if its last axis is contiguous, and otherwise a row-major copy. */
static array with_rows(call *c, const array *a) {
    const int last = a->rank - 1;
    if (a->shape[last] > 1 && a->stride[last] != 1) return dense(c, a, 0);
    array same = *a;
    same.stride[last] = 1;
    return same;
}

/* Give an operand's `count` values in row-major order, or null if the operand is left out. */
static void *values_of(call *c, idx place, int type, idx count) {
    const array *a = optional(c, place, type, ANY);
    REQUIRE(!a || count_of(a) == count);
    return !a ? 0 : a->rank == 1 && a->stride[0] == 1 ? a->data : dense(c, a, 0).data;
}

/* Like values_of, for a result. It has to be row-major already, as nothing copies it back. */
static void *result_of(call *c, idx place, int type, idx count) {
    const array *a = optional(c, place, type, ANY);
    REQUIRE(!a || (count_of(a) == count && is_dense(a, 0)));
    return a ? a->data : 0;
}

static float *zeros(call *c, idx count) { return memset(temporary(c, count, 4), 0, count * 4); }

/* Copy an array of any integer type as int64. The copy is private, so another thread cannot change
 * a value after it has been checked. */
static idx *integers_of(call *c, const array *given) {
    const idx count = count_of(given);
    const char *from = dense(c, given, 0).data;
    idx *to = temporary(c, count, sizeof *to);
    switch (given->type) {
#define WIDEN(code, type) \
    case code: \
        for (idx i = 0; i < count; i++) to[i] = ((const type *)from)[i]; \
        break;
        WIDEN(I64, int64_t)
        WIDEN(I32, int32_t)
        WIDEN(I16, int16_t)
        WIDEN(I8, int8_t)
        WIDEN(U32, uint32_t)
        WIDEN(U16, uint16_t)
        WIDEN(U8, uint8_t)
#undef WIDEN
    default: fail(c, DECLINED);
    }
    return to;
}

/* Check indices. The integers are `low`, `high` and `ignored`. The call is declined unless every
 * index is at least `low` and below `high`, or equals `ignored`. */
static void check_range(call *c) {
    const array *given = maybe_empty(c, 0);
    const idx ignored = integer(c, 2, INT64_MIN, INT64_MAX), low = c->integers[0];
    const idx high = c->integers[1];
    const idx *values = integers_of(c, given);
    for (idx i = count_of(given); i--;)
        REQUIRE((low <= values[i] && values[i] < high) || values[i] == ignored);
}

/* Write the order of axes that puts the channels of (batch, channels, ...) innermost. */
static void channels_last_order(int rank, int *order) {
    for (int i = 0; i < rank; i++) order[i] = i == 0 ? 1 : i == rank - 1 ? 0 : rank - i;
}

static array narrowed(const array *a, int axis, idx first, idx count, idx step) {
    array part = *a;
    part.data += first * a->stride[axis] * SIZE_OF(a->type);
    part.shape[axis] = count, part.stride[axis] *= step;
    return part;
}

static array with_axes_swapped(const array *a, int first, int second) {
    array swapped = *a;
    swapped.shape[first] = a->shape[second], swapped.stride[first] = a->stride[second];
    swapped.shape[second] = a->shape[first], swapped.stride[second] = a->stride[first];
    return swapped;
}
