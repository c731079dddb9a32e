// The input itself, rounded to BF16.

struct Inputs {
  Matrix<Element<X>> x;
  i64 matrix_stride;
};
constexpr int RESIDENT_BLOCKS = PASS == MEETING && VECTORS && X == BF16 ? 4 : 3;  // Blocks that wait load nothing.

struct Producer : ProducerBase {
  static constexpr bool STACKS = true;

  const Inputs& in;
  const Patch& at;
  DEVICE Producer(const Inputs& in, const Patch& at) : in(in), at(at) {}

  DEVICE Eight<bf16> row(int row, int, bool) {
    row = lesser(row, at.group.start + at.group.length);  // Padding is zeros, so its first row stands for all.
    const auto x = at.load(Matrix<Element<X>>{in.x.data + at.matrix * in.matrix_stride, in.x.stride}, row);
    if constexpr (X == BF16) return (const Eight<bf16>&)x;
    else return Eight<bf16>::from([&](int i) { return x[i]; });
  }
};
