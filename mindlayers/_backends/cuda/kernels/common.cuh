// Each thread takes every so-many-th of `count` items, so that any grid covers them all.
#define FOR_EACH(i, count)                                             \
  for (Index i = blockIdx.x * blockDim.x + threadIdx.x; i < (count);   \
       i += gridDim.x * blockDim.x)

__device__ inline float infinity() { return __int_as_float(0x7f800000); }
