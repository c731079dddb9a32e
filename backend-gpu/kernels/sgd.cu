// Decays the weights, and moves them against a direction.

struct Arguments {
  State* weight;
  const State* direction;
  const Step* step;
  const float* sum_squares;
  i64 length;
  u64 first_index;
  float decay;
};

DEVICE void run(const Arguments& p, Shared&) {
  const i64 first = first_of_thread();
  if (first >= p.length || !is_finite(*p.sum_squares)) return;
  const int count = lesser(p.length - first, 8ll);
  const auto w = load8(p.weight + first, count), direction = load8(p.direction + first, count);

  const Step step = *p.step;
  const float kept = 1 - step.rate * p.decay;
  auto next = [&](int i) { return rounded(fused(-step.rate, direction[i], w[i] * kept), noise_of(p.first_index + first + i, step.seed)); };
  store8(p.weight + first, Eight<State>::from(next), count);
}
