// What a producer is given. A block takes a tile of 128x128 results, and a thread keeps a patch of 8x8 in registers.
//
// A producer defines `struct Inputs`, `RESIDENT_BLOCKS`, and a `struct Producer` with
//   Producer(inputs, patch)   for what a thread needs in all its rows
//   row(row, counts)          the patch's eight results in this row; `counts` is false for a repeat of the last row
// and may hide the defaults of `ProducerBase`. Rows and columns past the edge are clamped into the matrix, so that a
// producer loads without branches, and all its loads are in flight together.

constexpr int TILE = 128;
static_assert(THREADS == 256);

struct Patch {
  int matrix, top, left;  // Of the tile.
  int y, x;               // The thread's place among 16x16.
  int column, count;      // Where to read, and how many of the eight columns exist there.
  int rows, columns;      // Of the whole result.
  Group group;            // That of the tile, or all rows.
};

struct ProducerBase {
  struct Shared {};
  // Whether the tiles are taken strip by strip, and not row by row.
  static constexpr bool DOWN_FIRST = false;
  // Which of the tiles across the result is taken at this turn.
  DEVICE static u32 tile_at_turn(u32 turn, u32 /* across */) { return turn; }
  // Runs in every thread once the results are written.
  DEVICE void finish(Shared&) {}
};

DEVICE float sigmoid(float x) { return fast_divide(1, 1 + fast_exp(-x)); }
