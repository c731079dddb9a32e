// out = a b^T for sm_100, dense or grouped: in FP8 with TILED scales or with one for each matrix or group, or in BF16.
// SwiGLU may follow.
//
// A pair of blocks multiplies two tiles, one above the other, as one GEMM of 256x256. Each has 384 threads:
//   the planner      one thread, which finds the next tile
//   the loader       one thread, which feeds the ring with the block's rows of a and its half of b, and queues the tile
//   the issuer       one thread of the first block, which issues the GEMMs of both; they apply TILED scales themselves
//   the relay        that thread of the second block, which tells the issuer of each stage that has landed there
//   eight storers    warps that take a finished tile out of one buffer of tensor memory, while the other is summed
// Every tile takes a stage of the ring, even one with nothing to sum, which keeps the two blocks together.

constexpr int STORERS = 8, ISSUER = STORERS, LOADER = STORERS + 1, PLANNER = STORERS + 2, ALLOCATOR = STORERS + 3;  // Warps.
constexpr int STORER_REGISTERS = 224;  // Each warpgroup starts with 168, and the last gives up the difference.
constexpr int OUT_SLOTS = 2, QUEUED_TILES = 3;

// Columns of tensor memory. Two buffers would fill it, so with TILED scales they share an *edge*, which a storer reads first.
constexpr u32 EDGE = 32, SECOND_BUFFER = TILED ? TILE_N - EDGE : TILE_N, A_SCALES = SECOND_BUFFER + TILE_N, B_SCALES = A_SCALES + 4;
// So the issuer waits for the edge of the tile before, or else for all of the tile before that.
constexpr int SUMMED_TILES = TILED ? 1 : 2;

struct alignas(1024) Shared {  // The swizzle repeats every 1,024 bytes of the address.
  BoxRow a[STAGES][TILE_M], b[STAGES][TILE_N / 2];
  BoxRow out[STORERS][OUT_SLOTS][16];
  ScaleTile a_scales[TILED ? STAGES : 1], b_scales[TILED ? STAGES : 1][2];
  u64 full[STAGES], empty[STAGES];
  u64 summed[SUMMED_TILES], taken[SUMMED_TILES];  // Only the first block's `taken` are used.
  Tile tiles[QUEUED_TILES];
  u64 queued[QUEUED_TILES], noted[QUEUED_TILES];
  u32 amaxes[STORERS * AMAX_WORDS];
  Planner planner;
  u32 tensor_memory;
};
static_assert(sizeof(Shared) <= 232448, "more than a multiprocessor can give one block");
static_assert(sizeof(Shared) > 232448 / 2, "a second block would wait for the tensor memory");
extern "C" { __device__ u32 shared_bytes = sizeof(Shared); }

DEVICE bool is_first_block() { return blockIdx.x % 2 == 0; }

// Counted in scales, whatever their type.
DEVICE i64 scale_index(const Scales& of, int matrix, int row, int step) {
  return matrix * of.matrix_stride + step * of.step_stride + (u32)row / 128 * of.block_stride;
}

// Waits until a ring's last stages have been handed back. Then no arrival is on its way to this block, and none was missed.
template <int COUNT> DEVICE void drain(const Problem& p, u64 (&barriers)[COUNT], RingOf<COUNT> at) {
  ROLLED for (int i = 0; i < COUNT; ++i, at.advance()) await(p, barriers[at.stage], at.parity ^ 1);
}

// ---- The loader ----

DEVICE void load_step(const Problem& p, Shared& s, const Tile& t, int step, u32 stage) {
  u64& full = s.full[stage];
  load_rows<A_TRANSPOSED>(s.a[stage], p.a, 0, t.row, step, false, full);
  load_rows<B_TRANSPOSED>(s.b[stage], p.b, t.expert(), half_column(p, t.column, blockIdx.x % 2), step, false, full);
  u32 bytes = sizeof s.a[0] + sizeof s.b[0];
  // Lines past the edge keep stale scales, and are never stored.
  auto load_scales = [&](ScaleTile& to, const Scales& from, int matrix, int line, int lines) {
    if (line >= lines) return;
    load_bytes(&to, (const u8*)from.data + scale_index(from, matrix, line, step), sizeof to, full);
    bytes += sizeof to;
  };
  if (TILED && t.steps > 0) {
    load_scales(s.a_scales[stage], p.a_scales, 0, t.row, p.m);
    UNROLLED for (int half = 0; half < 2; ++half) load_scales(s.b_scales[stage][half], p.b_scales, t.expert(), half_column(p, t.column, half), p.n);
  }
  barrier_arrive_expecting(full, bytes);
}

DEVICE void load(const Problem& p, Shared& s) {
  Ring ring;
  RingOf<QUEUED_TILES> queue;
  s.planner.follow(p, [&](const Tile& t) {
    await(p, s.noted[queue.stage], queue.parity ^ 1);
    s.tiles[queue.stage] = t;
    barrier_arrive(s.queued[queue.stage]);
    queue.advance();
    if (t.rows < 0) return;

    ROLLED for (int step = 0; step < max(t.steps, 1); ++step, ring.advance()) {
      await(p, s.empty[ring.stage], ring.parity ^ 1);
      load_step(p, s, t, t.first_step + step, ring.stage);
    }
    // Additions that miss L2 hold up the storers.
    const bool adds = (ADDEND || p.accumulate) && t.rows > 0;
    ROLLED for (int i = 0; adds && i < TILE_N; i += OUT_BOX) tma_prefetch(p.addend, t.matrix(), t.row, t.column + i);
  });
  drain(p, s.empty, ring), drain(p, s.noted, queue);
}

// Gives `visit` each tile of the queue, in one thread or in a WHOLE_WARP.
template <bool WHOLE_WARP, class Visit> DEVICE void for_each_queued(const Problem& p, Shared& s, Visit visit) {
  ROLLED for (RingOf<QUEUED_TILES> queue;; queue.advance()) {
    await(p, s.queued[queue.stage], queue.parity);
    const Tile t = s.tiles[queue.stage];
    if (WHOLE_WARP) __syncwarp();
    if (!WHOLE_WARP || threadIdx.x % 32 == 0) barrier_arrive(s.noted[queue.stage]);
    if (t.rows < 0) return;
    visit(t);
  }
}

// ---- The issuer and the relay ----

DEVICE void issue(const Problem& p, Shared& s, u32 memory) {
  Ring ring;
  RingOf<SUMMED_TILES> sums;
  u32 buffer = 0;
  for_each_queued<false>(p, s, [&](const Tile& t) {
    await(p, s.taken[sums.stage], sums.parity ^ 1);
    ROLLED for (int step = 0; step < max(t.steps, 1); ++step, ring.advance()) {
      await(p, s.full[ring.stage], ring.parity);
      after_barrier();
      if constexpr (TILED) {
        copy_scales(memory + A_SCALES, s.a_scales[ring.stage]);
        UNROLLED for (int half = 0; half < 2; ++half) copy_scales(memory + B_SCALES + 4 * half, s.b_scales[ring.stage][half]);
      }
      // Descriptors count in units of 16 bytes.
      const u32 a = descriptor(s.a[ring.stage]), b = descriptor(s.b[ring.stage]);
      UNROLLED for (int i = 0; i < 4; ++i) {
        const u32 a_part = a + i * (A_TRANSPOSED ? 128 : 2), b_part = b + i * (B_TRANSPOSED ? 128 : 2);
        multiply(memory + buffer, a_part, b_part, step > 0 || i > 0, memory + A_SCALES, memory + B_SCALES, i);
      }
      commit(s.empty[ring.stage]);
    }
    commit(s.summed[sums.stage]);
    sums.advance(), buffer ^= SECOND_BUFFER;
  });
  drain(p, s.taken, sums);
}

// A copy of TILED scales can signal only a barrier of the block that it writes.
DEVICE void relay(const Problem& p, Shared& s) {
  Ring ring;
  for_each_queued<false>(p, s, [&](const Tile& t) {
    ROLLED for (int step = 0; step < max(t.steps, 1); ++step, ring.advance()) {
      await(p, s.full[ring.stage], ring.parity);
      publish_to_pair(), arrive_in_first_block(s.full[ring.stage]);
    }
  });
}

// ---- The storers ----

struct Storer {
  const Problem& p;
  Shared& s;
  const int warp, lane;  // The warps are counted by their 16 rows of the tile.
  RingOf<SUMMED_TILES> sums;
  u32 buffer = 0;
  Accumulator acc[2];

  DEVICE void release() const {
    await_sums(), before_barrier(), __syncwarp();
    if (lane == 0) arrive_in_first_block(s.taken[sums.stage]);
    __syncwarp();  // The reads of tensor memory that follow take the whole warp.
  }

  // Both ends are read first, since the shared edge is one buffer's last and the other's first.
  DEVICE void take_sums(u32 memory) {
    await(p, s.summed[sums.stage], sums.parity);
    __syncwarp(), after_barrier();
    auto read = [&](int column) { read_sums(&acc[column / 128][column % 128 / 2], memory + (warp * 16 << 16) + buffer + column); };
    read(0), read(TILE_N - EDGE);
    if (TILED) release();
    UNROLLED for (int column = EDGE; column < TILE_N - EDGE; column += EDGE) read(column);
    if (TILED) await_sums();
    else release();
    pin(acc[0]), pin(acc[1]);
    sums.advance(), buffer ^= SECOND_BUFFER;
  }

  DEVICE void add_addend(const Tile& t) {
    const int top = t.row + warp * 16 + lane / 4, left = t.column + lane % 4 * 2;
    UNROLLED for (int x = 0; x < 128; x += 2) {
      const int row = top + x / 2 % 2 * 8, column = left + x / 4 * 8;
      const u32 pair = row < p.m && column < p.n ? *(const u32*)(p.addend_rows[row] + column) : 0;
      acc[x / 64][x % 64] += __uint_as_float(pair << 16), acc[x / 64][x % 64 + 1] += __uint_as_float(pair & 0xFFFF0000);
    }
  }

  DEVICE void store(const Tile& t) {
    // An empty group has no scales, and its stage had whatever follows it.
    const bool is_empty = GROUPING == GROUPED_K && t.steps == 0;
    float scale = 1;
    if (BYTES == 1 && !TILED && !is_empty) {
      scale = p.a_scales.data[scale_index(p.a_scales, 0, t.row, t.first_step)] * p.b_scales.data[scale_index(p.b_scales, t.expert(), 0, t.first_step)];
    }
    UNROLLED for (int x = 0; x < 128; ++x) acc[x / 64][x % 64] = is_empty ? 0 : acc[x / 64][x % 64] * scale;
    if (ADDEND) add_addend(t);
    const Place place = {t.matrix(), t.row + warp * 16, t.column};
    UNROLLED for (int half = 0; half < 2 * KEEPS_OUT; ++half) store_accumulators(p, place, half, acc[half], s.out[warp], lane);
    if (SWIGLU) Epilogue<STORERS, OUT_SLOTS>{p, s.out, s.amaxes, warp, lane, t.row, t.column / 2}.run(acc);
  }

  DEVICE void run(u32 memory) {
    for_each_queued<true>(p, s, [&](const Tile& t) {
      take_sums(memory);
      if (t.rows > 0) store(t);
    });
    tma_wait_read<0>();
  }
};

extern "C" __global__ void __launch_bounds__(384, 1) __cluster_dims__(2, 1, 1) sm100_gemm(const __grid_constant__ Problem p) {
  extern __shared__ Shared shared[];
  Shared& s = shared[0];
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    UNROLLED for (int i = 0; i < STAGES; ++i) barrier_init(s.full[i], is_first_block() ? 2 : 1), barrier_init(s.empty[i], 1);
    UNROLLED for (int i = 0; i < SUMMED_TILES; ++i) barrier_init(s.summed[i], 1), barrier_init(s.taken[i], 2 * STORERS);
    UNROLLED for (int i = 0; i < QUEUED_TILES; ++i) barrier_init(s.queued[i], 1), barrier_init(s.noted[i], 1 + STORERS);
    publish_to_tma();
  }
  s.planner.init();
  cluster_sync();
  portable::await_stream();
  if (warp == ALLOCATOR) take_tensor_memory(s.tensor_memory);
  before_barrier(), cluster_sync(), after_barrier();

  const u32 memory = s.tensor_memory;
  if (warp < STORERS) {
    grow_registers<STORER_REGISTERS>();
    Storer{p, s, warp % 4 * 2 + warp / 4, (int)(threadIdx.x % 32)}.run(memory);
  } else {
    shrink_registers<3 * 168 - 2 * STORER_REGISTERS>();
    if (warp == ISSUER && elect_one()) is_first_block() ? issue(p, s, memory) : relay(p, s);
    if (warp == LOADER && elect_one()) load(p, s);
    if (warp == PLANNER && elect_one()) s.planner.run(p);
  }
  if (p.finishers) atomicAdd(p.finishers, 1);

  // No block may leave while the other can still signal its barriers. The allocator never waits, so it always gets here.
  __syncwarp(), before_barrier(), cluster_sync(), after_barrier();
  if (warp == ALLOCATOR) free_tensor_memory(memory);
}
