// Causal attention. A block takes 256 queries of one head, each wave 32 of them, and a *step* is KEYS keys.
//
// The scores are computed transposed, so that a lane has one query, and its weights are an operand as they lie. A wave
// does the softmax of a step, and then the GEMMs: that step's values, and the next one's scores. So a *stage* of LDS holds
// the keys of one step and the values of the one before. The two waves of a SIMD are half a step apart.

constexpr int QUERIES = 32 * WAVES, KEYS = GFX950 || SIZE + VALUE_SIZE <= 256 ? 64 : 32;

struct Stage {
  ByToken<KEYS, SIZE> keys;
#ifdef __gfx950__
  ByToken<KEYS, VALUE_SIZE> values;
#else
  ByColumn<VALUE_SIZE> values;
#endif
};
struct Shared { Stage stages[2]; };

using Scores = Square[KEYS / 32];
using Weights = Slice[KEYS / 16];
using Accumulators = Square[VALUE_SIZE / 32];

DEVICE void score(Scores& scores, Stage& stage, const Slice (&queries)[SIZE / 16]) {
  constexpr int SQUARES = KEYS / 32;
  UNROLLED for (Square& square : scores) square = 0;
  stream_slices<SQUARES * SIZE / 16>([&](int x) { return stage.keys.slice(x % SQUARES * 32, x / SQUARES); },
                                     [&](int x, Slice keys) { multiply(scores[x % SQUARES], keys, queries[x / SQUARES]); });
}

DEVICE void add_values(Accumulators& acc, Stage& stage, const Weights& weights) {
  constexpr int SQUARES = VALUE_SIZE / 32;
  stream_slices<SQUARES * KEYS / 16>([&](int x) { return stage.values.transposed_slice(x % SQUARES * 32, x / SQUARES); },
                                     [&](int x, Slice values) { multiply(acc[x % SQUARES], values, weights[x / SQUARES]); });
}

// Hides the keys outside `first..last`, which are counted from the step's first.
DEVICE void mask(Scores& scores, int first, int last) {
  first -= 4 * own_half(), last -= 4 * own_half();
  UNROLLED for (int x = 0; x < KEYS / 2; ++x) {
    const int key = x / 16 * 32 + row_of_result(x % 16);
    if (key > last || (DOCUMENTS && key < first)) scores[x / 16][x % 16] = MINUS_INFINITY;
  }
}

// One query's, to base 2.
struct Softmax {
  float peak = LOWEST, total = 0;  // The total is that of this lane's keys.

  // Scores become weights under the highest peak so far, and what was summed under a lower one fades.
  DEVICE void step(Weights& weights, Scores& scores, Accumulators& acc, float scale) {
    float highest = MINUS_INFINITY;
    UNROLLED for (int x = 0; x < KEYS / 2; ++x) highest = maximum(highest, scores[x / 16][x % 16]);
    highest = maximum(peak, scale * maximum(highest, from_bits(shuffle_xor(to_bits(highest), 32))));
    const float fading = fast_exp2(peak - highest);
    peak = highest, total *= fading;
    UNROLLED for (int x = 0; x < KEYS / 2; ++x) {
      const float weight = fast_exp2(fused(scores[x / 16][x % 16], scale, -peak));
      scores[x / 16][x % 16] = weight, total += weight;
    }
    UNROLLED for (int i = 0; i < KEYS / 16; ++i) weights[i] = slice_of(scores[i / 2], i % 2), pin(weights[i]);
    UNROLLED for (Square& square : acc) square *= fading, pin(square);
    pin(total);
  }
};

DEVICE void run(const Arguments& p, Shared& s) {
  // The blocks with the most keys start first.
  const int batch = block_index() / p.heads % p.batch, head = block_index() % p.heads, kv_head = head / (p.heads / p.kv_heads);
  const int top = (ceil_div(p.queries, QUERIES) - 1 - block_index() / p.heads / p.batch) * QUERIES;
  const int wave_top = top + wave() * 32, query = wave_top + own_line(), first_key = document_of(p, batch, query).first;
  const int begin = same_in_wave(document_of(p, batch, top).first) / KEYS * KEYS, end = lesser(top + QUERIES, p.queries);
  // All of the wave's queries see the keys from this one up to its first query.
  const int common = same_in_wave(document_of(p, batch, wave_top + 31).first);

  Slice queries[SIZE / 16];
  Tokens(p.q, batch, head, wave_top, p.queries, 32, p.size).load(queries);

  Stager<KEYS, SIZE> keys;
  Stager<KEYS, VALUE_SIZE> values;
  auto keys_of = [&](int stage) { return Tokens(p.k, batch, kv_head, begin + stage * KEYS, end, KEYS, p.size); };
  auto values_of = [&](int stage) { return Tokens(p.v, batch, kv_head, begin + (stage - 1) * KEYS, end, KEYS, p.value_size); };
  auto fill = [&](int stage) {
    keys.put(s.stages[stage & 1].keys), keys.fetch(keys_of(stage + 1));
    values.put(s.stages[stage & 1].values), values.fetch(values_of(stage + 1));
  };

  // The waves that lag fill their share of a stage a step earlier, since the others need it before they do.
  const int lag = wave() >= WAVES / 2;
  keys.fetch(keys_of(0));
  keys.put(s.stages[0].keys), keys.fetch(keys_of(1)), values.fetch(values_of(1));
  if (lag) fill(1);
  end_half_phase();
  if (lag) end_half_phase();

  Scores scores;
  Accumulators acc = {};
  Softmax softmax;
  score(scores, s.stages[0], queries);
  end_half_phase();
  _Pragma("nounroll") for (int step = 0, key = begin; key < end; ++step, key += KEYS) {
    if (key + KEYS - 1 > wave_top || key < common) mask(scores, first_key - key, query - key);
    Weights weights;
    softmax.step(weights, scores, acc, p.scale * LOG2_E);
    fill(step + 1 + lag);
    end_half_phase();
    __builtin_amdgcn_s_setprio(1);
    add_values(acc, s.stages[~step & 1], weights);
    score(scores, s.stages[~step & 1], queries);
    __builtin_amdgcn_s_setprio(0);
    end_half_phase();
  }
  if (!lag) end_half_phase();

  const float total = softmax.total + from_bits(shuffle_xor(to_bits(softmax.total), 32));
  const Descriptor sums = buffer_at(p.log_sum_exp + ((i64)batch * p.heads + head) * p.queries, p.queries * sizeof(float));
  store_to(sums, only_if(own_half() == 0, query * sizeof(float)), to_bits(softmax.peak / LOG2_E + logarithm(total)));
  Tokens(p.out, batch, head, wave_top, p.queries, 32, p.value_size).store(acc, 1 / total);
}
