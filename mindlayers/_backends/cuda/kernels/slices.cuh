// Sums down long columns without atomics. Each column is cut into gridDim.y slices, whose sums
// a second kernel adds up. A block takes one slice of blockDim.x neighbouring columns.
struct Slice {
  Index column, begin, end;

  __device__ Slice(Index columns, Index length, Index slice_length) {
    column = (Index)blockIdx.x * blockDim.x + threadIdx.x;
    begin = blockIdx.y * slice_length;
    end = column < columns ? min(begin + slice_length, length) : begin;
  }

  __device__ bool leads() const { return threadIdx.y == 0 && end > begin; }
};

#define FOR_EACH_IN(i, slice) \
  for (Index i = slice.begin + threadIdx.y; i < slice.end; i += blockDim.y)

// Adds up the values of a slice's threads in a fixed order, and gives each of them the result.
template <class V>
__device__ V slice_sum(V value) {
  __shared__ V values[256];
  unsigned own = threadIdx.y * blockDim.x + threadIdx.x;
  __syncthreads();  // the last call's readers have finished
  values[own] = value;
  __syncthreads();
  for (unsigned half = blockDim.y / 2; half; half /= 2) {
    if (threadIdx.y < half) values[own] += values[own + half * blockDim.x];
    __syncthreads();
  }
  return values[threadIdx.x];
}
