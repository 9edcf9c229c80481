// Batch and group normalisation of (samples, channels, positions) arrays.
//
// A column is what is summed in one piece: a channel of the whole batch for batch normalisation,
// and a channel of one sample for group normalisation, which passes its batch as a single sample.
// A set is the `group` neighbouring columns that share a mean and a variance.
// `Variance` is double for a batch's own, which float may be too narrow to hold.
#include "common.cuh"
#include "rows.cuh"
#include "slices.cuh"

struct Layout {
  Index samples, columns, positions, channels, group, slices, slice_length;

  __device__ Index length() const { return samples * positions; }
  __device__ Index size() const { return samples * columns * positions; }
  __device__ Index sets() const { return columns / group; }
  __device__ Index offset(Index column, Index i) const {
    return (i / positions * columns + column) * positions + i % positions;
  }
  __device__ Index column_of(Index offset) const { return offset / positions % columns; }
};

// Two sums over one slice of one column. They are stored as (columns, slices).
struct Part {
  double first, second;
};

__device__ inline Acc gain(const T* weight, Index channel) {
  return weight ? Acc(weight[channel]) : 1;
}

__device__ inline Acc rstd_of(Variance variance, Acc eps) {
  return Acc(variance) < infinity() ? rsqrt(Acc(variance) + eps) : Acc(rsqrt((double)variance));
}

// Each slice's mean, and its sum of squares about that mean.
extern "C" __global__ void slice_moments(const T* __restrict__ x, Part* __restrict__ parts,
                                         Layout layout) {
  Slice slice(layout.columns, layout.length(), layout.slice_length);
  auto value = [&](Index i) { return Acc(x[layout.offset(slice.column, i)]); };
  Acc share = Acc(1) / max(slice.end - slice.begin, (Index)1), mean = 0, squares = 0;
  FOR_EACH_IN(i, slice) mean += value(i) * share;
  mean = slice_sum(mean);
  FOR_EACH_IN(i, slice) squares += (value(i) - mean) * (value(i) - mean);
  double total = squares;
  if (squares == infinity()) {
    total = 0;
    FOR_EACH_IN(i, slice) total += (double)(value(i) - mean) * (value(i) - mean);
  }
  total = slice_sum(total);
  if (slice.leads()) parts[slice.column * layout.slices + blockIdx.y] = {mean, total};
}

// Merges slices into each set's mean and biased variance, as Chan, Golub and LeVeque do.
extern "C" __global__ void set_moments(const Part* __restrict__ parts, Acc* __restrict__ means,
                                       Variance* __restrict__ variances, Layout layout) {
  Index width = layout.group * layout.slices;
  double count = (double)layout.group * layout.length();
  auto length = [&](Index i) {
    return min(layout.slice_length, layout.length() - i % layout.slices * layout.slice_length);
  };
  FOR_EACH_ROW(set, layout.sets()) {
    const Part* own = parts + set * width;
    double mean = row_sum(width, [&](Index i) { return own[i].first * (length(i) / count); });
    double squares = row_sum(width, [&](Index i) {
      return own[i].second + length(i) * (own[i].first - mean) * (own[i].first - mean);
    });
    if (threadIdx.x == 0) {
      means[set] = mean;
      variances[set] = squares / count;
    }
  }
}

extern "C" __global__ void normalise(const T* __restrict__ x, const Acc* __restrict__ means,
                                     const Variance* __restrict__ variances,
                                     const T* __restrict__ weight, const T* __restrict__ bias,
                                     T* __restrict__ y, Layout layout, Acc eps) {
  FOR_EACH(i, layout.size()) {
    Index column = layout.column_of(i), set = column / layout.group;
    Index channel = column % layout.channels;
    Acc value = (Acc(x[i]) - means[set]) * (gain(weight, channel) * rstd_of(variances[set], eps));
    y[i] = T(bias ? value + Acc(bias[channel]) : value);
  }
}

// Each slice's sum of the gradient, and of its product with x - mean.
extern "C" __global__ void slice_gradients(const T* __restrict__ gradient, const T* __restrict__ x,
                                           const Acc* __restrict__ means, Part* __restrict__ parts,
                                           Layout layout) {
  Slice slice(layout.columns, layout.length(), layout.slice_length);
  Acc plain = 0, weighted = 0;
  FOR_EACH_IN(i, slice) {
    Index at = layout.offset(slice.column, i);
    plain += Acc(gradient[at]);
    weighted += Acc(gradient[at]) * (Acc(x[at]) - means[slice.column / layout.group]);
  }
  plain = slice_sum(plain);
  weighted = slice_sum(weighted);
  if (slice.leads()) parts[slice.column * layout.slices + blockIdx.y] = {plain, weighted};
}

// What flows back to every element of a set through its mean, and through its variance.
struct Pull {
  Acc of_mean, of_spread;
};

// The first rows of the grid make each set's pull, and the rest each channel's gradients.
extern "C" __global__ void merge_gradients(const Part* __restrict__ parts,
                                           const Variance* __restrict__ variances,
                                           const T* __restrict__ weight, Pull* __restrict__ pulls,
                                           Acc* __restrict__ of_weight, Acc* __restrict__ of_bias,
                                           Layout layout, Acc eps) {
  Index slices = layout.slices;
  auto rstd = [&](Index column) { return rstd_of(variances[column / layout.group], eps); };
  FOR_EACH_ROW(row, layout.sets() + layout.channels) {
    bool is_set = row < layout.sets();
    Index channel = row - layout.sets();
    Index width = (is_set ? layout.group : layout.columns / layout.channels) * slices;
    auto column = [&](Index i) {
      return is_set ? row * layout.group + i / slices : i / slices * layout.channels + channel;
    };
    auto part = [&](Index i) { return parts[column(i) * slices + i % slices]; };
    auto scale = [&](Index i) { return is_set ? gain(weight, column(i) % layout.channels) : 1; };
    double plain = row_sum(width, [&](Index i) { return part(i).first * scale(i); });
    double weighted =
        row_sum(width, [&](Index i) { return part(i).second * scale(i) * rstd(column(i)); });
    if (threadIdx.x != 0) continue;
    if (is_set) {
      double count = (double)layout.group * layout.length();
      pulls[row] = {Acc(plain / count), Acc(weighted / count)};
    } else {
      of_weight[channel] = weighted;
      of_bias[channel] = plain;
    }
  }
}

extern "C" __global__ void normalise_backward(
    const T* __restrict__ gradient, const T* __restrict__ x, const Acc* __restrict__ means,
    const Variance* __restrict__ variances, const T* __restrict__ weight,
    const Pull* __restrict__ pulls, T* __restrict__ result, Layout layout, Acc eps) {
  FOR_EACH(i, layout.size()) {
    Index column = layout.column_of(i), set = column / layout.group;
    Acc rstd = rstd_of(variances[set], eps), normal = (Acc(x[i]) - means[set]) * rstd;
    Acc upstream = Acc(gradient[i]) * gain(weight, column % layout.channels);
    result[i] = T((upstream - pulls[set].of_mean - normal * pulls[set].of_spread) * rstd);
  }
}
