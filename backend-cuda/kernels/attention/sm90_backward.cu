// The gradients of causal attention on Hopper. A block owns a tile of keys, and takes a turn with each tile of queries
// that sees them, for each head that shares them.
//
// Two warpgroups own 64 keys each. They work on transposed scores, so that P and dS are operands where they are made,
// in registers, and they keep dK and dV there until the end. A third multiplies their dS by all the keys, and adds that
// to dQ in memory. They may be two turns apart, so the tensor cores nearly always have the work of one.

constexpr int STAGES = 3, KEY_WARPS = 8;
// Each warpgroup starts with 168, and the third gives up the difference.
constexpr int KEY_REGISTERS = SIZE == 64 ? 216 : SIZE == 128 ? 208 : 224;
// The third has registers for so many times 16 keys, which spares shared memory.
constexpr int HELD = SIZE == 64 ? 3 : SIZE == 128 ? 7 : 0;
// A lane's fours in a box of dQ, and how many of them leave together through shared memory. With heads of 192 that
// memory's bandwidth is the limit, and none do.
constexpr int FOURS = BOX_QUERIES / 8, RUN = SIZE == 64 ? 4 : SIZE == 128 ? 8 : 0;
constexpr int TAILS = SIZE > 128, FRONT_BOXES = BOXES - TAILS;  // Of a key.

using QueryBox = BoxRow[BOX_QUERIES];

struct alignas(1024) Shared {  // The swizzle repeats every 1,024 bytes of the address.
  Box k[2][BOXES], v[2][VALUE_BOXES];
  struct { QueryBox q[QUERY_BOXES], grad_out[QUERY_BOXES / BOXES * VALUE_BOXES]; } stages[STAGES];
  Box grad_scores[2][2][QUERIES / BOX_QUERIES];  // dS^T, of the even and of the odd turns.
  float4 leaving[4][2][RUN > 0 ? RUN : 1][32];
  Starts starts[STAGES];
  int lasts[KEYS];  // The last query that sees each key.
  u64 keys, full[STAGES], written[2], read[2];
};
static_assert(sizeof(Shared) <= 232448, "more than a multiprocessor can give one block");
extern "C" { __device__ u32 shared_bytes = sizeof(Shared); }

// A block's keys, and the order of its turns.
struct Work {
  int batch, kv_head, first_key, group, first_tile, step, turns;

  DEVICE explicit Work(const Problem& p) : group(p.heads / p.kv_heads) {
    const KeyTile own(blockIdx.x, p.batch * p.kv_heads, ceil_div(p.tokens, KEYS), p.multiprocessors);
    batch = own.head / p.kv_heads, kv_head = own.head % p.kv_heads, first_key = own.number * KEYS;
    const int lowest = first_key / QUERIES, highest = uniform(last_query(p, first_key + KEYS - 1)) / QUERIES;
    first_tile = own.rises ? lowest : highest, step = own.rises ? 1 : -1, turns = (highest - lowest + 1) * group;
  }

  DEVICE int last_query(const Problem& p, int key) const {
    return portable::find_reach<DOCUMENTS, WINDOW>(p.documents, p.entries, p.tokens, batch, key).last;
  }
};

// The tile of queries in a turn, and which head of the group it is of.
struct Turn {
  int tile, member = 0;
  DEVICE void advance(const Work& work) {
    if (++member == work.group) member = 0, tile += work.step;
  }
  DEVICE int head(const Work& work) const { return work.kv_head * work.group + member; }
  DEVICE u32 index(const Problem& p, const Work& work) const { return (work.batch * p.heads + head(work)) * p.tiles() + tile; }
};

// ---- The warpgroups that own keys ----

struct KeyWarp {
  const Problem& p;
  Shared& s;
  const Work& work;
  const int warp, lane;
  float grad_k[SIZE / 2] = {}, grad_v[VALUE_SIZE / 2] = {};
  using Scores = float[QUERIES / 2];
  using Pairs = u32[QUERIES / 4];  // The same in BF16.

  // `acc` = `starts` + `own` `queries`^T
  template <int DEPTH> DEVICE void score(Scores& acc, const float* starts, u32 own, u32 queries) const {
    UNROLLED for (int x = 0; x < QUERIES / 2; x += 4) {
      const float2 two = ((const float2*)starts)[x + lane % 4];
      acc[x] = acc[x + 2] = two.x, acc[x + 1] = acc[x + 3] = two.y;
    }
    pin(acc);
    wgmma_fence();
    UNROLLED for (int i = 0; i < DEPTH / 16; ++i) wgmma_bf16<false>(acc, own + across(i), queries + across(i, BOX_QUERIES), true);
    wgmma_commit();
  }

  // `gradient` += `weights` `queries`
  template <int N> DEVICE static void add(float (&gradient)[N], const Pairs& weights, u32 queries) {
    pin(gradient);
    wgmma_fence();
    UNROLLED for (int i = 0; i < QUERIES / 16; ++i) wgmma_bf16(gradient, weights + 4 * i, queries + down(i, N / 32), true);
    wgmma_commit();
  }

  DEVICE void hand_over(const Pairs& grad_scores, int turn) const {
    barrier_wait(s.read[turn % 2], turn / 2 % 2 ^ 1);
    UNROLLED for (int i = 0; i < QUERIES / 16; ++i) {
      store_16x16(sixteen_in(s.grad_scores[turn % 2][warp / 4], warp, lane, i), grad_scores + 4 * i);
    }
  }

  // Hides the queries that come before a key, or after its document or window.
  DEVICE void mask(Scores& exponents, int first_query) const {
    const int key = warp * 16 + lane / 4, own_query = first_query + lane % 4 * 2;
    UNROLLED for (int lower = 0; lower < 2; ++lower) {
      const int first = work.first_key + key + 8 * lower - own_query, last = BOUNDED ? s.lasts[key + 8 * lower] - own_query : QUERIES;
      UNROLLED for (int i = 0; i < QUERIES / 4; ++i) {
        const int column = i / 2 * 8 + i % 2;
        if (column < first || column > last) exponents[i / 2 * 4 + 2 * lower + i % 2] = portable::LOWEST;
      }
    }
  }

  DEVICE void run() {
    const u32 k = kept(descriptor(s.k[warp / 4])), first_q = kept(descriptor(s.stages[0].q, sizeof(QueryBox)));
    const u32 v = k + (sizeof s.k - warp / 4 * (sizeof s.k[0] - sizeof s.v[0])) / 16;
    const int least_last = BOUNDED ? uniform(s.lasts[warp * 16]) : 0;
    const float factor = p.scale * portable::LOG2_E;
    barrier_wait(s.keys, 0);
    RingOf<STAGES> ring;
    Turn at = {work.first_tile};
    ROLLED for (int turn = 0; turn < work.turns; ++turn, at.advance(work), ring.advance()) {
      const u32 q = first_q + ring.stage * (u32)sizeof s.stages[0] / 16, grad_out = q + sizeof s.stages[0].q / 16;
      barrier_wait(s.full[ring.stage], ring.parity);
      Scores acc, weights;
      score<SIZE>(acc, s.starts[ring.stage].scores, k, q);
      wgmma_wait<0>();
      pin(acc);
      UNROLLED for (int x = 0; x < QUERIES / 2; ++x) weights[x] = acc[x] * factor;
      const int first_query = at.tile * QUERIES;
      if (first_query < work.first_key + KEYS || (BOUNDED && first_query + QUERIES - 1 > least_last)) mask(weights, first_query);
      pin(weights);

      // There are registers for one GEMM's accumulators. This wait is over at once, but the assembler moves no load ahead of
      // it.
      barrier_wait(s.full[ring.stage], ring.parity);
      score<VALUE_SIZE>(acc, s.starts[ring.stage].grad_weights, v, grad_out);
      UNROLLED for (float& weight : weights) weight = portable::fast_exp2(weight);
      pin(weights);
      wgmma_wait<0>();
      pin(acc);
      Pairs rounded, grad_scores;
      UNROLLED for (int x = 0; x < QUERIES / 2; x += 2) {
        grad_scores[x / 2] = pack_bf16(weights[x] * acc[x], weights[x + 1] * acc[x + 1]);
        rounded[x / 2] = pack_bf16(weights[x], weights[x + 1]);
      }

      pin(rounded), pin(grad_scores);
      hand_over(grad_scores, turn);
      add(grad_v, rounded, grad_out);
      add(grad_k, grad_scores, q);
      publish_to_tma();
      wgmma_wait<0>();
      pin(rounded), pin(grad_scores), pin(grad_k), pin(grad_v);
      barrier_arrive(s.written[turn % 2]);  // This also frees the stage, which every lane has read.
    }

    UNROLLED for (float& sum : grad_k) sum *= p.scale;
    auto place = [&](int head_columns) { return Place{work.batch, work.first_key + warp / 4 * 64, work.kv_head * head_columns}; };
    store_rows<VALUE_BOXES>(grad_v, s.v[warp / 4], warp, lane, p.grad_v, place(p.head_columns.grad_v));
    barrier_wait(s.read[(work.turns - 1) % 2], (work.turns - 1) / 2 % 2);  // The third warpgroup is done with the keys.
    store_rows<FRONT_BOXES>(grad_k, s.k[warp / 4], warp, lane, p.grad_k, place(p.head_columns.grad_k));
    if constexpr (TAILS) {
      __syncwarp();
      store_rows<1>(grad_k + 32 * FRONT_BOXES, s.k[warp / 4] + FRONT_BOXES, warp, lane, p.grad_k_tail, place(p.head_columns.grad_k_tail));
    }
    tma_wait_read<0>();
  }
};

// ---- The warpgroup that adds to dQ. One of its threads also loads. ----

struct QueryWarp {
  const Problem& p;
  Shared& s;
  const Work& work;
  const int warp, lane;

  DEVICE void load_keys() const {
    barrier_arrive_expecting(s.keys, sizeof s.k + sizeof s.v);
    UNROLLED for (int half = 0; half < 2; ++half) {
      auto place = [&](int head_columns) { return Place{work.batch, work.first_key + 64 * half, work.kv_head * head_columns}; };
      load_tile<64, FRONT_BOXES>(s.k[half], p.k, place(p.head_columns.k), s.keys);
      if constexpr (TAILS) load_tile<64, 1>(s.k[half] + FRONT_BOXES, p.k_tail, place(p.head_columns.k_tail), s.keys);
    }
    load_tile<KEYS, VALUE_BOXES>(s.v[0], p.v, {work.batch, work.first_key, work.kv_head * p.head_columns.v}, s.keys);
  }

  DEVICE void load_queries(const Turn& at, u32 stage) const {
    u64& full = s.full[stage];
    barrier_arrive_expecting(full, sizeof s.stages[0] + sizeof(Starts));
    load_tile<QUERIES>(s.stages[stage].q, p.q, {work.batch, at.tile * QUERIES, at.head(work) * p.head_columns.q}, full);
    load_tile<QUERIES, VALUE_BOXES>(s.stages[stage].grad_out, p.grad_out, {work.batch, at.tile * QUERIES, at.head(work) * p.head_columns.grad_out}, full);
    load_bytes(&s.starts[stage], p.starts + at.index(p, work), sizeof(Starts), full);
  }

  DEVICE void add(const float (&acc)[4 * FOURS], int box, float4 (*to)[32]) const {
    if constexpr (RUN == 0) {
      UNROLLED for (int i = 0; i < FOURS; ++i) add_four(&to[i][lane], acc + 4 * i);
    } else {
      UNROLLED for (int first = 0; first < FOURS; first += RUN) {
        auto& room = s.leaving[warp][(FOURS * box + first) / RUN % 2];
        tma_wait_read<1>();
        __syncwarp();
        UNROLLED for (int i = 0; i < RUN; ++i) {
          const float* const four = acc + 4 * (first + i);
          room[i][lane] = {four[0], four[1], four[2], four[3]};
        }
        publish_to_tma();
        __syncwarp();
        if (elect_one()) add_floats(to + first, room, sizeof room), tma_commit();
      }
    }
  }

  // dQ^T of one box = K^T dS^T. The first keys of the first columns come from registers.
  template <int N> DEVICE static void multiply(float (&acc)[N], int box, const u32* held, u32 k, u32 grad_scores) {
    UNROLLED for (int i = 0; i < KEYS / 16; ++i) {
      const u32 a = k + box % BOXES * 512 + down(i, BOXES), b = grad_scores + box / BOXES * 512 + down(i, QUERIES / BOX_QUERIES);
      if (i >= HELD || box % BOXES > 0) wgmma_bf16<true>(acc, a, b, i > 0);
      else if constexpr (N == 32) wgmma_bf16(acc, held + 4 * i, b, i > 0);
    }
  }

  DEVICE void run() const {
    Turn at = {work.first_tile}, ahead = at;
    if (warp == 0 && elect_one()) load_keys();
    ROLLED for (int turn = 0; turn < min(STAGES, work.turns); ++turn, ahead.advance(work)) {
      if (warp == 0 && elect_one()) load_queries(ahead, turn);
    }
    const u32 k = kept(descriptor(s.k)), even = kept(descriptor(s.grad_scores));
    barrier_wait(s.keys, 0);
    u32 held[4 * HELD + 1];  // Their first 64 columns, transposed.
    UNROLLED for (int i = 0; i < HELD; ++i) {
      load_transposed(held + 4 * i, swizzled(s.k[i / 4][0], i % 4 * 16 + lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2));
    }
    RingOf<STAGES> ring;
    ROLLED for (int turn = 0; turn < work.turns; ++turn, at.advance(work), ahead.advance(work), ring.advance()) {
      barrier_wait(s.written[turn % 2], turn / 2 % 2);
      const u32 grad_scores = even + turn % 2 * (u32)sizeof s.grad_scores[0] / 16;
      UNROLLED for (int box = 0; box < QUERY_BOXES; ++box) {
        float acc[4 * FOURS];
        wgmma_fence();
        multiply(acc, box, held, k, grad_scores);
        wgmma_commit();
        if (box == 0 && turn + STAGES < work.turns && warp == 0 && elect_one()) load_queries(ahead, ring.stage);
        wgmma_wait<0>();
        pin(acc);
        if (box == QUERY_BOXES - 1 && elect_one()) barrier_arrive(s.read[turn % 2]);
        add(acc, box, p.sums[at.index(p, work)].fours[box][warp]);
      }
    }
    tma_wait_read<0>();
  }
};

extern "C" __global__ void __launch_bounds__(384, 1) sm90_attention_backward(const __grid_constant__ Problem p) {
  extern __shared__ Shared shared[];
  Shared& s = shared[0];
  const int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
  if (threadIdx.x == 0) {
    barrier_init(s.keys, 1);
    UNROLLED for (u64& full : s.full) barrier_init(full, 1);
    UNROLLED for (int i = 0; i < 2; ++i) barrier_init(s.written[i], 32 * KEY_WARPS), barrier_init(s.read[i], 4);
    publish_to_tma();
  }
  portable::await_stream();
  const Work work(p);
  if (BOUNDED && threadIdx.x < KEYS) s.lasts[threadIdx.x] = work.last_query(p, work.first_key + threadIdx.x);
  __syncthreads();
  if (warp < KEY_WARPS) {
    grow_registers<KEY_REGISTERS>();
    KeyWarp{p, s, work, warp, lane}.run();
  } else {
    shrink_registers<3 * 168 - 2 * KEY_REGISTERS>();
    QueryWarp{p, s, work, warp - KEY_WARPS, lane}.run();
  }
}
