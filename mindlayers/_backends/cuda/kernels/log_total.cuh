// The logarithm of a row's sum of exp(shifted(column)), where the largest is shifted to zero.
// Leaving one exp(0) out of the sum keeps the tiny logarithm of a near certainty.
template <class Shifted>
__device__ Acc row_log_total(Index width, Shifted shifted) {
  Index peaks = 0;
  Acc others = row_sum(width, [&](Index column) {
    Acc value = shifted(column);
    peaks += value == 0;
    return value == 0 ? 0 : exp(value);
  });
  return log1p(others + (across_row(peaks, [](Index a, Index b) { return a + b; }) - 1));
}
