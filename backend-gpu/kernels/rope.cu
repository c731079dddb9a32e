// Rotates pairs in place. A thread takes eight pairs of one head.

struct Arguments {
  bf16* x;
  i64 token_stride, head_stride;
  const float* table;
  const int* positions;  // Null to count from 0 in each sequence.
  int tokens, heads, pairs, table_rows;
  float direction;
};
struct Shared {};
constexpr int RESIDENT_BLOCKS = 1;

DEVICE void run(const Arguments& p, Shared&) {
  const u32 index = block_index() * THREADS + thread_index(), runs = ceil_div(p.pairs, 8);
  const u32 token = index / runs / p.heads, head = index / runs % p.heads;
  if (token >= (u32)p.tokens) return;
  const int pair = index % runs * 8, count = lesser(p.pairs - pair, 8);
  const u32 position = p.positions ? p.positions[token] : token % p.table_rows;
  const bool known = position < (u32)p.table_rows;

  // Sixteen values in two runs: side by side if pairs are neighbours, else half a head apart.
  bf16* const low = p.x + token * p.token_stride + head * p.head_stride + (INTERLEAVED ? 2 * pair : pair);
  bf16* const high = low + (INTERLEAVED ? 8 : p.pairs);
  const int low_count = INTERLEAVED ? 2 * count : count, high_count = INTERLEAVED ? 2 * count - 8 : count;
  const Eight<bf16> values[2] = {load8(low, low_count), load8(high, high_count)};
  const float* const angles = p.table + ((known ? position : 0) * (i64)p.pairs + pair) * 2;
  const Eight<float> table[2] = {load8(angles, 2 * count), load8(angles + 8, 2 * count - 8)};

  float turned[16];
  UNROLLED for (int i = 0; i < 8; ++i) {
    const int first = INTERLEAVED ? 2 * i : i, second = INTERLEAVED ? 2 * i + 1 : i + 8;
    const float a = values[first / 8][first % 8], b = values[second / 8][second % 8];
    const float cos = known ? table[i / 4][2 * i % 8] : not_a_number(), sin = table[i / 4][2 * i % 8 + 1] * p.direction;
    turned[first] = a * cos - b * sin, turned[second] = b * cos + a * sin;
  }
  store8(low, Eight<bf16>::from([&](int i) { return turned[i]; }), low_count);
  store8(high, Eight<bf16>::from([&](int i) { return turned[i + 8]; }), high_count);
}
