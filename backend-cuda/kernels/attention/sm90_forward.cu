// Causal attention on Hopper. A block stays on each multiprocessor, and draws tasks from a counter.
//
// A *unit* is 64 queries of one head. A task is three units that share their keys, one for each of three warpgroups. Each
// takes a tile of keys in three steps: scores, softmax, values. While one is at its softmax, the others have the tensor
// cores. A fourth warpgroup lends one thread, which loads.

constexpr int KEYS = 128, UNITS = 3, MATH_WARPS = 4 * UNITS;
// Latent attention's heads of 192 leave room for three stages, and for the queries of only one task.
constexpr int STAGES = SIZE > 128 ? 3 : 512 / SIZE, SIDES = SIZE > 128 ? 1 : 2;
constexpr int MATH_REGISTERS = 160;  // Each warpgroup starts with 128, and the loader's gives up the difference.

struct Problem {
  TensorMap q, k, k_tail, v, out;  // The tail is the third box of a key, if it has one.
  float* log_sum_exp;
  const int* documents;
  u32* counters;
  struct { int q, k, k_tail, v, out; } head_columns;
  int entries, batch, tokens, heads, kv_heads, band;
  float scale;

  DEVICE int first_key(int batch, int query) const {
    return portable::find_reach<DOCUMENTS, WINDOW>(documents, entries, tokens, batch, query).first;
  }
};

// Tiles of keys are taken from the highest down, so that a query sees a key in its first one.
struct Tiles { int highest, lowest; };
struct Unit { int head, first_query; Tiles tiles; };
struct Task { int batch; Tiles tiles; Unit units[UNITS]; };  // The batch is negative at the end.

struct alignas(1024) Shared {  // The swizzle repeats every 1,024 bytes of the address.
  Box queries[SIDES][UNITS][BOXES];  // Of tasks in turn. The results leave from there too.
  Box ring[STAGES][2 * BOXES];   // Keys and values in turn.
  Task tasks[SIDES];
  int first_keys[MATH_WARPS][16];  // The first that each query sees.
  u64 given[SIDES], done[SIDES], full[STAGES], empty[STAGES];
};
static_assert(sizeof(Shared) <= 232448, "more than a multiprocessor can give one block");
extern "C" { __device__ u32 shared_bytes = sizeof(Shared); }

// ---- The loader ----

struct Loader {
  const Problem& p;
  Shared& s;
  const int group = p.heads / p.kv_heads, units = ceil_div(p.tokens, 64) * group, tasks_for_a_head = ceil_div(units, UNITS);
  RingOf<STAGES> ring;

  // Tasks come a band of heads at a time, whose keys fit L2, and in that the longest first.
  DEVICE void feed(int number, u32 side) {
    const int first = number / tasks_for_a_head / p.band * p.band, place = number - first * tasks_for_a_head;
    const int width = min(p.band, p.batch * p.kv_heads - first), sequence_and_head = first + place % width;
    const int batch = sequence_and_head / p.kv_heads, kv_head = sequence_and_head % p.kv_heads;
    Tiles all = {-1, p.tokens};
    u32 bytes = 0;
    ROLLED for (int i = 0; i < UNITS; ++i) {
      const int unit = units - 1 - place / width * UNITS - i, head = kv_head * group + unit % group, query = max(unit, 0) / group * 64;
      const Tiles own = unit < 0 ? Tiles{-1, 0} : Tiles{query / KEYS, p.first_key(batch, query) / KEYS};
      s.tasks[side].units[i] = {head, query, own};
      if (unit < 0) continue;
      load_tile<64>(s.queries[side][i], p.q, {batch, query, head * p.head_columns.q}, s.given[side]);
      all = {max(all.highest, own.highest), min(all.lowest, own.lowest)}, bytes += sizeof s.queries[0][0];
    }
    s.tasks[side].batch = batch, s.tasks[side].tiles = all;
    barrier_arrive_expecting(s.given[side], bytes);

    ROLLED for (int key = all.highest * KEYS; key >= all.lowest * KEYS; key -= KEYS) {
      // A GEMM steps through the keys as one operand, so their boxes lie one column after the other.
      u64& keys = acquire(BOXES);
      UNROLLED for (int i = 0; i < 2 * BOXES; ++i) {
        const bool is_tail = i / 2 == 2;
        const int column = is_tail ? kv_head * p.head_columns.k_tail : kv_head * p.head_columns.k + i / 2 * 64;
        tma_load(s.ring[ring.stage] + i, is_tail ? p.k_tail : p.k, batch, key + i % 2 * 64, column, keys);
      }
      ring.advance();
      u64& values = acquire(VALUE_BOXES);
      load_tile<KEYS, VALUE_BOXES>(s.ring[ring.stage], p.v, {batch, key, kv_head * p.head_columns.v}, values);
      ring.advance();
    }
  }

  DEVICE u64& acquire(int boxes_wide) {
    barrier_wait(s.empty[ring.stage], ring.parity ^ 1);
    barrier_arrive_expecting(s.full[ring.stage], 2 * boxes_wide * sizeof(Box));
    return s.full[ring.stage];
  }

  DEVICE void run() {
    RingOf<SIDES> side;
    ROLLED for (int number = blockIdx.x;; number = gridDim.x + atomicAdd(p.counters, 1), side.advance()) {
      barrier_wait(s.done[side.stage], side.parity ^ 1);
      if (number >= p.batch * p.kv_heads * tasks_for_a_head) break;
      feed(number, side.stage);
    }
    s.tasks[side.stage].batch = -1;
    barrier_arrive(s.given[side.stage]);
    // The second counter is of the blocks that are done, and wraps.
    if (atomicInc(p.counters + 1, gridDim.x - 1) == gridDim.x - 1) atomicExch(p.counters, 0);
  }
};

// ---- The math warps. A lane has two rows, which it shares with three others. ----

template <class Combine> DEVICE float across_row(float x, Combine combine) {
  x = combine(x, __shfl_xor_sync(~0u, x, 1));
  return combine(x, __shfl_xor_sync(~0u, x, 2));
}

struct MathWarp {
  const Problem& p;
  Shared& s;
  const int warp, lane;
  const float factor = p.scale * portable::LOG2_E;
  const u32 first_stage = kept(descriptor(s.ring));
  RingOf<STAGES> ring;
  // A weight is 2^(score * factor - peak). The totals are this lane's share.
  float out[VALUE_SIZE / 2], peaks[2], totals[2];
  int common_key;  // From this one on, no key is beyond the reach of any of the warp's queries.

  DEVICE u32 acquire() const {
    barrier_wait(s.full[ring.stage], ring.parity);
    return first_stage + ring.stage * (u32)sizeof s.ring[0] / 16;
  }

  DEVICE void release() {
    if (elect_one()) barrier_arrive(s.empty[ring.stage]);
    ring.advance();
  }

  // Hides the keys that come after a query, or before its document or window.
  DEVICE void mask(Accumulator& scores, int first_key, int first_query) const {
    UNROLLED for (int lower = 0; lower < 2; ++lower) {
      const int own_key = first_key + lane % 4 * 2, first = BOUNDED ? s.first_keys[warp][lane / 4 + 8 * lower] - own_key : 0;
      const int last = first_query + lane / 4 + 8 * lower - own_key;
      UNROLLED for (int i = 0; i < 32; ++i) {
        const int column = i / 2 * 8 + i % 2;
        if (column < first || column > last) scores[i / 2 * 4 + 2 * lower + i % 2] = portable::from_bits(0xFF800000);
      }
    }
  }

  // A peak that lagged would save some rescaling. But the largest weight would then be rounded, which spoils small gradients.
  DEVICE void follow_peaks(const Accumulator& scores) {
    float highest[2];
    UNROLLED for (int lower = 0; lower < 2; ++lower) {
      float two[2] = {scores[2 * lower], scores[2 * lower + 1]};
      UNROLLED for (int i = 2; i < 32; ++i) two[i % 2] = fmaxf(two[i % 2], scores[i / 2 * 4 + 2 * lower + i % 2]);
      highest[lower] = fmaxf(two[0], two[1]) * factor;
    }
    if (!__any_sync(~0u, highest[0] > peaks[0] || highest[1] > peaks[1])) return;
    UNROLLED for (int lower = 0; lower < 2; ++lower) {
      const float peak = across_row(highest[lower], portable::Max());
      const float next = peak > peaks[lower] ? peak : peaks[lower], change = portable::fast_exp2(peaks[lower] - next);
      peaks[lower] = next, totals[lower] *= change;
      UNROLLED for (int i = 0; i < VALUE_SIZE / 4; ++i) out[i / 2 * 4 + 2 * lower + i % 2] *= change;
    }
  }

  DEVICE void take(u32 queries, int first_key, int first_query) {
    const u32 keys = acquire();
    Accumulator scores;
    wgmma_fence();
    UNROLLED for (int i = 0; i < SIZE / 16; ++i) wgmma_bf16<false>(scores, queries + across(i), keys + across(i, KEYS), i > 0);
    wgmma_commit();
    wgmma_wait<0>();
    pin(scores);
    release();

    if (first_key + KEYS > first_query || (BOUNDED && first_key < common_key)) mask(scores, first_key, first_query);
    follow_peaks(scores);
    u32 weights[32];
    UNROLLED for (int x = 0; x < 64; x += 2) {
      auto weight = [&](int i) { return portable::fast_exp2(fmaf(scores[x + i], factor, -peaks[x / 2 % 2])); };
      const float even = weight(0), odd = weight(1);
      totals[x / 2 % 2] += even + odd;
      weights[x / 2] = pack_bf16(even, odd);
    }

    const u32 values = acquire();
    pin(weights), pin(out);
    wgmma_fence();
    UNROLLED for (int i = 0; i < KEYS / 16; ++i) wgmma_bf16(out, weights + 4 * i, values + down(i, VALUE_BOXES), true);
    wgmma_commit();
    wgmma_wait<0>();
    pin(weights), pin(out);
    release();
  }

  DEVICE void finish(int batch, const Unit& unit, Box* room) {
    UNROLLED for (int lower = 0; lower < 2; ++lower) {
      const float total = across_row(totals[lower], portable::Sum()), inverse = portable::fast_divide(1, total);
      UNROLLED for (int i = 0; i < VALUE_SIZE / 4; ++i) out[i / 2 * 4 + 2 * lower + i % 2] *= inverse;
      const int query = unit.first_query + warp % 4 * 16 + lane / 4 + 8 * lower;
      float* const to = p.log_sum_exp + ((i64)batch * p.heads + unit.head) * p.tokens + query;
      if (lane % 4 == 0 && query < p.tokens) *to = (peaks[lower] + __log2f(total)) * (1 / portable::LOG2_E);
    }
    store_rows<VALUE_BOXES>(out, room, warp, lane, p.out, {batch, unit.first_query, unit.head * p.head_columns.out});
    tma_wait_read<0>();
  }

  DEVICE void run() {
    ROLLED for (RingOf<SIDES> side;; side.advance()) {
      barrier_wait(s.given[side.stage], side.parity);
      const Task& task = s.tasks[side.stage];
      const Unit& unit = task.units[warp / 4];
      if (uniform(task.batch) < 0) return;
      const Tiles all = {uniform(task.tiles.highest), uniform(task.tiles.lowest)}, own = {uniform(unit.tiles.highest), uniform(unit.tiles.lowest)};
      const int first_query = uniform(unit.first_query) + warp % 4 * 16;
      const u32 queries = kept(descriptor(s.queries[side.stage][warp / 4]));
      UNROLLED for (float& sum : out) sum = 0;
      UNROLLED for (int lower = 0; lower < 2; ++lower) peaks[lower] = portable::LOWEST, totals[lower] = 0;
      if constexpr (BOUNDED) {
        if (lane < 16) s.first_keys[warp][lane] = p.first_key(task.batch, first_query + lane);
        __syncwarp();
        common_key = uniform(s.first_keys[warp][15]);
      }

      ROLLED for (int tile = all.highest; tile >= all.lowest; --tile) {
        if (tile <= own.highest && tile >= own.lowest) take(queries, tile * KEYS, first_query);
        else acquire(), release(), acquire(), release();
      }
      if (own.highest >= 0) finish(task.batch, unit, s.queries[side.stage][warp / 4]);
      __syncwarp();
      barrier_arrive(s.done[side.stage]);  // By every lane that has read the task, which racecheck can follow.
    }
  }
};

extern "C" __global__ void __launch_bounds__(512, 1) sm90_attention(const __grid_constant__ Problem p) {
  extern __shared__ Shared shared[];
  Shared& s = shared[0];
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x < STAGES) {
    barrier_init(s.full[threadIdx.x], 1), barrier_init(s.empty[threadIdx.x], MATH_WARPS);
    if (threadIdx.x < SIDES) barrier_init(s.given[threadIdx.x], 1), barrier_init(s.done[threadIdx.x], 32 * MATH_WARPS);
    publish_to_tma();
  }
  __syncthreads();
  portable::await_stream();
  if (warp < MATH_WARPS) {
    grow_registers<MATH_REGISTERS>();
    MathWarp{p, s, warp, (int)(threadIdx.x % 32)}.run();
  } else {
    shrink_registers<4 * 128 - UNITS * MATH_REGISTERS>();
    if (warp == MATH_WARPS && elect_one()) Loader{p, s}.run();
  }
}
