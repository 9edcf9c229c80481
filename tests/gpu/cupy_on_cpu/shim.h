// Lets a host C++ compiler build CUDA kernels. scheduler.cpp runs them.
// C++17's special functions, such as Bessel's, would be instantiated again for every kernel.
#define _GLIBCXX_BITS_SPECFUN_H

#include <assert.h>
#include <math.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include <type_traits>
#include <utility>

#include <cuda_fp16.h>  // has host implementations, and defines dim3, float4 and the like

#undef __shared__
#undef __global__
#undef __launch_bounds__
#define __shared__ static
#define __global__
#define __launch_bounds__(...)
#define __CUDACC_VER_MAJOR__ 13

extern uint3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;

extern "C" {
extern void* emu_shared;  // the dynamic shared memory
void emu_block_barrier();
void emu_warp_barrier();
unsigned emu_lane();
void emu_exchange(void* value, size_t size, unsigned lane);
int emu_run(void (*body)(void**), const unsigned* shape, void** arguments, int backwards);
}

template <class... Parameters, size_t... I>
void emu_call(void (*kernel)(Parameters...), void** arguments, std::index_sequence<I...>) {
  kernel(*(Parameters*)arguments[I]...);
}
template <class... Parameters>
void emu_call(void (*kernel)(Parameters...), void** arguments) {
  static_assert((0 + ... + sizeof(Parameters)) <= 4096, "a launch takes 4 KiB of parameters");
  emu_call(kernel, arguments, std::index_sequence_for<Parameters...>{});
}

// Writes the size of each parameter, which a graph needs in order to keep their values.
template <class... Parameters>
int emu_sizes(void (*)(Parameters...), size_t* sizes) {
  ((*sizes++ = sizeof(Parameters)), ...);
  return sizeof...(Parameters);
}

#define EMU_EXPORT(name, ...)                                                               \
  extern "C" __attribute__((externally_visible)) int emu_##name(                            \
      const unsigned* shape, void** arguments, int backwards) {                             \
    return emu_run([](void** p) { emu_call(__VA_ARGS__, p); }, shape, arguments, backwards); \
  }                                                                                         \
  extern "C" __attribute__((externally_visible)) int emu_sizes_##name(size_t* sizes) {      \
    return emu_sizes(__VA_ARGS__, sizes);                                                   \
  }

inline void __syncthreads() { emu_block_barrier(); }
inline void __syncwarp(unsigned = ~0u) { emu_warp_barrier(); }

template <class T> T emu_shuffle(T value, unsigned lane, int width) {
  assert(width == warpSize);
  emu_exchange(&value, sizeof value, lane);
  return value;
}
template <class T> T __shfl_sync(unsigned, T value, int lane, int width = warpSize) {
  return emu_shuffle(value, lane % warpSize, width);
}
template <class T> T __shfl_xor_sync(unsigned, T value, int mask, int width = warpSize) {
  return emu_shuffle(value, emu_lane() ^ mask, width);
}
template <class T> T __shfl_down_sync(unsigned, T value, int distance, int width = warpSize) {
  return emu_shuffle(value, emu_lane() + distance, width);
}

// Threads take turns, so a plain update is atomic.
#define EMU_ATOMIC(name, T, result) \
  inline T name(T* place, T value) { T old = *place; *place = result; return old; }
#define EMU_INTEGER_ATOMICS(T)                          \
  EMU_ATOMIC(atomicAdd, T, old + value)                 \
  EMU_ATOMIC(atomicMin, T, old < value ? old : value)   \
  EMU_ATOMIC(atomicMax, T, old > value ? old : value)   \
  EMU_ATOMIC(atomicExch, T, value)
EMU_INTEGER_ATOMICS(int)
EMU_INTEGER_ATOMICS(unsigned)
EMU_INTEGER_ATOMICS(unsigned long long)
EMU_ATOMIC(atomicAdd, float, old + value)
EMU_ATOMIC(atomicAdd, double, old + value)
EMU_ATOMIC(atomicAdd, __half, old + value)
template <class T, class U, class V> T atomicCAS(T* place, U expected, V value) {
  T old = *place;
  if (old == (T)expected) *place = value;
  return old;
}

template <class A, class B, class C = std::common_type_t<A, B>>
std::enable_if_t<std::is_arithmetic_v<C>, C> max(A a, B b) {
  if constexpr (std::is_floating_point_v<C>) return fmax((C)a, (C)b);
  else return a > b ? a : b;
}
template <class A, class B, class C = std::common_type_t<A, B>>
std::enable_if_t<std::is_arithmetic_v<C>, C> min(A a, B b) {
  if constexpr (std::is_floating_point_v<C>) return fmin((C)a, (C)b);
  else return a < b ? a : b;
}

#define EMU_BIT_CAST(name, To, From) \
  inline To name(From from) { To to; memcpy(&to, &from, sizeof to); return to; }
EMU_BIT_CAST(__float_as_int, int, float)
EMU_BIT_CAST(__int_as_float, float, int)
EMU_BIT_CAST(__float_as_uint, unsigned, float)
EMU_BIT_CAST(__uint_as_float, float, unsigned)
EMU_BIT_CAST(__double_as_longlong, long long, double)
EMU_BIT_CAST(__longlong_as_double, double, long long)

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float rsqrt(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
