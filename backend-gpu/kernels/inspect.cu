// What quantizing has done to a matrix. A block takes tiles in turn, and a thread eight neighbours in a row of each.

constexpr int TILE_ROWS = 32, TILE_COLUMNS = THREADS / TILE_ROWS * 8;
enum { NONZERO, SATURATED, FLUSHED, SIGNAL, NOISE, SUMS };

struct Arguments {
  Operand<X, 0, 0, 0, false> x;
  OPERAND(INPUT_COPY) quantized;
  Groups groups;
  u32* amax;
  float* partials;
  int rows, columns, tiles, blocks;
};
struct Shared { float scratch[SUMS + 1][WAVES]; };
constexpr int RESIDENT_BLOCKS = 1;

DEVICE void run(const Arguments& p, Shared& s) {
  // Neighbouring threads take neighbouring bytes of the quantized tensor.
  const int down = TRANSPOSED ? thread_index() % TILE_ROWS : thread_index() / (TILE_COLUMNS / 8);
  const int across = 8 * (TRANSPOSED ? thread_index() / TILE_ROWS : thread_index() % (TILE_COLUMNS / 8));
  const u32 per_row = ceil_div(p.columns, TILE_COLUMNS), per_matrix = per_row * ceil_div(p.rows, TILE_ROWS);
  float amax = 0, sums[SUMS] = {};
  for (u32 tile = block_index(); tile < (u32)p.tiles; tile += p.blocks) {
    const int matrix = tile / per_matrix, row = tile % per_matrix / per_row * TILE_ROWS + down;
    const int first = tile % per_row * TILE_COLUMNS + across, count = p.columns - first;
    const bool spare = GROUPED && !group_around(p.groups, row - down, p.rows).holds(row);
    if (row >= p.rows || count <= 0 || spare) continue;
    const auto stored = load8(p.x.at(matrix, row, first), count);
    const auto x = Eight<bf16>::from([&](int i) { return stored[i]; });
    UNROLLED for (int i = 0; i < 8; ++i) {
      if (!VECTORS && i >= count) continue;
      const float size = from_bits(to_bits(x[i]) & 0x7FFFFFFF);
      amax = MaxBits()(amax, size);
      if (!HAS_QUANTIZED) continue;
      const int quantized_row = TRANSPOSED ? first + i : row, quantized_column = TRANSPOSED ? row : first + i;
      const float code = *p.quantized.at(matrix, quantized_row, quantized_column);
      const float q = code * p.quantized.scale(matrix, quantized_row, quantized_column);
      const bool at_limit = maximum(code, -code) == Fp8<INPUT_COPY>::LARGEST;
      sums[NONZERO] += size != 0;
      sums[SATURATED] += at_limit && size > maximum(q, -q) * (1 + 1.f / 128);
      sums[FLUSHED] += size != 0 && q == 0;
      sums[SIGNAL] = fused(size, size, sums[SIGNAL]);
      sums[NOISE] = fused(x[i] - q, x[i] - q, sums[NOISE]);
    }
  }
  amax = across_block(amax, MaxBits(), s.scratch[SUMS]);
  if (thread_index() == 0) atomic_max(p.amax, to_bits(amax));
  if (!HAS_QUANTIZED) return;
  UNROLLED for (int which = 0; which < SUMS; ++which) {
    const float sum = across_block(sums[which], Sum(), s.scratch[which]);
    if (thread_index() == 0) p.partials[block_index() * SUMS + which] = sum;
  }
}
