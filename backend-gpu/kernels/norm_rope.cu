// RMSNorm of each head of the queries and keys, and then RoPE. A thread takes eight pairs of one head. The values after
// its rotated PAIRS are paired in the same way, and not turned.

constexpr int SHARERS = SIZE / 16;

struct Arguments {
  Matrix<bf16> x, out;  // A row for each token, with its heads side by side.
  const Element<WEIGHT>* weight;
  RopeTable table;
  int tokens, heads, query_heads;
  float epsilon;
};
struct Shared {};
constexpr int RESIDENT_BLOCKS = 1;

DEVICE void run(const Arguments& p, Shared&) {
  // A thread past the end repeats the last token, as the whole wave takes part in the sums.
  const u32 index = block_index() * THREADS + thread_index(), own_token = index / SHARERS / p.heads;
  const u32 token = lesser(own_token, (u32)p.tokens - 1), head = index / SHARERS % p.heads;
  const int pair = index % SHARERS * 8 % PAIRS, place = index % SHARERS * 8 / PAIRS * 2 * PAIRS + pair, column = head * SIZE + place;

  const auto low = load8(p.x[token] + column, 8), high = load8(p.x[token] + column + PAIRS, 8);
  const auto* const weight = p.weight + (head < (u32)p.query_heads ? 0 : SIZE) + place;
  const auto low_weight = load8(weight, 8), high_weight = load8(weight + PAIRS, 8);
  const Angles angles(p.table, token, pair, 8);

  float squares = 0;
  UNROLLED for (int i = 0; i < 8; ++i) squares = fused(low[i], low[i], fused(high[i], high[i], squares));
  const float rstd = fast_rsqrt(across_head<SHARERS>(squares) / SIZE + p.epsilon);
  if (own_token != token) return;

  auto a = [&](int i) { return low[i] * rstd * low_weight[i]; };
  auto b = [&](int i) { return high[i] * rstd * high_weight[i]; };
  const bool turns = place < PAIRS;
  store8(p.out[token] + column, Eight<bf16>::from([&](int i) { return turns ? a(i) * angles.cos(i) - b(i) * angles.sin(i) : a(i); }), 8);
  store8(p.out[token] + column + PAIRS, Eight<bf16>::from([&](int i) { return turns ? b(i) * angles.cos(i) + a(i) * angles.sin(i) : b(i); }), 8);
}
