// Softmax and its logarithm along the rows of a matrix.
#include "common.cuh"
#include "rows.cuh"
#include "log_total.cuh"

extern "C" __global__ void softmax(const T* __restrict__ x, T* __restrict__ y, Index rows,
                                   Index width, Index logarithm) {
  FOR_EACH_ROW(row, rows) {
    const T* scores = x + row * width;
    Acc peak = row_max(width, [&](Index c) { return Acc(scores[c]); });
    auto shifted = [&](Index c) { return Acc(scores[c]) - peak; };
    if (logarithm) {
      Acc log_total = row_log_total(width, shifted);
      FOR_EACH_COLUMN(c, width) y[row * width + c] = T(shifted(c) - log_total);
    } else {
      Acc total = row_sum(width, [&](Index c) { return exp(shifted(c)); });
      FOR_EACH_COLUMN(c, width) y[row * width + c] = T(exp(shifted(c)) / total);
    }
  }
}

extern "C" __global__ void softmax_backward(const T* __restrict__ gradient, const T* __restrict__ y,
                                            T* __restrict__ result, Index rows, Index width,
                                            Index logarithm) {
  FOR_EACH_ROW(row, rows) {
    const T *g = gradient + row * width, *out = y + row * width;
    Acc total = row_sum(width, [&](Index c) { return Acc(g[c]) * (logarithm ? 1 : Acc(out[c])); });
    FOR_EACH_COLUMN(c, width) {
      Acc own = Acc(g[c]), value = Acc(out[c]);
      result[row * width + c] = T(logarithm ? own - exp(value) * total : (own - total) * value);
    }
  }
}

// The strides of a mask that broadcasts to (samples, heads, queries, keys).
struct MaskSteps {
  Index sample, head, query, key;
};

template <class V> __device__ Acc as_bias(V added) { return Acc(added); }
__device__ inline Acc as_bias(bool shown) { return shown ? 0 : -infinity(); }

// Query `q` sees the keys up to `first_row + q`. A row that is masked whole gives zeros.
extern "C" __global__ void masked_softmax(const T* __restrict__ x, const Mask* __restrict__ mask,
                                          T* __restrict__ y, MaskSteps steps, Index rows,
                                          Index heads, Index queries, Index width,
                                          Index first_row) {
  FOR_EACH_ROW(row, rows) {
    Index query = row % queries, head = row / queries % heads, sample = row / queries / heads;
    Index mask_row = sample * steps.sample + head * steps.head + query * steps.query;
    auto score = [&](Index c) {
      Acc value = Acc(x[row * width + c]) + as_bias(c <= first_row + query);
      return mask ? value + as_bias(mask[mask_row + c * steps.key]) : value;
    };
    Acc peak = row_max(width, score);
    if (peak == -infinity()) peak = 0;
    Acc total = row_sum(width, [&](Index c) { return exp(score(c) - peak); });
    if (total == 0) total = 1;
    FOR_EACH_COLUMN(c, width) y[row * width + c] = T(exp(score(c) - peak) / total);
  }
}
