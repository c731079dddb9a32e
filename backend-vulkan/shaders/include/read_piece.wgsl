// Four rows of four floats of the view `$`, with zeros from the rows and columns `end` on.
fn $_piece(at: vec4u, end: vec2u) -> mat4x4f {
  if is_whole(p.$, at, end) {
    let i = place(p.$, at) / 4 + vec4(0u, 1, 2, 3) * (p.$.strides.z / 4);
    if p.$.dtype == BF16 {
      return mat4x4(widen($_pairs[i.x]), widen($_pairs[i.y]), widen($_pairs[i.z]), widen($_pairs[i.w]));
    }
    return mat4x4(
      bitcast<vec4f>($_quads[i.x]), bitcast<vec4f>($_quads[i.y]), bitcast<vec4f>($_quads[i.z]), bitcast<vec4f>($_quads[i.w]),
    );
  }
  // An index that varies would move the piece out of the registers, so the values are shifted in.
  var piece = mat4x4f();
  var row = vec4f();
  for (var i = 0u; i < select(0u, 16u, all(at.zw < end)); i++) {
    let own = at + vec4(0, 0, i / 4, i % 4);
    row = vec4(row.yzw, 0);
    if all(own.zw < end) { row.w = $_at(own); }
    if i % 4 == 3 { piece = mat4x4(piece[1], piece[2], piece[3], row); }
  }
  return piece;
}
