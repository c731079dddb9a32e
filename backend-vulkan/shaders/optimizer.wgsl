// The gradient's norm, AdamW, and the two ends of Muon.
#read x step sum_squares
#write partials weight gradient first_moment second_moment
#numbers beta1:f32 beta2:f32 rest1:f32 rest2:f32 epsilon:f32 decay:f32 clip:f32 index_low:u32 index_high:u32
#entries sum_of_squares adamw nesterov sgd

fn sum_of_squares() {
  var sum = 0f;
  for (var i = index(); i < p.x.shape.w; i += p.blocks * THREADS) { sum += x(0, i) * x(0, i); }
  sum = across_block(sum, false);
  if thread == 0 { set_partials_at(vec4(0, block, 0, 0), sum); }
}

fn mix_bits(start: u32) -> u32 {
  let a = (start ^ (start >> 16)) * 0x7FEB352Du;
  let b = (a ^ (a >> 15)) * 0x846CA68Bu;
  return b ^ (b >> 16);
}

// The value that the state keeps: in BF16, one of the two around `value`.
fn rounded(value: f32, noise: u32) -> f32 {
  let chosen = real((bits(value) + (noise & 0xFFFF)) & 0xFFFF0000u);
  return select(value, chosen, p.gradient.dtype == BF16 && magnitude(value) < INFINITY);
}

// That of `fp8_core::RoundingNoise`. Its low half rounds the weight, and its high half the first moment.
const GOLDEN = 0x9E3779B9u;
fn noise_of(i: u32) -> u32 {
  let low = p.index_low + i;
  return mix_bits(low ^ mix_bits(step_int(0, 3) + (p.index_high + u32(low < i)) * GOLDEN));
}

fn is_idle() -> bool { return index() >= p.gradient.shape.w || magnitude(sum_squares(0, 0)) >= INFINITY; }
fn clipped(i: u32) -> f32 { return gradient(0, i) * select(min(p.clip / (sqrt(sum_squares(0, 0)) + 1e-6), 1), 1, p.clip == 0); }

fn descend(i: u32, direction: f32) {
  set_weight(0, i, rounded(weight(0, i) * (1 - step(0, 0) * p.decay) - step(0, 0) * direction, noise_of(i)));
}

// Returns it before rounding.
fn update_first_moment(i: u32, g: f32) -> f32 {
  let m = p.beta1 * first_moment(0, i) + p.rest1 * g;
  set_first_moment(0, i, rounded(m, noise_of(i) >> 16));
  return m;
}

fn adamw() {
  if is_idle() { return; }
  let i = index();
  let g = clipped(i);
  let m = update_first_moment(i, g);
  let v = p.beta2 * second_moment(0, i) + p.rest2 * g * g;
  set_second_moment(0, i, rounded(v, mix_bits(noise_of(i) + GOLDEN)));
  descend(i, (m / step(0, 1)) / (sqrt(v / step(0, 2)) + p.epsilon));
}

fn nesterov() {
  if is_idle() { return; }
  let g = clipped(index());
  set_gradient(0, index(), p.beta1 * update_first_moment(index(), g) + p.rest1 * g);
}

fn sgd() {
  if !is_idle() { descend(index(), gradient(0, index())); }
}
