// [grad_out * up * silu'(gate) | grad_out * silu(gate)]

struct Inputs { Matrix<bf16> grad_out, gate_up; };
constexpr int RESIDENT_BLOCKS = 2;

struct Producer : ProducerBase {
  const Inputs& in;
  const Patch& at;
  const int hidden;
  DEVICE Producer(const Inputs& in, const Patch& at) : in(in), at(at), hidden(at.columns / 2) {}

  // The two halves take turns, so that a tile of up finds its inputs in the cache that the gate's tile just filled.
  DEVICE static u32 tile_at_turn(u32 turn, u32 across) { return turn % 2 * ceil_div(across, 2) + turn / 2; }

  // Only without VECTORS can eight columns lie in both halves.
  DEVICE bool is_gate(int i) const { return at.column + (VECTORS ? 0 : i) < hidden; }

  DEVICE Eight<bf16> load(const bf16* row) const {
    auto source = [&](int i) { return row + at.column + i - (is_gate(i) ? 0 : hidden); };
    if constexpr (VECTORS) return load8(source(0), 8);
    else return Eight<bf16>::from([&](int i) { return i < at.count ? (float)*source(i) : 0.f; });
  }

  DEVICE Eight<bf16> row(int row, bool) {
    const auto grad_out = load(in.grad_out[row]), gate = load(in.gate_up[row]);
    const auto up = is_gate(0) ? load(in.gate_up[row] + hidden) : Eight<bf16>{};
    return Eight<bf16>::from([&](int i) {
      const float open = sigmoid(gate[i]);
      return grad_out[i] * open * (is_gate(i) ? up[i] * fused(gate[i], 1 - open, 1) : gate[i]);
    });
  }
};
