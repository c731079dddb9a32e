// Makes silu(gate) * up of a finished tile, and quantizes it, straight from the registers that hold the accumulators.
//
// The tile's left half is 128 columns of the gate, and its right half the same columns of up. So a warp has whole
// scale blocks of 1x128, and the thread block one of 128x128. The arithmetic is that of the portable kernels, and so are the
// bits.
//
// Hopper's scales are f32, of those two shapes, and powers of two unless the ROWS are FREE. Those of sm_100 are TILED, and
// either copy may have *strips* of 128 or of MX's 32 values. Without a TRANSPOSED_STRIP, the transposed copy has one scale for the tile.

constexpr bool TILED_OUTPUTS = JOINT;
constexpr int AMAX_WORDS = TRANSPOSED_STRIP ? 64 : 1;  // What each warp tells the others.

// A warp's accumulators rounded to BF16, in the order of an `Accumulator`.
struct Rounded {
  u32 pairs[32];
  DEVICE Rounded(const Accumulator& acc) {
    UNROLLED for (int i = 0; i < 32; ++i) pairs[i] = pack_bf16(acc[2 * i], acc[2 * i + 1]);
  }
  DEVICE float operator[](int x) const { return __uint_as_float(x % 2 ? pairs[x / 2] & 0xFFFF0000 : pairs[x / 2] << 16); }

  // In so many columns from the `first`: of this lane's upper row in the low half, and of its lower row in the high half.
  DEVICE u32 amaxes(int first = 0, int columns = 128) const {
    const u32* const own = pairs + first / 4;
    u32 rows[2] = {own[0], own[1]};
    UNROLLED for (int i = 2; i < columns / 4; ++i) rows[i % 2] = larger_magnitudes(rows[i % 2], own[i]);
    u32 both = larger_magnitudes(portable::same_halves(rows[0], rows[1], false), portable::same_halves(rows[0], rows[1], true));
    UNROLLED for (int mask = 1; mask < 4; mask *= 2) both = larger_magnitudes(both, portable::shuffle_xor(both, mask));
    return both & 0x7FFF7FFF;
  }

  // Of this lane's two columns in the i-th run of eight, over the warp's rows.
  DEVICE u32 column_amaxes(int i) const {
    u32 both = larger_magnitudes(pairs[2 * i], pairs[2 * i + 1]);
    UNROLLED for (int mask = 4; mask < 32; mask *= 2) both = larger_magnitudes(both, portable::shuffle_xor(both, mask));
    return both & 0x7FFF7FFF;
  }

  // This lane's two bytes of its upper or `lower` row, in the i-th run of eight columns.
  DEVICE portable::u16 bytes(int i, int lower, float even_multiplier, float odd_multiplier) const {
    const float even = (*this)[4 * i + 2 * lower] * even_multiplier, odd = (*this)[4 * i + 2 * lower + 1] * odd_multiplier;
    portable::u16 both;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(both) : "f"(odd), "f"(even));
    return both;
  }
};

template <int WARPS, int SLOTS> struct Epilogue {
  static_assert(!SWIGLU || (SLOTS == 2 && !OUT_F32));
  const Problem& p;
  BoxRow (&slots)[WARPS][SLOTS][16];
  u32 (&warp_amaxes)[WARPS * AMAX_WORDS];
  const int warp, lane;
  const int top, left;  // Of the tile, in the result of SwiGLU.

  DEVICE int row() const { return top + warp * 16; }
  // A warp past the edge has stale scales in its accumulators.
  DEVICE bool is_inside() const { return row() < p.m; }

  // `portable::scale_for` without its branch, which would keep the assembler from filling the wait for an amax with other work.
  // A mantissa above LARGEST's carries into the exponent. What is `stored` of a TILED scale is its byte.
  template <int STRIP = 128, bool FREE = false> DEVICE static portable::Scale scale_for(u32 amax) {
    if constexpr (FREE) return portable::scale_for<portable::E4M3FN, portable::ANY>(amax);
    using portable::to_bits, portable::greater;
    constexpr bool MX = STRIP == 32;
    constexpr u32 MANTISSA = 0x7FFFFF, ONE = 127 << 23;
    constexpr float LARGEST = portable::Fp8<portable::E4M3FN>::LARGEST;
    if constexpr (!MX) amax = greater(amax, to_bits(1e-12f));
    const u32 raised = amax + (~to_bits(LARGEST) & MANTISSA), shift = (to_bits(LARGEST) & ~MANTISSA) - ONE;
    const u32 power = ((MX ? greater(raised, shift) : raised) & ~MANTISSA) - shift, not_finite = MX ? 255 : to_bits(portable::not_a_number());
    const bool finite = amax < portable::INFINITE;
    portable::Scale scale = {finite ? portable::from_bits(2 * ONE - power) : 0, !finite ? not_finite : MX ? power >> 23 : power};
    if (TILED_OUTPUTS && STRIP != 32) scale.stored = scale.stored >> 23 & 0xFF;
    return scale;
  }

  // The four TILED scales of a `line` of the tile that starts at this row and column.
  DEVICE static u8* tiled_scales(const Scales& of, int row, int column, int line) {
    return (u8*)of.data + (u32)row / 128 * of.block_stride + (u32)column / 128 * of.step_stride + portable::in_scale_tile(line);
  }

  // Waits until all but the last so many `send`s have read their slots.
  template <int SENDS = 0> DEVICE void claim_slots() const { tma_wait_read<SENDS>(), __syncwarp(); }

  // Sends `count` of the warp's slots, from the `first` on, to places `apart` columns from each other.
  DEVICE void send(int first, int count, const TensorMap& map, int row, int column, int apart) const {
    publish_to_tma(), __syncwarp();
    if (elect_one()) {
      UNROLLED for (int i = 0; i < count; ++i) tma_store(slots[warp][first + i], map, 0, row, column + i * apart);
      tma_commit();
    }
    __syncwarp();
  }

  template <int STRIP, bool FREE = false> DEVICE void quantize_rows(const Rounded& values, int slot, const Scales& scales, int column) const {
    u32 stored[2] = {};
    UNROLLED for (int first = 0; first < 128; first += STRIP) {
      const u32 amaxes = values.amaxes(first, STRIP);
      const portable::Scale upper = scale_for<STRIP, FREE>(amaxes << 16), lower = scale_for<STRIP, FREE>(amaxes & 0xFFFF0000);
      UNROLLED for (int i = first / 8; i < (first + STRIP) / 8; ++i) {
        u8* const at = swizzled(slots[warp][slot], lane / 4, i / 2) + i % 2 * 8 + lane % 4 * 2;
        *(portable::u16*)at = values.bytes(i, 0, upper.multiplier, upper.multiplier);
        *(portable::u16*)(at + 8 * sizeof(BoxRow)) = values.bytes(i, 1, lower.multiplier, lower.multiplier);
      }
      const u32 places = !TILED_OUTPUTS ? 1 : STRIP == 128 ? 0x01010101 : 1 << first / 4;
      stored[0] |= upper.stored * places, stored[1] |= lower.stored * places;
    }
    if constexpr (TILED_OUTPUTS) {
      u32* const word = (u32*)tiled_scales(scales, top, column, warp * 16 + lane / 4 + lane % 2 * 8);
      if (lane % 4 < 2) *word = !is_inside() ? 0 : lane % 2 ? stored[1] : stored[0];
    } else {
      u32* const line = (u32*)scales.data + (u32)column / 128 * scales.step_stride;
      if (lane % 4 < 2 && is_inside()) line[row() + lane / 4 + lane % 2 * 8] = lane % 2 ? stored[1] : stored[0];
    }
  }

  // The second slots of all warps are together the transposed tile, and each warp writes 16 bytes of its every line.
  DEVICE void put_transposed(const Rounded& values, int i, float even_multiplier, float odd_multiplier) const {
    UNROLLED for (int x = 0; x < 4; ++x) {
      const u32 bytes = values.bytes(i, x / 2, even_multiplier, odd_multiplier);
      swizzled(slots[i / 2][SLOTS - 1] + i % 2 * 8, lane % 4 * 2 + x % 2, warp)[lane / 4 + x / 2 * 8] = bytes >> x % 2 * 8;
    }
  }

  // A TILED scale covers the rows of two warps, and the upper one writes it.
  DEVICE void put_transposed_scale(int line, u32 byte) const {
    if (warp % 2 == 0) tiled_scales(p.transposed_scales, left, top, line)[warp / 2] = is_inside() ? byte : 0;
  }

  DEVICE void transpose_with_one_scale(const Rounded& values) const {
    const u32 amaxes = is_inside() ? values.amaxes() : 0;
    warp_amaxes[warp] = __reduce_max_sync(~0u, max(amaxes << 16, amaxes & 0xFFFF0000));
    sync_threads<32 * WARPS>();
    const portable::Scale scale = scale_for(__reduce_max_sync(~0u, warp_amaxes[lane % WARPS]));
    UNROLLED for (int i = 0; i < 16; ++i) put_transposed(values, i, scale.multiplier, scale.multiplier);
    if constexpr (TILED_OUTPUTS) {
      UNROLLED for (int line = 0; line < 128; line += 32) put_transposed_scale(line + lane, scale.stored);
    } else {
      // The lowest tile also pads its line of scales with zeros.
      const Scales& scales = p.transposed_scales;
      const int step = (u32)top / 128 + lane;
      if (warp == 0 && (lane == 0 || (top + TILE_M >= p.m && step < scales.block_stride))) {
        ((u32*)scales.data)[(u32)left / 128 * scales.block_stride + step] = lane == 0 ? scale.stored : 0;
      }
    }
  }

  template <int STRIP> DEVICE void transpose_in_strips(const Rounded& values) const {
    constexpr int SHARING = STRIP / 16;  // The warps of a strip.
    UNROLLED for (int i = 0; i < 16; ++i) {
      const u32 amaxes = values.column_amaxes(i);
      if (lane < 4) warp_amaxes[warp * AMAX_WORDS + 4 * i + lane] = is_inside() ? amaxes : 0;
    }
    sync_threads<32 * WARPS>();
    const u32* const shares = &warp_amaxes[warp / SHARING * SHARING * AMAX_WORDS + lane % 4];
    UNROLLED for (int i = 0; i < 16; ++i) {
      u32 amaxes = 0;
      UNROLLED for (int other = 0; other < SHARING; ++other) amaxes = portable::max_u16x2(amaxes, shares[other * AMAX_WORDS + 4 * i]);
      const portable::Scale even = scale_for<STRIP>(amaxes << 16), odd = scale_for<STRIP>(amaxes & 0xFFFF0000);
      put_transposed(values, i, even.multiplier, odd.multiplier);
      if (lane < 8) put_transposed_scale(8 * i + lane % 4 * 2 + lane / 4, lane < 4 ? even.stored : odd.stored);
    }
  }

  DEVICE void quantize_transposed(const Rounded& values) const {
    if constexpr (TRANSPOSED_STRIP > 0 && TILED_OUTPUTS) transpose_in_strips<TRANSPOSED_STRIP>(values);
    else transpose_with_one_scale(values);
    publish_to_tma();
    sync_threads<32 * WARPS>();
  }

  DEVICE void run(const Accumulator (&acc)[2]) const {
    const Rounded gate(acc[0]), up(acc[1]);
    // SwiGLU waits for the special function units, so the assembler puts the first quantizer's work beside it.
    Accumulator hidden;
    UNROLLED for (int x = 0; x < 64; ++x) hidden[x] = portable::swiglu_of<ACTIVATION>(gate[x], up[x]);
    const Rounded result(hidden);
    if (INPUT_COPY) claim_slots();
    UNROLLED for (int half = 0; half < 2 * INPUT_COPY; ++half) {
      const int column = left + half * (p.n / 2);
      quantize_rows<128>(half ? up : gate, half, p.input_copy_scales, column), send(half, 1, p.input_copy, row(), column, 0);
    }
    if (PLAIN) {
      claim_slots();
      UNROLLED for (int i = 0; i < SLOTS; ++i) fill_slot(slots[warp][i], hidden + 32 * i, lane);
      send(0, SLOTS, p.plain, row(), left, 64);
    }
    if (ROWS || TRANSPOSED) claim_slots<INPUT_COPY && !PLAIN && !TRANSPOSED>();  // The rows alone need only the first.
    if (ROWS) quantize_rows<ROWS_STRIP, ROWS_FREE>(result, 0, p.rows_scales, left), send(0, 1, p.rows, row(), left, 0);
    if (TRANSPOSED) quantize_transposed(result), send(SLOTS - 1, 1, p.transposed, left + warp * 16, top, 0);
  }
};
