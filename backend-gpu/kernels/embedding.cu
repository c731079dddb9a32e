// out[t] = table[tokens[t]]. A block takes one token.

struct Arguments {
  const int* tokens;
  Matrix<Element<TABLE>> table;
  Matrix<Element<OUT>> out;
  int vocabulary, width;
};
struct Shared {};
constexpr int RESIDENT_BLOCKS = 1;

DEVICE void run(const Arguments& p, Shared&) {
  const u32 token = p.tokens[block_index()];
  const bool known = token < (u32)p.vocabulary;
  for (int column = thread_index() * 8; column < p.width; column += THREADS * 8) {
    const auto values = load8(p.table[known ? token : 0] + column, p.width - column);
    const auto result = Eight<Element<OUT>>::from([&](int i) { return known ? values[i] : not_a_number(); });
    store8(p.out[block_index()] + column, result, p.width - column);
  }
}
