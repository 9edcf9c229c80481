/* The pool of threads. The caller works too, and never waits for a worker that has not begun.
 *
 * Each thread starts on its own run of the items, so that it meets the same weights in its cache
 * from one job to the next, and then helps with the others' runs.
 */
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

#include "engine.h"
#include "system.h"

#define SPIN_SECONDS 300e-6 /* longer than Python takes between two kernels */

static struct {
    struct {
        _Alignas(64) _Atomic idx next;
        idx end;
    } runs[MOST_THREADS];
    task *work;
    const void *job;
    int threads, started;
    idx jobs;
    _Alignas(64) _Atomic idx open; /* the number of the job that workers may join, or 0 */
    _Alignas(64) _Atomic int inside;
    _Alignas(64) _Atomic int sleepers, taken;
} pool;
static mutex bedroom = NEW_MUTEX;
static alarm_bell bell = NEW_BELL;

double seconds_now(void) {
#ifdef _WIN32
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks), QueryPerformanceFrequency(&rate);
    return (double)ticks.QuadPart / rate.QuadPart;
#else
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
#endif
}

INLINE void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void take_items(int worker) {
    for (int turn = 0; turn < pool.threads; turn++) {
        const int owner = (worker + turn) % pool.threads;
        for (idx item; (item = pool.runs[owner].next++) < pool.runs[owner].end;)
            pool.work(pool.job, item, worker);
    }
}

static idx await_job(idx last) {
    idx open;
    const double bedtime = seconds_now() + SPIN_SECONDS;
    /* Yielding costs little, and lets the caller run if the system has put it on this same core. */
    for (int spins = 1; spins % 256 || (give_way(), seconds_now() < bedtime); spins++, relax())
        if ((open = pool.open) && open != last) return open;
    lock(&bedroom);
    pool.sleepers++;
    if (!(open = pool.open) || open == last) sleep_on(&bell, &bedroom);
    pool.sleepers--;
    unlock(&bedroom);
    return 0; /* The job that woke this thread may be over, but others usually follow it. */
}

static void serve(int worker) {
    for (idx last = 0;;) {
        const idx job = await_job(last);
        if (!job) continue;
        last = job;
        pool.inside++;
        if (pool.open == job && worker < pool.threads) take_items(worker);
        pool.inside--;
    }
}

#ifdef _WIN32
static DWORD WINAPI enter(void *worker) { return serve((int)(intptr_t)worker), 0; }

static int start_worker(intptr_t worker) {
    const HANDLE thread = CreateThread(0, 1 << 20, enter, (void *)worker, 0, 0);
    return thread && CloseHandle(thread);
}
#else
static void *enter(void *worker) { return serve((int)(intptr_t)worker), (void *)0; }

/* A worker takes no signals, so Ctrl-C goes to one of Python's threads. */
static int start_worker(intptr_t worker) {
    pthread_t thread;
    pthread_attr_t settings;
    sigset_t all, before;
    pthread_attr_init(&settings);
    pthread_attr_setdetachstate(&settings, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&settings, 1 << 20);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const int failed = pthread_create(&thread, &settings, enter, (void *)worker);
    pthread_sigmask(SIG_SETMASK, &before, 0);
    pthread_attr_destroy(&settings);
    return !failed;
}

/* A forked child has none of its parent's threads. */
static void start_afresh(void) {
    pool.started = 0, pool.open = 0, pool.inside = 0, pool.sleepers = 0, pool.taken = 0;
    bedroom = (mutex)NEW_MUTEX, bell = (alarm_bell)NEW_BELL;
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(0, 0, start_afresh); }
#endif

/* Run `work` on every item, on up to `threads` threads. If another caller is using the pool, this
 * thread does all the items itself. */
void share(int threads, idx items, task *work, const void *job) {
    threads = (int)MIN(threads, items);
    if (threads <= 1 || atomic_exchange(&pool.taken, 1)) {
        for (idx item = 0; item < items; item++) work(job, item, 0);
        return;
    }
    while (pool.started < threads - 1 && start_worker(pool.started + 1)) pool.started++;
    pool.work = work, pool.job = job, pool.threads = threads;
    for (int i = 0; i < threads; i++) {
        atomic_store_explicit(&pool.runs[i].next, items * i / threads, memory_order_relaxed);
        pool.runs[i].end = items * (i + 1) / threads;
    }
    pool.open = ++pool.jobs;
    if (pool.sleepers) lock(&bedroom), unlock(&bedroom), ring(&bell);
    take_items(0);
    pool.open = 0;
    for (unsigned spins = 1; pool.inside; spins++) spins % 256 ? relax() : (void)give_way();
    pool.taken = 0;
}
