// Writes one quantized copy of `x` in three launches, which serve every scale block: its amaxes, its scales, and its bytes.
//
// For a `transposed` copy, `x` comes with its axes swapped, and the groups lie along its columns.
#read x groups fixed_amax
#write quantized quantized_scales amaxes multipliers seen_amax
#include fp8 groups
#numbers transposed:u32 rule:u32 spans_group:u32 is_whole:u32
#entries find_amaxes choose_scales write_codes

const POWER_OF_TWO = 2u;
const MX_CEIL = 3u;
// A thread takes so many values of a row, which is what rows are padded to.
const RUN = 16u;

fn token_of(at: vec4u) -> u32 { return select(at.z, at.w, p.transposed != 0); }

// The start of the thread's run. Neighbouring threads read neighbouring values.
fn run_start() -> vec4u {
  let runs = vec4(p.x.shape.xyz, ceil_div(p.x.shape.w, RUN));
  let at = unravel(index(), select(runs, runs.xywz, p.transposed != 0));
  return select(at, at.xywz, p.transposed != 0) * vec4(1, 1, 1, RUN);
}

fn find_amaxes() {
  var at = run_start();
  if at.x > 0 || is_spare(token_of(at)) { return; }
  let end = min(at.w + RUN, p.x.shape.w);
  while at.w < end {
    let scale_block = scale_block_of(p.quantized_scales, at);
    var amax = 0u;
    for (let stop = min(end, (scale_block.w + 1) << p.quantized_scales.unit.y); at.w < stop; at.w++) {
      amax = max(amax, magnitude(as_bf16(x_at(at))));
    }
    raise_amaxes(scale_block, amax);
  }
}

// `a / b` as IEEE rounds it, which a shader's own division does not. All three are positive and normal.
fn divide(a: u32, b: u32) -> u32 {
  let divisor = (b & MANTISSA) | 0x800000;
  let lower = u32((a & MANTISSA) < (b & MANTISSA));
  var rest = ((a & MANTISSA) | 0x800000) << lower;
  var quotient = 0u;
  for (var i = 0; i < 25; i++) {
    quotient = 2 * quotient + u32(rest >= divisor);
    rest = 2 * select(rest, rest - divisor, rest >= divisor);
  }
  return (((a >> 23) + 126 - lower - (b >> 23)) << 23) + shorten(2 * quotient + u32(rest > 0), 2);
}

// The bits of the multiplier, and the stored scale.
fn scale_of(amax: u32) -> vec2u {
  let largest = bits(format_of(p.quantized.dtype).largest);
  if amax >= INFINITY { return vec2(0, select(0x7FC00000u, 0xFFu, p.rule >= MX_CEIL)); }
  if p.rule >= MX_CEIL {
    let up = p.rule == MX_CEIL && (amax & MANTISSA) > (largest & MANTISSA);
    let byte = max(127 + (amax >> 23) + u32(up), largest >> 23) - (largest >> 23);
    return vec2((254 - byte) << 23, byte);
  }
  let multiplier = divide(largest, max(amax, bits(1e-12))) & ~select(0, MANTISSA, p.rule == POWER_OF_TWO);
  return vec2(multiplier, divide(bits(1), multiplier));
}

fn choose_scales() {
  let scale_block = unravel(index(), p.quantized_scales.shape);
  let token = token_of(vec4(0, 0, scale_block.zw << p.quantized_scales.unit));
  if scale_block.x > 0 || is_spare(token) { return; }
  var amax = amaxes_words[place(p.amaxes, scale_block)];
  if p.spans_group != 0 {
    let blocks = group_rows(group_of(token), token_of(p.x.shape)) / GROUP_ALIGNMENT;
    for (var other = blocks.x; other < blocks.y; other++) {
      let at = select(vec4(0, 0, other, scale_block.w), vec4(0, 0, scale_block.z, other), p.transposed != 0);
      amax = max(amax, amaxes_words[place(p.amaxes, at)]);
    }
  }
  if p.is_whole != 0 && has(p.seen_amax) { raise_seen_amax(vec4u(), amax); }
  if p.is_whole != 0 && has(p.fixed_amax) && amax < INFINITY { amax = fixed_amax_int(0, 0) & ~SIGN; }

  let scale = scale_of(amax);
  let i = place(p.quantized_scales, scale_block);
  multipliers_words[place(p.multipliers, scale_block)] = scale.x;
  if p.rule < MX_CEIL {
    quantized_scales_words[i] = scale.y;
  } else {
    atomicAnd(&quantized_scales_atomics[i / 4], ~(0xFFu << (i % 4 * 8)));
    atomicOr(&quantized_scales_atomics[i / 4], scale.y << (i % 4 * 8));
  }
}

fn code_of(at: vec4u) -> u32 {
  let value = as_bf16(x_at(at));
  let multiplier = multipliers_words[place(p.multipliers, scale_block_of(p.quantized_scales, at))];
  // A subnormal is a count of 2^-133, and only an MX scale can lift it to a code.
  let lifted = f32(magnitude(value) >> 16) * real(max(multiplier, 133u << 23) - (133u << 23));
  let scaled = select(value * real(multiplier), lifted, magnitude(value) <= MANTISSA);
  return encode(format_of(p.quantized.dtype), magnitude(scaled), bits(value) & SIGN);
}

fn write_codes() {
  let at = run_start();
  if at.x > 0 || is_spare(token_of(at)) { return; }
  var codes = vec4u();
  for (var column = at.w; column < at.w + RUN; column++) {
    var code = 0u;
    if column < p.x.shape.w { code = code_of(vec4(at.xyz, column)); }
    codes = (codes >> vec4(8u)) | (vec4(codes.yzw, code) << vec4(24u));
  }
  quantized_quads[place(p.quantized, at) / RUN] = codes;
}
