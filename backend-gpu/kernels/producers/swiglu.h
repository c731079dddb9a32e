// silu(gate) * up

struct Inputs { GateUp gate_up; };
constexpr int RESIDENT_BLOCKS = 3;  // Some load while others compute. Two are 12% slower on an H100.

struct Producer : ProducerBase {
  const Inputs& in;
  const Patch& at;
  DEVICE Producer(const Inputs& in, const Patch& at) : in(in), at(at) {}

  DEVICE Eight<bf16> row(int row, int, bool) {
    const auto gate = load_gate_up(in.gate_up, row, at.column, at.count);
    const auto up = load_gate_up(in.gate_up, row, at.columns + at.column, at.count);
    return Eight<bf16>::from([&](int i) { return gate[i] * sigmoid(gate[i]) * up[i]; });
  }
};
