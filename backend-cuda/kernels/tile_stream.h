// How the GEMMs of Hopper and sm_100 move their tiles of 128x256 results.
//
// One block stays on each multiprocessor, and blocks work in pairs. Operands come through a ring of stages in shared
// memory, a *step* of 128 bytes of K at a time. Results leave through slots there, 16 rows from each warp.
// On sm_100 a pair is JOINT: it multiplies its two tiles as one, so a stage has only half of b.

using portable::DENSE, portable::GROUPED_ROWS, portable::GROUPED_K;
constexpr int TILE_M = 128, TILE_N = 256, TILE_K = 128 / BYTES, STAGES = !JOINT ? 4 : TILED ? 5 : 6;
constexpr int BAND = 16, OUT_BOX = OUT_F32 ? 32 : 64;

// The scale of a row at a step is at data + matrix * matrix_stride + step * step_stride, plus the row if each has its
// own, or else plus row / 128 * block_stride.
struct Scales {
  const float* data;
  i64 matrix_stride, step_stride, block_stride;
};

struct Problem {
  TensorMap a, b, out, addend;  // Without an addend, that is `out` in boxes of a tile's height.
  TensorMap plain, rows, transposed, input_copy;  // Those of SWIGLU.
  TensorMap thin_a, thin_b;  // Those of Hopper's THIN term, whose summed axis has the length `rank`.
  Scales a_scales, b_scales, rows_scales, transposed_scales, input_copy_scales;
  const int* groups;  // If null, groups of K are equal splits of it.
  u32* counters;
  int group_count, m, n, k, accumulate, rank;
  float linear, diagonal;  // Those of Hopper's LINEAR term, for which `a` is the addend.
  // The rest is sm_100's.
  portable::Matrix<const portable::bf16> addend_rows;
  u32* finishers;  // Null, unless it is on trial. Then it counts the threads that have not lost their patience.
};

struct Tile {
  int group, row, column;
  int rows;  // Those that are not padding. Below zero, there are no more tiles.
  int first_step, steps;
  bool same_b;  // Whether the other block's tile lies above or below.
  DEVICE int expert() const { return GROUPING == GROUPED_ROWS ? group : 0; }
  DEVICE int matrix() const { return GROUPING == GROUPED_K ? group : 0; }  // Of the result.
};

// Where the left or right `half` of a tile starts. For SWIGLU, a tile takes one from each half of the GEMM.
DEVICE int half_column(const Problem& p, int column, int half) {
  return SWIGLU && column < p.n ? (u32)(column + half * p.n) / 2 : column + half * 128;
}

// Runs on across tiles, so that the next tile loads while this one is stored.
using Ring = RingOf<STAGES>;

// Pairs take turns. A band of tile rows is walked column by column, so that the tiles in flight share their operands
// in L2. If a band has an odd row, a pair takes two of its tiles side by side, once for every two columns. A JOINT
// pair cannot, and its second block gets a tile without rows.
// Of a SYMMETRIC result, pairs take only the squares of two tiles that lie on or below the diagonal.
// `visit(tile)` gets this block's tiles, and after each, `next(turn)` gives the pair a later turn.
template <class Visit, class Next> DEVICE void for_each_tile(const Problem& p, Visit visit, Next next) {
  const int across = ceil_div(p.n, TILE_N), second = blockIdx.x % 2;
  int turn = blockIdx.x / 2, first = 0;
  ROLLED for (int group = 0; group < p.group_count; ++group) {
    const int total = GROUPING == GROUPED_K ? p.k : p.m;
    const bool listed = GROUPING == GROUPED_ROWS || (GROUPING == GROUPED_K && p.groups);
    const int split = GROUPING == DENSE ? total : ceil_div(ceil_div(total, 128), p.group_count) * 128;
    const int start = GROUPING == DENSE ? 0 : min(max(listed ? p.groups[2 * group] : group * split, 0), total) & ~127;
    const int length = min(max(listed ? p.groups[2 * group + 1] : split, 0), total - start);
    const int end = GROUPING == GROUPED_K ? p.m : start + length;
    const int steps = ceil_div(GROUPING == GROUPED_K ? length : p.k, TILE_K);
    if (steps == 0 && p.accumulate) continue;
    const int first_row = GROUPING == GROUPED_K ? 0 : start, first_step = GROUPING == GROUPED_K ? start / TILE_K : 0;

    if constexpr (SYMMETRIC) {
      ROLLED for (int down = 0; down < across; first += ++down) {
        ROLLED for (; turn - first <= down; turn = next(turn)) {
          visit(Tile{group, first_row + down * TILE_N + second * TILE_M, (turn - first) * TILE_N, TILE_M, first_step, steps, true});
        }
      }
      continue;
    }
    ROLLED for (int top = first_row; top < end;) {
      const int left = JOINT ? 2 * ceil_div(end - top, 2 * TILE_M) : ceil_div(end - top, TILE_M), height = left < BAND * 3 / 2 ? left : BAND;
      const int pairs = height / 2, odd = height % 2, turns = pairs * across + odd * ceil_div(across, 2);
      ROLLED for (; turn - first < turns; turn = next(turn)) {
        const int two_columns = (u32)(turn - first) / height, place = turn - first - two_columns * height - odd;
        const int down = place < 0 ? height - 1 : (place < pairs ? place : place - pairs) * 2 + second;
        const int column = (two_columns * 2 + (place < 0 ? second : place >= pairs)) * TILE_N, row = top + down * TILE_M;
        visit(Tile{group, row, column, JOINT ? max(end - row, 0) : end - row, first_step, steps, place >= 0});
      }
      first += turns, top += height * TILE_M;
    }
  }
}

// 128 rows of an operand, whose steps have this DEPTH. A transposed one comes as two boxes of 64.
template <bool TRANSPOSED, int DEPTH = TILE_K>
DEVICE void load_rows(BoxRow* to, const TensorMap& map, int matrix, int row, int step, bool for_pair, u64& full) {
  UNROLLED for (int i = 0; i < 128; i += TRANSPOSED ? 64 : 128) {
    const int down = TRANSPOSED ? step * DEPTH : row, across = TRANSPOSED ? row + i : step * DEPTH;
    if (for_pair) tma_load_for_pair(to + i, map, matrix, down, across, full);
    else tma_load(to + i, map, matrix, down, across, full);
  }
}

// 128 bytes of each of the warp's 16 rows.
DEVICE void fill_slot(BoxRow* slot, const float* values, int lane) {
  if constexpr (OUT_F32) {
    UNROLLED for (int x = 0; x < 16; x += 2) {
      u8* const run = swizzled(slot, lane / 4 + x / 2 % 2 * 8, x / 4 * 2 + lane % 4 / 2);
      ((float2*)run)[lane % 2] = {values[x], values[x + 1]};
    }
  } else {
    UNROLLED for (int x = 0; x < 4; ++x) store_16x16<OUT_F16>(swizzled(slot, lane % 16, 2 * x + lane / 16), values + x * 8);
  }
}

// Of a warp's rows of a tile.
struct Place { int matrix, row, column; };

DEVICE void send_slot(const Problem& p, const BoxRow* slot, const Place& place) {
  if (p.accumulate) tma_add(slot, p.out, place.matrix, place.row, place.column);
  else tma_store(slot, p.out, place.matrix, place.row, place.column);
}

// The left or right `half` of those. Each warp has its own slots, so warps never wait for one another.
template <int SLOTS>
DEVICE void store_accumulators(const Problem& p, const Place& place, int half, const Accumulator& acc, BoxRow (&slots)[SLOTS][16], int lane) {
  UNROLLED for (int first = 0; first < 128; first += SLOTS * OUT_BOX) {
    tma_wait_read<0>();
    __syncwarp();
    UNROLLED for (int i = 0; i < SLOTS; ++i) fill_slot(slots[i], &acc[(first + i * OUT_BOX) / 2], lane);
    publish_to_tma();
    __syncwarp();
    if (place.row < p.m && elect_one()) {
      UNROLLED for (int i = 0; i < SLOTS; ++i) {
        const int column = half_column(p, place.column, half) + first + i * OUT_BOX;
        if (column >= p.n) break;
        send_slot(p, slots[i], {place.matrix, place.row, column});
      }
      tma_commit();
    }
  }
}
