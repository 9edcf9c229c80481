// CuPy's CArray and CIndexer for up to four axes, whose number is given at the launch.
// One build of an elementwise kernel then serves every rank and layout.
extern "C" unsigned emu_rank;

struct AnyIndexer {
  ptrdiff_t count, words[8];  // the shape, and then the current index

  __attribute__((always_inline)) ptrdiff_t size() const { return count; }
  __attribute__((always_inline)) const ptrdiff_t* get() const { return words + emu_rank; }
  __attribute__((always_inline)) void set(ptrdiff_t flat) {
    for (int axis = (int)emu_rank - 1; axis > 0; flat /= words[axis--])
      words[emu_rank + axis] = flat % words[axis];
    words[emu_rank] = flat;
  }
};

template <class T>
struct AnyArray {
  char* data;
  ptrdiff_t count, words[8];  // the shape, and then the strides

  __attribute__((always_inline)) T& operator[](const ptrdiff_t* index) const {
    char* place = data;
    for (unsigned axis = 0; axis < emu_rank; axis++) place += index[axis] * words[emu_rank + axis];
    return *(T*)place;
  }
};
