// Raises `amax`, and with an `image`, the quantized tensor, leaves each block's share of the five sums.
#read x image image_scales groups
#write amax partials
#include fp8 groups quantized:image
#numbers transposed:u32
#entries inspect

fn inspect() {
  var largest = 0u;
  var counts = vec3f();
  var squares = vec2f();
  for (var i = index(); ; i += p.blocks * THREADS) {
    let at = unravel(i, p.x.shape);
    if at.x > 0 || is_spare(at.z) { break; }
    let value = as_bf16(x_at(at));
    largest = max(largest, magnitude(value));
    if !has(p.image) { continue; }
    let there = select(at, at.xywz, p.transposed != 0);
    let q = image_value(there);
    let saturated = abs(image_code(there)) == format_of(p.image.dtype).largest && abs(value) > abs(q) * (1 + 0x1p-7f);
    counts += vec3f(vec3(magnitude(value) > 0, saturated, magnitude(value) > 0 && magnitude(q) == 0));
    squares += vec2(value, value - q) * vec2(value, value - q);
  }
  raise_amax(vec4u(), largest);
  if !has(p.image) { return; }
  var terms = array(counts.x, counts.y, counts.z, squares.x, squares.y);
  for (var term = 0u; term < 5; term++) {
    let sum = across_block(terms[term], false);
    if thread == 0 { set_partials_at(vec4(0, block, 0, term), sum); }
  }
}
