// `out = addend +` the sum of a stack of matrices. It ends a sum that spans blocks, in a fixed order.
#read partials addend
#write out
#entries add_partials

fn add_partials() {
  let at = vec4(0, 0, index() / p.out.shape.w, index() % p.out.shape.w);
  if at.z >= p.out.shape.z { return; }
  var sum = 0f;
  for (var part = 0u; part < p.partials.shape.y; part++) { sum += partials_at(vec4(0, part, at.zw)); }
  if has(p.addend) { sum += addend_at(at); }
  set_out_at(at, sum);
}
