// The gradient's norm, and AdamW.
#read x gradient step sum_squares
#write partials weight first_moment second_moment
#numbers beta1:f32 beta2:f32 rest1:f32 rest2:f32 epsilon:f32 decay:f32 clip:f32 index_low:u32 index_high:u32
#entries sum_of_squares adamw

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
  return select(value, chosen, p.weight.dtype == BF16 && magnitude(value) < INFINITY);
}

fn adamw() {
  let i = index();
  if i >= p.weight.shape.w || magnitude(sum_squares(0, 0)) >= INFINITY { return; }
  let g = gradient(0, i) * select(min(p.clip / (sqrt(sum_squares(0, 0)) + 1e-6), 1), 1, p.clip == 0);
  let m = p.beta1 * first_moment(0, i) + p.rest1 * g;
  let v = p.beta2 * second_moment(0, i) + p.rest2 * g * g;
  let direction = (m / step(0, 1)) / (sqrt(v / step(0, 2)) + p.epsilon);
  let w = weight(0, i) * (1 - step(0, 0) * p.decay) - step(0, 0) * direction;

  // The noise of `fp8_core::RoundingNoise`.
  const GOLDEN = 0x9E3779B9u;
  let low = p.index_low + i;
  let noise = mix_bits(low ^ mix_bits(step_int(0, 3) + (p.index_high + u32(low < i)) * GOLDEN));
  set_weight(0, i, rounded(w, noise));
  set_first_moment(0, i, rounded(m, noise >> 16));
  set_second_moment(0, i, rounded(v, mix_bits(noise + GOLDEN)));
}
