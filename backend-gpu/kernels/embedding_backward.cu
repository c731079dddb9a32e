// grad_table[tokens[t]] += grad_out[t], without atomic sums, so that the result is repeatable and rounded once.
//
// A block takes a stretch of columns at one position. If that is the first position with its token, the block adds up
// all that have it. Otherwise it leaves.

constexpr int WINDOW = THREADS * 32;

struct Arguments {
  const int* tokens;
  Matrix<Element<GRAD>> grad_out;
  Matrix<Element<TABLE>> grad_table;
  int positions, vocabulary, width;
};
struct Shared { u32 matches[THREADS]; };  // A bit per position in the window.
constexpr int RESIDENT_BLOCKS = 1;

DEVICE void run(const Arguments& p, Shared& s) {
  const int own = block_index() % p.positions, token = p.tokens[own];
  const int column = (block_index() / p.positions * THREADS + thread_index()) * 8, count = p.width - column;
  if ((u32)token >= (u32)p.vocabulary) return;

  float sums[8] = {};
  for (int start = 0; start < p.positions; start += WINDOW) {
    const int length = lesser(p.positions - start, WINDOW);
    s.matches[thread_index()] = 0;
    barrier();
    for (int i = thread_index(); i < length; i += THREADS) {
      if (p.tokens[start + i] == token) atomic_add(&s.matches[i / 32], 1u << i % 32);
    }
    barrier();
    for (int word = 0; word * 32 < length; ++word) {
      int position = start + word * 32;
      for (u32 bits = s.matches[word]; bits; bits >>= 1, ++position) {
        if (bits % 2 == 0) continue;
        if (position < own) return;
        if (count <= 0) continue;
        const auto term = load8(p.grad_out[position] + column, count);
        UNROLLED for (int i = 0; i < 8; ++i) sums[i] += term[i];
      }
    }
    barrier();
  }

  if (count <= 0) return;
  const auto before = load8(p.grad_table[token] + column, count);
  store8(p.grad_table[token] + column, Eight<Element<TABLE>>::from([&](int i) { return before[i] + sums[i]; }), count);
}
