/* A chain of convolutions, run on one band of rows at a time so that what lies between them stays
 * in the cache. Each band of each stage is an ordinary call of `convolve`, with all its checks. */

enum {
    MOST_STAGES = 3,
    MOST_STAGE_INTEGERS = WINDOW_INTEGERS + 1 + 5 * MOST_STEPS,
    ROWS_BEFORE = 8
};
#define BAND_FLOATS (BLOCK_FLOATS * 3 / 4)

typedef struct {
    array y; /* between two stages it has a shape, but no memory */
    array *const *operands;
    const idx *integers;
    const double *reals;
    idx integer_count, real_count, stride, span, before;
} stage;

typedef struct {
    stage stages[MOST_STAGES];
    array x;
    int count;
    idx parts, band;
    _Atomic int status;
} chain;

/* `x` and `y` start at rows `x_top` and `y_top` of the whole images. */
static void run_stage(call *c, const stage *s, array x, idx x_top, array y, idx y_top, idx sample) {
    array addend;
    array *arrays[] = {&y, &x, s->operands[0], s->operands[1], s->operands[2], s->operands[3]};
    idx integers[MOST_STAGE_INTEGERS];
    memcpy(integers, s->integers, s->integer_count * sizeof(idx));
    integers[ROWS_BEFORE] = s->before + x_top - y_top * s->stride;
    if (arrays[4]) {
        addend = spread_over(c, arrays[4], &s->y);
        addend = narrowed(&addend, 0, sample, y.shape[0], 1);
        addend = narrowed(&addend, 2, y_top, y.shape[2], 1), arrays[4] = &addend;
    }
    c->arrays = arrays;
    c->array_count = 6;
    c->integers = integers;
    c->integer_count = s->integer_count;
    c->reals = s->reals, c->real_count = s->real_count;
    const block *kept = c->temporaries;
    convolve(c);
    release_temporaries(c, kept);
}

static array room_between(call *c, const stage *s, idx samples, idx rows) {
    array room = s->y;
    room.shape[0] = samples, room.shape[2] = rows;
    set_dense_strides(&room, (int[]){1, 3, 2, 0});
    room.data = temporary(c, count_of(&room), 4);
    return room;
}

typedef struct {
    call c;
    const chain *whole;
    idx item;
} part_of_chain;

/* Run the chain on some rows of one sample. Rows that two bands share are moved, so that they are
 * not computed twice. */
static void run_part(call *c) {
    const chain *whole = ((part_of_chain *)c)->whole;
    const idx item = ((part_of_chain *)c)->item, sample = item / whole->parts;
    const idx part = item % whole->parts, last = whole->count - 1;
    const stage *stages = whole->stages;
    const idx height = stages[last].y.shape[2], end = height * (part + 1) / whole->parts;
    array rooms[MOST_STAGES];
    idx tops[MOST_STAGES] = {0}, ends[MOST_STAGES] = {0}; /* the rows that each room holds */
    for (idx i = last, rows = whole->band; i > 0; i--) {
        rows = MIN((rows - 1) * stages[i].stride + stages[i].span, stages[i - 1].y.shape[2]);
        rooms[i - 1] = room_between(c, &stages[i - 1], 1, rows);
    }
    rooms[last] = narrowed(&stages[last].y, 0, sample, 1, 1);
    for (idx top = height * part / whole->parts; top < end; top += whole->band) {
        idx wanted[MOST_STAGES][2];
        wanted[last][0] = top, wanted[last][1] = MIN(top + whole->band, end);
        for (idx i = last; i > 0; i--) {
            const stage *s = &stages[i];
            const idx rows = stages[i - 1].y.shape[2];
            wanted[i - 1][0] = MIN(MAX(wanted[i][0] * s->stride - s->before, 0), rows - 1);
            wanted[i - 1][1] =
                MIN(MAX((wanted[i][1] - 1) * s->stride - s->before + s->span, wanted[i - 1][0] + 1),
                    rows);
        }
        for (idx i = 0; i <= last; i++) {
            const idx first = MAX(wanted[i][0], ends[i]), kept = first - wanted[i][0];
            const idx row = rooms[i].stride[2];
            if (i < last && kept)
                memmove(rooms[i].data, FLOATS(&rooms[i]) + (wanted[i][0] - tops[i]) * row,
                        4 * kept * row);
            if (i < last) tops[i] = wanted[i][0], ends[i] = wanted[i][1];
            if (first >= wanted[i][1]) continue;
            const array x = i ? narrowed(&rooms[i - 1], 2, 0, ends[i - 1] - tops[i - 1], 1)
                              : narrowed(&whole->x, 0, sample, 1, 1);
            run_stage(c, &stages[i], x, i ? tops[i - 1] : 0,
                      narrowed(&rooms[i], 2, first - tops[i], wanted[i][1] - first, 1), first,
                      sample);
        }
    }
}

static void part_task(const void *given, idx item, int worker) {
    part_of_chain part = {.c.threads = 1, .whole = given, .item = item};
    const int status = attempt(run_part, &part.c);
    release_temporaries(&part.c, 0);
    if (status != DONE) ((chain *)given)->status = status;
}

/* Run a chain of convolutions. The operands are y, x, and each stage's weight, bias, addend and
 * store. Each stage has these integers: its result's channels, height and width, how many integers
 * and reals it passes to `convolve`, and then those integers. */
static void convolve_in_bands(call *c) {
    const array y = *operand(c, 0, F32, 4);
    chain whole = {.x = *operand(c, 1, F32, 4), .count = (int)(c->array_count / 4)};
    REQUIRE(c->array_count % 4 == 2 && 2 <= whole.count && whole.count <= MOST_STAGES
            && whole.x.shape[0] == y.shape[0]);
    idx largest = 0;
    for (idx i = 0, at = 0, reals = 0; i < whole.count; i++) {
        stage *s = &whole.stages[i];
        s->y = y, s->operands = c->arrays + 2 + 4 * i;
        for (int axis = 1; axis < 4; axis++) s->y.shape[axis] = integer(c, at++, 1, LONGEST_REACH);
        s->integer_count = integer(c, at++, WINDOW_INTEGERS + 1, MOST_STAGE_INTEGERS);
        s->real_count = integer(c, at++, 0, c->real_count - reals);
        REQUIRE(s->integer_count <= c->integer_count - at);
        s->stride = integer(c, at + 6, 1, LONGEST_REACH);
        s->before = integer(c, at + ROWS_BEFORE, -LONGEST_REACH, LONGEST_REACH);
        s->span =
            (integer(c, at + 5, 1, LONGEST_REACH) - 1) * integer(c, at + 7, 1, LONGEST_REACH) + 1;
        s->integers = c->integers + at;
        s->reals = c->reals + reals;
        at += s->integer_count;
        reals += s->real_count;
        const idx each = times(c, times(c, s->y.shape[1], s->y.shape[2]), s->y.shape[3]);
        times(c, each, y.shape[0]);
        if (i < whole.count - 1) largest = MAX(largest, each);
    }
    REQUIRE(same_shape(&whole.stages[whole.count - 1].y, &y));
    if (largest * y.shape[0] <= BAND_FLOATS * 2 || largest <= BAND_FLOATS / 2) {
        array x = whole.x;
        for (int i = 0; i < whole.count; i++) {
            const stage *s = &whole.stages[i];
            const array result =
                i == whole.count - 1 ? y : room_between(c, s, y.shape[0], s->y.shape[2]);
            run_stage(c, s, x, 0, result, 0, 0), x = result;
        }
        return;
    }
    whole.parts =
        y.shape[0] % c->threads && y.shape[0] < 4 * c->threads ? MIN(c->threads, y.shape[2]) : 1;
    const idx rows = CEIL(y.shape[2], whole.parts);
    whole.band = CEIL(rows, CEIL(largest / whole.parts, BAND_FLOATS));
    share(c->threads, y.shape[0] * whole.parts, part_task, &whole);
    if (whole.status != DONE) fail(c, whole.status);
}
