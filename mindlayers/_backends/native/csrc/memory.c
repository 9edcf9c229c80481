/* Memory for values, for scratch work and for prepared weights. */
#include <stdatomic.h>
#include <stdlib.h>
#ifdef __linux__
#include <sys/mman.h>
#endif

#include "engine.h"
#include "system.h"

#define MIB ((idx)1 << 20)
#define MOST_SPARE (256 * MIB)
#define MOST_PREPARED (512 * MIB)

/* Large blocks are kept for reuse, as faulting their pages in again costs more than filling them.
 * Under AddressSanitizer every block has its exact size and is freed at once, so that it sees any
 * stray access. */
#ifdef CHECKED_MEMORY
#define LEAST_SPARE INT64_MAX
#else
#define LEAST_SPARE (32 << 10)
#endif

static mutex guard = NEW_MUTEX;
static block *spare; /* the most recently used comes first */
static idx spare_bytes, used_bytes, most_used_bytes;
static _Atomic idx prepared_bytes;

#ifndef _WIN32
static void hold(void) { lock(&guard); }
static void let_go(void) { unlock(&guard); }
__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(hold, let_go, let_go); }
#endif

static block *new_block(idx bytes) {
#ifdef CHECKED_MEMORY
    block *b = malloc(sizeof *b + bytes);
    if (b) *b = (block){.data = (char *)(b + 1), .bytes = bytes};
#else
    block *b = malloc(sizeof *b + 64 + bytes);
    if (b) *b = (block){.data = (char *)(((uintptr_t)(b + 1) + 63) & -64), .bytes = bytes};
#endif
#ifdef MADV_HUGEPAGE
    if (b && bytes >= 4 * MIB)
        madvise((void *)(((uintptr_t)b->data + 4095) & -4096), bytes - 4096, MADV_HUGEPAGE);
#endif
    return b;
}

/* Free the oldest spare blocks, so that the rest take at most `bytes`. It needs the lock. */
static void keep_spare(idx bytes) {
    block **link = &spare;
    for (spare_bytes = 0; *link;) {
        block *b = *link;
        if (spare_bytes + b->bytes <= bytes) spare_bytes += b->bytes, link = &b->next;
        else *link = b->next, free(b);
    }
}

static block *take_large_block(idx bytes) {
    block **best = 0, *b;
    lock(&guard);
    for (block **link = &spare; *link; link = &(*link)->next) {
        const idx size = (*link)->bytes;
        if (size >= bytes && size <= 2 * bytes && (!best || size < (*best)->bytes)) best = link;
    }
    if (best) {
        b = *best, *best = b->next, spare_bytes -= b->bytes;
    } else {
        /* Whatever sizes come, the blocks together stay within twice the most ever in use. */
        const idx room = 2 * MAX(most_used_bytes, used_bytes + bytes) - used_bytes - bytes;
        if (spare_bytes > room) keep_spare(room);
        if (!(b = new_block(bytes))) keep_spare(0), b = new_block(bytes);
    }
    if (b) used_bytes += b->bytes, most_used_bytes = MAX(most_used_bytes, used_bytes);
    unlock(&guard);
    return b;
}

block *take_block(idx bytes) {
    block *b = bytes < LEAST_SPARE ? new_block(bytes) : take_large_block(bytes);
    if (b) b->users = 1;
    return b;
}

void release_block(block *b) {
    if (!b || --b->users) return;
    if (b->bytes < LEAST_SPARE) {
        free(b);
        return;
    }
    lock(&guard);
    used_bytes -= b->bytes, spare_bytes += b->bytes;
    b->next = spare, spare = b;
    if (spare_bytes > MOST_SPARE) keep_spare(MOST_SPARE);
    unlock(&guard);
}

void forget_spare_blocks(void) {
    lock(&guard);
    keep_spare(0), most_used_bytes = used_bytes;
    unlock(&guard);
}

static void *add_temporary(call *c, block *b) {
    if (!b) fail(c, NO_MEMORY);
    b->next = c->temporaries, c->temporaries = b;
    return b->data;
}

void *temporary(call *c, idx count, idx size) {
    return add_temporary(c, take_block(times(c, count, size)));
}

void release_temporaries(call *c, const block *newest_kept) {
    while (c->temporaries != newest_kept) {
        block *b = c->temporaries;
        c->temporaries = b->next;
        if (b->users) release_block(b);
        else free(b); /* room for a prepared weight that was not kept */
    }
}

/* A store is an int64 array that Python keeps beside a weight: a count of uses, and then slots
 * for pointers to blocks. Such a block starts with the label of what it holds. */
enum { STORE_SLOTS = 15, LABEL_BYTES = 192 };
typedef struct {
    array weight;
    idx form;
} label;
_Static_assert(sizeof(label) <= LABEL_BYTES, "a label has to fit before the values");

static _Atomic idx *words_of(call *c, const array *store) {
    REQUIRE(store->type == I64 && store->rank == 1 && store->shape[0] == STORE_SLOTS + 1
            && store->stride[0] == 1);
    return (_Atomic idx *)store->data;
}

static int holds(const block *b, const array *weight, idx form) {
    const label *l = (const label *)b->data;
    const size_t bytes = weight->rank * sizeof(idx);
    return l->form == form && l->weight.data == weight->data && l->weight.type == weight->type
           && l->weight.rank == weight->rank && !memcmp(l->weight.shape, weight->shape, bytes)
           && !memcmp(l->weight.stride, weight->stride, bytes);
}

void *find_prepared(call *c, const array *store, const array *weight, idx form) {
    for (int slot = 1; store && slot <= STORE_SLOTS; slot++) {
        const block *b = (const block *)(intptr_t)words_of(c, store)[slot];
        if (!b) break;
        if (holds(b, weight, form)) return b->data + LABEL_BYTES;
    }
    return 0;
}

/* A weight that is used only once, as in reading a prompt, is not worth a second copy. */
int is_worth_preparing(call *c, const array *store, idx bytes) {
    return store && words_of(c, store)[0]++ > 0 && prepared_bytes + bytes <= MOST_PREPARED;
}

void *room_for_prepared(call *c, idx count, idx size) {
    return (char *)add_temporary(c, new_block(LABEL_BYTES + times(c, count, size))) + LABEL_BYTES;
}

/* `values` stay valid until the kernel ends, even if there is no room to keep them. */
void keep_prepared(call *c, const array *store, const array *weight, idx form, void *values) {
    block **link = &c->temporaries;
    while ((*link)->data + LABEL_BYTES != values) link = &(*link)->next;
    block *b = *link, *next = b->next;
    *(label *)b->data = (label){*weight, form};
    _Atomic idx *words = words_of(c, store);
    if ((prepared_bytes += b->bytes) <= MOST_PREPARED)
        for (int slot = 1; slot <= STORE_SLOTS; slot++) {
            idx found = 0;
            if (atomic_compare_exchange_strong(&words[slot], &found, (idx)(intptr_t)b)) {
                *link = next;
                return;
            }
            if (holds((const block *)(intptr_t)found, weight, form)) break;
        }
    prepared_bytes -= b->bytes;
}

void release_prepared(idx *store) {
    for (int slot = 1; slot <= STORE_SLOTS && store[slot]; slot++) {
        block *b = (block *)(intptr_t)store[slot];
        prepared_bytes -= b->bytes, store[slot] = 0;
        free(b);
    }
}
