// `out = a + b`, a copy of `a` without `b`, or the bits of `value` without either. `multiply` gives `factor * a`, and
// adds the `diagonal`.
#read a b
#write out
#numbers value:u32 factor:f32 diagonal:f32
#entries elementwise multiply

fn from_f16(half: u32) -> f32 {
  let size = half & 0x7FFF;
  let normal = (size << 13) + select(112u << 23, 224u << 23, size >= 0x7C00);
  return real(select(normal, bits(f32(size) * 0x1p-24f), size < 0x400) | ((half << 16) & SIGN));
}

fn to_f16(x: f32) -> u32 {
  let size = min(magnitude(x), bits(65536));
  let finite = select(shorten(size, 13) - (112u << 10), u32(round(real(size) * 0x1p24f)), size < 113u << 23);
  return select(finite, 0x7E00, magnitude(x) > INFINITY) | ((bits(x) & SIGN) >> 16);
}

fn load(at: vec4u) -> f32 {
  if p.a.dtype == F16 { return from_f16(u32(a_halves[place(p.a, at)])); }
  return a_at(at);
}

fn store(at: vec4u, x: f32) {
  if p.out.dtype == F16 { out_halves[place(p.out, at)] = u16(to_f16(x)); } else { set_out_at(at, x); }
}

fn elementwise() {
  let at = unravel(index(), p.out.shape);
  if at.x >= p.out.shape.x { return; }
  // Integers never pass through a float, which might not keep the bits of a NaN.
  if p.out.dtype == I32 {
    var word = p.value;
    if has(p.a) { word = a_words[place(p.a, at)]; }
    out_words[place(p.out, at)] = word;
    return;
  }
  var x = real(p.value);
  if has(p.a) { x = load(at); }
  if has(p.b) { x += b_at(at); }
  store(at, x);
}

fn multiply() {
  let at = unravel(index(), p.out.shape);
  if at.x >= p.out.shape.x { return; }
  let product = p.factor * load(at);
  store(at, select(product, product + p.diagonal, at.z == at.w && p.diagonal != 0));
}
