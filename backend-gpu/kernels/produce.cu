// Runs a producer over one tile, finds the amax of each scale block, and writes the result plain, quantized by rows,
// and quantized and transposed, all from registers.
//
// Scale blocks that fit a tile need only the WRITING pass. For a whole row, column, group or matrix, a MEASURING pass comes
// first and raises each amax in memory. If they lie within short strips of tiles, one MEETING pass does both: the blocks of
// a strip wait for each other in between. Scale blocks are described in the result's own rows and columns, for both
// quantized copies.

struct QuantizedOutput {
  u8* data;
  i64 stride, matrix_stride;
  void* scales;
  u32* amaxes;  // Of scale blocks that are larger than a tile.
  i64 down_stride, across_stride, scales_per_matrix;
  int padded_down, padded_across;  // The grid of scales with its padding.
};

struct Arguments {
  Inputs inputs;
  Matrix<bf16> plain;
  QuantizedOutput copies[3];  // By rows, transposed, and that of the thirds, which is transposed too.
  const float* fixed_amax;
  u32 *seen_amax, *arrivals;
  Groups groups;
  int matrices, rows, columns;
  Divisor blocks_down, blocks_across;
};

struct Shared {
  // The amax of each row, then of each column, in each of the 16 patches that it crosses. The odd sizes keep
  // neighbouring threads off the same bank.
  alignas(16) u16 partial[16][2 * TILE + 8];
  alignas(16) float multipliers[2][4][TILE];
  Bytes exchange[8][16][16 + 1];
  float scratch[WAVES];
  bool met;
  Producer::Shared producer;
};

// What is known of a quantized tensor when the kernel is compiled. A *line* is a row or column of the tile with scales of
// its own.
template <int INDEX_, int FORMAT_, int DOWN_, int ACROSS_, int RULE_, bool TILED_> struct Scheme {
  static constexpr int INDEX = INDEX_, FORMAT = FORMAT_, DOWN = DOWN_, ACROSS = ACROSS_, RULE = RULE_;
  static constexpr bool PRESENT = FORMAT != 0, BY_ROW = DOWN == 1, BY_COLUMN = ACROSS == 1, SQUARE = !BY_ROW && !BY_COLUMN;
  static constexpr int LENGTH = BY_ROW ? ACROSS : DOWN, BLOCKS_PER_LINE = LENGTH == 32 ? 4 : 1;
  static constexpr bool TURNED = INDEX > 0, TILED = TILED_, GIVEN_AMAX = FIXED_AMAX && INDEX < 2 && SQUARE && LENGTH == 0;
  // A given amax saves the measuring, if the scale is one word in which any tile can leave a NaN.
  static constexpr bool FIXED = GIVEN_AMAX && RULE < MX_CEIL && !TILED, MEASURED = LENGTH <= 0 && !FIXED;
  // Whether this pass takes the amax from the tile.
  static constexpr bool REDUCES = PRESENT && (PASS == MEETING || MEASURED == (PASS == MEASURING));
};
using Rows = Scheme<0, ROWS, ROWS_DOWN, ROWS_ACROSS, ROWS_RULE, ROWS_TILED>;
using Transposed = Scheme<1, TRANSPOSED, TRANSPOSED_DOWN, TRANSPOSED_ACROSS, TRANSPOSED_RULE, TRANSPOSED_TILED>;
using Third = Scheme<2, THIRD, THIRD_DOWN, THIRD_ACROSS, THIRD_RULE, THIRD_TILED>;
using Absent = Scheme<0, 0, 0, 0, 0, false>;
constexpr bool MEET_DOWN = Rows::PRESENT && Rows::MEASURED ? Rows::BY_COLUMN : Transposed::BY_COLUMN;

// Leaves each patch's amax per row and per column in shared memory, and returns the tile's.
template <class R, class T> DEVICE u32 reduce(const Eight<bf16> (&values)[8], const Patch& at, Shared& s) {
  Eight<bf16> rows, columns = {};
  UNROLLED for (int i = 0; i < 8; ++i) {
    UNROLLED for (int j = 0; j < 4; ++j) columns.pairs[j] = max_u16x2(columns.pairs[j], values[i].pairs[j] & 0x7FFF7FFF);
    if (i % 2) rows.pairs[i / 2] = amaxes_of(values[i - 1], values[i]);
  }
  if ((R::REDUCES && R::BY_ROW) || (T::REDUCES && T::BY_ROW)) {
    *(Eight<bf16>*)&s.partial[at.x][at.y * 8] = rows;
  }
  if ((R::REDUCES && R::BY_COLUMN) || (T::REDUCES && T::BY_COLUMN)) {
    *(Eight<bf16>*)&s.partial[at.y][TILE + at.x * 8] = columns;
  }
  if constexpr (SEEN_AMAX || (R::REDUCES && R::SQUARE) || (T::REDUCES && T::SQUARE)) {
    const u32 both = largest_pair(columns);
    return to_bits(across_block(from_bits(greater(both << 16, both & 0xFFFF0000)), MaxBits(), s.scratch));
  } else {
    if (R::REDUCES || T::REDUCES) barrier();
    return 0;
  }
}

// One thread per line, so that each scale is found once. RAISING stops at the amaxes in memory.
template <class S, bool RAISING> DEVICE void find_scales(const Arguments& p, const Patch& at, Shared& s, int line, u32 tile_amax) {
  const QuantizedOutput& quantized = p.copies[S::INDEX];
  auto write = [&](u32 down, u32 across, u32 stored) {
    const u32 in_matrix = down * (u32)quantized.down_stride + across * (u32)quantized.across_stride;
    const u64 index = (u64)(u32)at.matrix * (u32)quantized.scales_per_matrix + in_matrix;
    if (S::RULE >= MX_CEIL) ((u8*)quantized.scales)[index] = stored;
    else ((u32*)quantized.scales)[index] = stored;
  };

  u32 tiled_bytes = 0;
  UNROLLED for (int block = 0; block < S::BLOCKS_PER_LINE; ++block) {
    const int row = at.top + (S::BY_ROW ? line : block * 32), column = at.left + (S::BY_COLUMN ? line : block * 32);
    const int down = scale_block_of<S::DOWN>(row), across = scale_block_of<S::ACROSS>(column);
    const bool inside = WHOLE || (row < p.rows && column < at.columns);

    u32 amax = S::SQUARE ? tile_amax : 0;
    if constexpr (S::REDUCES && !S::SQUARE) {
      constexpr int PATCHES = 16 / S::BLOCKS_PER_LINE;
      UNROLLED for (int i = 0; i < PATCHES; ++i) amax = greater(amax, (u32)s.partial[block * PATCHES + i][S::BY_COLUMN * TILE + line]);
      amax <<= 16;
    }
    if constexpr (S::MEASURED) {
      // A group gathers its amax where its first scales are.
      const i64 first = (i64)at.matrix * (S::BY_ROW ? p.rows : 1) + (S::DOWN == GROUP ? scale_block_of<GROUP>(at.group.start) : down);
      u32* const slot = quantized.amaxes + first * (S::BY_COLUMN ? at.columns : 1) + across;
      if (RAISING && inside && (!S::SQUARE || line == 0)) atomic_max(slot, amax);
      if (!RAISING) amax = !inside ? 0 : PASS == MEETING ? load_fresh(slot) : *slot;
    }
    if (RAISING) continue;
    if (S::GIVEN_AMAX && amax < INFINITE) amax = to_bits(*p.fixed_amax);

    const Scale scale = scale_for<S::FORMAT, S::RULE>(amax);
    s.multipliers[S::TURNED][block][line] = scale.multiplier;
    const bool first_tile_of_block = (S::DOWN || at.top == 0) && (S::ACROSS || at.left == 0);
    if constexpr (S::TILED) {
      const u32 byte = S::RULE >= MX_CEIL ? scale.stored : scale.stored >> 23 & 0xFF;
      tiled_bytes |= S::BLOCKS_PER_LINE == 1 ? byte * 0x01010101 : byte << 8 * block;
    } else if constexpr (S::FIXED) {
      // The scale was zeroed. Every tile has the same one, unless it saw a NaN, which wins.
      if (line == 0) atomic_max((u32*)quantized.scales, scale.stored);
    } else if constexpr (S::SQUARE) {
      if (!first_tile_of_block) continue;
      const bool lowest = !S::DOWN || at.top + TILE >= p.rows, rightmost = !S::ACROSS || at.left + TILE >= at.columns;
      if (line == 0) write(down, across, scale.stored);
      if (line > 0 && lowest && down + line < quantized.padded_down) write(down + line, across, 0);
      if (line > 0 && rightmost && across + line < quantized.padded_across) write(down, across + line, 0);
    } else if (first_tile_of_block && (WHOLE || (down < quantized.padded_down && across < quantized.padded_across))) {
      write(down, across, inside ? scale.stored : 0);
    }
  }

  // The tile has a tile of scales to itself, in which a line is a row of the quantized tensor.
  if constexpr (S::TILED && !RAISING) {
    const int rows_left = p.rows - at.top, columns_left = at.columns - at.left;
    const int length = line >= (S::TURNED ? columns_left : rows_left) ? 0 : S::TURNED ? rows_left : columns_left;
    const i64 tile = at.matrix * quantized.scales_per_matrix + at.top / TILE * quantized.down_stride + at.left / TILE * quantized.across_stride;
    *(u32*)((u8*)quantized.scales + tile + in_scale_tile(line)) = length > 96 ? tiled_bytes : tiled_bytes & (1 << 8 * ceil_div(length, 32)) - 1;
  }
}

// Eight bytes of a quantized tensor: row `line` of the patch, or for the transposed copy its column `line`.
template <class S> DEVICE Bytes cast(const Eight<bf16> (&values)[8], const Patch& at, const Shared& s, int line) {
  const float* const of_tile = s.multipliers[S::TURNED][(S::BY_ROW ? at.x : at.y) * S::BLOCKS_PER_LINE / 16];
  const auto& multipliers = *(const Eight<float>*)(of_tile + (S::BY_ROW ? at.y * 8 : S::BY_COLUMN ? at.x * 8 : 0));
  return to_fp8<S::FORMAT>([&](int k) {
    const int i = S::TURNED ? k : line, j = S::TURNED ? line : k;
    return values[i][j] * multipliers[S::BY_ROW ? i : S::BY_COLUMN ? j : 0];
  });
}

// A thread's eight lines of eight bytes in a quantized tensor of `rows` by `columns`, which takes those inside it or in a
// row's padding.
struct Lines {
  u8* const first;
  const i64 stride;
  const int count;
  DEVICE Lines(const QuantizedOutput& quantized, const Patch& at, int top, int left, int rows, int columns)
      : first(below(quantized.data + at.matrix * quantized.matrix_stride + left + at.x * 8, top + at.y * 8, quantized.stride)),
        stride(quantized.stride),
        count(left + at.x / 2 * 16 < columns ? rows - top - at.y * 8 : 0) {}

  DEVICE void put(int i, Bytes bytes) const {
    if (WHOLE || i < count) *(Bytes*)below(first, i, stride) = bytes;
  }
};

template <class R, class T> DEVICE void write_quantized(const Arguments& p, const Eight<bf16> (&values)[8], const Patch& at, Shared& s) {
  const Lines rows(p.copies[0], at, at.top, at.left, p.rows, p.columns);
  UNROLLED for (int i = 0; i < 8; ++i) {
    if constexpr (R::PRESENT) rows.put(i, cast<R>(values, at, s, i));
    if constexpr (T::PRESENT) s.exchange[i][at.x][at.y] = cast<T>(values, at, s, i);
  }
  if constexpr (T::PRESENT) {
    // Threads (y, x) and (x, y) swap patches, so that 16 neighbours again write one line of 128 bytes.
    barrier();
    const Lines columns(p.copies[T::INDEX], at, at.left, at.top, at.columns, p.rows);
    UNROLLED for (int i = 0; i < 8; ++i) columns.put(i, s.exchange[i][at.y][at.x]);
  }
}

DEVICE Patch patch_in(const Arguments& p, int matrix, int top, int left, const Group& group) {
  return Patch::of_tile(matrix, top, left, p.rows, p.columns, group);
}

DEVICE Patch own_patch(const Arguments& p) {
  constexpr bool DOWN_FIRST = PASS == MEETING ? MEET_DOWN : Producer::DOWN_FIRST;
  const Divisor &inner = DOWN_FIRST ? p.blocks_down : p.blocks_across, &outer = DOWN_FIRST ? p.blocks_across : p.blocks_down;
  // GEMMs and measuring go forwards. Going backwards in between, each pass starts on what the last has left in the cache.
  const u32 tile = PASS == MEASURING ? block_index() : p.matrices * outer.value * inner.value - 1 - block_index();
  const u32 strip = inner.quotient(tile), in_strip = inner.remainder(tile);
  const u32 matrix = Producer::STACKS ? outer.quotient(strip) : 0, in_matrix = strip - matrix * outer.value;
  const int top = (DOWN_FIRST ? in_strip : in_matrix) * TILE, left = (DOWN_FIRST ? in_matrix : in_strip) * TILE;
  return patch_in(p, matrix, top, left, p.groups.table ? group_around(p.groups, top, p.rows) : Group{0, 0, p.rows});
}

// The tiles that share the scale blocks of one.
struct Strip {
  const Arguments& p;
  const Patch& own;
  DEVICE int length() const { return ceil_div(MEET_DOWN ? own.group.length : p.columns, TILE); }

  // The tile so many further on, going round.
  DEVICE Patch after(int turns) const {
    const int first = MEET_DOWN ? own.group.start : 0;
    const int place = first + (((MEET_DOWN ? own.top : own.left) - first) / TILE + turns) % length() * TILE;
    return patch_in(p, own.matrix, MEET_DOWN ? place : own.top, MEET_DOWN ? own.left : place, own.group);
  }

  // Whether all have raised the amaxes. They run side by side if the GPU starts blocks in order and has room, but
  // nothing promises that, so the wait is bounded.
  DEVICE bool has_met(Shared& s) const {
    const i64 down = (i64)own.matrix * ceil_div(p.rows, TILE) + (MEET_DOWN ? own.group.start : own.top) / TILE;
    u32* const arrivals = p.arrivals + down * ceil_div(p.columns, TILE) + (MEET_DOWN ? own.left / TILE : 0);
    await_atomics();
    barrier();
    if (thread_index() == 0) {
      fence();
      atomic_add(arrivals, 1);
      int patience = 1000;
      while (patience > 0 && load_fresh(arrivals) < length()) pause(), --patience;
      s.met = patience > 0;
    }
    barrier();
    return s.met;
  }
};

// Whatever lies past the edge is zero.
template <class Row> DEVICE void compute(const Arguments& p, const Patch& at, Eight<bf16> (&values)[8], Row row) {
  UNROLLED for (int i = 0; i < 8; ++i) values[i] = row(at.row(i), i, at.has_row(i));
  if (!WHOLE && (at.top + TILE > p.rows || at.left + TILE > p.columns)) {
    UNROLLED for (int i = 0; i < 8; ++i) {
      const int count = at.has_columns() && at.has_row(i) ? at.count : 0;
      UNROLLED for (int j = 0; j < 4; ++j) values[i].pairs[j] &= 2 * j + 1 < count ? ~0u : 2 * j < count ? 0xFFFF : 0;
    }
  }
  UNROLLED for (int i = 0; i < 8; ++i) {
    if (PLAIN && at.has_columns() && at.has_row(i)) store8(below(p.plain.data + at.column, at.top + at.y * 8 + i, p.plain.stride), values[i], at.count);
  }
}

template <class R, class T, bool RAISING> DEVICE void scale_lines(const Arguments& p, const Patch& at, Shared& s, u32 tile_amax) {
  const int line = (u32)thread_index() % TILE;
  if (R::PRESENT && thread_index() < TILE) find_scales<R, RAISING>(p, at, s, line, tile_amax);
  if (T::PRESENT && thread_index() >= TILE) find_scales<T, RAISING>(p, at, s, line, tile_amax);
}

// Reduces a tile, and raises the amaxes in memory that this pass raises.
template <class R = Rows, class T = Transposed>
DEVICE u32 measure(const Arguments& p, const Patch& at, Shared& s, const Eight<bf16> (&values)[8]) {
  const u32 tile_amax = reduce<R, T>(values, at, s);
  if (SEEN_AMAX && T::INDEX < 2 && thread_index() == 0) atomic_max(p.seen_amax, tile_amax);
  if constexpr (PASS != WRITING) scale_lines<R, T, true>(p, at, s, tile_amax);
  return tile_amax;
}

template <class R = Rows, class T = Transposed>
DEVICE void quantize(const Arguments& p, const Patch& at, Shared& s, const Eight<bf16> (&values)[8], u32 tile_amax) {
  if constexpr (PASS != MEASURING && (R::PRESENT || T::PRESENT)) {
    scale_lines<R, T, false>(p, at, s, tile_amax);
    barrier();
    write_quantized<R, T>(p, values, at, s);
  }
}

template <class Maker> DEVICE void make_tile(const Arguments& p, Shared& s, const Patch& own) {
  const Strip strip = {p, own};
  // Only a block that waits in vain for its strip takes more turns: it measures all those tiles itself, its own last.
  for (int turn = 0;; ++turn) {
    const Patch at = turn == 0 ? own : strip.after(turn);
    Maker producer(p.inputs, at);
    producer.start(s.producer);
    Eight<bf16> values[8], twins[8];
    compute(p, at, values, [&](int row, int i, bool counts) { return producer.row(row, i, counts); });
    // Any later, and the compiler keeps what they are made of, which spills.
    const Patch twin = patch_in(p, at.matrix, at.top, at.left + p.columns / 2, at.group);
    if constexpr (TWINS) compute(p, twin, twins, [&](int, int i, bool) { return producer.twin(i); });
    if constexpr (Third::PRESENT) {
      Eight<bf16> thirds[8];
      compute(p, at, thirds, [&](int, int i, bool) { return producer.third(i); });
      const Patch narrow = Patch::of_tile(at.matrix, at.top, at.left, p.rows, p.columns / 2, at.group);
      quantize<Absent, Third>(p, narrow, s, thirds, measure<Absent, Third>(p, narrow, s, thirds));
      barrier();
    }
    const u32 tile_amax = measure(p, at, s, values);
    if constexpr (PASS == MEETING) {
      if (turn > 0) barrier();
      if (turn == 0 ? !strip.has_met(s) : turn < strip.length()) continue;
    }
    quantize(p, at, s, values, tile_amax);
    if constexpr (TWINS) {
      barrier();
      quantize(p, twin, s, twins, measure(p, twin, s, twins));
    }
    return producer.finish(s.producer);
  }
}

DEVICE void run(const Arguments& p, Shared& s) {
  static_assert(PASS != MEETING || !(TWINS || PLAIN));
  static_assert(!Third::PRESENT || (TWINS && !PLAIN));
  const Patch own = own_patch(p);
  if (own.group.holds(own.top)) make_tile<Producer>(p, s, own);
}
