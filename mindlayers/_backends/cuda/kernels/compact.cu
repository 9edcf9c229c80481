// A product with few rows, straight from a narrow weight. It waits on reading that weight.
#include "bfloat16.cuh"
#include "common.cuh"
#include "rows.cuh"

// Values of the type `unsigned short` are the bits of bfloat16.
__device__ inline float widened(unsigned short bits) { return from_bfloat16_bits(bits); }
template <class V> __device__ float widened(V value) { return float(value); }

extern "C" __global__ void compact_linear(const T* __restrict__ x,
                                          const Stored* __restrict__ weight,
                                          const float* __restrict__ scales, float* __restrict__ y,
                                          Index rows, Index outputs, Index width) {
  FOR_EACH_ROW(pair, outputs * rows) {
    Index output = pair / rows, row = pair % rows;
    float scale = scales ? scales[output] : 1;
    float total = row_sum(width, [&](Index c) {
      return float(x[row * width + c]) * (widened(weight[output * width + c]) * scale);
    });
    if (threadIdx.x == 0) y[row * outputs + output] = total;
  }
}
