// How tiles of tokens lie in shared memory, and get there and back. A tensor's map has a matrix for each sequence and a
// row for each token, in which the heads are side by side.

// 64 tokens by 64 columns. The boxes of a tile lie one row of boxes after the other.
using Box = BoxRow[64];
constexpr int BOXES = SIZE / 64;  // In a row, for a head.

// Descriptors count in units of 16 bytes. These lead to the i-th 16 of the summed axis: to columns, and to rows in a
// tile that is so many boxes wide.
DEVICE constexpr u32 across(int i, int boxes_down = 1) { return i / 4 * boxes_down * 512 + i % 4 * 2; }
DEVICE constexpr u32 down(int i, int boxes) { return i / 4 * boxes * 512 + i % 4 * 128; }

struct Place { int batch, token, column; };

template <int TOKENS> DEVICE void load_tile(Box* to, const TensorMap& from, const Place& at, u64& barrier) {
  UNROLLED for (int i = 0; i < TOKENS / 64 * BOXES; ++i) {
    tma_load(to + i, from, at.batch, at.token + i / BOXES * 64, at.column + i % BOXES * 64, barrier);
  }
}

// What a lane names of its warp's i-th 16x16 values in a row of boxes.
DEVICE u8* sixteen_in(Box* boxes, int warp, int lane, int i) {
  return swizzled(boxes[i / 4] + warp % 4 * 16, lane % 16, i % 4 * 2 + lane / 16);
}

// Stores a warp's 16 of the 64 tokens `at`, by way of its rows in some `room`.
DEVICE void store_rows(const float (&sums)[SIZE / 2], Box* room, int warp, int lane, const TensorMap& to, const Place& at) {
  UNROLLED for (int i = 0; i < SIZE / 16; ++i) store_16x16(sixteen_in(room, warp, lane, i), sums + 8 * i);
  publish_to_tma();
  __syncwarp();
  if (!elect_one()) return;
  UNROLLED for (int i = 0; i < BOXES; ++i) tma_store(room[i] + warp % 4 * 16, to, at.batch, at.token + warp % 4 * 16, at.column + i * 64);
  tma_commit();
}
