// grad_out b and grad_outᵀ a, for a rank of up to 16, from one pass over grad_out. Both are left as partial sums.
//
// A block takes a *strip* of columns in a *stretch* of rows, 32 rows at a time, and each wave 64 of those columns. Its
// fragments come straight from global memory. The second product sums over rows, so it needs them transposed, and the
// matrix units do that too: they multiply by a part of the identity.

constexpr int RANK = 16, ROWS = 32, WAVE_COLUMNS = 64;
static_assert(ROWS * RANK % THREADS == 0);

struct Arguments {
  Matrix<const bf16> grad_out, a, b;
  float *partial_a, *partial_b;  // [strips][m][RANK] and [stretches][n][RANK]
  int m, n, rank, stretch;
};
struct Shared { alignas(16) float grad_a[2][WAVES][RANK][ROWS + 4]; };
constexpr int RESIDENT_BLOCKS = LANES == 32 ? 2 : 1;

// 32 rows of 32 columns, as two second operands.
struct Square {
  Fragment halves[2];

  DEVICE void load(Matrix<const bf16> from, int top, int left, int rows, int columns) {
    UNROLLED for (int x = 0; x < 2 * LINES; ++x) {
      const int row = top + x / LINES * 16 + b_line(lane(), x % LINES), column = left + quarter() * 8;
      halves[x / LINES][x % LINES] = load_chunk(from[row] + column, row < rows ? columns - column : 0);
    }
  }

  // Its 16 columns from the `first` on, as the lines of a first or second operand. The rows come in an order of its own.
  template <bool IS_A> DEVICE void transpose(Fragment& to, int first) const {
    constexpr u32 ONE = 0x3F80;
    Fragment identity;
    UNROLLED for (int x = 0; x < 4 * LINES; ++x) {
      const int place = first + (IS_A ? a_line(lane(), x / 4) : b_line(lane(), x / 4)) - quarter() * 8 - x % 4 * 2;
      identity[x / 4].words[x % 4] = place == 0 ? ONE : place == 1 ? ONE << 16 : 0;
    }
    UNROLLED for (int half = 0; half < 2; ++half) {
      Sums picked = {};
      multiply_bf16(picked, identity, halves[half]);
      UNROLLED for (int x = 0; x < 2 * LINES; ++x) {
        to[x / 2].words[2 * half + x % 2] = pack_bf16(picked[x / 2][x % 2 * 2], picked[x / 2][x % 2 * 2 + 1]);
      }
    }
  }
};

DEVICE void run(const Arguments& p, Shared& s) {
  const int strips = ceil_div(p.n, WAVES * WAVE_COLUMNS), strip = block_index() % strips, number = block_index() / strips;
  const int left = (strip * WAVES + wave()) * WAVE_COLUMNS, end = lesser(p.m, (number + 1) * p.stretch);

  Fragment b_transposed[2];
  UNROLLED for (int side = 0; side < 2; ++side) {
    UNROLLED for (int x = 0; x < 4 * LINES; ++x) {
      const int line = a_line(lane(), x / 4), column = left + side * 32 + quarter() * 8 + x % 4 * 2;
      const bool exists = column < p.n && line < p.rank;
      b_transposed[side][x / 4].words[x % 4] = exists ? p.b[column][line].bits | (u32)p.b[column + 1][line].bits << 16 : 0;
    }
  }

  Sums grad_b[WAVE_COLUMNS / 16] = {};
  for (int top = number * p.stretch, buffer = 0; top < end; top += ROWS, buffer ^= 1) {
    Square grad_out[2], a;
    UNROLLED for (int side = 0; side < 2; ++side) grad_out[side].load(p.grad_out, top, left + side * 32, end, p.n);
    a.load(p.a, top, 0, end, p.rank);
    // There are no registers for the next rows.
    if (lane() < ROWS && top + ROWS + lane() < end && left < p.n) prefetch(p.grad_out[top + ROWS + lane()] + left);

    Fragment a_transposed;
    a.transpose<false>(a_transposed, 0);
    UNROLLED for (int part = 0; part < WAVE_COLUMNS / 16; ++part) {
      Fragment columns;
      grad_out[part / 2].transpose<true>(columns, part % 2 * 16);
      multiply_bf16(grad_b[part], columns, a_transposed);
    }
    UNROLLED for (int half = 0; half < 2; ++half) {
      Sums grad_a = {};
      UNROLLED for (int side = 0; side < 2; ++side) multiply_bf16(grad_a, b_transposed[side], grad_out[side].halves[half]);
      UNROLLED for (int i = 0; i < LINES; ++i) store4(&s.grad_a[buffer][wave()][a_line(lane(), i)][half * 16 + quarter() * 4], grad_a[i], 4);
    }

    // With two buffers, one barrier also says that all have read the other.
    barrier();
    UNROLLED for (int turn = 0; turn < ROWS * RANK / THREADS; ++turn) {
      const int line = thread_index() % (u32)RANK, row = turn * (THREADS / RANK) + thread_index() / (u32)RANK;
      float sum = 0;
      UNROLLED for (int other = 0; other < WAVES; ++other) sum += s.grad_a[buffer][other][line][row];
      if (top + row < end) p.partial_a[((i64)strip * p.m + top + row) * RANK + line] = sum;
    }
  }

  UNROLLED for (int x = 0; x < WAVE_COLUMNS / 16 * LINES; ++x) {
    const int column = left + x / LINES * 16 + a_line(lane(), x % LINES);
    if (column < p.n) store4(p.partial_b + ((i64)number * p.n + column) * RANK + quarter() * 4, grad_b[x / LINES][x % LINES], 4);
  }
}
