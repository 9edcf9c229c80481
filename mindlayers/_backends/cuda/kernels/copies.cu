// Copies up to CAPACITY small arrays, byte by byte.
#include "tensor_list.cuh"

struct Copies {
  struct {
    long long first_block, size;
    const char* source;
    char* target;
  } at[CAPACITY];
};

extern "C" __global__ void copy_each(Copies copies, Index count) {
  auto copy = copies.at[tensor_of_block(count, [&](Index n) { return copies.at[n].first_block; })];
  FOR_EACH_IN_CHUNK(i, copy.first_block, copy.size) copy.target[i] = copy.source[i];
}
