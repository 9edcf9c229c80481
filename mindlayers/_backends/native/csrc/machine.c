/* The library's entry points. They run one kernel, or a whole list of instructions.
 *
 * An instruction is a row of 64-bit words: its code; the numbers of its arrays, integers and
 * reals; a register for each array, or -1; and two words for each number. The first of those says
 * whether the second is the value itself or its place among the numbers of the call. routine.py
 * writes the instructions and the calls.
 */
#include <stdlib.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "engine.h"
#include "system.h"

#define MACHINE_OPS(X) \
    X(load) X(allocate) X(reshape) X(transpose) X(slice) X(broadcast) X(drop) X(export)
#define MACHINE_NUMBER(name) OP_##name,
enum { BEFORE_OPS = KERNEL_COUNT - 1, MACHINE_OPS(MACHINE_NUMBER) OP_COUNT };
#define NAME(name) #name " "

enum {
    MOST_OPERANDS = 64,
    MOST_NUMBERS = 1024,
    NO_EXPORT = -1,
    LAYOUT_ONLY = -2,
    MAY_TAKE_OVER = -3
};
#define SECONDS_BETWEEN_PAUSES 0.05

_Noreturn void fail(call *c, int status) { longjmp(c->escape, status); }

EXPORT const char *ml_instructions(void) { return KERNELS(NAME) MACHINE_OPS(NAME); }
EXPORT idx ml_fingerprint(void) { return FINGERPRINT; }

/* Choosing the instruction set */

extern kernel *const baseline_kernels[], *const avx2_kernels[], *const avx512_kernels[];
static kernel *const *kernels = baseline_kernels;
int has_byte_products;

#ifdef __x86_64__
/* 0 for the baseline, 1 for AVX2, 2 for AVX-512, and 3 for AVX-512 with VNNI. */
static int widest_level(void) {
    unsigned a, b, c, d, saved, unused;
    const unsigned basics = bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C;
    const unsigned wide = bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL;
    if (!__get_cpuid(1, &a, &b, &c, &d) || (c & basics) != basics) return 0;
    __asm__("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0)); /* the registers that the OS saves */
    if ((saved & 6) != 6 || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !(b & bit_AVX2)) return 0;
    if ((saved & 0xe6) != 0xe6 || (b & wide) != wide) return 1;
    return c & bit_AVX512VNNI ? 3 : 2;
}

/* Use the widest instruction set up to `level`, and name it. */
EXPORT const char *ml_choose(int level) {
    static const char *const names[] = {"SSE2", "AVX2", "AVX-512", "AVX-512 VNNI"};
    level = MAX(0, MIN(level, widest_level()));
    kernels = level >= 2 ? avx512_kernels : level ? avx2_kernels : baseline_kernels;
    has_byte_products = level == 3;
    return names[level];
}
#else
EXPORT const char *ml_choose(int level) { return (void)level, "NEON"; }
#endif

/* Reading NumPy's arrays. These are the fields that its binary interface fixes, after the header
 * that every Python object has. library.py tests them before it lets anything run. */

typedef struct {
    char *data;
    int rank;
    const intptr_t *shape, *strides;
    void *base;
    char *type;
} ndarray;
typedef struct {
    void *scalar;
    char kind, letter, order, unused;
    int number;
    uint64_t flags;
    intptr_t size;
} ndtype;
static idx header_bytes, address_of_none, array_class;

EXPORT void ml_start(idx header, idx none, idx ndarray) {
    header_bytes = header, address_of_none = none, array_class = ndarray;
}

static int read_array(idx address, array *a) {
    const ndarray *given = (const ndarray *)(intptr_t)(address + header_bytes);
    /* The header ends with the class. */
    if (((const intptr_t *)given)[-1] != array_class) return 0;
    const ndtype *type = (const ndtype *)(given->type + header_bytes);
    const idx size = type->size;
    if (given->rank > MOST_AXES || type->order == '>' || size < 1 || size > 16
        || (size & (size - 1)))
        return 0;
    if (type->kind != 'f' && type->kind != 'i' && type->kind != 'u' && type->kind != 'b'
        && type->kind != 'c')
        return 0;
    const int shift = __builtin_ctzll(size);
    a->data = given->data, a->rank = given->rank, a->type = TYPE(type->kind, size);
    idx misfit = (intptr_t)a->data, count = 1;
    for (int i = 0; i < a->rank; i++) {
        const idx stride = given->shape[i] > 1 ? given->strides[i] : 0;
        a->shape[i] = given->shape[i], a->stride[i] = stride >> shift, misfit |= stride;
        if (__builtin_mul_overflow(count, MAX(a->shape[i], 1), &count)) return 0;
    }
    return count <= MOST_VALUES && !(misfit & (size - 1));
}

/* Write an array's address, type, rank, sizes and strides as this library sees them. */
EXPORT int ml_describe(idx address, idx *words) {
    array a;
    if (!read_array(address, &a)) return DECLINED;
    *words++ = (intptr_t)a.data, *words++ = a.type, *words++ = a.rank;
    for (int i = 0; i < a.rank; i++) *words++ = a.shape[i], *words++ = a.stride[i];
    return DONE;
}

/* Give the order of a result's axes, in four bits for each. The words are the result's rank, the
 * number of arrays, and the arrays. */
EXPORT idx ml_axis_order(const idx *words) {
    array found[MOST_OPERANDS], *like[MOST_OPERANDS];
    int order[MOST_AXES];
    if (words[0] > MOST_AXES || words[1] > MOST_OPERANDS) return -1;
    for (idx i = 0; i < words[1]; i++)
        if (!read_array(words[2 + i], like[i] = &found[i]) || found[i].rank > words[0]) return -1;
    axis_order((int)words[0], like, words[1], order);
    idx packed = 0;
    for (idx i = 0; i < words[0]; i++) packed |= (idx)order[i] << 4 * i;
    return packed;
}

EXPORT void ml_release_prepared(idx *store) { release_prepared(store); }
EXPORT void ml_trim(void) { forget_spare_blocks(); }

/* Running one kernel. The words are its code, the number of threads, the numbers of arrays,
 * integers and reals, and then those themselves. */

__attribute__((noinline)) int attempt(kernel *run, call *c) {
    switch (setjmp(c->escape)) {
    case 0: return run(c), DONE;
    case NO_MEMORY: return NO_MEMORY;
    default: return DECLINED;
    }
}

EXPORT int ml_call(const idx *words) {
    const idx count = words[2];
    if (words[0] < 0 || words[0] >= KERNEL_COUNT) return DECLINED;
    array **arrays = malloc(count * (sizeof(array *) + sizeof(array)) + 1);
    if (!arrays) return NO_MEMORY;
    int status = DONE;
    for (idx i = 0; i < count; i++) {
        arrays[i] = words[5 + i] == address_of_none ? 0 : (array *)(arrays + count) + i;
        if (arrays[i] && !read_array(words[5 + i], arrays[i])) status = DECLINED;
    }
    call c;
    c.arrays = arrays, c.array_count = count, c.temporaries = 0;
    c.integers = words + 5 + count, c.integer_count = words[3];
    c.reals = (const double *)(c.integers + words[3]), c.real_count = words[4];
    c.threads = (int)MAX(1, MIN(words[1], MOST_THREADS));
    if (status == DONE) status = attempt(kernels[words[0]], &c);
    release_temporaries(&c, 0);
    free(arrays);
    return status;
}

/* Running a list of instructions */

typedef struct {
    array view;
    block *owner;
    enum { UNSET, HAS_LAYOUT, HAS_VALUES } state;
} value;

/* `code` starts with these counts. A request has two words, the paused run and the threads, and
 * then the inputs, the outputs, the numbers, and room for the strides of each output. */
typedef struct {
    idx words, registers, constants, inputs, outputs, numbers;
} counts;

typedef struct {
    call call;
    const counts *counts;
    const idx *next, *constants, *inputs, *outputs, *numbers;
    idx *strides;
    int status;
    value registers[];
} run;

static void read_shape(call *c, idx first, array *a) {
    REQUIRE(first <= c->integer_count && c->integer_count - first <= MOST_AXES);
    a->rank = (int)(c->integer_count - first);
    for (idx i = 0, count = 1; i < a->rank; i++) {
        a->shape[i] = integer(c, first + i, 0, MOST_VALUES);
        count = times(c, count, MAX(a->shape[i], 1));
    }
}

static void give_memory(call *c, value *v) {
    if (!(v->owner = take_block(count_of(&v->view) * SIZE_OF(v->view.type)))) fail(c, NO_MEMORY);
    v->view.data = v->owner->data;
}

/* Let a result overwrite an operand that nothing else will read, while that is in the cache. */
static int take_over(value *v, const value *old) {
    const array *a = &v->view, *b = &old->view;
    if (!old->owner || old->owner->users != 1 || a->type != b->type || a->rank != b->rank) return 0;
    for (int i = 0; i < a->rank; i++)
        if (a->shape[i] != b->shape[i] || (a->shape[i] > 1 && a->stride[i] != b->stride[i]))
            return 0;
    v->owner = old->owner, v->owner->users++, v->view.data = b->data;
    return 1;
}

static void copy_between(call *c, array *to, array *from) {
    array *const pair[] = {to, from};
    c->arrays = pair, c->array_count = 2;
    kernels[KERNEL_copy](c);
}

/* Give the array that Python made for an output, as row-major. Its type and shape have to be those
 * that the program computed. */
static array output_like(run *r, idx place, const array *wanted) {
    call *c = &r->call;
    array made;
    REQUIRE(read_array(r->outputs[place], &made) && made.type == wanted->type);
    REQUIRE(made.rank == wanted->rank
            && !memcmp(made.shape, wanted->shape, made.rank * sizeof(idx)));
    set_dense_strides(&made, 0);
    return made;
}

/* Make room for a value. The integers are its type; the output whose memory it uses, if any; the
 * order of its axes, in four bits for each, or -1 to follow the other operands; and its shape. */
static void allocate(run *r, value *v) {
    call *c = &r->call;
    int order[MOST_AXES];
    const idx type = integer(c, 0, 0, 0xffff), size = SIZE_OF(type);
    const idx place = integer(c, 1, MAY_TAKE_OVER, r->counts->outputs - 1);
    REQUIRE(size && size <= 16 && !(size & (size - 1)));
    read_shape(c, 3, &v->view);
    v->view.type = (int)type;
    for (idx i = 1; i < c->array_count; i++) REQUIRE(maybe_empty(c, i)->rank <= v->view.rank);
    axis_order(v->view.rank, c->arrays + 1, c->array_count - 1, order);
    for (idx i = 0, seen = 0, packed = c->integers[2]; packed >= 0 && i < v->view.rank;
         i++, packed >>= 4) {
        order[i] = packed & 15;
        REQUIRE(order[i] < v->view.rank && !(seen >> order[i] & 1));
        seen |= 1 << order[i];
    }
    set_dense_strides(&v->view, order);
    if (place == NO_EXPORT || (place == MAY_TAKE_OVER && !take_over(v, (value *)maybe_empty(c, 1))))
        give_memory(c, v);
    if (place >= 0) {
        array made;
        REQUIRE(read_array(r->outputs[place], &made) && made.type == type);
        REQUIRE(count_of(&made) == count_of(&v->view));
        v->view.data = made.data;
    }
    v->state = place == LAYOUT_ONLY ? HAS_LAYOUT : HAS_VALUES;
}

/* Copy a value into an output, unless it is there already. The integers are the output's number,
 * and whether the value may keep its own order of axes. */
static void export(run *r, array *from) {
    call *c = &r->call;
    const idx place = integer(c, 0, 0, r->counts->outputs - 1);
    array to = output_like(r, place, from);
    int order[MOST_AXES], is_there = to.data == from->data;
    const array row_major = to;
    if (integer(c, 1, 0, 1)) axis_order(to.rank, &from, 1, order), set_dense_strides(&to, order);
    for (int i = 0; i < to.rank; i++) {
        r->strides[place * MOST_AXES + i] = to.stride[i] * SIZE_OF(to.type);
        if (to.shape[i] > 1 && to.stride[i] != from->stride[i]) is_there = 0;
        if (to.shape[i] > 1 && to.stride[i] != row_major.stride[i]) r->status = DONE_IN_OTHER_ORDER;
    }
    if (is_there) return;
    array source = *from;
    if (to.data == from->data) {
        source.data = temporary(c, count_of(from), SIZE_OF(from->type));
        set_dense_strides(&source, 0);
        copy_between(c, &source, from);
    }
    copy_between(c, &to, &source);
}

static void make_view(call *c, idx code, value *v, value *from) {
    if (code == OP_transpose) transpose_view(c, &from->view, &v->view);
    else if (code == OP_slice) slice_view(c, &from->view, &v->view);
    else read_shape(c, 0, &v->view), v->view.type = from->view.type;
    if (code == OP_broadcast) broadcast_view(c, &from->view, &v->view);
    v->state = from->state;
    if (code == OP_reshape) {
        REQUIRE(count_of(&v->view) == count_of(&from->view));
        if (!reshape_in_place(&from->view, &v->view)) {
            REQUIRE(from->state == HAS_VALUES);
            give_memory(c, v);
            array dense = from->view;
            dense.data = v->view.data;
            set_dense_strides(&dense, 0), set_dense_strides(&v->view, 0);
            copy_between(c, &dense, &from->view);
            return;
        }
    }
    if ((v->owner = from->owner)) v->owner->users++;
}

static void drop(value *v) {
    if (v->owner) release_block(v->owner);
    v->owner = 0, v->state = UNSET;
}

static idx number_at(run *r, const idx *pair) {
    call *c = &r->call;
    REQUIRE(!pair[0] || (0 <= pair[1] && pair[1] < r->counts->numbers));
    return pair[0] ? r->numbers[pair[1]] : pair[1];
}

static void run_instruction(run *r, const idx *end) {
    call *c = &r->call;
    array *arrays[MOST_OPERANDS];
    idx integers[MOST_NUMBERS];
    double reals[MOST_NUMBERS];
    const idx *word = r->next;
    REQUIRE(end - word >= 4);
    const uint64_t code = word[0], count = word[1], wholes = word[2], fractions = word[3];
    REQUIRE(code < OP_COUNT && count <= MOST_OPERANDS && wholes <= MOST_NUMBERS);
    REQUIRE(fractions <= MOST_NUMBERS
            && (uint64_t)(end - word) >= 4 + count + 2 * (wholes + fractions));
    word += 4;
    const int makes_value = code >= OP_load && code <= OP_broadcast;
    for (uint64_t i = 0; i < count; i++, word++) {
        REQUIRE(-1 <= *word && *word < r->counts->registers);
        value *v = *word < 0 ? 0 : &r->registers[*word];
        if (makes_value && !i) REQUIRE(v && v->state == UNSET);
        else
            REQUIRE(!v || v->state == HAS_VALUES || (v->state && (makes_value || code == OP_drop)));
        arrays[i] = v ? &v->view : 0;
    }
    for (uint64_t i = 0; i < wholes; i++, word += 2) integers[i] = number_at(r, word);
    for (uint64_t i = 0; i < fractions; i++, word += 2)
        memcpy(&reals[i], &(idx){number_at(r, word)}, sizeof(double));
    r->next = word;
    c->arrays = arrays, c->integers = integers, c->reals = reals;
    c->array_count = count, c->integer_count = wholes, c->real_count = fractions;

    if (code < KERNEL_COUNT) {
        kernels[code](c);
        return;
    }
    value *v = (value *)maybe_empty(c, 0);
    if (code == OP_load) {
        const idx is_constant = integer(c, 0, 0, 1);
        const idx place =
            integer(c, 1, 0, (is_constant ? r->counts->constants : r->counts->inputs) - 1);
        REQUIRE(read_array((is_constant ? r->constants : r->inputs)[place], &v->view));
        v->state = HAS_VALUES;
    } else if (code == OP_allocate) allocate(r, v);
    else if (code == OP_export) export(r, &v->view);
    else if (code == OP_drop)
        for (uint64_t i = 0; i < count; i++) drop((value *)maybe_empty(c, i));
    else make_view(c, code, v, (value *)maybe_empty(c, 1));
}

/* Python cannot raise KeyboardInterrupt while this runs, so a long run pauses now and then. */
static void run_for_a_while(call *c) {
    run *r = (run *)c;
    const idx *end = (const idx *)r->counts + r->counts->words;
    double pause_at = 0;
    for (int kernels_run = 0; r->next < end;) {
        const int is_kernel = *r->next < KERNEL_COUNT;
        run_instruction(r, end);
        if (c->temporaries) release_temporaries(c, 0);
        if (!is_kernel || ++kernels_run % 4) continue;
        const double now = seconds_now();
        if (!pause_at) pause_at = now + SECONDS_BETWEEN_PAUSES;
        else if (now > pause_at) return;
    }
    r->next = 0;
}

EXPORT void ml_abandon(idx *request) {
    run *r = (run *)(intptr_t)request[0];
    if (!r) return;
    release_temporaries(&r->call, 0);
    for (idx i = 0; i < r->counts->registers; i++) drop(&r->registers[i]);
    free(r), request[0] = 0;
}

EXPORT int ml_run(const idx *code, const idx *constants, idx *request) {
    run *r = (run *)(intptr_t)request[0];
    if (!r) {
        const counts *n = (const counts *)code;
        if (!(r = malloc(sizeof *r + n->registers * sizeof(value)))) return NO_MEMORY;
        for (idx i = 0; i < n->registers; i++)
            r->registers[i].owner = 0, r->registers[i].state = UNSET;
        r->counts = n, r->next = (const idx *)(n + 1), r->constants = constants, r->status = DONE;
        r->inputs = request + 2, r->outputs = r->inputs + n->inputs;
        r->numbers = r->outputs + n->outputs, r->strides = (idx *)r->numbers + n->numbers;
        r->call.temporaries = 0, r->call.threads = (int)MAX(1, MIN(request[1], MOST_THREADS));
        request[0] = (intptr_t)r;
    }
    int status = attempt(run_for_a_while, &r->call);
    if (status == DONE && r->next) return PAUSED;
    if (status == DONE) status = r->status;
    ml_abandon(request);
    return status;
}
