// How a scale block's amax becomes its scale, as fp8-core defines it.

// An amax is carried as the bits of an f32, which order like the magnitudes and put NaN on top.
constexpr u32 INFINITE = 0x7F800000;

struct Scale {
  float multiplier;
  u32 stored;  // The bits of an f32, or an E8M0 byte.
};

template <int FORMAT, int RULE> DEVICE Scale scale_for(u32 amax) {
  constexpr float LARGEST = Fp8<FORMAT>::LARGEST;
  constexpr bool MX = RULE >= MX_CEIL;
  if (amax >= INFINITE) return {0, MX ? 255 : to_bits(not_a_number())};  // A zero multiplier keeps the padding zero.
  if constexpr (!MX) amax = greater(amax, to_bits(1e-12f));
  if constexpr (RULE == ANY) {
    const float multiplier = LARGEST / from_bits(amax);
    return {multiplier, to_bits(1 / multiplier)};
  } else {
    // No quotient of LARGEST rounds up to a power of two, so clearing its mantissa is the same as MX_CEIL.
    const bool above = RULE != MX_FLOOR && (amax & 0x7FFFFF) > (to_bits(LARGEST) & 0x7FFFFF);
    const u32 byte = greater(127 + (int)(amax >> 23) - (int)(to_bits(LARGEST) >> 23) + above, 0);
    return {from_bits((254 - byte) << 23), MX ? byte : byte << 23};
  }
}
