// One optimiser step for up to CAPACITY tensors. The rule itself is generated, as two macros:
// PER_TENSOR works from `step` and `rate` and fills `uniform`; PER_ELEMENT updates element `i`.
#include "bfloat16.cuh"
#include "tensor_list.cuh"

// What stays the same from step to step, and so is kept on the device.
struct Tensor {
  long long first_block, size;
  T* weight;
  unsigned long long* counter;
  Acc* states[3];
};
struct Gradients {
  const Acc* of[CAPACITY];
};
struct Constants {
  double at[CONSTANTS];
};

// Gives the number of this step. No block may see the new count, so each signs in, in the
// counter's upper bits, and the last to arrive clears those and counts the step.
__device__ inline double count_step(unsigned long long* counter, unsigned long long blocks) {
  constexpr unsigned long long ARRIVAL = 1ull << 40;
  unsigned long long seen = atomicAdd(counter, ARRIVAL);
  if (seen / ARRIVAL == blocks - 1) atomicAdd(counter, 1 - blocks * ARRIVAL);
  return seen % ARRIVAL + 1;
}

extern "C" __global__ void optimizer_step(const Tensor* __restrict__ tensors, Gradients gradients,
                                          Constants constants, double given_rate,
                                          const double* __restrict__ rate_on_card,
                                          const double* __restrict__ factor,
                                          const long long* __restrict__ skip, Index count) {
  if (skip && *skip) return;
  __shared__ Acc uniform[UNIFORMS];
  Index number = tensor_of_block(count, [&](Index n) { return tensors[n].first_block; });
  const Tensor tensor = tensors[number];
  const Acc* gradient = gradients.of[number];
  const Acc gain = factor ? *factor : 1;
  LOAD_CONSTANTS
  if (threadIdx.x == 0) {
    const double step = count_step(tensor.counter, max((tensor.size + CHUNK - 1) / CHUNK, 1ll));
    const double rate = rate_on_card ? *rate_on_card : given_rate;  // a graph would freeze it
    PER_TENSOR
  }
  __syncthreads();
  FOR_EACH_IN_CHUNK(i, tensor.first_block, tensor.size) { PER_ELEMENT }
}
