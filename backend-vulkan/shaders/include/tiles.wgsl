// What the GEMMs share. A thread holds pieces of four by four values, and multiplies through two tiles in shared
// memory, whose rows lie along the summed axis.

var<workgroup> left: array<vec4f, 1024>;
var<workgroup> right: array<vec4f, 1024>;

// The thread's place in a grid that is `width` wide. Any 32 neighbours cover 8 by 4 of it, which spreads them over the
// banks of shared memory and keeps them to few lines of the cache.
fn seat(width: u32) -> vec2u {
  let cluster = thread / 32;
  return vec2(cluster % (width / 8) * 8 + thread % 8, cluster / (width / 8) * 4 + thread / 8 % 4);
}

// `acc[j][i] + a[i] b[j]`
fn add_outer(acc: mat4x4f, a: vec4f, b: vec4f) -> mat4x4f {
  return mat4x4(fma(a, b.xxxx, acc[0]), fma(a, b.yyyy, acc[1]), fma(a, b.zzzz, acc[2]), fma(a, b.wwww, acc[3]));
}

// Puts a piece in each tile, whose rows are `width` pieces wide, once all threads are done with what was there.
fn share(a: mat4x4f, b: mat4x4f, width: u32) {
  let at = seat(width);
  let i = 4 * at.y * width + at.x;
  workgroupBarrier();
  left[i] = a[0]; left[i + width] = a[1]; left[i + 2 * width] = a[2]; left[i + 3 * width] = a[3];
  right[i] = b[0]; right[i + width] = b[1]; right[i + 2 * width] = b[2]; right[i + 3 * width] = b[3];
  workgroupBarrier();
}

// Whether a piece lies before the rows and columns `end`, and each of its rows is one aligned vector.
fn is_whole(view: View, at: vec4u, end: vec2u) -> bool {
  return all(at.zw + 4 <= end) && (view.offset | view.strides.x | view.strides.y | view.strides.z) % 4 == 0;
}

fn widen(pair: vec2u) -> vec4f { return bitcast<vec4f>((pair.xxyy << vec4(16u, 0, 16, 0)) & vec4(0xFFFF0000u)); }
fn narrow(x: vec4f) -> vec2u { return vec2(to_bf16(x.x) | (to_bf16(x.y) << 16), to_bf16(x.z) | (to_bf16(x.w) << 16)); }
