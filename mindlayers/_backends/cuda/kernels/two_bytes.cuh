// The element type of a bfloat16 array. Arithmetic on it is done in float.
#include "bfloat16.cuh"

struct Bfloat16 {
  unsigned short bits;

  __device__ explicit Bfloat16(float value)
      : bits(__float_as_uint(round_to_bfloat16(value)) >> 16) {}
  __device__ operator float() const { return __uint_as_float((unsigned)bits << 16); }
};
