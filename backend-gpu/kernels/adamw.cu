// Clipping, both moments, decay and the update in one pass.

struct Arguments {
  State *weight, *gradient, *first_moment, *second_moment;
  const Step* step;
  const float* sum_squares;
  i64 length;
  u64 first_index;
  float beta1, beta2, one_less_beta1, one_less_beta2, epsilon, decay, clip;
};

DEVICE void run(const Arguments& p, Shared&) {
  const i64 first = first_of_thread();
  if (first >= p.length || !is_finite(*p.sum_squares)) return;
  const int count = lesser(p.length - first, 8ll);
  const auto w = load8(p.weight + first, count), g = load8(p.gradient + first, count);
  const auto m = load8(p.first_moment + first, count), v = load8(p.second_moment + first, count);

  const Step step = *p.step;
  const float clipping = clipping_for(p.clip, *p.sum_squares);
  const float size = step.rate / step.correction1, spread = 1 / step.correction2, kept = 1 - step.rate * p.decay;
  float weights[8], firsts[8], seconds[8];
  UNROLLED for (int i = 0; i < 8; ++i) {
    const float clipped = g[i] * clipping;
    const float mean = fused(p.beta1, m[i], p.one_less_beta1 * clipped);
    const float square = fused(p.beta2, v[i], p.one_less_beta2 * clipped * clipped);
    const float weight = fused(-size, fast_divide(mean, square_root(square * spread) + p.epsilon), w[i] * kept);
    const u32 noise = noise_of(p.first_index + first + i, step.seed);
    weights[i] = rounded(weight, noise);
    firsts[i] = rounded(mean, noise >> 16);
    seconds[i] = rounded(square, mix(noise + GOLDEN));
  }
  store8(p.weight + first, Eight<State>::from([&](int i) { return weights[i]; }), count);
  store8(p.first_moment + first, Eight<State>::from([&](int i) { return firsts[i]; }), count);
  store8(p.second_moment + first, Eight<State>::from([&](int i) { return seconds[i]; }), count);
}
