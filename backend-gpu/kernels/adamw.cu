// Clipping, both moments, decay and the update in one pass. A thread takes eight parameters.

using State = Element<STATE>;
struct Step { float rate, correction1, correction2; u32 seed; };

struct Arguments {
  State *weight, *gradient, *first_moment, *second_moment;
  const Step* step;
  const float* sum_squares;
  i64 length;
  u64 first_index;
  float beta1, beta2, one_less_beta1, one_less_beta2, epsilon, decay, clip;
};
struct Shared {};
constexpr int RESIDENT_BLOCKS = 1;

// The noise of fp8-core's stochastic rounding.
constexpr u32 GOLDEN = 0x9E3779B9;
DEVICE u32 mix(u32 x) {
  x = (x ^ x >> 16) * 0x7FEB352D;
  x = (x ^ x >> 15) * 0x846CA68B;
  return x ^ x >> 16;
}

DEVICE bool is_finite(float x) { return (to_bits(x) & 0x7F800000) != 0x7F800000; }

// A value that the state's type holds exactly.
DEVICE float rounded(float x, u32 noise) {
  return STATE == BF16 && is_finite(x) ? from_bits((to_bits(x) + (noise & 0xFFFF)) & 0xFFFF0000) : x;
}

DEVICE void run(const Arguments& p, Shared&) {
  const i64 first = ((i64)block_index() * THREADS + thread_index()) * 8;
  if (first >= p.length || !is_finite(*p.sum_squares)) return;
  const int count = lesser(p.length - first, 8ll);
  const auto w = load8(p.weight + first, count), g = load8(p.gradient + first, count);
  const auto m = load8(p.first_moment + first, count), v = load8(p.second_moment + first, count);

  const Step step = *p.step;
  const float clipping = p.clip > 0 ? lesser(1.f, p.clip / (square_root(*p.sum_squares) + 1e-6f)) : 1;
  const float size = step.rate / step.correction1, spread = 1 / step.correction2, kept = 1 - step.rate * p.decay;
  float weights[8], firsts[8], seconds[8];
  UNROLLED for (int i = 0; i < 8; ++i) {
    const float clipped = g[i] * clipping;
    const float mean = fused(p.beta1, m[i], p.one_less_beta1 * clipped);
    const float square = fused(p.beta2, v[i], p.one_less_beta2 * clipped * clipped);
    const float weight = fused(-size, fast_divide(mean, square_root(square * spread) + p.epsilon), w[i] * kept);
    const u64 index = p.first_index + first + i;
    const u32 noise = mix((u32)index ^ mix(step.seed + (u32)(index >> 32) * GOLDEN));
    weights[i] = rounded(weight, noise);
    firsts[i] = rounded(mean, noise >> 16);
    seconds[i] = rounded(square, mix(noise + GOLDEN));
  }
  store8(p.weight + first, Eight<State>::from([&](int i) { return weights[i]; }), count);
  store8(p.first_moment + first, Eight<State>::from([&](int i) { return firsts[i]; }), count);
  store8(p.second_moment + first, Eight<State>::from([&](int i) { return seconds[i]; }), count);
}
