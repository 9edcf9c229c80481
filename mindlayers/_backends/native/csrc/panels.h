/* The right-hand matrix of a product: how it is stored, and the panels that the product reads. */

#define MOST_VECTORS (MANY_REGISTERS ? 4 : 2) /* across one panel */

/* Types of weights whose values are codes of a few bits, with a scale for each block of them. */
enum { CODES_2 = 2, CODES_4 = 4, CODES_8 = 8 };

/* Value (k, n) lies at k * depth_step + n * column_step. Only float32 may have any steps: other
 * types run along k. U16 stands for bfloat16. */
typedef struct {
    const char *data;
    int type;
    idx depth, columns, depth_step, column_step;
    const float *scales, *zeros; /* for each column of int8, or for each block of codes */
    idx blocks, block_shift;
} matrix;

/* Columns in groups of `width`. In a panel, the values of one k lie side by side. */
typedef struct {
    const float *data;
    idx width, panel_step, depth_step;
} panels;

INLINE vf load_codes(const int bits, const char *p, idx left) {
    if (bits == 8) return to_floats(load_uint8(p, left));
    uint32_t words[2] = {0};
    memcpy(words, p, left >= VL ? VL * bits / 8 : CEIL(left * bits, 8));
    const vi place = lanes() * bits;
    const vu word = (vu)choose(place < 32, (vf)splat_int(words[0]), (vf)splat_int(words[1]));
    return to_floats((vi)(word >> (vu)(place & 31)) & ((1 << bits) - 1));
}

/* Load one vector of a column, from row k on, as floats. The caller applies the scale of int8. */
INLINE vf column_values(const int type, const matrix *b, idx column, idx k, idx left) {
    const idx at = column * b->column_step + k;
    if (type == F32) return load_part((const float *)b->data + at, left);
    if (type == U16) return load_bfloat16(b->data + 2 * at, left);
    if (type == F16) return load_float16(b->data + 2 * at, left);
    if (type == I8) return to_floats(load_int8(b->data + at, left));
    const idx which = column * b->blocks + (k >> b->block_shift);
    const float zero = b->zeros ? b->zeros[which] : 1 << (type - 1);
    const vf values =
        (load_codes(type, b->data + ((uint64_t)at * type >> 3), left) - zero) * b->scales[which];
    return left >= VL ? values : only(lanes() < (int32_t)left, values);
}

#define FOR_TYPE(type, BODY) \
    switch (type) { \
    case F32: BODY(F32); break; \
    case U16: BODY(U16); break; \
    case F16: BODY(F16); break; \
    case I8: BODY(I8); break; \
    case CODES_2: BODY(CODES_2); break; \
    case CODES_4: BODY(CODES_4); break; \
    default: BODY(CODES_8); \
    }

/* Choose the width of the panels. Equal ones waste fewer lanes than full ones and a remainder. */
static idx panel_width(idx columns) {
    const idx vectors = CEIL(columns, VL);
    return CEIL(vectors, CEIL(vectors, MOST_VECTORS)) * VL;
}

INLINE void pack_square(const int type, const matrix *b, idx k, idx depth, idx n, idx count,
                        float *to, idx width) {
    vf square[VL];
    UNROLL for (int i = 0; i < VL; i++)
        square[i] = column_values(type, b, n + MIN(i, count - 1), k, depth);
    transpose_square(square);
    const vf scales = type == I8 ? load_part(b->scales + n, count) : splat(1);
    UNROLL for (int i = 0; i < VL; i++)
        if (i < depth) store(to + i * width, type == I8 ? square[i] * scales : square[i]);
}

INLINE void pack_columns(const int type, const matrix *b, idx first, idx depth, idx n, idx count,
                         float *to, idx width) {
    idx k = 0;
    if (count == VL)
        for (; k + VL <= depth; k += VL)
            pack_square(type, b, first + k, VL, n, VL, to + k * width, width);
    for (; k < depth; k += VL)
        pack_square(type, b, first + k, MIN(depth - k, VL), n, count, to + k * width, width);
}

/* Pack `depth` rows from `first` on, of the columns from `n` to `end`, into panels. */
static panels pack(const matrix *b, idx first, idx depth, idx n, idx end, idx width, float *room) {
    for (float *panel = room; n < end; n += width, panel += width * depth) {
        const idx count = MIN(width, end - n);
        if (b->type != F32 || (b->depth_step == 1 && b->column_step != 1)) {
#define PACK(type) pack_columns(type, b, first, depth, n + j, MIN(VL, count - j), panel + j, width)
            for (idx j = 0; j < count; j += VL) FOR_TYPE(b->type, PACK)
#undef PACK
            continue;
        }
        for (idx k = 0; k < depth; k++) {
            const float *from =
                (const float *)b->data + (first + k) * b->depth_step + n * b->column_step;
            float *to = panel + k * width;
            if (b->column_step == 1) EACH_VECTOR(count, store(to + j, load_part(from + j, left)));
            else
                for (idx j = 0; j < ROUND_UP(count, VL); j++)
                    to[j] = j < count ? from[j * b->column_step] : 0;
        }
    }
    return (panels){room, width, width * depth, width};
}

INLINE idx packed_count(idx depth, idx columns) {
    return depth * ROUND_UP(columns, panel_width(columns));
}

INLINE panels packed_at(const float *values, idx depth, idx columns) {
    const idx width = panel_width(columns);
    return (panels){values, width, width * depth, width};
}

static panels pack_all(const matrix *b, float *room) {
    return pack(b, 0, b->depth, 0, b->columns, panel_width(b->columns), room);
}

typedef struct {
    const matrix *b;
    float *room;
    idx width;
} pack_job;

static void pack_task(const void *given, idx item, int worker) {
    const pack_job *job = given;
    const idx n = item * job->width, depth = job->b->depth;
    pack(job->b, 0, depth, n, MIN(n + job->width, job->b->columns), job->width,
         job->room + n * depth);
}

static panels pack_together(call *c, const matrix *b, float *room) {
    const pack_job job = {b, room, panel_width(b->columns)};
    const int threads = threads_for(c, (double)b->depth * b->columns * MOVING_COST);
    share(threads, CEIL(b->columns, job.width), pack_task, &job);
    return packed_at(room, b->depth, b->columns);
}

INLINE matrix floats_as_matrix(const float *values, idx depth, idx columns, idx depth_step,
                               idx column_step) {
    return (matrix){(const char *)values, F32, depth, columns, depth_step, column_step, 0, 0, 0, 0};
}

/* Whether a product can read the matrix where it lies, which needs whole vectors across. */
INLINE int reads_in_place(const matrix *b) {
    return b->type == F32 && b->column_step == 1 && b->columns % VL == 0;
}

INLINE panels in_place(const matrix *b) {
    const idx width = panel_width(b->columns);
    return (panels){(const float *)b->data, width, width, b->depth_step};
}
