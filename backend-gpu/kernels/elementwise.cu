// Fill, cast, add and multiply: `out` becomes a constant, `a`, or `a + b`, by the number of INPUTS, or else a MULTIPLE
// of `a`, perhaps plus a DIAGONAL. A thread takes eight neighbours along the last of RANK axes.

template <class T> struct Strided {
  T* data;
  i64 strides[4];
  DEVICE T* at(const i64 (&index)[RANK]) const {
    i64 offset = 0;
    UNROLLED for (int axis = 0; axis < RANK; ++axis) offset += index[axis] * strides[axis];
    return data + offset;
  }
  DEVICE Eight<T> load(const i64 (&index)[RANK], int count) const { return load8(at(index), count, strides[RANK - 1]); }
};

struct Arguments {
  Strided<Element<OUT>> out;
  Strided<Element<A>> a;
  Strided<Element<B>> b;
  i64 shape[4];
  float value, diagonal;
};
struct Shared {};
constexpr int RESIDENT_BLOCKS = 1;

DEVICE void run(const Arguments& p, Shared&) {
  i64 index[RANK], rest = (i64)block_index() * THREADS + thread_index();
  UNROLLED for (int axis = RANK - 1; axis > 0; --axis) {
    const i64 length = axis == RANK - 1 ? ceil_div(p.shape[axis], 8) : p.shape[axis];
    index[axis] = rest % length, rest /= length;
  }
  index[0] = rest;
  index[RANK - 1] *= 8;
  if (index[0] >= p.shape[0]) return;

  const int count = lesser(p.shape[RANK - 1] - index[RANK - 1], 8ll);
  Eight<Element<A>> a;
  Eight<Element<B>> b;
  if (INPUTS > 0) a = p.a.load(index, count);
  if (INPUTS > 1) b = p.b.load(index, count);
  const i64 on_diagonal = DIAGONAL ? index[RANK - 1 - DIAGONAL] - index[RANK - 1] : -1;
  auto multiple = [&](int i) { return i == on_diagonal ? p.value * a[i] + p.diagonal : p.value * a[i]; };
  auto result = [&](int i) { return MULTIPLE ? multiple(i) : INPUTS == 0 ? p.value : INPUTS == 1 ? a[i] : a[i] + b[i]; };
  store8(p.out.at(index), Eight<Element<OUT>>::from(result), count, p.out.strides[RANK - 1]);
}
