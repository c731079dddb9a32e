// Writes what lies within the view `$` of four rows of four floats.
fn set_$_piece(at: vec4u, piece: mat4x4f) {
  let whole = is_whole(p.$, at, p.$.shape.zw);
  var rest = piece;
  for (var own = at; own.z < min(at.z + 4, p.$.shape.z); own.z++) {
    var row = rest[0];
    rest = mat4x4(rest[1], rest[2], rest[3], row);
    if whole && p.$.dtype == BF16 {
      $_pairs[place(p.$, own) / 4] = narrow(row);
    } else if whole {
      $_quads[place(p.$, own) / 4] = bitcast<vec4u>(row);
    } else {
      for (var column = at.w; column < min(at.w + 4, p.$.shape.w); column++) {
        set_$_at(vec4(own.xyz, column), row.x);
        row = row.yzwx;
      }
    }
  }
}
