// Cross-entropy of each row of logits, with class weights and label smoothing.
// A label out of range counts as ignored here: indices.cu has flagged it.
#include "common.cuh"
#include "rows.cuh"
#include "log_total.cuh"

struct Row {
  const T *logits, *weights;
  Acc peak;

  __device__ Row(const T* logits, const T* weights, Index classes)
      : logits(logits), weights(weights) {
    peak = row_max(classes, [&](Index c) { return Acc(logits[c]); });
  }

  __device__ Acc shifted(Index c) const { return Acc(logits[c]) - peak; }
  __device__ Acc weight(Index c) const { return weights ? Acc(weights[c]) : 1; }
};

__device__ inline bool counts(long long label, long long ignored, Index classes) {
  return label != ignored && 0 <= label && label < classes;
}

extern "C" __global__ void cross_entropy(const T* __restrict__ logits,
                                         const Label* __restrict__ labels,
                                         const T* __restrict__ weights, Acc* __restrict__ losses,
                                         Index rows, Index classes, long long ignored,
                                         Acc smoothing) {
  FOR_EACH_ROW(r, rows) {
    Acc loss = 0;
    if (counts(labels[r], ignored, classes)) {
      Row row(logits + r * classes, weights, classes);
      Acc log_total = row_log_total(classes, [&](Index c) { return row.shifted(c); });
      auto weighted = [&](Index c) { return (log_total - row.shifted(c)) * row.weight(c); };
      loss = weighted(labels[r]);
      if (smoothing != 0)
        loss = (1 - smoothing) * loss + smoothing / classes * row_sum(classes, weighted);
    }
    if (threadIdx.x == 0) losses[r] = loss;
  }
}

// `gradient_step` is zero where one gradient serves all rows, as after a mean.
extern "C" __global__ void cross_entropy_backward(
    const Acc* __restrict__ gradient, const T* __restrict__ logits,
    const Label* __restrict__ labels, const T* __restrict__ weights, T* __restrict__ result,
    Index gradient_step, Index rows, Index classes, long long ignored, Acc smoothing) {
  FOR_EACH_ROW(r, rows) {
    T* out = result + r * classes;
    if (!counts(labels[r], ignored, classes)) {
      FOR_EACH_COLUMN(c, classes) out[c] = T(0.0f);
      continue;
    }
    Row row(logits + r * classes, weights, classes);
    Acc total = row_sum(classes, [&](Index c) { return exp(row.shifted(c)); });
    Index label = labels[r];
    Acc upstream = gradient[r * gradient_step];
    Acc on_label = upstream * row.weight(label) * (1 - smoothing);
    Acc on_each = upstream * smoothing / classes, on_all = on_label;
    if (smoothing != 0)
      on_all += on_each * row_sum(classes, [&](Index c) { return row.weight(c); });
    FOR_EACH_COLUMN(c, classes) {
      Acc pull = on_each * row.weight(c) + (c == label ? on_label : 0);
      out[c] = T(exp(row.shifted(c)) / total * on_all - pull);
    }
  }
}
