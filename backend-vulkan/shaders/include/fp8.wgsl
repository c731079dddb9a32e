// The four formats, as `fp8-core` defines them.

struct Format {
  mantissa: u32,  // Its bits.
  rebias: u32,    // Turns its exponent into an f32's.
  largest: f32,
  fnuz: bool,
}

fn format_of(dtype: u32) -> Format {
  let fnuz = dtype >= E4M3FNUZ;
  if dtype % 2 == 1 { return Format(3, 120 - u32(fnuz), select(448f, 240f, fnuz), fnuz); }
  return Format(2, 112 - u32(fnuz), 57344, fnuz);
}

fn bytes_of(word: u32) -> vec4u { return (vec4(word) >> vec4(0u, 8, 16, 24)) & vec4(0xFFu); }

fn decode(format: Format, codes: vec4u) -> vec4f {
  let normal = bitcast<vec4f>(((codes & vec4(0x7Fu)) << vec4(23 - format.mantissa)) + (format.rebias << 23));
  // A subnormal has no leading one, and only then is the second term the lesser.
  let finite = bitcast<vec4u>(min(normal, 2 * normal - real((format.rebias + 1) << 23)));
  let mask = select(select(0x7Cu, 0x7Fu, format.mantissa == 3), 0xFFu, format.fnuz);
  let special = (codes & vec4(mask)) == vec4(select(mask, 0x80u, format.fnuz));
  let all = select(finite, finite | vec4(INFINITY | u32(format.fnuz)), special);
  return bitcast<vec4f>(all | ((codes << vec4(24u)) & vec4(SIGN)));
}

// The code nearest to a magnitude that is not NaN, with this `sign` bit.
fn encode(format: Format, size: u32, sign: u32) -> u32 {
  let clamped = min(size, bits(format.largest));
  let normal = shorten(clamped, 23 - format.mantissa) - (format.rebias << format.mantissa);
  let subnormal = u32(round(real(clamped) * real((253 + format.mantissa - format.rebias) << 23)));
  let code = select(normal, subnormal, clamped < (format.rebias + 1) << 23);
  return code | select(sign >> 24, 0, format.fnuz && code == 0);
}

// A decoded value times the E8M0 `scale`, exactly.
fn times_power(value: f32, scale: u32) -> f32 {
  if scale == 0xFF { return not_a_number(); }
  let size = magnitude(value);
  if size == 0 || size >= INFINITY { return value; }
  let exponent = i32((size >> 23) + scale) - 127;
  let normal = min((u32(min(exponent, 0xFF)) << 23) | (size & MANTISSA), INFINITY);
  let subnormal = ((size & MANTISSA) | 0x800000) >> u32(1 - exponent);
  return real(select(subnormal, normal, exponent > 0) | (bits(value) & SIGN));
}

// The indices of the scale of an element.
fn scale_block_of(scales: View, at: vec4u) -> vec4u { return vec4(at.xy, at.zw >> scales.unit); }
