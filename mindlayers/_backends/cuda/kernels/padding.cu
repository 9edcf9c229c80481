// Padding and cropping of RANK axes, as one gather each way.
// compat/reference/padding.py defines the modes.
#include "common.cuh"

enum Mode { CONSTANT, REFLECT, REPLICATE, CIRCULAR, SYMMETRIC, MIRROR };

// `step` is the stride of the array that is read: the input, or the output's gradient.
struct Axis {
  Index inputs, outputs, before, step;
};
struct Axes {
  Axis at[RANK];
};

__device__ inline Index modulo(Index value, Index period) {
  Index rest = value % period;
  return rest < 0 ? rest + period : rest;
}

// The input that is read for a place relative to the input's start, or -1 for the fill value.
__device__ inline Index source_of(Index place, Index n, Index mode) {
  if (0 <= place && place < n) return place;
  if (mode == CONSTANT || (mode == MIRROR && (place < -n || place >= 2 * n))) return -1;
  if (mode == REPLICATE || n == 1) return place < 0 ? 0 : n - 1;
  if (mode == CIRCULAR) return modulo(place, n);
  Index period = mode == REFLECT ? 2 * n - 2 : 2 * n, phase = modulo(place, period);
  return phase < n ? phase : period - phase - (mode != REFLECT);
}

// `Bits` is an unsigned integer as wide as an element, so that every type is moved exactly.
extern "C" __global__ void pad(const Bits* __restrict__ x, Bits* __restrict__ y, Axes axes,
                               Index count, Index mode, Bits fill) {
  FOR_EACH(i, count) {
    Index rest = i, offset = 0;
    bool filled = false;
#pragma unroll
    for (int a = RANK - 1; a >= 0; a--) {
      Axis axis = axes.at[a];
      Index source = source_of((a ? rest % axis.outputs : rest) - axis.before, axis.inputs, mode);
      rest /= axis.outputs;
      filled |= source < 0;
      offset += source * axis.step;
    }
    y[i] = filled ? fill : x[offset];
  }
}

// The places that read one input: `first` and `second`, each repeated at `period` up to `end`.
struct Readers {
  Index first, second, period, end;

  __device__ Readers(Axis axis, Index input, Index mode) {
    Index n = axis.inputs, begin = -axis.before;
    end = begin + axis.outputs;
    if (mode == CONSTANT || mode == REPLICATE || (mode == REFLECT && n == 1)) {
      bool spreads = mode != CONSTANT;
      first = spreads && input == 0 ? begin : max(begin, input);
      if (!spreads || input < n - 1) end = min(end, input + 1);
      second = end;
      period = 1;
      return;
    }
    if (mode == MIRROR) {
      begin = max(begin, -n);
      end = min(end, 2 * n);
    }
    period = mode == CIRCULAR ? n : mode == REFLECT ? 2 * n - 2 : 2 * n;
    first = begin + modulo(input - begin, period);
    second = begin + modulo(-input - (mode != REFLECT) - begin, period);
    if (mode == CIRCULAR || second == first) second = end;
  }
};

// Sums the gradient over the readers of one input, on the axes from A down to 0.
template <int A>
__device__ Acc gather(const T* gradient, const Axes& axes, Index rest, Index mode) {
  if constexpr (A < 0) {
    return Acc(*gradient);
  } else {
    Axis axis = axes.at[A];
    Readers readers(axis, rest % axis.inputs, mode);
    Acc total = 0;
#pragma unroll 1
    for (int run = 0; run < 2; run++)
#pragma unroll 1
      for (Index place = run ? readers.second : readers.first; place < readers.end;
           place += readers.period)
        total += gather<A - 1>(gradient + (place + axis.before) * axis.step, axes,
                               rest / axis.inputs, mode);
    return total;
  }
}

extern "C" __global__ void pad_backward(const T* __restrict__ gradient, T* __restrict__ result,
                                        Axes axes, Index count, Index mode) {
  FOR_EACH(i, count) result[i] = T(gather<RANK - 1>(gradient, axes, i, mode));
}
