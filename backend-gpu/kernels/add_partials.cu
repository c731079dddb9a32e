// out[column] += the sum of partials[..][column]. It ends a reduction that spans blocks, in a fixed order.

constexpr int COLUMNS = 32, GROUPS = THREADS / COLUMNS;

struct Arguments {
  const float* partials;
  Element<OUT>* out;
  int rows, columns;
};
struct Shared { float sums[GROUPS][COLUMNS]; };
constexpr int RESIDENT_BLOCKS = 1;

DEVICE void run(const Arguments& p, Shared& s) {
  const int x = thread_index() % COLUMNS, group = thread_index() / COLUMNS, column = block_index() * COLUMNS + x;
  float sum = 0;
  if (column < p.columns) {
    for (i64 row = group; row < p.rows; row += GROUPS) sum += p.partials[row * p.columns + column];
  }
  s.sums[group][x] = sum;
  barrier();
  if (group > 0 || column >= p.columns) return;
  for (int other = 1; other < GROUPS; ++other) sum += s.sums[other][x];
  p.out[column] = p.out[column] + sum;
}
