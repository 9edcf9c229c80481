// A window that slides over three axes. Arrays with fewer get leading axes of length one.
struct Axis {
  Index inputs, outputs, taps, stride, dilation, before, after;

  __device__ Index input(Index output, Index tap) const {
    return output * stride + tap * dilation - before;
  }
  __device__ bool holds(Index input) const { return 0 <= input && input < inputs; }

  // Calls visit(output, tap) for each tap that reads `input`.
  template <class Visit>
  __device__ void for_each_reader(Index input, Visit visit) const {
    Index place = input + before;
    if (place < 0) return;
    Index earliest = place - (taps - 1) * dilation;
    Index first = earliest > 0 ? (earliest + stride - 1) / stride : 0;
    for (Index output = min(place / stride, outputs - 1); output >= first; output--) {
      Index distance = place - output * stride;
      if (dilation == 1) visit(output, distance);
      else if (distance % dilation == 0) visit(output, distance / dilation);
    }
  }
};

// A place in a (planes, depth, height, width) array.
struct Place {
  Index plane, z, y, x;

  __device__ Place(Index plane, Index z, Index y, Index x) : plane(plane), z(z), y(y), x(x) {}

  __device__ static Place of(Index flat, Index depth, Index height, Index width) {
    Index row = flat / width, layer = row / height;
    return Place(layer / depth, layer % depth, row % height, flat % width);
  }
};

// The strides of a (samples, channels, depth, height, width) array.
struct Steps {
  Index sample, channel, z, y, x;
};

struct Window {
  Axis z, y, x;

  __device__ Index taps() const { return z.taps * y.taps * x.taps; }
  __device__ Index inputs() const { return z.inputs * y.inputs * x.inputs; }
  __device__ Index outputs() const { return z.outputs * y.outputs * x.outputs; }
  __device__ Place input_at(Index flat) const {
    return Place::of(flat, z.inputs, y.inputs, x.inputs);
  }
  __device__ Place output_at(Index flat) const {
    return Place::of(flat, z.outputs, y.outputs, x.outputs);
  }
  __device__ Index in_plane(Place output) const {
    return (output.z * y.outputs + output.y) * x.outputs + output.x;
  }

  // Calls visit(tap, pointer) for an output's taps in order. Outside the plane, it is null.
  template <class Visit>
  __device__ void for_each_tap(Place output, const T* plane, Steps steps, Visit visit) const {
    Index tap = 0;
    for (Index a = 0; a < z.taps; a++)
      for (Index b = 0; b < y.taps; b++)
        for (Index c = 0; c < x.taps; c++, tap++) {
          Index d = z.input(output.z, a), h = y.input(output.y, b), w = x.input(output.x, c);
          bool inside = z.holds(d) && y.holds(h) && x.holds(w);
          visit(tap, inside ? plane + (d * steps.z + h * steps.y + w * steps.x) : nullptr);
        }
  }

  // Calls visit(output, tap) for each tap that reads an input. Gathering so needs no atomics.
  template <class Visit>
  __device__ void for_each_reader(Place input, Visit visit) const {
    z.for_each_reader(input.z, [&](Index d, Index a) {
      y.for_each_reader(input.y, [&](Index h, Index b) {
        x.for_each_reader(input.x, [&](Index w, Index c) {
          visit(Place(input.plane, d, h, w), (a * y.taps + b) * x.taps + c);
        });
      });
    });
  }
};
