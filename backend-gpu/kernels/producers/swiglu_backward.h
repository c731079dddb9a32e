// [grad_out * up * silu'(gate) | grad_out * silu(gate)]

struct Inputs { Matrix<bf16> grad_out, gate_up; };
constexpr int RESIDENT_BLOCKS = 2;

struct Producer : ProducerBase {
  const Inputs& in;
  const Patch& at;
  const int hidden;
  DEVICE Producer(const Inputs& in, const Patch& at) : in(in), at(at), hidden(at.columns / 2) {}

  Eight<bf16> twins[8];
  DEVICE Eight<bf16> twin(int i) const { return twins[i]; }

  // Only without VECTORS can eight columns lie in both halves.
  DEVICE bool is_gate(int i) const { return TWINS || at.column + (VECTORS ? 0 : i) < hidden; }

  DEVICE Eight<bf16> load(const bf16* row) const {
    auto source = [&](int i) { return row + at.column + i - (is_gate(i) ? 0 : hidden); };
    if constexpr (VECTORS) return load8(source(0), 8);
    else return Eight<bf16>::from([&](int i) { return i < at.count ? (float)*source(i) : 0.f; });
  }

  DEVICE Eight<bf16> row(int row, int place, bool) {
    const auto grad_out = load(in.grad_out[row]), gate = load(in.gate_up[row]);
    const auto up = is_gate(0) ? load(in.gate_up[row] + hidden) : Eight<bf16>{};
    float of_gate[8], of_up[8];
    UNROLLED for (int i = 0; i < 8; ++i) {
      const float open = sigmoid(gate[i]), passed = grad_out[i] * open;
      of_gate[i] = passed * (up[i] * fused(gate[i], 1 - open, 1)), of_up[i] = passed * gate[i];
    }
    twins[place] = Eight<bf16>::from([&](int i) { return of_up[i]; });
    return Eight<bf16>::from([&](int i) { return is_gate(i) ? of_gate[i] : of_up[i]; });
  }
};
