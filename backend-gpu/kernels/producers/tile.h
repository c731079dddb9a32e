// What a producer is given. A block takes a tile of 128x128 results, and a thread keeps a patch of 8x8 in registers.
//
// A producer defines `struct Inputs`, `RESIDENT_BLOCKS`, and a `struct Producer` with
//   Producer(inputs, patch)   for what a thread needs in all its rows
//   row(row, i, counts)       the eight results in this row, the patch's i-th; `counts` is false for a repeat of the last row
// and, if it makes TWINS,
//   twin(i)                   the patch's i-th row in the tile half the result further right, which comes with each `row`
//   third(i)                  for a THIRD output, the same of a second result, which is half as wide
// and may hide the defaults of `ProducerBase`. Rows and columns past the edge are clamped into the matrix, so that a
// producer loads without branches, and all its loads are in flight together. A result of WHOLE tiles has no such edge.

enum { WRITING, MEASURING, MEETING };  // The passes of produce.cu.
constexpr int TILE = 128;
static_assert(THREADS == 256);

// The place so many rows below `first`. That is one instruction, since no stride reaches 4 GiB.
template <class T> DEVICE T* below(T* first, int rows, i64 stride) {
  u32 bytes = stride * sizeof(T);
  obscure(bytes);  // Or the compiler multiplies in 64 bits.
  return (T*)((const u8*)first + (u64)(u32)rows * bytes);
}

struct Patch {
  int matrix, top, left;  // Of the tile.
  int y, x;               // The thread's place among 16x16.
  int column, count;      // Where to read, and how many of the eight columns exist there.
  int rows, columns;      // Of the whole result.
  Group group;            // That of the tile, or all rows.

  // The calling thread's.
  static DEVICE Patch of_tile(int matrix, int top, int left, int rows, int columns, const Group& group) {
    const int x = thread_index() & 15, column = WHOLE ? left + x * 8 : lesser(left + x * 8, (columns - 1) / 8 * 8);
    return {matrix, top, left, thread_index() >> 4 & 15, x, column, VECTORS ? 8 : columns - column, rows, columns, group};
  }

  // Whether the patch's i-th row exists, and whether any of its columns do.
  DEVICE bool has_row(int i) const { return WHOLE || top + y * 8 + i < rows; }
  DEVICE bool has_columns() const { return WHOLE || left + x * 8 < columns; }

  // The patch's i-th row, and its eight values in a row of a matrix.
  DEVICE int row(int i) const { return WHOLE ? top + y * 8 + i : lesser(top + y * 8 + i, rows - 1); }
  template <class T> DEVICE Eight<T> load(const Matrix<T>& from, int row) const { return load8(below(from.data + column, row, from.stride), count); }
};

// Sums each of a patch's rows over the 16 threads that share it, and returns the sum of row `x / SPACING % 8`. In each round
// a thread hands on half of the rows that it has left. A SPACING of 1 or 2 decides the order of the additions.
template <int SPACING> DEVICE float across_rows(Eight<float> terms, const Patch& at) {
  UNROLLED for (int half = 4; half > 0; half /= 2) {
    const bool upper = at.x & half * SPACING;
    UNROLLED for (int i = 0; i < half; ++i) {
      const float kept = upper ? terms[half + i] : terms[i], given = upper ? terms[i] : terms[half + i];
      terms.values[i] = kept + from_bits(shuffle_xor(to_bits(given), half * SPACING));
    }
  }
  return terms[0] + from_bits(shuffle_xor(to_bits(terms[0]), SPACING == 1 ? 8 : 1));
}

struct ProducerBase {
  struct Shared {};
  // Whether the tiles are taken strip by strip, and not row by row.
  static constexpr bool DOWN_FIRST = false;
  // Whether the result may be more than one matrix.
  static constexpr bool STACKS = false;
  // These run in every thread: before its first row, and once the results are written.
  template <class S> DEVICE void start(S&) {}
  template <class S> DEVICE void finish(S&) {}
};
