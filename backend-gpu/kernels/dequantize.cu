// Each decoded byte times its scale. A thread takes eight neighbours in a row.

struct Arguments {
  OPERAND(X) x;
  Matrix<Element<OUT>> out;
  i64 out_matrix_stride;
  int rows, columns, blocks_per_matrix;
};
struct Shared {};
constexpr int RESIDENT_BLOCKS = 1;

DEVICE void run(const Arguments& p, Shared&) {
  const u32 matrix = block_index() / p.blocks_per_matrix, per_row = ceil_div(p.columns, 8);
  const u32 index = block_index() % p.blocks_per_matrix * THREADS + thread_index();
  const int row = index / per_row, column = index % per_row * 8, count = p.columns - column;
  if (row >= p.rows) return;

  const Bytes bytes = *(const Bytes*)p.x.at(matrix, row, column);  // The row's padding makes all eight exist.
  const auto values = Eight<Element<OUT>>::from([&](int i) {
    const Element<X> byte = {(u8)(bytes.words[i / 4] >> i % 4 * 8)};
    return byte * p.x.scale(matrix, row, X_ACROSS % 8 <= 0 ? column : column + lesser(i, count - 1));
  });
  store8(p.out[row] + matrix * p.out_matrix_stride + column, values, count);
}
