// A stable merge sort of each row of `Key`s, in which NaN comes last.
#include "common.cuh"

__device__ inline bool precedes(Key a, Key b) { return a < b || (b != b && a == a); }

// How many of the sorted keys from `begin` to `end` come before `key`; with `ties`, equal ones too.
__device__ inline Index rank_among(const Key* keys, Index begin, Index end, Key key, bool ties) {
  Index low = begin, high = end;
  while (low < high) {
    Index middle = (low + high) / 2;
    if (ties ? !precedes(key, keys[middle]) : precedes(keys[middle], key)) low = middle + 1;
    else high = middle;
  }
  return low - begin;
}

// One pass: sorted runs of `run` keys become sorted runs of `merged`. Each key finds its own
// place. `positions` says where in its row each key first stood, and is null in the first pass.
extern "C" __global__ void merge_runs(const Key* __restrict__ keys,
                                      const long long* __restrict__ positions,
                                      Key* __restrict__ merged_keys,
                                      long long* __restrict__ merged_positions, Index count,
                                      Index width, Index run, Index merged) {
  FOR_EACH(i, count) {
    Index column = i % width, first = i - column % merged, own = i - column % run;
    Index end = min(first + merged, i - column + width), place = first + (i - own);
    for (Index other = first; other < end; other += run)
      if (other != own)
        place += rank_among(keys, other, min(other + run, end), keys[i], other < own);
    merged_keys[place] = keys[i];
    merged_positions[place] = positions ? positions[i] : column;
  }
}
