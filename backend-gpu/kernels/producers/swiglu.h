// silu(gate) * up

struct Inputs { Matrix<bf16> gate_up; };
constexpr int RESIDENT_BLOCKS = 3;  // Some load while others compute. Two are 12% slower on an H100.

struct Producer : ProducerBase {
  const Inputs& in;
  const Patch& at;
  DEVICE Producer(const Inputs& in, const Patch& at) : in(in), at(at) {}

  DEVICE Eight<bf16> row(int row, int, bool) {
    const bf16* const from = in.gate_up[row] + at.column;
    const auto gate = load8(from, at.count), up = load8(from + at.columns, at.count);
    return Eight<bf16>::from([&](int i) { return gate[i] * sigmoid(gate[i]) * up[i]; });
  }
};
