// [grad_out * up * silu'(gate) | grad_out * silu(gate)], and for a THIRD output also the forward pass's result

struct Inputs {
  GateUp gate_up;
  Matrix<bf16> grad_out;
};
constexpr int RESIDENT_BLOCKS = 2;

struct Producer : ProducerBase {
  const Inputs& in;
  const Patch& at;
  const int hidden;
  DEVICE Producer(const Inputs& in, const Patch& at) : in(in), at(at), hidden(at.columns / 2) {}

  Eight<bf16> twins[8], thirds[8];
  DEVICE Eight<bf16> twin(int i) const { return twins[i]; }
  DEVICE Eight<bf16> third(int i) const { return thirds[i]; }

  // Only without VECTORS can eight columns lie in both halves.
  DEVICE bool is_gate(int i) const { return TWINS || at.column + (VECTORS ? 0 : i) < hidden; }

  // `read(column, count)` at the patch's place within either half.
  template <class Read> DEVICE auto load(Read read) const {
    auto source = [&](int i) { return at.column + i - (is_gate(i) ? 0 : hidden); };
    if constexpr (VECTORS) return read(source(0), 8);
    else return Eight<bf16>::from([&](int i) { return i < at.count ? read(source(i), 1)[0] : 0.f; });
  }

  DEVICE Eight<bf16> row(int row, int place, bool) {
    const auto grad_out = load([&](int column, int count) { return load8(below(in.grad_out.data + column, row, in.grad_out.stride), count); });
    auto half = [&](int first) { return load([&](int column, int count) { return load_gate_up(in.gate_up, row, first + column, count); }); };
    const auto gate = half(0), up = is_gate(0) ? half(hidden) : gate;
    float of_gate[8], of_up[8];
    UNROLLED for (int i = 0; i < 8; ++i) {
      const float open = sigmoid(gate[i]), passed = grad_out[i] * open;
      of_gate[i] = passed * (up[i] * fused(gate[i], 1 - open, 1)), of_up[i] = passed * gate[i];
    }
    thirds[place] = Eight<bf16>::from([&](int i) { return swiglu_of(gate[i], up[i]); });
    twins[place] = Eight<bf16>::from([&](int i) { return of_up[i]; });
    return Eight<bf16>::from([&](int i) { return is_gate(i) ? of_gate[i] : of_up[i]; });
  }
};
