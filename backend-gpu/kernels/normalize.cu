// Scales each row by its norm, of whose square `sum_squares.cu` has left the partial sums. It has the same blocks.

struct Arguments {
  Matrix<const Element<X>> x;
  Matrix<Element<OUT>> out;
  Matrix<const float> partials;
  i64 length, blocks;
  float factor, epsilon;
};
struct Shared { float scratch[WAVES]; };
constexpr int RESIDENT_BLOCKS = 1;

DEVICE void run(const Arguments& p, Shared& s) {
  const u32 row = block_index() / (u32)p.blocks, block = block_index() % (u32)p.blocks;
  float sum = 0;
  for (int i = thread_index(); i < p.blocks; i += THREADS) sum += p.partials[row][i];
  const float multiplier = p.factor / maximum(square_root(across_block(sum, Sum(), s.scratch)), p.epsilon);

  _Pragma("unroll 4") for (i64 i = ((i64)block * THREADS + thread_index()) * 8; i < p.length; i += p.blocks * THREADS * 8) {
    const int count = lesser(p.length - i, 8ll);
    const auto x = load8(p.x[row] + i, count);
    store8(p.out[row] + i, Eight<Element<OUT>>::from([&](int j) { return multiplier * x[j]; }), count);
  }
}
