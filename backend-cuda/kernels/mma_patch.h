// A warp's *patch* of a tile of `mma_gemm.cu`: its accumulators, their scales, and their way to global memory.

constexpr int WAVES_ACROSS = 4, PATCH_M = TILE_M / (WAVES / WAVES_ACROSS), PATCH_N = TILE_N / WAVES_ACROSS;
constexpr int DOWN = PATCH_M / 16, ACROSS = PATCH_N / 8;  // In the 16x8 of an instruction.
static_assert(GROUP_ALIGNMENT % TILE_M == 0 && PATCH_M % 32 == 0 && PATCH_N % 32 == 0 && 128 % PATCH_N == 0);

// The GeForce cards of sm_120 sum in f32 at their full rate only in the instruction with scales, so it also gets ones.
constexpr bool SCALING_UNITS = FP8 && MX_UNITS && !PROMOTE;
static_assert(SCALING_UNITS || !(A_TILED || B_TILED));
// A warp holds a *slice* of a step in registers, which is the 32 bytes of K that an instruction takes.
constexpr int SLICES = STEP_BYTES / 32;
static_assert(SLICES % 2 == 0 && (!FP8 || STEP == DEPTH));

struct Tile {
  int matrix, expert, top, left;
  int used;  // Rows from this one on are padding. Below zero, there are no more tiles.
  int start, end;  // Of K.
};

struct Slice { u32 a[DOWN][4], b[ACROSS / 2][4]; };

// `givers` counts through the lanes that have the scales: the pair for a, and within that the lane for b.
template <int GIVERS = 0> DEVICE void multiply_with_scales(float* acc, const u32* a, const u32* b, u32 a_scale, u32 b_scale, int givers) {
  if (givers == GIVERS) scaled_mma_16x8<A, B, GIVERS / 4, GIVERS % 4>(acc, acc + 2, a, b, a_scale, b_scale);
  else if constexpr (GIVERS < 7) multiply_with_scales<GIVERS + 1>(acc, a, b, a_scale, b_scale, givers);
}

template <class Operands> struct Patch {
  const Operands& p;
  const Tile& t;
  const int first_row, first_column;  // In the tile.
  float acc[DOWN][ACROSS][4] = {};

  // A lane has two neighbouring columns of the rows 0 to 2 * DOWN, in each of the ACROSS runs of eight.
  DEVICE int row(int r) const { return t.top + first_row + 8 * r + lane() / 4; }
  DEVICE int column(int j) const { return t.left + first_column + 8 * j + lane() % 4 * 2; }
  DEVICE float* pair(int r, int j) { return &acc[r / 2][j][r % 2 * 2]; }

  // All padding, or past the edge.
  DEVICE bool is_idle() const { return t.top + first_row >= t.used || t.left + first_column >= p.n || t.start == t.end; }

  struct Scales {
    float rows[2 * DOWN], columns[ACROSS][2];
    u32 a_bytes[PATCH_M / 32], b_bytes[PATCH_N / 32];  // For the matrix units, of one line in each 32.
  };

  // Where this lane's scales of the first step begin, and how many lines there are from there on. Those of neighbouring
  // lines are neighbours. If they are TILED, a word has a step's four, and the next word is 32 lines on.
  struct ScalePlace { const u32 *a, *b; int rows, columns; };
  DEVICE ScalePlace scale_place() const {
    const int giver = lane() % 4 * 8 + lane() / 4, top = t.top + first_row, left = t.left + first_column;
    const i64 a = p.a.scale_index(0, A_TILED ? top + giver : row(0), t.start);
    const i64 b = p.b.scale_index(t.expert, B_TILED ? left + giver : column(0), t.start);
    return {(const u32*)p.a.scales + (A_TILED ? a / 4 : a), (const u32*)p.b.scales + (B_TILED ? b / 4 : b), p.m - row(0), p.n - column(0)};
  }

  // Those of a step that change BY_STEP, or else the others.
  template <bool BY_STEP> DEVICE Scales scales(const ScalePlace& at, int step) const {
    constexpr bool OF_A = FP8 && !A_TILED && A_BY_STEP == BY_STEP, OF_B = FP8 && !B_TILED && B_BY_STEP == BY_STEP;
    constexpr u32 ONES = 0x7F7F7F7F;
    const u32* const a = at.a + step * (p.a.across_stride >> 2 * A_TILED);
    const u32* const b = at.b + step * (p.b.across_stride >> 2 * B_TILED);
    Scales s;
    UNROLLED for (int r = 0; r < 2 * DOWN; ++r) s.rows[r] = !OF_A ? 1 : from_bits(A_DOWN != 1 ? *a : 8 * r < at.rows ? a[8 * r] : 0);
    UNROLLED for (int x = 0; x < 2 * ACROSS; ++x) {
      const int j = x / 2;
      s.columns[j][x % 2] = !OF_B ? 1 : from_bits(B_DOWN != 1 ? *b : 8 * j < at.columns ? b[8 * j + x % 2] : 0);
    }
    UNROLLED for (int i = 0; i < PATCH_M / 32; ++i) s.a_bytes[i] = BY_STEP && A_TILED ? a[i] : ONES;
    UNROLLED for (int j = 0; j < PATCH_N / 32; ++j) s.b_bytes[j] = BY_STEP && B_TILED ? b[j] : ONES;
    return s;
  }

  // The slice with this `number` in its step. Up and down the patch in turns, each instruction reuses an operand.
  // With PROMOTE, each sums from zero, and its result is scaled and added in f32.
  DEVICE void multiply(const Slice& slice, int number, const Scales& s) {
    UNROLLED for (int x = 0; x < DOWN * ACROSS; ++x) {
      const int j = x / DOWN, i = j % 2 ? DOWN - 1 - x % DOWN : x % DOWN;
      float partial[4] = {};
      float* const into = PROMOTE ? partial : acc[i][j];
      const u32 *const a = slice.a[i], *const b = &slice.b[j / 2][j % 2 * 2];
      if constexpr (SCALING_UNITS) {
        multiply_with_scales(into, a, b, s.a_bytes[i / 2] >> 8 * number, s.b_bytes[j / 4] >> 8 * number, i % 2 * 4 + j % 4);
      } else {
        mma_16x8<A, B>(into, into + 2, a, b);
      }
      UNROLLED for (int c = 0; c < 4 * PROMOTE; ++c) {
        // The products of rows' and columns' scales would take as many registers as the accumulators.
        const float by_row = s.rows[2 * i + c / 2], by_column = s.columns[j][c % 2];
        acc[i][j][c] = B_DOWN == 1 ? fused(partial[c] * by_column, by_row, acc[i][j][c]) : fused(partial[c], by_row * by_column, acc[i][j][c]);
        asm volatile("" : "+f"(acc[i][j][c]));  // Or the compiler puts this off, and needs registers for every partial sum.
      }
    }
  }

  // Applies the scales that hold for all steps, and clears the padding.
  DEVICE void finish() {
    const Scales s = scales<false>(scale_place(), 0);
    const int rows = t.used - row(0);
    UNROLLED for (int x = 0; x < 2 * DOWN * ACROSS * 2; ++x) {
      const int r = x / 2 / ACROSS, j = x / 2 % ACROSS;
      float& sum = pair(r, j)[x % 2];
      sum = GROUPING != GROUPED_ROWS || 8 * r < rows ? sum * (s.rows[r] * s.columns[j][x % 2]) : 0;
    }
  }

  // A lane moves a *piece* of a row at a time: its pair of f32, or eight BF16, which its quad exchanges for four pairs.
  static constexpr int PAIRS = OUT == F32 ? 1 : 4;
  template <class Visit> DEVICE void for_each_piece(const Matrix<Element<OUT>>& matrix, Visit visit) {
    const int own = t.left + first_column + lane() % 4 * 2 * PAIRS, rows = p.m - row(0), columns = p.n - own;
    Element<OUT>* line = matrix[row(0)] + t.matrix * p.out_matrix_stride + own;
    UNROLLED for (int r = 0; r < 2 * DOWN; ++r, line += 8 * matrix.stride) {
      UNROLLED for (int j = 0; j < ACROSS; j += PAIRS) visit(r, j, line + 8 * j, 8 * r < rows && 8 * j < columns);
    }
  }

  // All loads come before the first store, which might change what they read, so that many can be in flight.
  DEVICE void add_addend() {
    for_each_piece(p.addend, [&](int r, int j, const void* piece, bool exists) {
      if constexpr (OUT == F32) {
        const float2 terms = exists ? *(const float2*)piece : float2{};
        pair(r, j)[0] += terms.x, pair(r, j)[1] += terms.y;
      } else {
        Chunk terms = exists ? *(const Chunk*)piece : Chunk{};
        transpose_in_quad(terms);
        UNROLLED for (int x = 0; x < 8; ++x) pair(r, j + x / 2)[x % 2] += bf16_in(terms.words, x);
      }
    });
  }

  DEVICE void prefetch_addend() const {
    const int left = t.left + first_column;
    ROLLED for (int own = t.top + first_row + lane(); own < lesser(t.top + first_row + PATCH_M, p.m); own += LANES) {
      UNROLLED for (int x = 0; x < PATCH_N; x += 128 / sizeof(Element<OUT>)) {
        if (left + x < p.n) prefetch(p.addend[own] + t.matrix * p.out_matrix_stride + left + x);
      }
    }
  }

  // Results leave L2 before operands do.
  DEVICE void store() {
    for_each_piece(p.out, [&](int r, int j, void* piece, bool exists) {
      if constexpr (OUT == F32) {
        if (exists) __stcs((float2*)piece, float2{pair(r, j)[0], pair(r, j)[1]});
      } else {
        Chunk values;
        UNROLLED for (int x = 0; x < 4; ++x) values.words[x] = pack_bf16(pair(r, j + x)[0], pair(r, j + x)[1]);
        transpose_in_quad(values);
        if (exists) __stcs((uint4*)piece, uint4{values.words[0], values.words[1], values.words[2], values.words[3]});
      }
    });
  }
};
