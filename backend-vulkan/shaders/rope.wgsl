// A thread takes a pair.
#read table positions
#write x
#numbers inverse:u32 interleaved:u32
#entries rope

fn rope() {
  let pairs = p.x.shape.w / 2;
  let at = unravel(index(), vec4(p.x.shape.xyz, pairs));
  if at.x > 0 { return; }
  var position = at.y % p.table.shape.y;
  if has(p.positions) { position = positions_int(0, at.y); }
  var turn = vec2(not_a_number());
  if position < p.table.shape.y {
    turn = vec2(table_at(vec4(0, position, at.w, 0)), table_at(vec4(0, position, at.w, 1)));
  }
  if p.inverse != 0 { turn.y = -turn.y; }
  let columns = select(vec2(at.w, at.w + pairs), vec2(2 * at.w, 2 * at.w + 1), p.interleaved != 0);
  let a = x_at(vec4(at.xyz, columns.x));
  let b = x_at(vec4(at.xyz, columns.y));
  set_x_at(vec4(at.xyz, columns.x), a * turn.x - b * turn.y);
  set_x_at(vec4(at.xyz, columns.y), b * turn.x + a * turn.y);
}
