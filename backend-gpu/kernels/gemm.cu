// out = a b^T + addend on the ordinary cores, for any types, scales, strides and sizes. It serves the shapes that a
// vendor's matrix kernels refuse. A block takes 64x64 results, and a thread 4x4 of them.

constexpr int TILE = 64, DEPTH = 32;
static_assert(THREADS == 256);

struct Arguments {
  Operand<A, A_DOWN, A_ACROSS, A_RULE> a;
  Operand<B, B_DOWN, B_ACROSS, B_RULE> b;
  Matrix<Element<OUT>> out, addend;  // The addend is null, or perhaps `out` itself.
  int m, n, k;
};
struct Shared { float a[DEPTH][TILE + 1], b[DEPTH][TILE + 1]; };
constexpr int RESIDENT_BLOCKS = 2;

template <class Source> DEVICE void stage(float (&to)[DEPTH][TILE + 1], const Source& from, int top, int rows, int first, int k) {
  for (int i = thread_index(); i < TILE * DEPTH; i += THREADS) {
    // Neighbouring threads read neighbouring values, whichever axis is packed.
    const bool along_k = from.column_stride == 1;
    const int row = along_k ? i / DEPTH : i % TILE, depth = along_k ? i % DEPTH : i / TILE;
    to[depth][row] = top + row < rows && first + depth < k ? from(top + row, first + depth) : 0;
  }
}

DEVICE void run(const Arguments& p, Shared& s) {
  const u32 across = ceil_div(p.n, TILE);
  const int top = block_index() / across * TILE, left = block_index() % across * TILE;
  const int y = thread_index() / 16, x = thread_index() % 16;

  float sums[4][4] = {};
  for (int first = 0; first < p.k; first += DEPTH) {
    stage(s.a, p.a, top, p.m, first, p.k);
    stage(s.b, p.b, left, p.n, first, p.k);
    barrier();
    for (int depth = 0; depth < DEPTH; ++depth) {
      UNROLLED for (int i = 0; i < 4; ++i) {
        UNROLLED for (int j = 0; j < 4; ++j) sums[i][j] = fused(s.a[depth][y + 16 * i], s.b[depth][x + 16 * j], sums[i][j]);
      }
    }
    barrier();
  }

  UNROLLED for (int i = 0; i < 4; ++i) {
    UNROLLED for (int j = 0; j < 4; ++j) {
      const int row = top + y + 16 * i, column = left + x + 16 * j;
      if (row < p.m && column < p.n) p.out[row][column] = sums[i][j] + (p.addend.data ? (float)p.addend[row][column] : 0.f);
    }
  }
}
