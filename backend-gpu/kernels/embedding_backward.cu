// grad_table[tokens[t]] += grad_out[t], without atomic sums, so that the result is repeatable and rounded once.
//
// A LINKING launch chains the positions of each token. In the next, a block takes a stretch of columns at one position.
// If that is the first of its chain, the block adds up the chain. Otherwise it leaves.

struct Link { int next, is_first; };  // After the last position comes `positions`.

struct Arguments {
  const int* tokens;
  Link* links;
  Matrix<Element<GRAD>> grad_out;
  Matrix<Element<TABLE>> grad_table;
  int positions, vocabulary, width;
};
struct Shared {};
constexpr int RESIDENT_BLOCKS = 1;

// A wave takes a position.
DEVICE void link(const Arguments& p) {
  const int own = block_index() * WAVES + thread_index() / LANES, lane = thread_index() % LANES;
  if (own >= p.positions) return;
  const int token = p.tokens[own];
  u32 next = p.positions, is_first = true;
  _Pragma("unroll 8") for (int i = lane; i < own; i += LANES) is_first &= p.tokens[i] != token;
  _Pragma("unroll 8") for (int i = p.positions - 1 - lane; i > own; i -= LANES) next = p.tokens[i] == token ? i : next;
  UNROLLED for (int mask = LANES / 2; mask > 0; mask /= 2) next = lesser(next, shuffle_xor(next, mask)), is_first &= shuffle_xor(is_first, mask);
  if (lane == 0) p.links[own] = {(int)next, (int)is_first};
}

DEVICE void add(const Arguments& p) {
  const int own = block_index() % p.positions, token = p.tokens[own];
  const int column = (block_index() / p.positions * THREADS + thread_index()) * 8, count = p.width - column;
  if ((u32)token >= (u32)p.vocabulary || count <= 0 || !p.links[own].is_first) return;

  const auto before = load8(p.grad_table[token] + column, count);
  float sums[8] = {};
  for (int position = own; position < p.positions; position = p.links[position].next) {
    const auto term = load8(p.grad_out[position] + column, count);
    UNROLLED for (int i = 0; i < 8; ++i) sums[i] += term[i];
  }
  store8(p.grad_table[token] + column, Eight<Element<TABLE>>::from([&](int i) { return before[i] + sums[i]; }), count);
}

DEVICE void run(const Arguments& p, Shared&) {
  if (LINKING) link(p);
  else add(p);
}
