// Reads rows of a table, and folds rows back into one in a fixed order.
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

// Folds rows into the table in the order of sorted ids, each of which first stood at its
// `position`. The first of each run of equal ids takes the whole run.
enum Fold { ADD, MULTIPLY, MAXIMUM, MINIMUM };

extern "C" __global__ void fold_runs(const T* __restrict__ rows, const Id* __restrict__ ids,
                                     const long long* __restrict__ positions,
                                     Acc* __restrict__ table, Index count, Index width,
                                     Index table_rows, Index fold) {
  FOR_EACH(i, count * width) {
    Index first = i / width, column = i % width;
    long long id = ids[first];
    if (id < 0 || id >= table_rows || (first > 0 && ids[first - 1] == ids[first])) continue;
    Acc total = table[(Index)id * width + column];
    for (Index j = first; j < count && ids[j] == ids[first]; j++) {
      Acc value = Acc(rows[(Index)positions[j] * width + column]);
      if (fold == ADD) total += value;
      else if (fold == MULTIPLY) total *= value;
      else if (value != value || (fold == MAXIMUM ? value > total : value < total)) total = value;
    }
    table[(Index)id * width + column] = total;
  }
}
