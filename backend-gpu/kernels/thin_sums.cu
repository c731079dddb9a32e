// Adds up what thin_backward.cu has left, in a fixed order. A thread takes one element of either gradient.

constexpr int RANK = 16;

struct Arguments {
  const float *partial_a, *partial_b;
  Matrix<bf16> grad_a;
  Matrix<Element<GRAD_B>> grad_b;
  int m, n, rank, strips, stretches;
};
struct Shared {};
constexpr int RESIDENT_BLOCKS = 1;

DEVICE float sum_of(const float* partials, int count, i64 apart) {
  float sum = 0;
  _Pragma("unroll 8") for (int i = 0; i < count; ++i) sum += partials[i * apart];
  return sum;
}

DEVICE void run(const Arguments& p, Shared&) {
  const i64 index = (i64)block_index() * THREADS + thread_index(), row = index / RANK;
  const int column = index % RANK;
  if (column >= p.rank || row >= (i64)p.m + p.n) return;
  if (row < p.m) {
    p.grad_a[row][column] = sum_of(p.partial_a + index, p.strips, (i64)p.m * RANK);
  } else {
    auto& gradient = p.grad_b[row - p.m][column];
    gradient = gradient + sum_of(p.partial_b + index - (i64)p.m * RANK, p.stretches, (i64)p.n * RANK);
  }
}
