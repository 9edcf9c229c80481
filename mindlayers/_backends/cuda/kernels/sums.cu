// Long sums in two passes, so that even a few of them fill the card.
// The array is (samples, columns, positions), and each column gives one sum.
#include "common.cuh"
#include "rows.cuh"
#include "slices.cuh"

// Writes (columns, slices).
extern "C" __global__ void sum_slices(const T* __restrict__ x, double* __restrict__ parts,
                                      Index samples, Index columns, Index positions,
                                      Index slice_length) {
  Slice slice(columns, samples * positions, slice_length);
  double total = 0;
  FOR_EACH_IN(i, slice)
    total += Acc(x[(i / positions * columns + slice.column) * positions + i % positions]);
  total = slice_sum(total);
  if (slice.leads()) parts[slice.column * gridDim.y + blockIdx.y] = total;
}

extern "C" __global__ void add_slices(const double* __restrict__ parts, Acc* __restrict__ sums,
                                      Index columns, Index slices, double divisor) {
  FOR_EACH_ROW(column, columns) {
    double total = row_sum(slices, [&](Index slice) { return parts[column * slices + slice]; });
    if (threadIdx.x == 0) sums[column] = total / divisor;
  }
}
