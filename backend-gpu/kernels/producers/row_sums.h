// A sum over each whole row, which RMSNorm needs before any tile in that row can be produced.
//
// A pass of its own would read the inputs twice. So a block keeps its tile in registers, leaves its share of the sums in
// memory, and waits for the shares of the other tiles in its strip. A `Norm` is a producer with
//   in.sums, at             its `RowSums` and its patch
//   load(row), rows[8]      what it reads of a row for the sum, and room for that of its patch
//   term(loaded)            the sum over those eight columns
//   statistic(mean, row)    what it needs of a row

struct RowSums {
  // [tiles down][tiles across][TILE], cleared before. A share is its own sign of arrival: none has the bits of +0.
  u32* shares;
  float* statistics;  // A later pass or run, which is not SUMMING, reads them.

  DEVICE u32* of_strip(const Patch& at) const { return shares + (i64)at.top * ceil_div(at.columns, TILE); }
};
constexpr u32 MINUS_ZERO = 0x80000000;

struct RowStatistics {
  alignas(16) float of_tile[TILE];
  float scratch[WAVES];
};

// The tile's share of the sum of the patch's row `x / 2`, where `term(i)` is the thread's own of row i.
template <class Term> DEVICE u32 share_of(Term term, const Patch& at) {
  // Zero past the edge. With a branch, the rows would be loaded one by one.
  const u32 mask = WHOLE ? ~0 : (at.left + at.x * 8 - at.columns) >> 31;
  const float sum = across_rows<2>(Eight<float>::from([&](int i) { return from_bits(to_bits(term(i)) & mask); }), at);
  return sum == 0 ? MINUS_ZERO : to_bits(sum);
}

// Two threads take each row, and every other tile. Returns whether all shares came, without which the results are void.
template <class Norm> DEVICE bool gather_shares(const Norm& norm, RowStatistics& s, int line, int row) {
  const u32* const strip = norm.in.sums.of_strip(norm.at);
  const int columns = norm.at.columns;
  int patience = 200;
  float sum = 0;
  for (int first = thread_index() % 2 * TILE; first < columns; first += 8 * TILE) {
    u32 shares[4], least;
    do {
      least = ~0u;
      UNROLLED for (int i = 0; i < 4; ++i) {
        const int left = first + 2 * i * TILE;
        least = lesser(least, shares[i] = left < columns ? peek(strip + (left + line)) : MINUS_ZERO);
      }
      if (least == 0) pause();
    } while (least == 0 && --patience > 0);
    UNROLLED for (u32 share : shares) sum += from_bits(share);
  }
  s.of_tile[line] = norm.statistic((sum + from_bits(shuffle_xor(to_bits(sum), 1))) / columns, row);
  if (norm.at.left == 0) norm.in.sums.statistics[row] = s.of_tile[line];
  return same_in_wave(across_block(patience <= 0, Max(), s.scratch) == 0);
}

// Values that were loaded before the wait. Without this the compiler keeps what `term` made of them, which spills.
DEVICE Eight<bf16> as_if_new(Eight<bf16> values) {
  UNROLLED for (u32& pair : values.pairs) obscure(pair);
  return values;
}

// Those of the patch's rows, which the norm has loaded.
template <class Norm> DEVICE const float* find_statistics(const Norm& norm, RowStatistics& s) {
  const RowSums& sums = norm.in.sums;
  const Patch& at = norm.at;
  const int line = thread_index() >> 1, row = lesser(at.top + line, at.rows - 1);
  if constexpr (SUMMING) {
    post(sums.of_strip(at) + (at.left + line), share_of([&](int i) { return norm.term(norm.rows[i]); }, at));

    // The blocks of a strip run side by side if the GPU starts blocks in order and has room, but nothing promises that.
    // One that waits in vain makes all the shares itself, with the same bits.
    while (!gather_shares(norm, s, line, row)) {
      for (int turn = 0; turn < 8 * ceil_div(at.columns, TILE); ++turn) {
        const Patch patch = Patch::of_tile(0, at.top, turn / 8 * TILE, at.rows, at.columns, at.group);
        const Norm other(norm.in, patch);
        const float term = other.term(other.load(patch.row(turn % 8)));
        const u32 share = share_of([&](int) { return term; }, patch);
        post(sums.of_strip(at) + (patch.left + at.y * 8 + turn % 8), share);
      }
      barrier();
    }
  } else {
    s.of_tile[line] = sums.statistics[row];
    barrier();
  }
  return s.of_tile + at.y * 8;
}
