// SwiGLU's input, which may have been kept in FP8.

using GateUp = OPERAND(GATE_UP);

template <int FORMAT = GATE_UP> DEVICE auto load_gate_up(const GateUp& from, int row, int column, int count) {
  const auto* const at = below(from.data + column, row, from.row_stride);
  if constexpr (FORMAT == BF16) {
    return load8(at, count);
  } else {
    static_assert(VECTORS || FORMAT == BF16);
    const Bytes bytes = *(const Bytes*)at;
    const float scale = from.scale<u32>(0, row, column);
    float values[8];
    unpack_fp8<FORMAT>(values, bytes.words[0]), unpack_fp8<FORMAT>(values + 4, bytes.words[1]);
    return Eight<float>::from([&](int i) { return values[i] * scale; });
  }
}
