// Runs a launch block by block. A block's threads are fibres, which give way at barriers.
#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>
#ifdef __SSE__
#include <xmmintrin.h>
#endif

struct Index { unsigned x, y, z; };
Index threadIdx, blockIdx, blockDim, gridDim;

namespace {

enum State { READY, AT_BLOCK_BARRIER, AT_WARP_BARRIER, DONE };
enum Fault { NONE, DEADLOCK, BAD_SHAPE };
constexpr unsigned MAX_THREADS = 1024, WARP = 32;
constexpr size_t STACK_BYTES = 1 << 16;

struct Fibre {
  ucontext_t context;
  jmp_buf resume;
  bool started;
};

Fibre scheduler, fibres[MAX_THREADS];
State states[MAX_THREADS];
uint64_t lanes[MAX_THREADS];
unsigned current;
void (*kernel)(void**);
void** parameters;

void switch_to(Fibre& from, Fibre& to) {
#ifdef __SANITIZE_ADDRESS__
  swapcontext(&from.context, &to.context);
#else
  // swapcontext makes a system call each time, so a context only serves to start a fibre.
  from.started = true;
  if (_setjmp(from.resume)) return;
  if (to.started) _longjmp(to.resume, 1);
  setcontext(&to.context);
#endif
}

void wait_in(State state) {
  states[current] = state;
  switch_to(fibres[current], scheduler);
}

void run_fibre() {
  for (;;) {
    kernel(parameters);
    wait_in(DONE);
  }
}

void reset(Fibre& fibre) {
  void* stack = fibre.context.uc_stack.ss_sp ? fibre.context.uc_stack.ss_sp : malloc(STACK_BYTES);
  getcontext(&fibre.context);
  fibre.context.uc_stack.ss_sp = stack;
  fibre.context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&fibre.context, run_fibre, 0);
  fibre.started = false;
}

void resume(unsigned thread) {
  current = thread;
  threadIdx = {thread % blockDim.x, thread / blockDim.x % blockDim.y,
               thread / (blockDim.x * blockDim.y)};
  switch_to(scheduler, fibres[thread]);
}

// Wakes the threads from `first` up to `end`, if all live ones wait at this kind of barrier.
bool release(unsigned first, unsigned end, State barrier) {
  bool waiting = false;
  for (unsigned t = first; t < end; t++) {
    if (states[t] == barrier) waiting = true;
    else if (states[t] != DONE) return false;
  }
  for (unsigned t = first; t < end; t++)
    if (states[t] == barrier) states[t] = READY;
  return waiting;
}

Fault run_block(unsigned threads, bool backwards) {
  for (unsigned t = 0; t < threads; t++) {
    if (states[t] != DONE) reset(fibres[t]);  // new, or stranded by a deadlock
    states[t] = READY;
  }
  // Each warp runs as far as it can before the next starts: the largest skew a GPU may show.
  unsigned warps = (threads + WARP - 1) / WARP;
  do {
    for (unsigned w = 0; w < warps; w++) {
      unsigned first = WARP * (backwards ? warps - 1 - w : w);
      unsigned end = first + WARP < threads ? first + WARP : threads;
      do {
        for (unsigned i = first; i < end; i++) {
          unsigned thread = backwards ? first + end - 1 - i : i;
          if (states[thread] == READY) resume(thread);
        }
      } while (release(first, end, AT_WARP_BARRIER));
    }
  } while (release(0, threads, AT_BLOCK_BARRIER));
  for (unsigned t = 0; t < threads; t++)
    if (states[t] != DONE) return DEADLOCK;
  return NONE;
}

// CuPy compiles with -ftz=true. An x86 can flush subnormals too, though it does so for doubles also.
struct FlushToZero {
#ifdef __SSE__
  unsigned before = _mm_getcsr();
  FlushToZero() { _mm_setcsr(before | 0x8040); }  // of results, and of operands
  ~FlushToZero() { _mm_setcsr(before); }
#endif
};

}  // namespace

extern "C" {

void* emu_shared;
unsigned emu_rank;

void emu_block_barrier() { wait_in(AT_BLOCK_BARRIER); }
void emu_warp_barrier() { wait_in(AT_WARP_BARRIER); }
unsigned emu_lane() { return current % WARP; }

// Swaps `*value` for that of another lane. Every lane of the warp must take part.
void emu_exchange(void* value, size_t size, unsigned lane) {
  memcpy(&lanes[current], value, size);
  wait_in(AT_WARP_BARRIER);
  if (lane < WARP) memcpy(value, &lanes[current / WARP * WARP + lane], size);
  wait_in(AT_WARP_BARRIER);
}

int emu_run(void (*body)(void**), const unsigned* shape, void** arguments, int backwards) {
  gridDim = {shape[0], shape[1], shape[2]};
  blockDim = {shape[3], shape[4], shape[5]};
  emu_rank = shape[6];
  size_t blocks = (size_t)gridDim.x * gridDim.y * gridDim.z;
  size_t threads = (size_t)blockDim.x * blockDim.y * blockDim.z;
  if (!blocks || !threads || threads > MAX_THREADS || blockDim.z > 64 || gridDim.x > INT32_MAX ||
      gridDim.y > 65535 || gridDim.z > 65535)
    return BAD_SHAPE;
  FlushToZero flushing;
  kernel = body;
  parameters = arguments;
  for (size_t i = 0; i < blocks; i++) {
    size_t block = backwards ? blocks - 1 - i : i;
    blockIdx = {unsigned(block % gridDim.x), unsigned(block / gridDim.x % gridDim.y),
                unsigned(block / gridDim.x / gridDim.y)};
    if (Fault fault = run_block(threads, backwards)) return fault;
  }
  return NONE;
}

// CuPy's launchKernel. The launcher is written in Python, and returns None or an error to raise.
struct PyObject;
extern PyObject _Py_NoneStruct, *PyExc_RuntimeError;
void PyErr_SetObject(PyObject*, PyObject*);
typedef PyObject* Launcher(intptr_t, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                           unsigned, intptr_t, intptr_t, intptr_t, int);
static Launcher* launcher;

void emu_set_launcher(Launcher* callback) { launcher = callback; }

PyObject* emu_launch_or_raise(intptr_t function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                              unsigned by, unsigned bz, unsigned shared, intptr_t stream,
                              intptr_t arguments, intptr_t extra, int skip) {
  emu_shared = malloc(shared);
  PyObject* result =
      launcher(function, gx, gy, gz, bx, by, bz, shared, stream, arguments, extra, skip);
  free(emu_shared);
  if (result == &_Py_NoneStruct) return result;
  PyErr_SetObject(PyExc_RuntimeError, result);
  return nullptr;
}
}
