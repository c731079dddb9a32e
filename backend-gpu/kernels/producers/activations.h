// A producer's input, in BF16 or as it was kept or sent in FP8.

using Activations = OPERAND(INPUT);

template <int FORMAT = INPUT> DEVICE Eight<float> dequantized(const Bytes& bytes, float scale) {
  float values[8];
  unpack_fp8<FORMAT>(values, bytes.words[0]), unpack_fp8<FORMAT>(values + 4, bytes.words[1]);
  return Eight<float>::from([&](int i) { return values[i] * scale; });
}

template <int FORMAT = INPUT> DEVICE auto load_activations(const Activations& from, int row, int column, int count) {
  const auto* const at = below(from.data + column, row, from.row_stride);
  if constexpr (FORMAT == BF16) {
    return load8(at, count);
  } else {
    static_assert(VECTORS || FORMAT == BF16);
    const Bytes bytes = *(const Bytes*)at;
    return dequantized<FORMAT>(bytes, from.scale<u32>(0, row, column));
  }
}

DEVICE Eight<bf16> rounded(const Eight<bf16>& values) { return values; }
DEVICE Eight<bf16> rounded(const Eight<float>& values) { return Eight<bf16>::from([&](int i) { return values[i]; }); }
