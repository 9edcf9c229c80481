/* Views and layouts, by NumPy's own rules.
 *
 * How a sum is rounded depends on the layout of its terms. A compiled training step has to give
 * the bits of an eager one, so it must lay out every value as NumPy does.
 */
#include "engine.h"

static idx step_along(const array *a, int rank, int axis) {
    const int own = a ? axis - (rank - a->rank) : -1;
    return own < 0 || a->shape[own] == 1 ? 0 : ABS(a->stride[own]);
}

/* Choose a result's order of axes, innermost first. It follows the operands, and is row-major where
 * they disagree. */
void axis_order(int rank, array *const *like, idx count, int *order) {
    for (int i = 0; i < rank; i++) {
        const int axis = rank - 1 - i;
        int place = i;
        for (int j = i - 1; j >= 0; j--) {
            int inside = 0, outside = 0;
            for (idx n = 0; n < count; n++) {
                const idx own = step_along(like[n], rank, axis);
                const idx other = step_along(like[n], rank, order[j]);
                if (own && other) own < other ? inside++ : outside++;
            }
            if (outside) break;
            if (inside) place = j;
        }
        for (int j = i; j > place; j--) order[j] = order[j - 1];
        order[place] = axis;
    }
}

/* Make `to` a view of `from` in its own shape. It returns 0 if no strides can do that. */
int reshape_in_place(const array *from, array *to) {
    to->data = from->data;
    set_dense_strides(to, 0);
    if (!count_of(from)) return 1;
    idx run = 1, stride = 1; /* what is left of a run of axes that can be read as one */
    int next = from->rank - 1;
    for (int axis = to->rank - 1; axis >= 0; axis--) {
        const idx size = to->shape[axis];
        for (; run % size && next >= 0; next--) {
            if (from->shape[next] == 1) continue;
            if (run == 1) stride = from->stride[next];
            else if (from->stride[next] != stride * run) return 0;
            run *= from->shape[next];
        }
        if (run % size) return 0;
        to->stride[axis] = stride;
        stride *= size, run /= size;
    }
    return 1;
}

void transpose_view(call *c, const array *from, array *to) {
    unsigned seen = 0;
    *to = *from;
    for (int i = 0; i < from->rank; i++) {
        const idx axis = integer(c, i, 0, from->rank - 1);
        REQUIRE(!(seen >> axis & 1));
        seen |= 1u << axis;
        to->shape[i] = from->shape[axis], to->stride[i] = from->stride[axis];
    }
}

static idx edge(idx given, idx length, idx step) {
    if (given < 0) return MAX(given + length, step < 0 ? -1 : 0);
    return MIN(given, step < 0 ? length - 1 : length);
}

/* Slice one axis. The integers are the axis, and Python's start, stop and step. A step of 0 picks
 * one position and drops the axis. */
void slice_view(call *c, const array *from, array *to) {
    const idx axis = integer(c, 0, 0, from->rank - 1), length = from->shape[axis];
    const idx step = integer(c, 3, -MOST_VALUES, MOST_VALUES);
    idx start;
    *to = *from;
    if (!step) {
        start = integer(c, 1, -length, length - 1);
        start += start < 0 ? length : 0;
        to->rank--;
        for (idx i = axis; i < to->rank; i++)
            to->shape[i] = from->shape[i + 1], to->stride[i] = from->stride[i + 1];
    } else {
        start = edge(c->integers[1], length, step);
        const idx stop = edge(c->integers[2], length, step);
        const idx span = step < 0 ? start - stop : stop - start;
        to->shape[axis] = span <= 0 ? 0 : CEIL(span, ABS(step));
        if (to->shape[axis] > 1) to->stride[axis] *= step;
    }
    if (count_of(to)) to->data += start * from->stride[axis] * SIZE_OF(from->type);
}

/* Make `to`, whose shape is set already, a broadcast view of `from`. */
void broadcast_view(call *c, const array *from, array *to) {
    REQUIRE(from->rank <= to->rank);
    to->data = from->data;
    for (int i = 0; i < to->rank; i++) {
        const int own = i - (to->rank - from->rank);
        const int repeats = own < 0 || from->shape[own] == 1;
        REQUIRE(repeats || from->shape[own] == to->shape[i]);
        to->stride[i] = repeats ? 0 : from->stride[own];
    }
}
