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
  const Scale not_finite = {0, MX ? 255 : to_bits(not_a_number())};  // A zero multiplier keeps the padding zero.
  if constexpr (!MX) amax = greater(amax, to_bits(1e-12f));
  if constexpr (RULE == ANY) {
    if (amax >= INFINITE) return not_finite;
    const float multiplier = LARGEST / from_bits(amax);
    return {multiplier, to_bits(1 / multiplier)};
  } else {
    // A mantissa above LARGEST's carries into the exponent. No quotient of LARGEST rounds up to a power of two, so clearing
    // its mantissa is the same as MX_CEIL.
    constexpr u32 MANTISSA = 0x7FFFFF, ONE = 127 << 23;
    const u32 raised = amax + (RULE == MX_FLOOR ? 0 : ~to_bits(LARGEST) & MANTISSA), shift = (to_bits(LARGEST) & ~MANTISSA) - ONE;
    const u32 power = ((MX ? greater(raised, shift) : raised) & ~MANTISSA) - shift;
    // A branch would keep the assembler from filling the wait for an amax with other work.
    const bool finite = amax < INFINITE;
    return {finite ? from_bits(2 * ONE - power) : not_finite.multiplier, !finite ? not_finite.stored : MX ? power >> 23 : power};
  }
}
