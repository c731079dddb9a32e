// Each block's share of a row's sum of squares. Each row has so many `blocks`.

struct Arguments {
  Matrix<const Element<X>> x;
  float* partials;
  i64 length, blocks;
};
struct Shared { float scratch[WAVES]; };
constexpr int RESIDENT_BLOCKS = 1;

DEVICE void run(const Arguments& p, Shared& s) {
  float sums[8] = {};
  const u32 row = block_index() / (u32)p.blocks, block = block_index() % (u32)p.blocks;
  _Pragma("unroll 4") for (i64 i = ((i64)block * THREADS + thread_index()) * 8; i < p.length; i += p.blocks * THREADS * 8) {
    const auto x = load8(p.x[row] + i, lesser(p.length - i, 8ll));
    UNROLLED for (int j = 0; j < 8; ++j) sums[j] = fused(x[j], x[j], sums[j]);
  }
  UNROLLED for (int j = 1; j < 8; ++j) sums[0] += sums[j];
  const float sum = across_block(sums[0], Sum(), s.scratch);
  if (thread_index() == 0) p.partials[block_index()] = sum;
}
