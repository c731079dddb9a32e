// The one number per row that RMSNorm needs before a tile can be produced. A wave takes a row.
//   forward    rstd = 1 / sqrt(mean(x^2) + epsilon)
//   BACKWARD   mean(grad_out * weight * x) * rstd

struct Arguments {
  Matrix<bf16> x, grad_out;
  const Element<WEIGHT>* weight;
  const float* rstd;
  float* out;
  int rows, columns;
  float epsilon;
};
struct Shared {};
constexpr int RESIDENT_BLOCKS = 1;

DEVICE void run(const Arguments& p, Shared&) {
  // From the last row up: those were written last, and the tiles will start with the first.
  const int row = p.rows - 1 - (int)(block_index() * WAVES + thread_index() / LANES), lane = thread_index() % LANES;
  if (row < 0) return;

  float sum = 0;
  _Pragma("unroll 4") for (int column = lane * 8; column < p.columns; column += LANES * 8) {
    const int count = p.columns - column;
    const auto x = load8(p.x[row] + column, count);
    if constexpr (BACKWARD) {
      const auto grad_out = load8(p.grad_out[row] + column, count);
      const auto weight = load8(p.weight + column, count);
      UNROLLED for (int i = 0; i < 8; ++i) sum = fused(grad_out[i] * weight[i], x[i], sum);
    } else {
      UNROLLED for (int i = 0; i < 8; ++i) sum = fused(x[i], x[i], sum);
    }
  }
  const float mean = across_wave(sum, Sum()) / p.columns;
  if (lane == 0) p.out[row] = BACKWARD ? mean * p.rstd[row] : 1 / square_root(mean + p.epsilon);
}
