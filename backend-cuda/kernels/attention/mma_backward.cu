// The gradients of causal attention on `mma.sync`, in five GEMMs. A block owns 128 keys, and takes a *turn* with each tile
// of queries that sees them, for each head that shares them.
//
// With scores S = Q K^T and weights P = exp(scale * S - log_sum_exp):
//   dS = P * (dO V^T - delta),   dV = P^T dO,   dK = scale * dS^T Q,   dQ = scale * dS K
//
// A warp owns 16 keys, and has their V, dK and dV in registers. It works on transposed scores, so that P and dS are operands
// where they are made. dQ sums over all keys, so the warps leave dS in shared memory. In the next turn they multiply it by
// K, and add that to the workspace.

constexpr int KEYS = 16 * WAVES, QUERIES = QUERY_TILE, SIXTEENS = QUERIES / 16;
static_assert(WAVES == 8 && QUERIES % 32 == 0);

// Heads lie in *boxes* of 64 columns, with a row for each token. A GEMM reads them by token, or by column.
constexpr int BOXES = SIZE / 64, VALUE_BOXES = VALUE_SIZE / 64;
template <int TOKENS> using Box = u8[TOKENS * STEP_BYTES];
using ByToken = Panel<bf16, 64, false>;
using ByColumn = Panel<bf16, 64, true>;

constexpr bool HOLDS_KEYS = SIZE == 64;       // Whether there are registers for K too.
constexpr int BUFFERS = SIZE == 192 ? 1 : 2;  // Of dS, as far as shared memory goes.
// The first four warps take as many boxes of dQ as they have registers for, and the others the rest.
constexpr int EARLY_BOXES = SIZE == 64 ? 1 : 2;

struct Turn {
  const bf16 *q, *grad_out;
  const float* starts;
  float* sums;
  int first_query, queries;  // The first counts from the block's first key, and so many exist from there on.
};

// A block's keys, and the order of its turns.
struct Work {
  int batch, kv_head, first_key, first_query, step;
  u32 group, turns;

  DEVICE explicit Work(const Arguments& p) : group(p.heads / p.kv_heads) {
    const KeyTile own(block_index(), p.batch * p.kv_heads, ceil_div(p.queries, KEYS), MULTIPROCESSORS);
    batch = own.head / p.kv_heads, kv_head = own.head % p.kv_heads, first_key = own.number * KEYS;
    const int highest = reach_of(p, batch, first_key + KEYS - 1).last / QUERIES * QUERIES;
    first_query = own.rises ? first_key : highest, step = own.rises ? QUERIES : -QUERIES;
    turns = ((highest - first_key) / QUERIES + 1) * group;
  }

  DEVICE Turn plan(const Arguments& p, u32 turn) const {
    const int head = kv_head * group + turn % group, query = first_query + (int)(turn / group) * step;
    return {p.q.at(batch, query, head), p.grad_out.at(batch, query, head), starting_values(p, batch, head) + query,
            query_sums(p, batch, head, query), query - first_key, p.queries - query};
  }
};
// One warp plans so many turns at a time, which spares the others that arithmetic and its registers.
constexpr int PLANNED = 16;

using GradScores = Chunk[QUERIES / 8][KEYS];  // dS^T, by eights of queries.
struct Stage {
  Box<QUERIES> q[BOXES], grad_out[VALUE_BOXES];
  float starts[2][QUERIES];  // Of S, and of dO V^T.
};
struct Shared {
  Box<KEYS> k[BOXES];
  Stage stages[2];
  GradScores grad_scores[BUFFERS];
  int lasts[KEYS];  // The last query that sees each key, counted from the first key.
  Work work;
  Turn plans[2 * PLANNED];

  DEVICE Turn& plan(u32 turn) { return plans[turn % (2 * PLANNED)]; }
};
constexpr int RESIDENT_BLOCKS = 1;

DEVICE u32 address(const void* shared) { return (u32)__cvta_generic_to_shared(shared); }

// The compiler works out what follows from this where it is used, and does not keep that in registers through all turns.
DEVICE u32 fresh_thread_index() {
  u32 thread = thread_index();
  asm volatile("" : "+r"(thread));
  return thread;
}

// With the widest heads, the assembler would read operands so early that registers spill.
DEVICE void limit_reading_ahead() {
  if (SIZE == 192) __syncwarp();
}

// 16x16 values, as an operand and as accumulators. Of the latter a lane has two neighbouring columns in each half, of the
// rows lane / 4 and 8 more.
using Words = u32[4];
using Square = float[2][4];

DEVICE void multiply(Square& acc, const Words& a, const Words& b) {
  UNROLLED for (int half = 0; half < 2; ++half) mma_16x8<BF16, BF16>(acc[half], acc[half] + 2, a, b + 2 * half);
}

// One head of so many `tokens`, and zeros after those.
template <int N, int BYTES> DEVICE void copy_boxes(u8 (&to)[N][BYTES], const bf16* from, i64 token_stride, int tokens) {
  const int thread = fresh_thread_index(), row = (u32)thread / 8, chunk = (u32)thread % 8;
  const u32 own = address(to) + ByToken::offset(row, chunk);
  from += row * token_stride + 8 * chunk;
  UNROLLED for (int i = 0; i < BYTES / 16 / THREADS; ++i, from += ByToken::APART * token_stride) {
    const bool exists = row + i * ByToken::APART < tokens;
    UNROLLED for (int box = 0; box < N; ++box) copy_chunk(own + box * BYTES + i * THREADS * 16, from + 64 * box, exists);
  }
}

DEVICE void add_float(float* to, float value) { asm volatile("red.global.add.f32 [%0], %1;" ::"l"(to), "f"(value)); }

struct Warp {
  const Arguments& p;
  Shared& s;
  const int number;
  Words k[SIZE / 16], v[VALUE_SIZE / 16];
  Square grad_k[SIZE / 16] = {}, grad_v[VALUE_SIZE / 16] = {};

  // It has the least else to do, and so plans turns and copies their `starts`.
  DEVICE bool leads() const { return number == WAVES - 1; }
  // Which of the block's keys the lane has as its upper or `lower` row.
  DEVICE int row(int lower) const { return 16 * number + 8 * lower + lane() / 4; }

  DEVICE void load_values(const Work& work) {
    UNROLLED for (int lower = 0; lower < 2; ++lower) {
      const int key = work.first_key + row(lower);
      const u32* const pairs = (const u32*)p.v.at(work.batch, key, work.kv_head) + lane() % 4;
      UNROLLED for (int i = 0; i < VALUE_SIZE / 8; ++i) v[i / 2][i % 2 * 2 + lower] = key < p.queries ? pairs[4 * i] : 0;
    }
  }

  DEVICE void plan_from(u32 first, const Work& work) const {
    const u32 turn = first + (u32)lane() % PLANNED;
    if (leads()) s.plan(turn) = work.plan(p, turn);
  }

  DEVICE void copy_queries(Stage& to, const Turn turn) const {
    copy_boxes(to.q, turn.q, p.q.token_stride, turn.queries);
    copy_boxes(to.grad_out, turn.grad_out, p.grad_out.token_stride, turn.queries);
    const u32 index = 4 * fresh_thread_index() % (2 * QUERIES);  // Spare lanes repeat the others, and need no branch.
    if (leads()) copy_chunk(address(to.starts) + 4 * index, turn.starts + (index / QUERIES * padded_queries(p) + index % QUERIES), true);
  }

  DEVICE void read_keys(int i) { ByToken::read<true>(k[i], address(s.k[i / 4]), 16 * number, 0, i % 4); }

  DEVICE static void start(Square& acc, const float* starts) {
    UNROLLED for (int half = 0; half < 2; ++half) {
      const float2 two = ((const float2*)starts)[4 * half + lane() % 4];
      acc[half][0] = acc[half][2] = two.x, acc[half][1] = acc[half][3] = two.y;
    }
  }

  // The scores of queries that come before a key, or after its document or window, start from minus infinity.
  DEVICE void mask(Square (&scores)[SIXTEENS], int first_query) const {
    const int own_query = first_query + lane() % 4 * 2;
    UNROLLED for (int lower = 0; lower < 2; ++lower) {
      const int first = row(lower) - own_query, last = BOUNDED ? s.lasts[row(lower)] - own_query : QUERIES;
      UNROLLED for (int i = 0; i < QUERIES / 4; ++i) {
        const int column = i / 2 * 8 + i % 2;
        if (column < first || column > last) scores[i / 4][i / 2 % 2][2 * lower + i % 2] = from_bits(0xFF800000);
      }
    }
  }

  // `acc` += `own` times the `i`-th 16 columns of the `j`-th 16 queries, transposed.
  DEVICE static void score(Square& acc, const Words& own, const Box<QUERIES>* queries, int i, int j) {
    Words b;
    ByToken::read<false>(b, address(queries[i / 4]), 0, j, i % 4);
    multiply(acc, own, b);
  }

  // `gradient` += `weights` times the `j`-th 16 queries.
  template <int N> DEVICE static void add(Square (&gradient)[N], const Words& weights, const Box<QUERIES>* queries, int j) {
    limit_reading_ahead();
    UNROLLED for (int i = 0; i < N; ++i) {
      Words b;
      ByColumn::read<false>(b, address(queries[i / 4]), 0, i % 4, j);
      multiply(gradient[i], weights, b);
    }
  }

  // Adds to dK and dV, and finds dS^T. It does nothing if no query sees any of the warp's keys.
  DEVICE void meet(Words (&grad_scores)[SIXTEENS], const Stage& stage, int first_query) {
    const int first_key = 16 * number, last_query = first_query + QUERIES - 1;
    if (last_query < first_key || (BOUNDED && first_query > of_first_lane(s.lasts[first_key + 15]))) return;
    Square scores[SIXTEENS];
    UNROLLED for (int j = 0; j < SIXTEENS; ++j) start(scores[j], stage.starts[0] + 16 * j);
    if (first_query < first_key + 15 || (BOUNDED && last_query > of_first_lane(s.lasts[first_key]))) mask(scores, first_query);
    UNROLLED for (int i = 0; i < SIZE / 16; ++i) {
      if (!HOLDS_KEYS) read_keys(i);
      UNROLLED for (int j = 0; j < SIXTEENS; ++j) score(scores[j], k[i], stage.q, i, j);
    }

    const float factor = p.scale * LOG2_E;
    UNROLLED for (int j = 0; j < SIXTEENS; ++j) {
      limit_reading_ahead();
      Square grad_weights;
      start(grad_weights, stage.starts[1] + 16 * j);
      UNROLLED for (int i = 0; i < VALUE_SIZE / 16; ++i) score(grad_weights, v[i], stage.grad_out, i, j);
      Words weights;
      UNROLLED for (int x = 0; x < 4; ++x) {
        const float *const two = &scores[j][x / 2][x % 2 * 2], *const grads = &grad_weights[x / 2][x % 2 * 2];
        const float left = fast_exp2(two[0] * factor), right = fast_exp2(two[1] * factor);
        weights[x] = pack_bf16(left, right), grad_scores[j][x] = pack_bf16(left * grads[0], right * grads[1]);
      }
      add(grad_k, grad_scores[j], stage.q, j);
      add(grad_v, weights, stage.grad_out, j);
    }
  }

  DEVICE void hand_over(const Words (&grad_scores)[SIXTEENS], GradScores& to) const {
    UNROLLED for (int x = 0; x < QUERIES / 4; ++x) to[x / 2][row(x % 2)].words[lane() % 4] = grad_scores[x / 4][x % 4];
  }

  // dQ^T += K^T dS^T, for the EARLY boxes or the others. Four warps take 16 columns of each.
  template <bool EARLY> DEVICE void add_to_queries(u32 turn) const {
    constexpr int FIRST = EARLY ? 0 : EARLY_BOXES, END = EARLY ? EARLY_BOXES : BOXES;
    if (FIRST == END || EARLY != (number < 4)) return;
    const u32 column = (u32)number % 4 * 16, own = address(&s.grad_scores[turn % BUFFERS][lane() / 16][lane() % 16]);
    Square acc[BOXES][SIXTEENS] = {};
    UNROLLED for (int slice = 0; slice < KEYS / 16; ++slice) {
      limit_reading_ahead();
      Words a, b[SIXTEENS];
      UNROLLED for (int j = 0; j < SIXTEENS; ++j) load_matrices<true>(b[j], own + (2 * j * KEYS + 16 * slice) * sizeof(Chunk));
      UNROLLED for (int box = FIRST; box < END; ++box) {
        ByColumn::read<true>(a, address(s.k[box]), column, 0, slice);
        UNROLLED for (int j = 0; j < SIXTEENS; ++j) multiply(acc[box][j], a, b[j]);
      }
    }
    float* const sums = s.plan(turn).sums + (u32)(in_tile_of_sums(lane() % 4 * 2, column) + lane() / 4);
    UNROLLED for (int box = FIRST; box < END; ++box) {
      UNROLLED for (int x = 0; x < SIXTEENS * 8; ++x) {
        add_float(sums + in_tile_of_sums(x / 4 * 8 + x % 2, 64 * box + x / 2 % 2 * 8), acc[box][x / 8][x / 4 % 2][x % 4]);
      }
    }
  }

  template <int N> DEVICE void store(const Square (&gradient)[N], float factor, const Heads& to) const {
    const u32 own = fresh_thread_index() % LANES;
    UNROLLED for (int lower = 0; lower < 2; ++lower) {
      const int key = s.work.first_key + 16 * number + 8 * lower + own / 4;
      Chunk* const chunks = (Chunk*)to.at(s.work.batch, key, s.work.kv_head) + own % 4;
      UNROLLED for (int i = 0; i < N; i += 2) {
        Chunk values;
        UNROLLED for (int x = 0; x < 4; ++x) {
          const float* const two = &gradient[i + x / 2][x % 2][2 * lower];
          values.words[x] = pack_bf16(two[0] * factor, two[1] * factor);
        }
        transpose_in_quad(values);
        if (key < p.queries) chunks[2 * i] = values;
      }
    }
  }
};

DEVICE void run(const Arguments& p, Shared& s) {
  const Work work(p);
  Warp warp = {p, s, of_first_lane(thread_index() / LANES)};
  copy_boxes(s.k, p.k.at(work.batch, work.first_key, work.kv_head), p.k.token_stride, p.queries - work.first_key);
  warp.copy_queries(s.stages[0], work.plan(p, 0));
  commit_copies();
  warp.load_values(work);
  const int own = thread_index();
  if (BOUNDED && own < KEYS) s.lasts[own] = reach_of(p, work.batch, work.first_key + own).last - work.first_key;
  if (own == 0) s.work = work;
  warp.plan_from(0, work);
  await_copies<0>(), barrier();
  UNROLLED for (int i = 0; i < SIZE / 16 * HOLDS_KEYS; ++i) warp.read_keys(i);

  // Of two warps that share a scheduler, one starts with the last turn's dQ. So one's exponentials and atomics lie beside
  // the other's GEMMs.
  u32 turn = 0;
  ROLLED for (; turn < of_first_lane(s.work.turns); ++turn) {
    if (turn > 0) warp.add_to_queries<true>(turn - 1);
    if (turn + 1 < of_first_lane(s.work.turns)) warp.copy_queries(s.stages[(turn + 1) % 2], s.plan(turn + 1));
    commit_copies();
    if ((turn + 2) % PLANNED == 0) warp.plan_from(turn + 2, s.work);  // The next turn reads the first of those.
    Words grad_scores[SIXTEENS] = {};
    warp.meet(grad_scores, s.stages[turn % 2], of_first_lane(s.plan(turn).first_query));
    if (turn > 0) warp.add_to_queries<false>(turn - 1);
    if (BUFFERS == 1) barrier();  // All have read the last turn's dS.
    warp.hand_over(grad_scores, s.grad_scores[turn % BUFFERS]);
    await_copies<0>(), barrier();  // This turn's dS and the next one's stage are there, and this one's stage is free.
  }
  warp.store(warp.grad_v, 1, p.grad_v);
  warp.store(warp.grad_k, p.scale, p.grad_k);
  warp.add_to_queries<true>(turn - 1), warp.add_to_queries<false>(turn - 1);
}
