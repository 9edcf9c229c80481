// One launch over many tensors: each takes a run of blocks, and each block CHUNK elements.
template <class FirstBlock>
__device__ Index tensor_of_block(Index count, FirstBlock first_block) {
  Index low = 0, high = count - 1;
  while (low < high) {
    Index middle = (low + high + 1) / 2;
    if (first_block(middle) <= blockIdx.x) low = middle;
    else high = middle - 1;
  }
  return low;
}

#define FOR_EACH_IN_CHUNK(i, first_block, size)                                  \
  for (long long start = (blockIdx.x - (first_block)) * CHUNK,                   \
                 end = min(start + CHUNK, (size)), i = start + threadIdx.x;      \
       i < end; i += blockDim.x)
