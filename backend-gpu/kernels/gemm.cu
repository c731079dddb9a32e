// out = a b^T + addend on the ordinary cores, for any types, scales, strides and sizes. It serves the shapes that a
// vendor's matrix kernels refuse. A block takes 64x64 results, and a thread 4x4 of them.

enum { DENSE, GROUPED_ROWS, GROUPED_K };
constexpr int TILE = 64, DEPTH = 32;
static_assert(THREADS == 256);

struct Arguments {
  Operand<A, A_DOWN, A_ACROSS, A_RULE> a;
  Operand<B, B_DOWN, B_ACROSS, B_RULE> b;
  Matrix<Element<OUT>> out, addend;  // The addend is null, or perhaps `out` itself.
  i64 out_matrix_stride;
  Groups groups;
  int m, n, k;
};
struct Shared { float a[DEPTH][TILE + 1], b[DEPTH][TILE + 1]; };
constexpr int RESIDENT_BLOCKS = 2;

template <class Source>
DEVICE void stage(float (&to)[DEPTH][TILE + 1], const Source& from, int matrix, int top, int rows, int first, int k) {
  for (int i = thread_index(); i < TILE * DEPTH; i += THREADS) {
    // Neighbouring threads read neighbouring values, whichever axis is packed.
    const bool along_k = from.column_stride == 1;
    const int row = along_k ? i / DEPTH : i % TILE, depth = along_k ? i % DEPTH : i / TILE;
    to[depth][row] = top + row < rows && first + depth < k ? from(matrix, top + row, first + depth) : 0;
  }
}

DEVICE void run(const Arguments& p, Shared& s) {
  const u32 down = ceil_div(p.m, TILE), across = ceil_div(p.n, TILE);
  const int matrix = block_index() / across / down, top = block_index() / across % down * TILE, left = block_index() % across * TILE;
  const Group rows = GROUPING == GROUPED_ROWS ? group_around(p.groups, top, p.m) : Group{0, 0, p.m};
  const Group depth = GROUPING == GROUPED_K ? group_number(p.groups, matrix, p.k) : Group{0, 0, p.k};
  if (!rows.holds(top)) return;
  const int m = rows.start + rows.length, k = depth.start + depth.length;
  const int y = thread_index() / 16, x = thread_index() % 16;

  float sums[4][4] = {};
  for (int first = depth.start; first < k; first += DEPTH) {
    stage(s.a, p.a, 0, top, m, first, k);
    stage(s.b, p.b, rows.index, left, p.n, first, k);
    barrier();
    for (int d = 0; d < DEPTH; ++d) {
      UNROLLED for (int i = 0; i < 4; ++i) {
        UNROLLED for (int j = 0; j < 4; ++j) sums[i][j] = fused(s.a[d][y + 16 * i], s.b[d][x + 16 * j], sums[i][j]);
      }
    }
    barrier();
  }

  UNROLLED for (int i = 0; i < 4; ++i) {
    UNROLLED for (int j = 0; j < 4; ++j) {
      const int row = top + y + 16 * i, column = left + x + 16 * j;
      if (row >= p.m || column >= p.n) continue;
      const i64 at = matrix * p.out_matrix_stride + column;
      p.out[row][at] = (row < m ? sums[i][j] : 0.f) + (p.addend.data ? (float)p.addend[row][at] : 0.f);
    }
  }
}
