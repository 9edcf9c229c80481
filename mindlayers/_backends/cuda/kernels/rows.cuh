// A row is shared by blockDim.x threads: either one warp, or the whole block.
#define FOR_EACH_ROW(row, rows)                                           \
  for (Index row = blockIdx.x * blockDim.y + threadIdx.y; row < (rows);   \
       row += gridDim.x * blockDim.y)
#define FOR_EACH_COLUMN(column, width) \
  for (Index column = threadIdx.x; column < (width); column += blockDim.x)

// Combines the values of a row's threads in a fixed order, and gives each of them the result.
template <class V, class Combine>
__device__ V across_row(V value, Combine combine) {
  for (int distance = 16; distance; distance /= 2)
    value = combine(value, __shfl_xor_sync(0xffffffffu, value, distance));
  if (blockDim.x == 32) return value;

  __shared__ V of_warp[32];
  __syncthreads();  // the last call's readers have finished
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  value = of_warp[0];
  for (unsigned warp = 1; warp < blockDim.x / 32; warp++) value = combine(value, of_warp[warp]);
  return value;
}

// The sum of `term(column)` over a row.
template <class Term>
__device__ auto row_sum(Index width, Term term) {
  typedef decltype(term(0)) V;
  V total = 0;
  FOR_EACH_COLUMN(column, width) total += term(column);
  return across_row(total, [](V a, V b) { return a + b; });
}

// The largest `term(column)` of a row. NaNs are passed over: they show in the sum that follows.
template <class Term>
__device__ Acc row_max(Index width, Term term) {
  Acc peak = -infinity();
  FOR_EACH_COLUMN(column, width) peak = fmax(peak, term(column));
  return across_row(peak, [](Acc a, Acc b) { return fmax(a, b); });
}
