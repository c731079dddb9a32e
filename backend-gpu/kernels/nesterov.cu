// Clips the gradient, adds it to the momentum, and leaves Nesterov's look ahead in its place.

struct Arguments {
  State *gradient, *momentum;
  const Step* step;
  const float* sum_squares;
  i64 length;
  u64 first_index;
  float beta, one_less_beta, clip;
};

DEVICE void run(const Arguments& p, Shared&) {
  const i64 first = first_of_thread();
  if (first >= p.length || !is_finite(*p.sum_squares)) return;
  const int count = lesser(p.length - first, 8ll);
  const auto g = load8(p.gradient + first, count), m = load8(p.momentum + first, count);

  const float clipping = clipping_for(p.clip, *p.sum_squares);
  float momenta[8], ahead[8];
  UNROLLED for (int i = 0; i < 8; ++i) {
    const float term = p.one_less_beta * (g[i] * clipping), mean = fused(p.beta, m[i], term);
    momenta[i] = rounded(mean, noise_of(p.first_index + first + i, p.step->seed) >> 16);
    ahead[i] = fused(p.beta, mean, term);
  }
  store8(p.momentum + first, Eight<State>::from([&](int i) { return momenta[i]; }), count);
  store8(p.gradient + first, Eight<State>::from([&](int i) { return ahead[i]; }), count);
}
