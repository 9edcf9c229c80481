#ifndef ROUND_TO_BFLOAT16
#define ROUND_TO_BFLOAT16
// Rounds to the nearest bfloat16, ties to even, bit for bit as compat/reference/rounding.py does.
__device__ inline float round_to_bfloat16(float value) {
  unsigned bits = __float_as_uint(value), cut = bits & 0xffff0000u;
  if (value != value) return __uint_as_float(cut == bits ? cut : cut | 0x00400000u);
  return __uint_as_float((bits + 0x7fffu + (bits >> 16 & 1u)) & 0xffff0000u);
}

// The 16 bits of a value that has been rounded, and the value that such bits stand for.
__device__ inline unsigned short bfloat16_bits(float rounded) {
  return __float_as_uint(rounded) >> 16;
}
__device__ inline float from_bfloat16_bits(unsigned short bits) {
  return __uint_as_float((unsigned)bits << 16);
}
#endif
