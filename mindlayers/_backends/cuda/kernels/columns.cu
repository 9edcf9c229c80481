// Unrolls windows into a (channels, taps, samples, outputs) array, and sums them back.
#include "common.cuh"
#include "window.cuh"

extern "C" __global__ void im2col(const T* __restrict__ x, T* __restrict__ columns, Steps steps,
                                  Window window, Index samples, Index channels) {
  Index row_length = samples * window.outputs();
  FOR_EACH(i, channels * row_length) {
    Place output = window.output_at(i);
    Index channel = output.plane / samples, sample = output.plane % samples;
    const T* plane = x + sample * steps.sample + channel * steps.channel;
    T* column = columns + channel * window.taps() * row_length + (i - channel * row_length);
    window.for_each_tap(output, plane, steps, [&](Index tap, const T* input) {
      column[tap * row_length] = input ? *input : T(0.0f);
    });
  }
}

extern "C" __global__ void col2im(const T* __restrict__ columns, Acc* __restrict__ x, Window window,
                                  Index samples, Index channels) {
  Index row_length = samples * window.outputs();
  FOR_EACH(i, samples * channels * window.inputs()) {
    Place input = window.input_at(i);
    Index sample = input.plane / channels, channel = input.plane % channels;
    const T* plane = columns + channel * window.taps() * row_length + sample * window.outputs();
    Acc total = 0;
    window.for_each_reader(input, [&](Place output, Index tap) {
      total += Acc(plane[tap * row_length + window.in_plane(output)]);
    });
    x[i] = total;
  }
}
