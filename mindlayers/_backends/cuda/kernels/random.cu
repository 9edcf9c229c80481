// Philox4x64-10 (Salmon et al., 2011), word for word as compat/reference/random.py lays it out.
#include "common.cuh"

typedef unsigned long long u64;

// The words start `skip` words into block number `block`.
struct Draw {
  u64 seed, purpose, step, number, block, skip;
  const u64* current_step;  // if not null, it holds the step: a graph repeats its arguments
};

__device__ inline u64 high_product(u64 a, u64 b) {
#ifdef __CUDA_ARCH__
  return __umul64hi(a, b);
#else
  return (unsigned __int128)a * b >> 64;
#endif
}

// Calls use(i, word) for the first `count` words of a draw. A thread makes eight at a time.
template <class Use>
__device__ void for_each_word(Draw draw, Index count, Use use) {
  constexpr u64 M0 = 0xD2E7470EE14C6C93, M1 = 0xCA5A826395121157;
  Index skip = draw.skip;
  u64 step = draw.current_step ? *draw.current_step : draw.step;
  FOR_EACH(block, (skip + count + 7) / 8) {
    u64 c[4] = {draw.block + block + 1, draw.number, step, 0};
    u64 key0 = draw.seed, key1 = draw.purpose;
#pragma unroll
    for (int round = 0; round < 10; round++) {
      u64 high0 = high_product(M0, c[0]), low0 = M0 * c[0];
      c[0] = high_product(M1, c[2]) ^ c[1] ^ key0;
      c[1] = M1 * c[2];
      c[2] = high0 ^ c[3] ^ key1;
      c[3] = low0;
      key0 += 0x9E3779B97F4A7C15;
      key1 += 0xBB67AE8584CAA73B;
    }
#pragma unroll
    for (int word = 0; word < 8; word++) {
      Index i = 8 * block + word - skip;
      if (0 <= i && i < count) use(i, (unsigned)(c[word / 2] >> word % 2 * 32));
    }
  }
}

extern "C" __global__ void random_words(unsigned* __restrict__ words, Draw draw, Index count) {
  for_each_word(draw, count, [&](Index i, unsigned word) { words[i] = word; });
}

// With a null `x`, it makes the mask alone.
extern "C" __global__ void dropout(const T* __restrict__ x, T* __restrict__ y,
                                   bool* __restrict__ keep, Draw draw, Index count, u64 threshold,
                                   Acc scale) {
  for_each_word(draw, count, [&](Index i, unsigned word) {
    keep[i] = word >= threshold;
    if (x) y[i] = T(word >= threshold ? Acc(x[i]) * scale : 0);
  });
}
