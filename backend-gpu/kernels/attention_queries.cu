// Before attention's backward pass, fills its workspace. After it, writes the queries' gradient. TEAM lanes take a query.

enum { BEFORE, AFTER };
constexpr int TEAM = 16;
struct Shared {};
constexpr int RESIDENT_BLOCKS = 4;

DEVICE void run(const Arguments& p, Shared&) {
  const int tiles = padded_queries(p) / QUERY_TILE, first = thread_index() % TEAM * 8;
  const i64 rows = (i64)p.batch * padded_queries(p) * p.heads, index = (i64)block_index() * (THREADS / TEAM) + thread_index() / TEAM;
  // A team past the end repeats the last, since its wave shuffles together.
  const i64 row = lesser(index, rows - 1), tile = row / QUERY_TILE;
  const int head = tile % p.heads, top = tile / p.heads % tiles * QUERY_TILE, batch = tile / p.heads / tiles;
  const int query = top + row % QUERY_TILE;
  const bool exists = QUERY_TILE == 1 || query < p.queries;

  for (int column = first; column < p.size; column += TEAM * 8) {
    if constexpr (PASS == BEFORE) {
      store8(query_sums(p, batch, head, query) + column, Eight<float>{}, 8);
    } else if (exists) {
      const Eight<float> sum = load8(query_sums(p, batch, head, top) + in_tile_of_sums(query - top, column), 8);
      store8(p.grad_q.at(batch, query, head) + column, Eight<bf16>::from([&](int i) { return sum[i] * p.scale; }), 8);
    }
  }
  if constexpr (PASS == BEFORE) {
    float delta = 0;
    for (int column = first; exists && column < p.value_size; column += TEAM * 8) {
      const Eight<bf16> out = load8(p.out.at(batch, query, head) + column, 8), grad_out = load8(p.grad_out.at(batch, query, head) + column, 8);
      UNROLLED for (int i = 0; i < 8; ++i) delta = fused(out[i], grad_out[i], delta);
    }
    UNROLLED for (int mask = TEAM / 2; mask > 0; mask /= 2) delta += from_bits(shuffle_xor(to_bits(delta), mask));
    if (first > 0) return;
    float* const starts = starting_values(p, batch, head) + query;
    starts[0] = exists ? -p.log_sum_exp[((i64)batch * p.heads + head) * p.queries + query] / p.scale : 0;
    starts[padded_queries(p)] = -delta;
  }
}
