// What every shader starts with. `build.rs` says how a shader names its views, and gives it `p`, which holds them.
//
// Nothing here depends on the size of a subgroup. Floats may lose their subnormals and a maximum its NaN, so whatever
// must be exact works on bits.

enable wgpu_int16;

const THREADS = 256u;
const GROUP_ALIGNMENT = 128u;
const LOWEST = -3.4028234e38f;
const SIGN = 0x80000000u;
const INFINITY = 0x7F800000u;
const MANTISSA = 0x007FFFFFu;

// The numbers of the ABI.
const F32 = 1u;
const BF16 = 2u;
const F16 = 3u;
const I32 = 4u;
const E4M3FN = 5u;
const E5M2 = 6u;
const E4M3FNUZ = 7u;
const E8M0 = 9u;

// Its axes are the last of four, so a matrix has `z` rows and `w` columns. One that is absent has no `dtype`.
struct View {
  shape: vec4u,
  strides: vec4u,
  offset: u32,
  dtype: u32,
  unit: vec2u,  // Of scales: the logarithms of the height and the width that each stands for.
}

var<private> thread: u32;
var<private> block: u32;

fn index() -> u32 { return block * THREADS + thread; }
fn has(view: View) -> bool { return view.dtype != 0; }
fn place(view: View, at: vec4u) -> u32 { return view.offset + dot(at, view.strides); }
fn ceil_div(a: u32, b: u32) -> u32 { return (a + b - 1) / b; }
fn round_up(a: u32, b: u32) -> u32 { return ceil_div(a, b) * b; }

// The indices of the element with this number. Past the last one, `x` is out of range.
fn unravel(number: u32, shape: vec4u) -> vec4u {
  let row = number / shape.w;
  let matrix = row / shape.z;
  return vec4(matrix / shape.y, matrix % shape.y, row % shape.z, number % shape.w);
}

fn bits(x: f32) -> u32 { return bitcast<u32>(x); }
fn real(x: u32) -> f32 { return bitcast<f32>(x); }
fn not_a_number() -> f32 { return real(0x7FC00000u); }
fn magnitude(x: f32) -> u32 { return bits(x) & ~SIGN; }
fn sigmoid(x: f32) -> f32 { return 1 / (1 + exp(-x)); }

// `x` without so many low bits, to nearest even.
fn shorten(x: u32, dropped: u32) -> u32 { return (x + (1u << (dropped - 1)) - 1 + ((x >> dropped) & 1)) >> dropped; }
fn to_bf16(x: f32) -> u32 { return select(shorten(bits(x), 16), (bits(x) >> 16) | 0x40, magnitude(x) > INFINITY); }
fn as_bf16(x: f32) -> f32 { return real(to_bf16(x) << 16); }

var<workgroup> shares: array<f32, THREADS + 16>;

// The sum or the `largest` of all threads' values, in a fixed order.
fn across_block(own: f32, largest: bool) -> f32 {
  shares[thread] = own;
  workgroupBarrier();
  if thread < 16 { shares[THREADS + thread] = fold(thread, 16, largest); }
  workgroupBarrier();
  return fold(THREADS, 1, largest);
}

fn fold(first: u32, stride: u32, largest: bool) -> f32 {
  var all = shares[first];
  for (var i = 1u; i < 16; i++) {
    let next = shares[first + i * stride];
    all = select(all + next, max(all, next), largest);
  }
  return all;
}
