// Attention of a few queries over a cache of keys and values, as in decoding. It is bound by the latency of memory, so
// each thread has many loads in flight.
//
// A block takes one head of one query, and one of `splits` shares of its keys. A *team* of lanes holds a head, eight
// values in each, and keeps a softmax of its own over the keys that fall to it. The block then merges those. Where there
// are several splits, a second launch merges the blocks' results in the same way.

struct Partial { float peak, total, sums[8 * TEAM]; };  // Of exp(score - peak): alone, and times the values.

struct Arguments {
  Heads q, k, v, out;
  float* log_sum_exp;
  const int* positions;
  Partial* partials;  // One for each block, if there are several splits.
  int queries, keys, heads, kv_heads, size, value_size, splits;
  float scale;
};

constexpr int TEAMS = THREADS / TEAM, RESIDENT_BLOCKS = 1;
struct Shared { Partial teams[TEAMS]; };

// A row of the result. Its number is also the place of its `log_sum_exp`.
struct Place {
  int row, query, head, batch;
  DEVICE Place(const Arguments& p, int row)
      : row(row), query(row % p.queries), head(row / p.queries % p.heads), batch(row / p.queries / p.heads) {}
};

// This thread's column of some partial results.
struct Merged {
  float peak = LOWEST, total = 0, sum = 0;

  DEVICE Merged(const Partial* partials, int count) {
    for (int i = 0; i < count; ++i) peak = maximum(peak, partials[i].peak);
    for (int i = 0; i < count; ++i) {
      const float fading = fast_exp(partials[i].peak - peak);
      total = fused(fading, partials[i].total, total), sum = fused(fading, partials[i].sums[thread_index()], sum);
    }
  }
  DEVICE void keep(Partial& to) const {
    to.sums[thread_index()] = sum;
    if (thread_index() == 0) to.peak = peak, to.total = total;
  }
  DEVICE void finish(const Arguments& p, Place at) const {
    p.out.at(at.batch, at.query, at.head)[thread_index()] = total > 0 ? sum / total : not_a_number();
    if (thread_index() == 0) p.log_sum_exp[at.row] = total > 0 ? peak + logarithm(total) : not_a_number();
  }
};

// This lane's values of a head. Those beyond its size are zero.
DEVICE Eight<bf16> own_values(const bf16* head, int size) {
  const int first = thread_index() % TEAM * 8;
  return first < size ? load8(head + first, size - first) : Eight<bf16>{};
}

DEVICE float team_dot(const Eight<bf16>& a, const Eight<bf16>& b) {
  float sum = 0;
  UNROLLED for (int i = 0; i < 8; ++i) sum = fused(a[i], b[i], sum);
  UNROLLED for (int mask = TEAM / 2; mask > 0; mask /= 2) sum += from_bits(shuffle_xor(to_bits(sum), mask));
  return sum;
}

// Leaves this team's result for its part of the keys from `begin` up to `end`.
DEVICE void attend(const Arguments& p, Place at, int begin, int end, Partial& result) {
  const int kv_head = at.head / (p.heads / p.kv_heads), lane = thread_index() % TEAM;
  const Eight<bf16> query = own_values(p.q.at(at.batch, at.query, at.head), p.size);
  float peak = LOWEST, total = 0, sums[8] = {};

  // All teams of a wave take equally many turns, since they shuffle together.
  const int place_in_wave = thread_index() % LANES / TEAM * KEYS_AT_ONCE;
  const int first_of_wave = same_in_wave(begin + thread_index() / LANES * (LANES / TEAM) * KEYS_AT_ONCE);
  for (int turn = first_of_wave; turn < end; turn += TEAMS * KEYS_AT_ONCE) {
    const int first = turn + place_in_wave;
    Eight<bf16> keys[KEYS_AT_ONCE], values[KEYS_AT_ONCE];
    UNROLLED for (int i = 0; i < KEYS_AT_ONCE; ++i) {
      const int key = lesser(first + i, end - 1);  // Later ones may hold anything.
      keys[i] = own_values(p.k.at(at.batch, key, kv_head), p.size);
      values[i] = own_values(p.v.at(at.batch, key, kv_head), p.value_size);
    }

    float scores[KEYS_AT_ONCE], higher = peak;
    UNROLLED for (int i = 0; i < KEYS_AT_ONCE; ++i) higher = maximum(higher, scores[i] = team_dot(query, keys[i]) * p.scale);
    const float fading = fast_exp(peak - higher);
    peak = higher, total *= fading;
    UNROLLED for (int j = 0; j < 8; ++j) sums[j] *= fading;
    UNROLLED for (int i = 0; i < KEYS_AT_ONCE; ++i) {
      const float weight = first + i < end ? fast_exp(scores[i] - peak) : 0;
      total += weight;
      UNROLLED for (int j = 0; j < 8; ++j) sums[j] = fused(weight, values[i][j], sums[j]);
    }
  }
  UNROLLED for (int j = 0; j < 8; ++j) result.sums[8 * lane + j] = sums[j];
  if (lane == 0) result.peak = peak, result.total = total;
}

DEVICE void run(const Arguments& p, Shared& s) {
  const Place at(p, MERGING ? block_index() : block_index() / p.splits);
  if constexpr (MERGING) {
    if (thread_index() < p.value_size) Merged(p.partials + (i64)at.row * p.splits, p.splits).finish(p, at);
    return;
  }
  const int last = p.positions[at.batch * p.queries + at.query], seen = (u32)last < (u32)p.keys ? last + 1 : 0;
  const int oldest = WINDOW > 0 ? greater(seen - WINDOW, 0) : 0, share = ceil_div(seen - oldest, p.splits);
  const int begin = oldest + block_index() % p.splits * share;
  attend(p, at, begin, lesser(begin + share, seen), s.teams[thread_index() / TEAM]);
  barrier();
  if (thread_index() >= p.value_size) return;
  const Merged merged(s.teams, TEAMS);
  if (p.splits > 1) merged.keep(p.partials[block_index()]);
  else merged.finish(p, at);
}
