// The sum of squares of each chunk of up to CAPACITY tensors, in double so that none overflows.
#include "common.cuh"
#include "rows.cuh"
#include "tensor_list.cuh"

struct Tensors {
  struct {
    long long first_block, size;
    const T* values;
  } at[CAPACITY];
};

extern "C" __global__ void squared_norm(Tensors tensors, double* __restrict__ sums, Index count) {
  Index number = tensor_of_block(count, [&](Index n) { return tensors.at[n].first_block; });
  auto tensor = tensors.at[number];
  double total = 0;
  FOR_EACH_IN_CHUNK(i, tensor.first_block, tensor.size) {
    double value = Acc(tensor.values[i]);
    total += value * value;
  }
  total = across_row(total, [](double a, double b) { return a + b; });
  if (threadIdx.x == 0) sums[blockIdx.x] = total;
}
