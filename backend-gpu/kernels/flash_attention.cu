// Causal attention on matrix instructions, without a score matrix, and without atomic sums.
//
// In each of four passes a block *owns* 128 tokens of one result, and *meets* the tokens that they depend on, 64 at a
// time. It scores them, turns the scores into weights, and adds up the weighted rows of one matrix.
//
//   pass             owns          meets         weight                         sums
//   FORWARD          q             k             the probability                v
//   QUERY_GRADIENT   q, grad_out   k, v          the gradient of the score      k
//   KEY_GRADIENT     k, v          q, grad_out   the same                       q
//   VALUE_GRADIENT   k             q             the probability                grad_out

enum { FORWARD, QUERY_GRADIENT, KEY_GRADIENT, VALUE_GRADIENT };
constexpr bool OWNS_QUERIES = PASS <= QUERY_GRADIENT, THROUGH_SCORES = PASS == QUERY_GRADIENT || PASS == KEY_GRADIENT;
constexpr int OWNED = 128, MET = 64, DOWN = OWNED / 16 / WAVES;  // The last counts a wave's tiles of 16 tokens.
constexpr int SUMMED = THROUGH_SCORES ? SIZE : VALUE_SIZE;
static_assert(THREADS == 256 && VECTORS && SIZE % 64 == 0 && VALUE_SIZE % 64 == 0);

// What is met: 64 lines for each 64 values of the matrices that are scored, then a line for each column that is summed.
constexpr int SECOND_LINE = SIZE, SUMMED_LINE = SIZE + THROUGH_SCORES * VALUE_SIZE;
constexpr int BUFFERS = 2 * (SUMMED_LINE + SUMMED) * sizeof(Line) <= SHARED_BYTES ? 2 : 1;
struct Shared { Line lines[BUFFERS][SUMMED_LINE + SUMMED]; };
constexpr int RESIDENT_BLOCKS = 1;

// Brings 64 tokens of a matrix, 128 values of each in a round. A thread takes the same chunks of every 16th token.
template <int WIDTH> struct Stager {
  static constexpr int ROUNDS = (WIDTH + 127) / 128;
  const Transposer own = thread_index();
  Chunk held[ROUNDS][4];
  DEVICE bool exists(int round) const { return WIDTH >= 128 * (round + 1) || own.chunk < 8; }

  DEVICE void fetch(const Heads& from, int batch, int first, int head, int tokens, int size) {
    const bf16* row = from.at(batch, first + own.place, head) + own.chunk * 8;
    UNROLLED for (int i = 0; i < 4; ++i, row += 16 * from.token_stride) {
      const int count = first + own.place + 16 * i < tokens ? size - own.chunk * 8 : 0;
      UNROLLED for (int round = 0; round < ROUNDS; ++round) held[round][i] = load_chunk(row + 128 * round, count - 128 * round);
    }
  }

  DEVICE void put(Line* lines) const {
    UNROLLED for (int i = 0; i < 4 * ROUNDS; ++i) {
      const int first = i / 4 * 2 * MET + i % 4 * 16, line = own.chunk / 8 * MET + own.place;
      if (exists(i / 4)) in_line<Chunk, false>(lines, first, line, own.chunk % 8) = held[i / 4][i % 4];
    }
  }

  // The tokens land in the order in which a lane holds their weights.
  DEVICE void put_transposed(Line* lines) const {
    UNROLLED for (int round = 0; round < ROUNDS; ++round) {
      if (exists(round)) own.store(lines + 128 * round, own.place / 2 % 2 * 4 + own.place / 4, held[round]);
    }
  }
};

struct Block {
  const Arguments& p;
  int batch, head, top;

  Fragment first[DOWN][SIZE / 32], second[DOWN][VALUE_SIZE / 32];
  Sums sums[DOWN][SUMMED / 16] = {};
  // Of each owned query: the logarithm of its divisor, and its delta. Going forward, they are the peak so far and this
  // lane's share of the divisor. Scores and logarithms are to base 2.
  float shifts[DOWN][LINES], deltas[DOWN][LINES];

  DEVICE int wave_top() const { return top + wave() * DOWN * 16; }
  DEVICE int token(int i, int line) const { return wave_top() + i * 16 + a_line(lane(), line); }
  DEVICE i64 statistic(int of_head, int query) const { return ((i64)batch * p.heads + of_head) * p.queries + query; }
  // A query's shift, and one stretch further on its delta, both padded to whole blocks.
  DEVICE float* kept(int of_head, int query, bool delta) const {
    return p.deltas + (((i64)batch * p.heads + of_head) * 2 + delta) * ceil_div(p.queries, OWNED) * OWNED + query;
  }

  DEVICE Chunk own_chunk(const Heads& from, int size, int i, int fragment, int line) const {
    const int column = fragment * 32 + quarter() * 8;
    return load_chunk(from.at(batch, token(i, line), head) + column, token(i, line) < p.queries ? size - column : 0);
  }

  DEVICE void start() {
    UNROLLED for (int x = 0; x < DOWN * LINES; ++x) {
      const int i = x / LINES, line = x % LINES, own = token(i, line);
      UNROLLED for (int f = 0; f < SIZE / 32; ++f) first[i][f][line] = own_chunk(OWNS_QUERIES ? p.q : p.k, p.size, i, f, line);
      float delta = 0;
      UNROLLED for (int f = 0; f < VALUE_SIZE / 32 * THROUGH_SCORES; ++f) {
        const Chunk chunk = second[i][f][line] = own_chunk(OWNS_QUERIES ? p.grad_out : p.v, p.value_size, i, f, line);
        const Chunk out = OWNS_QUERIES ? own_chunk(p.out, p.value_size, i, f, line) : Chunk{};
        UNROLLED for (int j = 0; j < 8; ++j) delta = fused(bf16_in(chunk.words, j), bf16_in(out.words, j), delta);
      }
      shifts[i][line] = LOWEST, deltas[i][line] = 0;
      if (PASS != QUERY_GRADIENT) continue;
      shifts[i][line] = own < p.queries ? p.log_sum_exp[statistic(head, own)] * LOG2_E : -LOWEST;  // Padding gets no weight.
      deltas[i][line] = across_quarters(delta, Sum());
      if (quarter() < 2) *kept(head, own, quarter()) = quarter() ? deltas[i][line] : shifts[i][line];
    }
  }

  // The products of the owned rows with 16 of those that are met.
  template <int FRAGMENTS> DEVICE static void score(Sums (&scores)[DOWN], const Fragment (&own)[DOWN][FRAGMENTS], Line* lines, int first) {
    UNROLLED for (int f = 0; f < FRAGMENTS; ++f) {
      Fragment met;
      load_fragment<false, false>(met, lines, first + f / 2 * MET, f % 2);
      UNROLLED for (int i = 0; i < DOWN; ++i) multiply_bf16(scores[i], own[i][f], met);
    }
  }

  // Scores become probabilities under the highest peak so far, and what was summed under a lower one fades.
  DEVICE void softmax(Sums (&weights)[4][DOWN]) {
    UNROLLED for (int x = 0; x < DOWN * LINES; ++x) {
      const int i = x / LINES, line = x % LINES;
      float peak = shifts[i][line], total = 0;
      UNROLLED for (int c = 0; c < 16; ++c) peak = maximum(peak, weights[c / 4][i][line][c % 4]);
      peak = across_quarters(peak, Max());
      const float fading = fast_exp2(shifts[i][line] - peak);
      UNROLLED for (int c = 0; c < 16; ++c) total += weights[c / 4][i][line][c % 4] = fast_exp2(weights[c / 4][i][line][c % 4] - peak);
      UNROLLED for (int c = 0; c < SUMMED / 4; ++c) sums[i][c / 4][line][c % 4] *= fading;
      shifts[i][line] = peak, deltas[i][line] = fused(deltas[i][line], fading, total);
    }
  }

  template <bool DIAGONAL> DEVICE void meet(Line* lines, int met_head, int met_top) {
    const float scale = p.scale * LOG2_E;
    Sums weights[4][DOWN] = {};
    UNROLLED for (int j = 0; j < 4; ++j) {
      const int met = met_top + j * 16 + quarter() * 4;
      Four<float> met_shifts = {}, met_deltas = {};
      if (!OWNS_QUERIES) met_shifts = load4(kept(met_head, met, false), 4);
      if (PASS == KEY_GRADIENT) met_deltas = load4(kept(met_head, met, true), 4);
      Sums grad_probabilities[DOWN] = {};
      score(weights[j], first, lines, j * 16);
      if (THROUGH_SCORES) score(grad_probabilities, second, lines, SECOND_LINE + j * 16);

      UNROLLED for (int x = 0; x < DOWN * LINES * 4; ++x) {
        const int i = x / 4 / LINES, line = x / 4 % LINES, c = x % 4;
        const bool hidden = DIAGONAL && (OWNS_QUERIES ? met + c > token(i, line) : met + c < token(i, line));
        const float shift = OWNS_QUERIES ? shifts[i][line] : met_shifts.values[c];
        const float delta = OWNS_QUERIES ? deltas[i][line] : met_deltas.values[c];
        float& weight = weights[j][i][line][c];
        weight = PASS == FORWARD ? weight * scale : fast_exp2(fused(weight, scale, -shift));
        if (THROUGH_SCORES) weight *= grad_probabilities[i][line][c] - delta;
        if (hidden) weight = PASS == FORWARD ? LOWEST : 0;
      }
    }
    if (PASS == FORWARD) softmax(weights);

    UNROLLED for (int half = 0; half < 2; ++half) {
      Fragment packed[DOWN];
      UNROLLED for (int x = 0; x < DOWN * LINES * 4; ++x) {
        const int i = x / 4 / LINES, line = x / 4 % LINES, j = x % 2 * 2, c = 2 * half + x / 2 % 2;
        packed[i][line].words[x % 4] = pack_bf16(weights[j][i][line][c], weights[j + 1][i][line][c]);
      }
      UNROLLED for (int column = 0; column < SUMMED / 16; ++column) {
        Fragment summed;
        load_fragment<false, true>(summed, lines + SUMMED_LINE, column * 16, half);
        UNROLLED for (int i = 0; i < DOWN; ++i) multiply_bf16(sums[i][column], packed[i], summed);
      }
    }
  }

  DEVICE void finish() const {
    const Heads& to = PASS == FORWARD ? p.out : PASS == QUERY_GRADIENT ? p.grad_q : PASS == KEY_GRADIENT ? p.grad_k : p.grad_v;
    UNROLLED for (int x = 0; x < DOWN * LINES; ++x) {
      const int i = x / LINES, line = x % LINES, own = token(i, line);
      const float total = PASS == FORWARD ? across_quarters(deltas[i][line], Sum()) : 1;
      const float factor = THROUGH_SCORES ? p.scale : 1 / total;
      if (own >= p.queries) continue;
      if (PASS == FORWARD && quarter() == 0) p.log_sum_exp[statistic(head, own)] = shifts[i][line] / LOG2_E + logarithm(total);
      bf16* const row = to.at(batch, own, head) + quarter() * 4;
      UNROLLED for (int j = 0; j < SUMMED / 16; ++j) {
        const float* const sum = sums[i][j][line];
        if (j * 16 + quarter() * 4 >= (THROUGH_SCORES ? p.size : p.value_size)) continue;
        store4(row + j * 16, {sum[0] * factor, sum[1] * factor, sum[2] * factor, sum[3] * factor}, 4);
      }
    }
  }
};

DEVICE void run(const Arguments& p, Shared& s) {
  // The blocks that meet the most tokens start first.
  const int heads = OWNS_QUERIES ? p.heads : p.kv_heads, group = p.heads / p.kv_heads, turn = block_index() / heads / p.batch;
  const int batch = block_index() / heads % p.batch, head = block_index() % heads;
  const int top = (OWNS_QUERIES ? ceil_div(p.queries, OWNED) - 1 - turn : turn) * OWNED;
  Block block = {p, batch, head, top};
  block.start();

  // A key meets the queries of every head of its group.
  const int begin = OWNS_QUERIES ? 0 : top, end = OWNS_QUERIES ? lesser(top + OWNED, p.queries) : p.queries;
  const int first_head = OWNS_QUERIES ? head / group : head * group, met_heads = OWNS_QUERIES ? 1 : group;
  struct Place { int head, token; } fetched = {first_head, begin}, met = fetched;
  auto after = [&](Place at) { return at.token + MET < end ? Place{at.head, at.token + MET} : Place{at.head + 1, begin}; };

  Stager<SIZE> first;
  Stager<VALUE_SIZE> second;
  auto fetch = [&] {
    const int tokens = fetched.head < first_head + met_heads ? p.queries : 0;
    first.fetch(OWNS_QUERIES ? p.k : p.q, batch, fetched.token, fetched.head, tokens, p.size);
    second.fetch(OWNS_QUERIES ? p.v : p.grad_out, batch, fetched.token, fetched.head, tokens, p.value_size);
    fetched = after(fetched);
  };
  auto fill = [&](int buffer) {
    Line* const lines = s.lines[buffer];
    first.put(lines);
    if (THROUGH_SCORES) second.put(lines + SECOND_LINE), first.put_transposed(lines + SUMMED_LINE);
    else second.put_transposed(lines + SUMMED_LINE);
    fetch();
  };

  fetch();
  pipeline<BUFFERS>(met_heads * ceil_div(end - begin, MET), fill, [&](int buffer) {
    const int own_first = block.wave_top(), own_last = own_first + DOWN * 16 - 1, met_last = met.token + MET - 1;
    if (OWNS_QUERIES ? met_last <= own_first : met.token >= own_last) block.meet<false>(s.lines[buffer], met.head, met.token);
    else if (OWNS_QUERIES ? met.token <= own_last : met_last >= own_first) block.meet<true>(s.lines[buffer], met.head, met.token);
    met = after(met);
  });
  block.finish();
}
