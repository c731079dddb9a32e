// How tiles of tokens lie in shared memory, and get there and back. A tensor's map has a matrix for each sequence and a
// row for each token, in which the heads are side by side.

// 64 tokens by 64 columns. The boxes of a tile lie one row of boxes after the other.
using Box = BoxRow[64];
constexpr int BOXES = SIZE / 64, VALUE_BOXES = VALUE_SIZE / 64;  // In a row, for a head of the keys and of the values.

// Descriptors count in units of 16 bytes. These lead to the i-th 16 of the summed axis: to columns, and to rows in a
// tile that is so many boxes wide. So many `tokens` lie between one column of boxes and the next.
DEVICE constexpr u32 across(int i, int tokens = 64) { return i / 4 * tokens * 8 + i % 4 * 2; }
DEVICE constexpr u32 down(int i, int boxes) { return i / 4 * boxes * 512 + i % 4 * 128; }

struct Place { int batch, token, column; };

// A box may also have fewer ROWS, if it is a whole tile's height.
template <int TOKENS, int WIDE = BOXES, int ROWS> DEVICE void load_tile(BoxRow (*to)[ROWS], const TensorMap& from, const Place& at, u64& barrier) {
  UNROLLED for (int i = 0; i < TOKENS / ROWS * WIDE; ++i) {
    tma_load(to + i, from, at.batch, at.token + i / WIDE * 64, at.column + i % WIDE * 64, barrier);
  }
}

// What a lane names of its warp's i-th 16x16 values in a row of boxes.
DEVICE u8* sixteen_in(Box* boxes, int warp, int lane, int i) {
  return swizzled(boxes[i / 4] + warp % 4 * 16, lane % 16, i % 4 * 2 + lane / 16);
}

// Stores a warp's 16 of the 64 tokens `at`, so many boxes WIDE, by way of its rows in some `room`.
template <int WIDE> DEVICE void store_rows(const float* acc, Box* room, int warp, int lane, const TensorMap& to, const Place& at) {
  UNROLLED for (int i = 0; i < 4 * WIDE; ++i) store_16x16(sixteen_in(room, warp, lane, i), acc + 8 * i);
  publish_to_tma();
  __syncwarp();
  if (!elect_one()) return;
  UNROLLED for (int i = 0; i < WIDE; ++i) tma_store(room[i] + warp % 4 * 16, to, at.batch, at.token + warp % 4 * 16, at.column + i * 64);
  tma_commit();
}
