// Max and average pooling. `Winner` is the integer type that numbers a window's taps.
#include "common.cuh"
#include "window.cuh"

__device__ inline const T* plane_of(const T* x, Steps steps, Index channels, Place place) {
  return x + place.plane / channels * steps.sample + place.plane % channels * steps.channel;
}

// Writes whichever of `y` and `winners` is not null. The first maximum wins, or the first NaN.
extern "C" __global__ void max_pool(const T* __restrict__ x, T* __restrict__ y,
                                    Winner* __restrict__ winners, Steps steps, Window window,
                                    Index channels, Index count) {
  FOR_EACH(i, count) {
    Place output = window.output_at(i);
    Acc peak = -infinity();
    Index winner = -1;
    const T* plane = plane_of(x, steps, channels, output);
    window.for_each_tap(output, plane, steps, [&](Index tap, const T* input) {
      if (!input || peak != peak) return;
      Acc value = Acc(*input);
      if (winner < 0 || !(value <= peak)) {
        peak = value;
        winner = tap;
      }
    });
    if (y) y[i] = T(peak);
    if (winners) winners[i] = winner < 0 ? window.taps() - 1 : winner;
  }
}

extern "C" __global__ void max_pool_backward(const T* __restrict__ gradient,
                                             const Winner* __restrict__ winners,
                                             T* __restrict__ result, Window window, Index count) {
  FOR_EACH(i, count) {
    Acc total = 0;
    window.for_each_reader(window.input_at(i), [&](Place output, Index tap) {
      Index at = output.plane * window.outputs() + window.in_plane(output);
      if (winners[at] == tap) total += Acc(gradient[at]);
    });
    result[i] = T(total);
  }
}

// How many of an output's taps lie in the input, or in the input and its padding.
__device__ inline Index counted_taps(Axis axis, Index output, bool count_padding) {
  Index low = count_padding ? -axis.before : 0;
  Index high = axis.inputs + (count_padding ? axis.after : 0);
  Index start = axis.input(output, 0);
  if (start >= low && axis.input(output, axis.taps - 1) < high) return axis.taps;
  Index first = start < low ? (low - start + axis.dilation - 1) / axis.dilation : 0;
  Index end = start < high ? (high - start + axis.dilation - 1) / axis.dilation : 0;
  return max(min(end, axis.taps) - first, (Index)1);
}

// A `divisor` of zero stands for none.
__device__ inline Acc divisor_of(Window window, Place output, bool count_padding, Index divisor) {
  if (divisor) return divisor;
  return counted_taps(window.z, output.z, count_padding) *
         counted_taps(window.y, output.y, count_padding) *
         counted_taps(window.x, output.x, count_padding);
}

extern "C" __global__ void avg_pool(const T* __restrict__ x, T* __restrict__ y, Steps steps,
                                    Window window, Index channels, Index count,
                                    Index count_padding, Index divisor) {
  FOR_EACH(i, count) {
    Place output = window.output_at(i);
    Acc total = 0;
    const T* plane = plane_of(x, steps, channels, output);
    window.for_each_tap(output, plane, steps, [&](Index, const T* input) {
      if (input) total += Acc(*input);
    });
    y[i] = T(total / divisor_of(window, output, count_padding, divisor));
  }
}

extern "C" __global__ void avg_pool_backward(const T* __restrict__ gradient, T* __restrict__ result,
                                             Window window, Index count, Index count_padding,
                                             Index divisor) {
  FOR_EACH(i, count) {
    Acc total = 0;
    window.for_each_reader(window.input_at(i), [&](Place output, Index) {
      Acc share = Acc(gradient[output.plane * window.outputs() + window.in_plane(output)]);
      total += share / divisor_of(window, output, count_padding, divisor);
    });
    result[i] = T(total);
  }
}
