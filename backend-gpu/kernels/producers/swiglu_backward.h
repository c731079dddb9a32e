// [grad_out * up * silu'(gate) | grad_out * silu(gate)], and for a THIRD output also the forward pass's result
//
// If the rows are WEIGHTED, so are both, and each tile leaves its part of the weights' gradient for grad_weights.cu.

struct Inputs {
  Activations gate_up;
  Matrix<bf16> grad_out, forward;  // The second is written if there is a PLAIN_FORWARD.
  const float* weights;
  const int* sources;
  float* partials;  // [tiles][rows]
  i64 assignments;
};
constexpr int RESIDENT_BLOCKS = 2;

struct Producer : ProducerBase {
  // Whether the patch is loaded at once. The registers suffice from FP8 to FP8, if a row of the tile has one scale.
  static constexpr bool AT_ONCE = TWINS && INPUT != BF16 && INPUT_ACROSS % TILE == 0 && PASS == WRITING && !PLAIN && !PLAIN_FORWARD;
  struct Shared { alignas(16) float scales[2][TILE], weights[TILE]; };

  const Inputs& in;
  const Patch& at;
  const int hidden;
  DEVICE Producer(const Inputs& in, const Patch& at) : in(in), at(at), hidden(at.columns / 2) {}

  const Shared* shared;
  Bytes codes[2][8];  // Of the gates, and of the ups.
  Eight<bf16> grad_outs[8], twins[8], thirds[8];
  Eight<float> dots;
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

  DEVICE Eight<bf16> load_grad_out(int row) const {
    return load([&](int column, int count) { return load8(below(in.grad_out.data + column, row, in.grad_out.stride), count); });
  }

  // The 16 threads of a row share its scales and its weight, and each loads one of them.
  DEVICE void start(Shared& s) {
    const int line = at.y * 8 + at.x % 8, row = at.row(at.x % 8), half = at.x / 8;
    if constexpr (AT_ONCE) {
      UNROLLED for (int i = 0; i < 8; ++i) {
        auto load_codes = [&](int first) { return *(const Bytes*)below(in.gate_up.data + first + at.column, at.row(i), in.gate_up.row_stride); };
        codes[0][i] = load_codes(0), codes[1][i] = load_codes(hidden), grad_outs[i] = load_grad_out(at.row(i));
      }
    }
    const float scale = AT_ONCE ? in.gate_up.scale<u32>(0, row, half * hidden + at.left) : 1, weight = weight_of(row);
    if (AT_ONCE) s.scales[half][line] = scale;
    if (WEIGHTED && half == 0) s.weights[line] = weight;
    if (AT_ONCE || WEIGHTED) barrier();
    shared = &s;
  }

  // The gates or the ups of a row.
  template <int HALF> DEVICE auto input(int row, int place) const {
    if constexpr (AT_ONCE) return dequantized(codes[HALF][place], shared->scales[HALF][at.y * 8 + place]);
    else return load([&](int column, int count) { return load_activations(in.gate_up, row, HALF * hidden + column, count); });
  }

  DEVICE Eight<bf16> row(int row, int place, bool) {
    const auto grad_out = AT_ONCE ? grad_outs[place] : load_grad_out(row);
    const auto gate = input<0>(row, place), up = is_gate(0) || ACTIVATION == CLAMPED ? input<1>(row, place) : gate;
    const float weight = WEIGHTED ? shared->weights[at.y * 8 + place] : 1;
    float of_gate[8], of_up[8], results[8], dot = 0;
    UNROLLED for (int i = 0; i < 8; ++i) {
      const Gated parts = gated<ACTIVATION>(gate[i], up[i]);
      const float passed = (WEIGHTED ? grad_out[i] * weight : grad_out[i]) * parts.open;
      of_gate[i] = passed * (parts.up * fused(parts.slope, 1 - parts.open, 1)), of_up[i] = passed * parts.gate;
      if (ACTIVATION == CLAMPED && gate[i] > GATE_LIMIT) of_gate[i] = 0;
      if (ACTIVATION == CLAMPED && (up[i] > GATE_LIMIT || up[i] < -GATE_LIMIT)) of_up[i] = 0;
      results[i] = swiglu_of<ACTIVATION>(gate[i], up[i]);
      if (is_gate(i)) dot = fused(grad_out[i], results[i], dot);
    }
    thirds[place] = Eight<bf16>::from([&](int i) { return WEIGHTED ? results[i] * weight : results[i]; });
    twins[place] = Eight<bf16>::from([&](int i) { return of_up[i]; });
    // A thread past the edge repeats the last columns.
    const bool has_gates = TWINS || at.left + at.x * 8 < hidden;
    if (PLAIN_FORWARD && has_gates) store8(below(in.forward.data + at.column, row, in.forward.stride), thirds[place], hidden - at.column);
    dots.values[place] = has_gates ? dot : 0;
    if (WEIGHTED && place == 7) write_partials();
    return Eight<bf16>::from([&](int i) { return is_gate(i) ? of_gate[i] : of_up[i]; });
  }

  DEVICE float weight_of(int row) const {
    if constexpr (!WEIGHTED) return 1;
    const int source = in.sources[row];
    const float weight = in.weights[lesser((u32)source, (u32)in.assignments - 1)];
    return source < 0 ? 0 : source < in.assignments ? weight : not_a_number();
  }

  DEVICE void write_partials() {
    const float sum = across_rows<1>(dots, at);
    if (at.x < 8 && at.left < hidden) in.partials[(i64)(at.left / TILE) * at.rows + at.row(at.x)] = sum;
  }
};
