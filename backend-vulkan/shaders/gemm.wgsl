// `out = addend + a bᵀ`, in f32 whatever the operands are: they are decoded and scaled on their way to shared memory.
//
// A block takes 128 by 128 results, 32 steps at a time, and a thread has four pieces of them. If `out` is a stack,
// each of its matrices takes a group of the steps, or without groups a `stretch` of them.
#read a a_scales b b_scales addend groups
#write out
#include fp8 groups tiles read_piece:a read_piece:b read_piece:addend write_piece:out operand:a operand:b
#numbers a_swapped:u32 b_swapped:u32 steps:u32 stretch:u32 grouped_rows:u32
#entries gemm

const TILE = 128u;
const DEPTH = 32u;
// In pieces.
const WIDTH = TILE / 4;

fn finish(at: vec4u, acc: mat4x4f) {
  var all = acc;
  if has(p.addend) { all += addend_piece(at, p.out.shape.zw); }
  set_out_piece(at, all);
}

fn gemm() {
  let tiles = vec4(p.out.shape.xy, ceil_div(p.out.shape.z, TILE), ceil_div(p.out.shape.w, TILE));
  let corner = unravel(block, tiles) * vec4(1, 1, TILE, TILE);
  var steps = min(vec2(corner.y, corner.y + 1) * p.stretch, vec2(p.steps));
  var matrix = 0u;
  if p.grouped_rows != 0 {
    if is_spare(corner.z) { return; }
    matrix = group_of(corner.z);
  } else if has(p.groups) {
    steps = group_rows(corner.y, p.steps);
  }

  let fetching = 4 * seat(WIDTH);
  let own = seat(WIDTH / 2);
  var top_left = mat4x4f();
  var top_right = mat4x4f();
  var bottom_left = mat4x4f();
  var bottom_right = mat4x4f();
  for (var first = steps.x; first < steps.y; first += DEPTH) {
    let columns = b_operand(matrix, corner.w + fetching.x, first + fetching.y, steps.y);
    share(columns, a_operand(0, corner.z + fetching.x, first + fetching.y, steps.y), WIDTH);
    for (var k = 0u; k < DEPTH; k++) {
      let across = mat2x4(left[k * WIDTH + own.x], left[k * WIDTH + own.x + WIDTH / 2]);
      let down = mat2x4(right[k * WIDTH + own.y], right[k * WIDTH + own.y + WIDTH / 2]);
      top_left = add_outer(top_left, across[0], down[0]);
      top_right = add_outer(top_right, across[1], down[0]);
      bottom_left = add_outer(bottom_left, across[0], down[1]);
      bottom_right = add_outer(bottom_right, across[1], down[1]);
    }
  }
  for (var piece = 0u; piece < 4; piece++) {
    finish(corner + vec4(0, 0, 4 * own.yx + vec2(piece / 2, piece % 2) * (TILE / 2)), top_left);
    top_left = top_right;
    top_right = bottom_left;
    bottom_left = bottom_right;
  }
}
