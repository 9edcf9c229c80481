// Reads rows of a table, and sums rows back into one in a fixed order.
// An id out of range reads zeros and adds nothing: indices.cu has flagged it.
#include "common.cuh"

extern "C" __global__ void take_rows(const T* __restrict__ table, const Id* __restrict__ ids,
                                     T* __restrict__ rows, Index count, Index width,
                                     Index table_rows) {
  FOR_EACH(i, count * width) {
    long long id = ids[i / width];
    if (id < 0) id += table_rows;
    rows[i] = 0 <= id && id < table_rows ? table[(Index)id * width + i % width] : T(0.0f);
  }
}

// How many of the sorted ids from `begin` to `end` come before `id`; with `ties`, equal ones too.
__device__ inline Index rank_among(const Id* ids, Index begin, Index end, Id id, bool ties) {
  Index low = begin, high = end;
  while (low < high) {
    Index middle = (low + high) / 2;
    if (ids[middle] < id || (ties && ids[middle] == id)) low = middle + 1;
    else high = middle;
  }
  return low - begin;
}

// One pass of a stable merge sort: sorted runs of `run` ids become sorted runs of `merged`.
// `positions` says where each id first stood, and is null in the first pass.
extern "C" __global__ void merge_runs(const Id* __restrict__ ids,
                                      const long long* __restrict__ positions,
                                      Id* __restrict__ merged_ids,
                                      long long* __restrict__ merged_positions, Index count,
                                      Index run, Index merged) {
  FOR_EACH(i, count) {
    Index first = i - i % merged, own = i - i % run, place = first + i % run;
    for (Index other = first; other < min(first + merged, count); other += run)
      if (other != own) place += rank_among(ids, other, min(other + run, count), ids[i], other < own);
    merged_ids[place] = ids[i];
    merged_positions[place] = positions ? positions[i] : i;
  }
}

// The first of each run of equal sorted ids sums the run's rows. The table starts as zeros.
extern "C" __global__ void sum_runs(const T* __restrict__ rows, const Id* __restrict__ ids,
                                    const long long* __restrict__ positions,
                                    Acc* __restrict__ table, Index count, Index width,
                                    Index table_rows) {
  FOR_EACH(i, count * width) {
    Index first = i / width, column = i % width;
    long long id = ids[first];
    if (id < 0 || id >= table_rows || (first > 0 && ids[first - 1] == ids[first])) continue;
    Acc total = 0;
    for (Index j = first; j < count && ids[j] == ids[first]; j++)
      total += Acc(rows[(Index)positions[j] * width + column]);
    table[(Index)id * width + column] = total;
  }
}
