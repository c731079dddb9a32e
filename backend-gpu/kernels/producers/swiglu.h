// activation(gate) * up. With an INPUT_COPY, it also quantizes what it reads, in scale blocks of 1x128: each is a row of a tile.

struct Inputs {
  Activations gate_up;
  Matrix<u8> input_copy;
  float* scales;
  i64 down_stride, across_stride;
};
constexpr int RESIDENT_BLOCKS = 3;  // Some load while others compute. Two are 12% slower on an H100.

struct Producer : ProducerBase {
  // No load can pass a store, so with that copy the rows are asked for ahead of their turn.
  static constexpr int AHEAD = INPUT_COPY ? 3 : 0;

  const Inputs& in;
  const Patch& at;
  decltype(load_activations(in.gate_up, 0, 0, 0)) gates[8], ups[8];
  DEVICE Producer(const Inputs& in, const Patch& at) : in(in), at(at) {
    UNROLLED for (int i = 0; i < AHEAD; ++i) load(i);
  }

  DEVICE void load(int i) {
    gates[i] = load_activations(in.gate_up, at.row(i), at.column, at.count);
    ups[i] = load_activations(in.gate_up, at.row(i), at.columns + at.column, at.count);
  }

  // The 16 threads of a row are neighbours in a wave, and find the amaxes of both halves at once. All store the same
  // scale, and a repeat of the last row the same bytes, which is cheaper than a branch.
  template <int FORMAT = INPUT_COPY, class Values> DEVICE void write_input_copy(const Values& gate, const Values& up, int row) const {
    if constexpr (FORMAT != 0) {
      u32 amaxes = amaxes_of(gate, up);
      UNROLLED for (int mask = 8; mask > 0; mask /= 2) amaxes = max_u16x2(amaxes, shuffle_xor(amaxes, mask));
      UNROLLED for (int half = 0; half < 2; ++half) {
        const Scale scale = scale_for<FORMAT, INPUT_COPY_RULE>(half ? amaxes & 0xFFFF0000 : amaxes << 16);
        const Bytes bytes = to_fp8<FORMAT>([&](int i) { return (half ? up : gate)[i] * scale.multiplier; });
        const int column = half * at.columns + at.column;
        const u32 block = row * (u32)in.down_stride + scale_block_of<TILE>(column) * (u32)in.across_stride;
        *(Bytes*)below(in.input_copy.data + column, row, in.input_copy.stride) = bytes;
        in.scales[block] = from_bits(scale.stored);
      }
    }
  }

  DEVICE Eight<bf16> row(int row, int place, bool) {
    if (place + AHEAD < 8) load(place + AHEAD);
    const auto &gate = gates[place], &up = ups[place];
    write_input_copy(gate, up, row);
    return Eight<bf16>::from([&](int i) { return swiglu_of<ACTIVATION>(gate[i], up[i]); });
  }
};
