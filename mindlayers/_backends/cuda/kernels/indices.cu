// Checks indices that were made on the device, without the host having to wait for the answer.
#include "common.cuh"

struct Fault {
  long long check;  // zero until a check fails
  long long found;
};

extern "C" __global__ void check_indices(const Id* __restrict__ ids, volatile Fault* fault,
                                         Index count, long long low, long long high,
                                         long long ignored, long long check, Index ignores) {
  auto is_bad = [&](Index i) {
    long long id = ids[i];
    bool wrapped = id < 0 && ids[i] > 0;
    return wrapped || (!(ignores && id == ignored) && (id < low || id >= high));
  };
  FOR_EACH(i, count) {
    if (!is_bad(i)) continue;
    if (fault->check) return;
    // Every thread that gets here looks for the first bad index, so all write the same.
    Index first = 0;
    while (!is_bad(first)) first++;
    fault->found = ids[first];
    fault->check = check;
    return;
  }
}
