/* What a kernel is given, and the helpers that it may call.
 *
 * A kernel takes every size from the arrays of its call, and checks that they agree before it reads
 * a value. A call that fails a check is declined, so no program can reach outside an array.
 *
 * In comments, the "operands" of a kernel are the arrays of its call, results first. Its "integers"
 * and "reals" are the call's whole and floating-point numbers.
 */
#pragma once
#include <setjmp.h>
#include <stdint.h>
#include <string.h>

typedef int64_t idx;

#ifdef CHECKED_MEMORY /* for the sanitizers, which would take minutes over fully expanded code */
#define INLINE static inline
#define UNROLL
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#endif
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define ABS(a) ((a) < 0 ? -(a) : (a))
#define CEIL(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CEIL(a, b) * (b))

enum { MOST_AXES = 8, ANY = -1 };
#define MOST_VALUES ((idx)1 << 40)

/* How a run ends. library.py has the same numbers. */
enum { DONE, DONE_IN_OTHER_ORDER, PAUSED, DECLINED, NO_MEMORY };

/* An element type is NumPy's letter for its kind, and its size in bytes. */
#define TYPE(kind, size) ((kind) << 8 | (size))
#define BOOL TYPE('b', 1)
#define SIZE_OF(type) ((idx)((type) & 255))
enum {
    F16 = TYPE('f', 2), F32 = TYPE('f', 4), F64 = TYPE('f', 8),
    I8 = TYPE('i', 1), I16 = TYPE('i', 2), I32 = TYPE('i', 4), I64 = TYPE('i', 8),
    U8 = TYPE('u', 1), U16 = TYPE('u', 2), U32 = TYPE('u', 4), U64 = TYPE('u', 8),
};

/* Strides count elements, and may be zero or negative. */
typedef struct {
    char *data;
    int type, rank;
    idx shape[MOST_AXES], stride[MOST_AXES];
} array;

typedef struct block {
    char *data; /* aligned to a cache line */
    idx bytes, users;
    struct block *next;
} block;

typedef struct {
    array *const *arrays; /* results first; null for an operand that is left out */
    const idx *integers;
    const double *reals;
    idx array_count, integer_count, real_count;
    int threads;
    block *temporaries; /* released when the kernel ends */
    jmp_buf escape;
} call;

typedef void kernel(call *);

/* Only the thread that entered the kernel may fail or take memory, never a shared task. */
_Noreturn void fail(call *c, int status);
#define REQUIRE(condition) ((condition) ? (void)0 : fail(c, DECLINED))

/* Run a kernel, and return its status. A task may use this to run a kernel with a call of its
 * own. */
int attempt(kernel *run, call *c);

/* memory.c */
block *take_block(idx bytes);
void release_block(block *b);
void *temporary(call *c, idx count, idx size);
void release_temporaries(call *c, const block *newest_kept);
void forget_spare_blocks(void);

/* A "prepared" weight is a copy in the layout that a kernel reads best, which `form` names. It is
 * kept in the weight's `store`, which is null for a weight that may change. */
void *find_prepared(call *c, const array *store, const array *weight, idx form);
int is_worth_preparing(call *c, const array *store, idx bytes);
void *room_for_prepared(call *c, idx count, idx size);
void keep_prepared(call *c, const array *store, const array *weight, idx form, void *values);
void release_prepared(idx *store);

/* threads.c. `worker` is below `threads`, and tells a task which scratch memory is its own. */
enum { MOST_THREADS = 256 };
typedef void task(const void *job, idx item, int worker);
void share(int threads, idx items, task *work, const void *job);
double seconds_now(void);

/* How many threads are worth using for a job. The unit of `cost` is one multiplication in a large
 * matrix product. */
INLINE int threads_for(const call *c, double cost) {
    const double worth = cost / 400e3;
    return worth >= c->threads ? c->threads : worth < 1 ? 1 : (int)worth;
}

INLINE idx count_of(const array *a) {
    idx count = 1;
    for (int i = 0; i < a->rank; i++) count *= a->shape[i];
    return count;
}

INLINE idx times(call *c, idx a, idx b) {
    idx product;
    if (__builtin_mul_overflow(a, b, &product) || product < 0 || product > MOST_VALUES)
        fail(c, DECLINED);
    return product;
}

INLINE const array *maybe_empty(call *c, idx place) {
    REQUIRE(place < c->array_count && c->arrays[place]);
    return c->arrays[place];
}

/* An operand that has values, or null if it is left out. The type and the rank may be ANY. */
INLINE const array *optional(call *c, idx place, int type, int rank) {
    const array *a = place < c->array_count ? c->arrays[place] : 0;
    REQUIRE(!a
            || ((type == ANY || a->type == type) && (rank == ANY || a->rank == rank)
                && count_of(a) > 0));
    return a;
}

INLINE const array *operand(call *c, idx place, int type, int rank) {
    const array *a = optional(c, place, type, rank);
    REQUIRE(a);
    return a;
}

INLINE idx integer(call *c, idx place, idx low, idx high) {
    REQUIRE(place < c->integer_count && low <= c->integers[place] && c->integers[place] <= high);
    return c->integers[place];
}

INLINE double real(call *c, idx place) {
    REQUIRE(place < c->real_count);
    return c->reals[place];
}

/* Give a new array dense strides. `order` lists its axes from the innermost; null is row-major. */
INLINE void set_dense_strides(array *a, const int *order) {
    idx stride = 1;
    for (int i = 0; i < a->rank; i++) {
        const int axis = order ? order[i] : a->rank - 1 - i;
        a->stride[axis] = stride;
        stride *= MAX(a->shape[axis], 1);
    }
}

/* views.c */
void axis_order(int rank, array *const *like, idx count, int *order);
int reshape_in_place(const array *from, array *to);
void transpose_view(call *c, const array *from, array *to);
void slice_view(call *c, const array *from, array *to);
void broadcast_view(call *c, const array *from, array *to);

/* Every kernel, in the order of its number. Python asks the library for these names. */
#define KERNELS(X) \
    X(copy) X(map) X(check_range) X(matmul) X(quantize) X(integer_matmul) X(convolve) \
    X(convolve_in_bands) X(convolve_input_gradient) X(convolve_weight_gradient) X(pool) \
    X(pool_backward) X(resample) X(pad) X(pick) X(take_rows) X(scatter_add_rows) X(sum) \
    X(channel_norm) X(channel_norm_backward) X(fixed_norm) X(layer_norm) X(layer_norm_backward) \
    X(softmax) X(softmax_backward) X(cross_entropy) X(count_labels) X(attention) \
    X(attention_backward) X(recur) X(recur_backward) X(keep_mask) X(update) X(squared_norm)
#define KERNEL_NUMBER(name) KERNEL_##name,
enum { KERNELS(KERNEL_NUMBER) KERNEL_COUNT };

extern int has_byte_products; /* whether AVX-512's VNNI instructions may be used */
