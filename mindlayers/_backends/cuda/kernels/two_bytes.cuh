// The element type of a bfloat16 array. Arithmetic on it is done in float.
#include "bfloat16.cuh"

struct Bfloat16 {
  unsigned short bits;

  __device__ explicit Bfloat16(float value) : bits(bfloat16_bits(round_to_bfloat16(value))) {}
  __device__ operator float() const { return from_bfloat16_bits(bits); }
};
