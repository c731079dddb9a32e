// out = a b^T for sm_100, dense or grouped: in FP8 with TILED scales or with one for each matrix or group, or in BF16.
//
// Three roles walk the same tiles. One thread loads the ring. One issues the GEMMs, which apply TILED scales
// themselves. Eight warps take a finished tile out of tensor memory, and store it while the next one is summed.

constexpr int STORE_WARPS = 8;
constexpr u32 A_SCALES = TILE_N, B_SCALES = A_SCALES + 4;  // Columns of tensor memory, after the accumulators.

struct alignas(1024) Shared {  // The swizzle repeats every 1,024 bytes of the address.
  BoxRow a[STAGES][TILE_M], b[STAGES][TILE_N];
  BoxRow out[STORE_WARPS][1][16];
  ScaleTile a_scales[STAGES], b_scales[STAGES][2];
  u64 full[STAGES], empty[STAGES], summed, taken;
  u32 tensor_memory;
};
static_assert(sizeof(Shared) <= 232448, "more than a multiprocessor can give one block");
static_assert(sizeof(Shared) > 232448 / 2, "a second block would wait for the tensor memory");
extern "C" { __device__ u32 shared_bytes = sizeof(Shared); }

// Counted in scales, whatever their type.
DEVICE i64 scale_index(const Scales& of, int matrix, int row, int step) {
  return matrix * of.matrix_stride + step * of.step_stride + (u32)row / 128 * of.block_stride;
}

DEVICE void load(const Problem& p, Shared& s) {
  Ring ring;
  for_each_tile(p, [&](const Tile& t) {
    ROLLED for (int step = t.first_step; step < t.first_step + t.steps; ++step, ring.advance()) {
      u64& full = s.full[ring.stage];
      barrier_wait(s.empty[ring.stage], ring.parity ^ 1);
      load_operands(p, t, step, s.a[ring.stage], s.b[ring.stage], full);
      u32 bytes = sizeof s.a[0] + sizeof s.b[0];
      // Rows past the edge keep stale scales, and are never stored.
      auto load_scales = [&](ScaleTile& to, const Scales& from, int matrix, int row, int rows) {
        if (!TILED || row >= rows) return;
        load_bytes(&to, (const u8*)from.data + scale_index(from, matrix, row, step), sizeof to, full);
        bytes += sizeof to;
      };
      load_scales(s.a_scales[ring.stage], p.a_scales, 0, t.row, p.m);
      UNROLLED for (int i = 0; i < 2; ++i) load_scales(s.b_scales[ring.stage][i], p.b_scales, t.expert(), t.column + i * 128, p.n);
      barrier_arrive_expecting(full, bytes);
    }
  });
  // The block must outlive the other one's last arrivals.
  ROLLED for (int i = 0; i < STAGES; ++i, ring.advance()) barrier_wait(s.empty[ring.stage], ring.parity ^ 1);
}

DEVICE void issue(const Problem& p, Shared& s, u32 memory) {
  Ring ring;
  u32 parity = 0;
  for_each_tile(p, [&](const Tile& t) {
    if (t.steps == 0) return;
    barrier_wait(s.taken, parity ^= 1);
    ROLLED for (int step = 0; step < t.steps; ++step, ring.advance()) {
      barrier_wait(s.full[ring.stage], ring.parity);
      after_barrier();
      if constexpr (TILED) {
        copy_scales(memory + A_SCALES, s.a_scales[ring.stage]);
        UNROLLED for (int i = 0; i < 2; ++i) copy_scales(memory + B_SCALES + 4 * i, s.b_scales[ring.stage][i]);
      }
      // Descriptors count in units of 16 bytes.
      const u32 a = descriptor(s.a[ring.stage]), b = descriptor(s.b[ring.stage]);
      UNROLLED for (int i = 0; i < 4; ++i) {
        const u32 a_part = a + i * (A_TRANSPOSED ? 128 : 2), b_part = b + i * (B_TRANSPOSED ? 128 : 2);
        multiply(memory, a_part, b_part, step > 0 || i > 0, memory + A_SCALES, memory + B_SCALES, i);
      }
      commit_for_pair(s.empty[ring.stage]);  // A loader writes into both blocks, so it waits for both.
    }
    commit(s.summed);
  });
}

DEVICE void store(const Problem& p, Shared& s, u32 memory, int warp, int lane) {
  const int first_row = warp % 4 * 32 + warp / 4 * 16;
  u32 parity = 1;
  for_each_tile(p, [&](const Tile& t) {
    Accumulator acc[2] = {};
    if (t.steps > 0) {
      barrier_wait(s.summed, parity ^= 1);
      __syncwarp();
      after_barrier();
      UNROLLED for (int half = 0; half < 2; ++half) read_sums(acc[half], memory + (first_row << 16) + half * 128);
      before_barrier();
      __syncwarp();
      if (lane == 0) barrier_arrive(s.taken);
      if constexpr (BYTES == 1 && !TILED) {
        const float a = p.a_scales.data[scale_index(p.a_scales, 0, t.row, t.first_step)];
        const float b = p.b_scales.data[scale_index(p.b_scales, t.expert(), 0, t.first_step)];
        UNROLLED for (int x = 0; x < 128; ++x) acc[x / 64][x % 64] *= a * b;
      }
    }
    const Place place = {t.matrix(), t.row + first_row, t.column};
    UNROLLED for (int half = 0; half < 2; ++half) store_accumulators(p, place, half, acc[half], s.out[warp], lane);
  });
  tma_wait_read<0>();
}

extern "C" __global__ void __launch_bounds__(320, 1) __cluster_dims__(2, 1, 1) sm100_gemm(const __grid_constant__ Problem p) {
  portable::await_stream();
  extern __shared__ Shared shared[];
  Shared& s = shared[0];
  const int warp = uniform(threadIdx.x / 32);
  if (warp == STORE_WARPS) take_tensor_memory(s.tensor_memory);
  if (threadIdx.x == 0) {
    UNROLLED for (int i = 0; i < STAGES; ++i) barrier_init(s.full[i], 1), barrier_init(s.empty[i], 2);
    barrier_init(s.summed, 1), barrier_init(s.taken, STORE_WARPS);
    publish_to_tma();
  }
  before_barrier(), cluster_sync(), after_barrier();

  const u32 memory = s.tensor_memory;
  if (warp < STORE_WARPS) store(p, s, memory, warp, threadIdx.x % 32);
  else if (elect_one()) warp == STORE_WARPS ? issue(p, s, memory) : load(p, s);

  __syncwarp();
  before_barrier(), cluster_sync(), after_barrier();
  if (warp == STORE_WARPS) free_tensor_memory(memory);
}
