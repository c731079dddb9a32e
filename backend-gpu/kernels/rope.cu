// Rotates pairs in place. A thread takes eight pairs of one head.

struct Arguments {
  bf16* x;
  i64 token_stride, head_stride;
  RopeTable table;
  int tokens, heads;
  float direction;
};
struct Shared {};
constexpr int RESIDENT_BLOCKS = 1;

DEVICE void run(const Arguments& p, Shared&) {
  const u32 index = block_index() * THREADS + thread_index(), runs = ceil_div(p.table.pairs, 8);
  const u32 token = index / runs / p.heads, head = index / runs % p.heads;
  if (token >= (u32)p.tokens) return;
  const int pair = index % runs * 8, count = VECTORS ? 8 : lesser(p.table.pairs - pair, 8);

  // Sixteen values in two runs: side by side if pairs are neighbours, else half a head apart.
  bf16* const low = p.x + token * p.token_stride + head * p.head_stride + (INTERLEAVED ? 2 * pair : pair);
  bf16* const high = low + (INTERLEAVED ? 8 : p.table.pairs);
  const int low_count = INTERLEAVED ? 2 * count : count, high_count = INTERLEAVED ? 2 * count - 8 : count;
  const Eight<bf16> values[2] = {load8(low, low_count), load8(high, high_count)};
  const Angles angles(p.table, token, pair, count);

  float turned[16];
  UNROLLED for (int i = 0; i < 8; ++i) {
    const int first = INTERLEAVED ? 2 * i : i, second = INTERLEAVED ? 2 * i + 1 : i + 8;
    const float a = values[first / 8][first % 8], b = values[second / 8][second % 8];
    const float cos = angles.cos(i), sin = angles.sin(i) * p.direction;
    turned[first] = a * cos - b * sin, turned[second] = b * cos + a * sin;
  }
  store8(low, Eight<bf16>::from([&](int i) { return turned[i]; }), low_count);
  store8(high, Eight<bf16>::from([&](int i) { return turned[i + 8]; }), high_count);
}
