// out = a b^T for Hopper, dense or grouped, in FP8 with any of the recipes' f32 scales, or in 16 bits. SwiGLU may follow.
//
// A block has 384 threads. One of them, the planner, walks the tiles. Another, the loader, feeds the ring. Two
// warpgroups multiply 64 rows of a tile each. For each tile the ring carries:
//   a stage per step of K     128 bytes of each row of a and b, and the scales that change by step; the first also
//                             says which tile this is
//   then, if needed, one      the scales that hold for all steps, and the left half of the addend
//   and another               the right half of the addend
//   and those of a THIN term  64 BF16 values of each row of its two factors

constexpr int MATH_WARPS = 8, THIN_DEPTH = 64;
constexpr bool SCALED = BYTES == 1, CONSTANT_SCALES = SCALED && !(A_BY_STEP && B_BY_STEP);
constexpr bool COLUMN_SCALES_BY_STEP = B_BY_STEP && B_BY_ROW;  // These take the room of an output slot.
constexpr int OUT_SLOTS = COLUMN_SCALES_BY_STEP ? 1 : 2;
constexpr int MATH_REGISTERS = 232;  // Each warpgroup starts with 168, and the loader's gives up the difference.
static_assert(PROMOTE || !(A_BY_STEP || B_BY_STEP), "a scale that changes needs the sums taken out at each step");

struct alignas(1024) Shared {  // The swizzle repeats every 1,024 bytes of the address.
  BoxRow a[STAGES][TILE_M], b[STAGES][TILE_N];
  BoxRow out[MATH_WARPS][OUT_SLOTS][16];
  float a_scales[STAGES][TILE_M], b_scales[STAGES][COLUMN_SCALES_BY_STEP ? TILE_N : 2];
  Tile tiles[STAGES];
  u64 full[STAGES], empty[STAGES];
  u32 amaxes[MATH_WARPS];
  Planner planner;

  // The stage after the steps keeps the constant scales where `a` was.
  DEVICE float* last_a_scales(u32 stage) { return (float*)a[stage]; }
  DEVICE float* last_b_scales(u32 stage) { return (float*)a[stage] + TILE_M; }
};
static_assert(sizeof(Shared) <= 232448, "more than a multiprocessor can give one block");
extern "C" { __device__ u32 shared_bytes = sizeof(Shared); }

// ---- The loader ----

// With `same_b`, each block of the pair loads half of b for both.
DEVICE void load_operands(const Problem& p, const Tile& t, int step, BoxRow* a, BoxRow* b, u64& full) {
  const int own = blockIdx.x % 2, other = own ^ 1;
  load_rows<A_TRANSPOSED>(a, p.a, 0, t.row, step, false, full);
  load_rows<B_TRANSPOSED>(b + own * 128, p.b, t.expert(), half_column(p, t.column, own), step, t.same_b, full);
  if (!t.same_b) load_rows<B_TRANSPOSED>(b + other * 128, p.b, t.expert(), half_column(p, t.column, other), step, false, full);
}

struct Loader {
  const Problem& p;
  Shared& s;
  Ring ring;

  DEVICE u64& acquire() {
    barrier_wait(s.empty[ring.stage], ring.parity ^ 1);
    return s.full[ring.stage];
  }

  // This comes last, or the phase could end before a `load_float` has joined it.
  DEVICE void send(u32 bytes) {
    barrier_arrive_expecting(s.full[ring.stage], bytes);
    ring.advance();
  }

  // Returns the bytes that the barrier must expect. Rows past the edge keep stale scales, and are never stored.
  template <bool BY_ROW, int COUNT> DEVICE u32 load_scales(float* to, const Scales& from, int matrix, int row, int rows, int step) {
    const float* const line = from.data + matrix * from.matrix_stride + step * from.step_stride;
    if constexpr (BY_ROW) {
      const int bytes = min(COUNT, (rows - row + 3) & ~3) * 4;
      if (bytes > 0) load_bytes(to, line + row, bytes, s.full[ring.stage]);
      return max(bytes, 0);
    } else {
      UNROLLED for (int i = 0; i < COUNT / 128; ++i) {
        if (row + i * 128 < rows) load_float(to + i, line + ((u32)row / 128 + i) * from.block_stride, s.full[ring.stage]);
      }
      return 0;
    }
  }

  DEVICE u32 load_b_scales(float* to, const Tile& t, int step) {
    constexpr int RUN = SWIGLU ? 128 : TILE_N;
    u32 bytes = 0;
    UNROLLED for (int half = 0; half < TILE_N / RUN; ++half) {
      float* const own = to + half * (B_BY_ROW ? 128 : 1);
      bytes += load_scales<B_BY_ROW, RUN>(own, p.b_scales, t.expert(), half_column(p, t.column, half), p.n, step);
    }
    return bytes;
  }

  DEVICE void feed(const Tile& t) {
    acquire();
    s.tiles[ring.stage] = t;
    if (t.steps == 0) return send(0);

    ROLLED for (int step = t.first_step; step < t.first_step + t.steps; ++step) {
      acquire();
      const u32 stage = ring.stage;
      load_operands(p, t, step, s.a[stage], s.b[stage], s.full[stage]);
      u32 bytes = sizeof s.a[0] + sizeof s.b[0];
      if (A_BY_STEP) bytes += load_scales<A_BY_ROW, TILE_M>(s.a_scales[stage], p.a_scales, 0, t.row, p.m, step);
      if (B_BY_STEP) bytes += load_b_scales(s.b_scales[stage], t, step);
      send(bytes);
    }

    // Additions that miss L2 hold up the math warps.
    ROLLED for (int i = 0; p.accumulate && i < TILE_N; i += OUT_BOX) tma_prefetch(p.addend, t.matrix(), t.row, t.column + i);

    ROLLED for (int half = 0; half < (ADDEND ? 2 : CONSTANT_SCALES); ++half) {
      u64& full = acquire();
      const u32 stage = ring.stage;
      u32 bytes = ADDEND ? sizeof s.b[0] : 0;
      UNROLLED for (int i = 0; i < 2 * ADDEND; ++i) {
        tma_load(s.b[stage] + i * TILE_M, p.addend, 0, t.row, t.column + half * 128 + i * 64, full);
      }
      if (SCALED && !A_BY_STEP && half == 0) {
        bytes += load_scales<A_BY_ROW, TILE_M>(s.last_a_scales(stage), p.a_scales, 0, t.row, p.m, t.first_step);
      }
      if (SCALED && !B_BY_STEP && half == 0) bytes += load_b_scales(s.last_b_scales(stage), t, t.first_step);
      send(bytes);
    }

    ROLLED for (int step = 0; THIN && step * THIN_DEPTH < p.rank; ++step) {
      u64& full = acquire();
      load_rows<false, THIN_DEPTH>(s.a[ring.stage], p.thin_a, 0, t.row, step, false, full);
      UNROLLED for (int half = 0; half < 2; ++half) {
        BoxRow* const rows = s.b[ring.stage] + half * 128;
        load_rows<THIN_TRANSPOSED, THIN_DEPTH>(rows, p.thin_b, t.expert(), half_column(p, t.column, half), step, false, full);
      }
      send(sizeof s.a[0] + sizeof s.b[0]);
    }
  }

  DEVICE void run() { s.planner.follow(p, [&](const Tile& t) { feed(t); }); }
};

// ---- The math warps ----

// WGMMA_TYPES is the opcode from its depth on, and WGMMA_TAIL its last operands.
DEVICE void wgmma(Accumulator& d, u32 a, u32 b, bool add) {
  asm volatile(WGMMA("128" WGMMA_TYPES, FIRST_SIXTY "%60,%61,%62,%63", "%64", "%65", "%66", WGMMA_TAIL) : REGS64(d) : "r"(a), "r"(b), "r"((u32)add));
}
DEVICE void wgmma(Accumulator& left, Accumulator& right, u32 a, u32 b) {
  asm volatile(WGMMA("256" WGMMA_TYPES, FIRST_SIXTY TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11) "%120,%121,%122,%123,%124,%125,%126,%127",
                     "%128", "%129", "1", WGMMA_TAIL) : REGS64(left), REGS64(right) : "r"(a), "r"(b));
}

DEVICE void thin_wgmma(Accumulator& d, u32 a, u32 b) {
  asm volatile(WGMMA("128k16.f32.bf16.bf16", FIRST_SIXTY "%60,%61,%62,%63", "%64", "%65", "1", THIN_TAIL) : REGS64(d) : "r"(a), "r"(b));
}

struct Multiplier {
  const Problem& p;
  Shared& s;
  const int warp, lane;
  Ring ring;
  Accumulator acc[2];
  // Where `acc` belongs once it is finished. At first that is nowhere.
  Place place = {0, p.m, 0};
  const u32 first_a = kept(descriptor(s.a[0][warp / 4 * 64])), first_b = kept(descriptor(s.b[0]));

  DEVICE void wait(const Ring& at) const { barrier_wait(s.full[at.stage], at.parity); }

  // Hands a stage back to both loaders. All that the warp reads of it must have arrived, the scales too.
  DEVICE void release(u32 stage) const {
    __syncwarp();
    if (lane < 2) barrier_arrive_in_block(s.empty[stage], lane);
    __syncwarp();  // Or the assembler may take the warp for divergent, and keep nothing in uniform registers.
  }

  // A barrier alone does not wait for loads in flight, and the tensor cores can hold one up until TMA has refilled the stage.
  DEVICE void release_after_loads(u32 stage) const { publish_to_tma(), release(stage); }

  // The descriptors of the i-th 32 bytes of K in a stage. They count in units of 16 bytes.
  DEVICE u32 a(u32 stage, int i) const { return first_a + stage * TILE_M * 8 + i * (A_TRANSPOSED ? 128 : 2); }
  DEVICE u32 b(u32 stage, int half, int i) const { return first_b + (stage * TILE_N + half * 128) * 8 + i * (B_TRANSPOSED ? 128 : 2); }

  DEVICE float row_scale(const float* scales, int lower) const { return scales[A_BY_ROW ? warp * 16 + lane / 4 + 8 * lower : 0]; }

  // What a step's accumulators are multiplied by, in the tile's two halves and this thread's two rows.
  struct Factors { float at[2][2]; } next;
  DEVICE void read_factors() {
    UNROLLED for (int i = 0; i < 4; ++i) {
      const float row = A_BY_STEP ? row_scale(s.a_scales[ring.stage], i % 2) : 1;
      next.at[i / 2][i % 2] = B_BY_STEP && !B_BY_ROW ? row * s.b_scales[ring.stage][i / 2] : row;
    }
  }

  // The tensor cores sum one step from zero, and the result is scaled and added in f32. While one warpgroup does that,
  // the other has the tensor cores. All else happens while a warpgroup waits for them, even, in a tile's FIRST step,
  // the storing of the tile before.
  template <int HALVES, bool FIRST> DEVICE void multiply_and_promote() {
    const u32 stage = ring.stage;
    const Factors now = next;
    ring.advance();
    UNROLLED for (int j = 0; j < HALVES; ++j) {
      Accumulator partial;
      pin(partial);
      wgmma_fence();
      UNROLLED for (int i = 0; i < 4; ++i) wgmma(partial, a(stage, i), b(stage, j, i), i > 0);
      wgmma_commit();

      if (FIRST) store(j);
      // Of 32 column scales, only half have registers to wait in.
      const float2* const column_scales = (const float2*)&s.b_scales[stage][COLUMN_SCALES_BY_STEP ? j * 128 : 0] + lane % 4;
      float2 columns[16];
      UNROLLED for (int i = 0; i < 8 * COLUMN_SCALES_BY_STEP; ++i) columns[i] = column_scales[4 * i];
      const bool last = j == HALVES - 1;
      if (last) wait(ring), read_factors();  // There is always a next stage, if only the end's.

      wgmma_wait<0>();
      pin(partial);
      // The first of two halves has used the factors, so they have arrived.
      constexpr bool EARLY = HALVES == 2 && !COLUMN_SCALES_BY_STEP;
      if (last && EARLY) release(stage);
      UNROLLED for (int x = 0; x < 64; ++x) {
        if (COLUMN_SCALES_BY_STEP && x >= 32 && x % 4 == 0) columns[x / 4] = column_scales[x];
        const float value = !COLUMN_SCALES_BY_STEP ? partial[x] : partial[x] * (x % 2 ? columns[x / 4].y : columns[x / 4].x);
        acc[j][x] = fmaf(value, now.at[j][x / 2 % 2], FIRST ? 0 : acc[j][x]);
      }
      pin(acc[j]);  // Or the compiler may put this off, and need registers for two partial results.
      if (last && !EARLY) release_after_loads(stage);
    }
  }

  // The accumulators stay in the tensor cores, and one step is always in flight.
  template <int HALVES> DEVICE void multiply_in_place(int steps) {
    u32 previous = 0;
    pin(acc[0]), pin(acc[1]);
    ROLLED for (int step = 0; step < steps; ++step, previous = ring.stage, ring.advance()) {
      wait(ring);
      wgmma_fence();
      UNROLLED for (int i = 0; i < 4; ++i) {
        if constexpr (HALVES == 2) wgmma(acc[0], acc[1], a(ring.stage, i), b(ring.stage, 0, i));
        else wgmma(acc[0], a(ring.stage, i), b(ring.stage, 0, i), true);
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (step > 0) release(previous);
    }
    wgmma_wait<0>();
    pin(acc[0]), pin(acc[1]);
    release(previous);
  }

  template <int HALVES> DEVICE void multiply(int steps) {
    if constexpr (!PROMOTE) multiply_in_place<HALVES>(steps);
    else ROLLED for (; steps > 0; --steps) multiply_and_promote<HALVES, false>();
  }

  // Applies the constant scales and the addend.
  DEVICE void finish() {
    UNROLLED for (int half = 0; half < (ADDEND ? 2 : CONSTANT_SCALES); ++half, ring.advance()) {
      wait(ring);
      if (CONSTANT_SCALES && half == 0) {
        const float *const rows = s.last_a_scales(ring.stage), *const columns = s.last_b_scales(ring.stage);
        const float upper = A_BY_STEP ? 1 : row_scale(rows, 0), lower = A_BY_STEP ? 1 : row_scale(rows, 1);
        UNROLLED for (int x = 0; x < 128; x += 4) {
          const float2 column = B_BY_STEP  ? float2{1, 1}
                                : B_BY_ROW ? ((const float2*)columns)[x + lane % 4]
                                           : float2{columns[x / 64], columns[x / 64]};
          float* const four = &acc[x / 64][x % 64];
          four[0] *= upper * column.x, four[1] *= upper * column.y, four[2] *= lower * column.x, four[3] *= lower * column.y;
        }
      }
      UNROLLED for (int x = 0; x < 8 * ADDEND; ++x) {
        BoxRow* const box = s.b[ring.stage] + x / 4 * TILE_M + warp * 16;
        add_16x16<OUT_F16>(&acc[half][x * 8], swizzled(box, lane % 16, x % 4 * 2 + lane / 16), LINEAR ? p.linear : 1);
      }
      release_after_loads(ring.stage);
    }
  }

  DEVICE int row_in_square(const Tile& t) const { return GROUPING == GROUPED_ROWS ? t.row % p.n : t.row; }

  DEVICE void add_diagonal(const Tile& t) {
    const int offset = row_in_square(t) + warp * 16 + lane / 4 - t.column - lane % 4 * 2;
    UNROLLED for (int x = 0; x < 128; ++x) acc[x / 64][x % 64] += x / 4 * 8 + x % 2 - x / 2 % 2 * 8 == offset ? p.diagonal : 0;
  }

  // It comes after all scales, straight into the accumulators. TMA has filled its last step with zeros.
  DEVICE void add_thin_term() {
    ROLLED for (int left = p.rank; left > 0; left -= THIN_DEPTH, ring.advance()) {
      wait(ring);
      ROLLED for (int i = 0; i < min(ceil_div(left, 16), 4); ++i) {
        pin(acc[0]), pin(acc[1]);
        wgmma_fence();
        UNROLLED for (int half = 0; half < 2; ++half) {
          const u32 columns = first_b + (ring.stage * TILE_N + half * 128) * 8 + i * (THIN_TRANSPOSED ? 128 : 2);
          thin_wgmma(acc[half], first_a + ring.stage * TILE_M * 8 + i * 2, columns);
        }
        wgmma_commit();
        wgmma_wait<0>();
        pin(acc[0]), pin(acc[1]);
      }
      release(ring.stage);
    }
  }

  DEVICE void store(int half) {
    if (KEEPS_OUT) store_accumulators(p, place, half, acc[half], s.out[warp], lane);
  }

  // Stores a finished tile's mirror image, unless it lies on the diagonal. The slots of a warpgroup together hold the
  // transpose of its 64 rows of half the tile.
  DEVICE void mirror(const Tile& t) {
    const int row = row_in_square(t), first_row = t.row - row;
    if (t.column == row / TILE_N * TILE_N) return;
    BoxRow* const lines = s.out[warp / 4 * 4][0];
    UNROLLED for (int half = 0; half < 2; ++half) {
      tma_wait_read<0>(), __syncwarp();
      sync_threads<32 * MATH_WARPS>();
      UNROLLED for (int x = 0; x < 8; ++x) {
        store_16x16<OUT_F16, true>(swizzled(lines, 16 * x + lane % 8 + lane / 16 * 8, warp % 4 * 2 + lane / 8 % 2), acc[half] + 8 * x);
      }
      publish_to_tma();
      sync_threads<32 * MATH_WARPS>();
      const int top = first_row + t.column + half * 128 + warp % 4 * 32;
      if (elect_one()) {
        UNROLLED for (int i = 0; i < OUT_SLOTS; ++i) send_slot(p, s.out[warp][i], {t.matrix(), top + 16 * i, row + warp / 4 * 64});
        tma_commit();
      }
      __syncwarp();
    }
  }

  DEVICE void run() {
    for (;;) {
      wait(ring);
      read_factors();
      const Tile t = s.tiles[ring.stage];
      const int rows = uniform(t.rows), steps = uniform(t.steps), column = uniform(t.column);
      // A half of the tile that is all padding, or past the edge, stays zero and costs nothing.
      const bool idle = rows <= warp / 4 * 64 || column >= p.n || steps == 0, narrow = column + 128 >= p.n;
      const bool overlaps = PROMOTE && !idle && !narrow;
      if (overlaps) {
        multiply_and_promote<2, true>();
      } else {
        store(0), store(1);
        if (rows < 0) return tma_wait_read<0>();
        UNROLLED for (int x = 0; x < 128; ++x) acc[x / 64][x % 64] = 0;
      }
      if (idle) {
        ROLLED for (int step = 0; step < max(steps, 1); ++step, ring.advance()) wait(ring), release_after_loads(ring.stage);
      } else if (narrow) {
        multiply<1>(steps);
      } else {
        multiply<2>(steps - overlaps);
      }
      if (steps > 0) finish();
      if (LINEAR) add_diagonal(t);
      if (THIN) add_thin_term();
      if (SWIGLU && column < p.n) Epilogue<MATH_WARPS, OUT_SLOTS>{p, s.out, s.amaxes, warp, lane, t.row, column / 2}.run(acc);
      if (SYMMETRIC) mirror(t);
      place = {t.matrix(), t.row + warp * 16, column};
    }
  }
};

extern "C" __global__ void __launch_bounds__(384, 1) __cluster_dims__(2, 1, 1) sm90_gemm(const __grid_constant__ Problem p) {
  extern __shared__ Shared shared[];
  Shared& s = shared[0];
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x < STAGES) {
    barrier_init(s.full[threadIdx.x], 1);
    barrier_init(s.empty[threadIdx.x], 2 * MATH_WARPS);  // A loader writes into both blocks, so it waits for both.
    publish_to_tma();
  }
  s.planner.init();
  cluster_sync();
  portable::await_stream();
  if (warp < MATH_WARPS) {
    grow_registers<MATH_REGISTERS>();
    Multiplier{p, s, warp, (int)(threadIdx.x % 32)}.run();
  } else {
    shrink_registers<3 * 168 - 2 * MATH_REGISTERS>();
    if (warp == MATH_WARPS && elect_one()) Loader{p, s}.run();
    if (warp == MATH_WARPS + 1 && elect_one()) s.planner.run(p);
  }
  cluster_sync();  // No block may leave while the other can still signal its barriers.
}
