// Layer normalisation of the rows of a matrix; RMS normalisation unless `centred`.
#include "common.cuh"
#include "rows.cuh"
#include "slices.cuh"

extern "C" __global__ void layer_norm(const T* __restrict__ x, const T* __restrict__ weight,
                                      const T* __restrict__ bias, T* __restrict__ y,
                                      Acc* __restrict__ means, Acc* __restrict__ rstds, Index rows,
                                      Index width, Acc eps, Index centred) {
  Acc share = Acc(1) / width;
  FOR_EACH_ROW(row, rows) {
    const T* values = x + row * width;
    Acc mean = centred ? row_sum(width, [&](Index c) { return Acc(values[c]) * share; }) : 0;
    // Scaling by the largest deviation keeps the squares of huge values finite.
    Acc unit = fmax(row_max(width, [&](Index c) { return fabs(Acc(values[c]) - mean); }), Acc(1));
    Acc per_unit = 1 / unit;
    Acc squares = row_sum(width, [&](Index c) {
      Acc deviation = (Acc(values[c]) - mean) * per_unit;
      return deviation * deviation;
    });
    Acc rstd = per_unit / sqrt(squares * share + eps * per_unit * per_unit);
    FOR_EACH_COLUMN(c, width) {
      Acc value = (Acc(values[c]) - mean) * rstd;
      if (weight) value *= Acc(weight[c]);
      y[row * width + c] = T(bias ? value + Acc(bias[c]) : value);
    }
    if (threadIdx.x == 0) {
      means[row] = mean;
      rstds[row] = rstd;
    }
  }
}

extern "C" __global__ void layer_norm_backward(
    const T* __restrict__ gradient, const T* __restrict__ x, const T* __restrict__ weight,
    const Acc* __restrict__ means, const Acc* __restrict__ rstds, T* __restrict__ result,
    Index rows, Index width, Index centred) {
  FOR_EACH_ROW(row, rows) {
    Index start = row * width;
    Acc mean = means[row], rstd = rstds[row];
    auto normal = [&](Index c) { return (Acc(x[start + c]) - mean) * rstd; };
    auto upstream = [&](Index c) {
      return Acc(gradient[start + c]) * (weight ? Acc(weight[c]) : 1);
    };
    Acc of_mean = centred ? row_sum(width, upstream) / width : 0;
    Acc of_spread = row_sum(width, [&](Index c) { return upstream(c) * normal(c); }) / width;
    FOR_EACH_COLUMN(c, width)
      result[start + c] = T((upstream(c) - of_mean - normal(c) * of_spread) * rstd);
  }
}

// Writes (slices, 2, width): each slice's part of the weight's gradient, and of the bias's.
extern "C" __global__ void layer_norm_slices(
    const T* __restrict__ gradient, const T* __restrict__ x, const Acc* __restrict__ means,
    const Acc* __restrict__ rstds, Acc* __restrict__ parts, Index rows, Index width,
    Index slice_length) {
  Slice slice(width, rows, slice_length);
  Acc weighted = 0, plain = 0;
  FOR_EACH_IN(row, slice) {
    Index at = row * width + slice.column;
    weighted += Acc(gradient[at]) * ((Acc(x[at]) - means[row]) * rstds[row]);
    plain += Acc(gradient[at]);
  }
  weighted = slice_sum(weighted);
  plain = slice_sum(plain);
  if (!slice.leads()) return;
  parts[2 * blockIdx.y * width + slice.column] = weighted;
  parts[(2 * blockIdx.y + 1) * width + slice.column] = plain;
}

extern "C" __global__ void layer_norm_totals(const Acc* __restrict__ parts,
                                             Acc* __restrict__ of_weight,
                                             Acc* __restrict__ of_bias, Index slices, Index width) {
  FOR_EACH(i, 2 * width) {
    Acc total = 0;
    for (Index slice = 0; slice < slices; slice++) total += parts[2 * slice * width + i];
    (i < width ? of_weight[i] : of_bias[i - width]) = total;
  }
}
