// Makes silu(gate) * up of a finished tile, and quantizes it, straight from the registers that hold the accumulators.
//
// The tile's left half is 128 columns of the gate, and its right half the same columns of up. So a warp has whole
// scale blocks of 1x128, and the thread block one of 128x128. The arithmetic is that of the portable kernels, and so are the
// bits.

// A warp's accumulators rounded to BF16, in the order of an `Accumulator`.
struct Rounded {
  u32 pairs[32];
  DEVICE Rounded(const Accumulator& acc) {
    UNROLLED for (int i = 0; i < 32; ++i) pairs[i] = pack_bf16(acc[2 * i], acc[2 * i + 1]);
  }
  DEVICE float operator[](int x) const { return __uint_as_float(x % 2 ? pairs[x / 2] & 0xFFFF0000 : pairs[x / 2] << 16); }

  // Of this lane's upper row in the low half, and of its lower row in the high half.
  DEVICE u32 amaxes() const {
    u32 rows[2] = {pairs[0], pairs[1]};
    UNROLLED for (int i = 2; i < 32; ++i) rows[i % 2] = larger_magnitudes(rows[i % 2], pairs[i]);
    u32 both = larger_magnitudes(portable::same_halves(rows[0], rows[1], false), portable::same_halves(rows[0], rows[1], true));
    UNROLLED for (int mask = 1; mask < 4; mask *= 2) both = larger_magnitudes(both, portable::shuffle_xor(both, mask));
    return both & 0x7FFF7FFF;
  }

  // The two bytes of the upper row in the i-th run of eight columns, and above them those of the lower row.
  DEVICE u32 bytes(int i, float upper, float lower) const {
    float four[4];
    UNROLLED for (int x = 0; x < 4; ++x) four[x] = (*this)[4 * i + x] * (x < 2 ? upper : lower);
    return portable::pack_fp8<portable::E4M3FN>(four);
  }
};

template <int WARPS, int SLOTS> struct Epilogue {
  static_assert(!SWIGLU || (SLOTS == 2 && !OUT_F32));
  const Problem& p;
  BoxRow (&slots)[WARPS][SLOTS][16];
  u32 (&warp_amaxes)[WARPS];
  const int warp, lane;
  const int top, left;  // Of the tile, in the result of SwiGLU.

  DEVICE int row() const { return top + warp * 16; }
  // A warp past the edge has stale scales in its accumulators.
  DEVICE bool is_inside() const { return row() < p.m; }
  DEVICE static portable::Scale scale_for(u32 amax) { return portable::scale_for<portable::E4M3FN, portable::POWER_OF_TWO>(amax); }

  DEVICE void claim_slots() const { tma_wait_read<0>(), __syncwarp(); }

  // Sends `count` of the warp's slots, from the `first` on, to places `apart` columns from each other.
  DEVICE void send(int first, int count, const TensorMap& map, int row, int column, int apart) const {
    publish_to_tma(), __syncwarp();
    if (!elect_one()) return;
    UNROLLED for (int i = 0; i < count; ++i) tma_store(slots[warp][first + i], map, 0, row, column + i * apart);
    tma_commit();
  }

  DEVICE void quantize_rows(const Rounded& values, int slot, const Scales& scales, int column) const {
    const u32 amaxes = values.amaxes();
    const portable::Scale upper = scale_for(amaxes << 16), lower = scale_for(amaxes & 0xFFFF0000);
    UNROLLED for (int i = 0; i < 16; ++i) {
      const u32 bytes = values.bytes(i, upper.multiplier, lower.multiplier);
      u8* const at = swizzled(slots[warp][slot], lane / 4, i / 2) + i % 2 * 8 + lane % 4 * 2;
      *(portable::u16*)at = bytes, *(portable::u16*)(at + 8 * sizeof(BoxRow)) = bytes >> 16;
    }
    u32* const line = (u32*)scales.data + (u32)column / 128 * scales.step_stride;
    if (lane % 4 < 2 && is_inside()) line[row() + lane / 4 + lane % 2 * 8] = lane % 2 ? lower.stored : upper.stored;
  }

  // The second slots of all warps are together the transposed tile, and each warp writes 16 bytes of its every line.
  DEVICE void quantize_transposed(const Rounded& values) const {
    const u32 amaxes = is_inside() ? values.amaxes() : 0;
    warp_amaxes[warp] = __reduce_max_sync(~0u, max(amaxes << 16, amaxes & 0xFFFF0000));
    sync_threads<32 * WARPS>();
    const portable::Scale scale = scale_for(__reduce_max_sync(~0u, warp_amaxes[lane % WARPS]));
    UNROLLED for (int i = 0; i < 16; ++i) {
      const u32 bytes = values.bytes(i, scale.multiplier, scale.multiplier);
      UNROLLED for (int x = 0; x < 4; ++x) {
        swizzled(slots[i / 2][SLOTS - 1] + i % 2 * 8, lane % 4 * 2 + x % 2, warp)[lane / 4 + x / 2 * 8] = bytes >> 8 * x;
      }
    }
    // The lowest tile also pads its line of scales with zeros.
    const Scales& scales = p.transposed_scales;
    const int step = (u32)top / 128 + lane;
    if (warp == 0 && (lane == 0 || (top + TILE_M >= p.m && step < scales.block_stride))) {
      ((u32*)scales.data)[(u32)left / 128 * scales.block_stride + step] = lane == 0 ? scale.stored : 0;
    }
    publish_to_tma();
    sync_threads<32 * WARPS>();
  }

  DEVICE void run(const Accumulator (&acc)[2]) const {
    const Rounded gate(acc[0]), up(acc[1]);
    if (INPUT_COPY) {
      claim_slots();
      quantize_rows(gate, 0, p.input_copy_scales, left), quantize_rows(up, SLOTS - 1, p.input_copy_scales, left + p.n / 2);
      send(0, SLOTS, p.input_copy, row(), left, p.n / 2);
    }
    Accumulator hidden;
    UNROLLED for (int x = 0; x < 64; ++x) hidden[x] = portable::swiglu_of(gate[x], up[x]);
    if (PLAIN) {
      claim_slots();
      UNROLLED for (int i = 0; i < SLOTS; ++i) fill_slot(slots[warp][i], hidden + 32 * i, lane);
      send(0, SLOTS, p.plain, row(), left, 64);
    }
    const Rounded result(hidden);
    if (ROWS || TRANSPOSED) claim_slots();
    if (ROWS) quantize_rows(result, 0, p.rows_scales, left), send(0, 1, p.rows, row(), left, 0);
    if (TRANSPOSED) quantize_transposed(result), send(SLOTS - 1, 1, p.transposed, left + warp * 16, top, 0);
  }
};
