// grad_table[tokens[t]] += grad_out[t], without atomic sums, so that the result is repeatable and rounded once.
//
// The first launches make a *list* of each token's positions, in order. In the last, a block takes a stretch of columns
// at one position. If that is the first of its list, the block adds up the list. Otherwise it leaves. Text has a few
// tokens with thousands of positions, so the loads of a list must not wait for each other.

enum { COUNT, RESERVE, LIST, SORT, ADD };

struct List { u32 start, length; };

struct Arguments {
  const int* tokens;
  List* lists;  // Of each token, and then one for the room that is taken. They are cleared before.
  int *arrivals, *unsorted, *sorted;
  Matrix<Element<GRAD>> grad_out;
  Matrix<Element<TABLE>> grad_table;
  int positions, vocabulary, width;
};
struct Shared {};
constexpr int RESIDENT_BLOCKS = 1;
constexpr int IN_FLIGHT = VECTORS ? 8 : 1;

// A wave takes a position, whose place is the number of earlier ones.
DEVICE void sort(const Arguments& p, int own, List list) {
  const int lane = thread_index() % LANES;
  u32 earlier = 0;
  _Pragma("unroll 8") for (u32 i = lane; i < list.length; i += LANES) earlier += p.unsorted[list.start + i] < own;
  UNROLLED for (int mask = LANES / 2; mask > 0; mask /= 2) earlier += shuffle_xor(earlier, mask);
  if (lane == 0) p.sorted[list.start + earlier] = own;
}

DEVICE void add(const Arguments& p, int own, List list) {
  const int column = (block_index() / p.positions * THREADS + thread_index()) * 8, count = p.width - column;
  const int* const positions = p.sorted + list.start;
  if (count <= 0 || positions[0] != own) return;

  Element<TABLE>* const row = p.grad_table[p.tokens[own]] + column;
  const auto before = load8(row, count);
  float sums[8] = {};
  auto load = [&](u32 place) { return load8(p.grad_out[positions[place]] + column, count); };
  auto add_term = [&](const Eight<Element<GRAD>>& term) { UNROLLED for (int i = 0; i < 8; ++i) sums[i] += term[i]; };
  u32 place = 0;
  for (; place + IN_FLIGHT <= list.length; place += IN_FLIGHT) {
    Eight<Element<GRAD>> terms[IN_FLIGHT];
    UNROLLED for (int i = 0; i < IN_FLIGHT; ++i) terms[i] = load(place + i);
    UNROLLED for (int i = 0; i < IN_FLIGHT; ++i) add_term(terms[i]);
  }
  for (; place < list.length; ++place) add_term(load(place));
  store8(row, Eight<Element<TABLE>>::from([&](int i) { return before[i] + sums[i]; }), count);
}

DEVICE void run(const Arguments& p, Shared&) {
  const int own = PHASE == ADD    ? block_index() % p.positions
                  : PHASE == SORT ? block_index() * WAVES + thread_index() / LANES
                                  : block_index() * THREADS + thread_index();
  if (own >= p.positions || (u32)p.tokens[own] >= (u32)p.vocabulary) return;
  List& list = p.lists[p.tokens[own]];
  if (PHASE == COUNT) p.arrivals[own] = atomic_add(&list.length, 1);
  if (PHASE == RESERVE && p.arrivals[own] == 0) list.start = atomic_add(&p.lists[p.vocabulary].length, list.length);
  if (PHASE == LIST) p.unsorted[list.start + p.arrivals[own]] = own;
  if (PHASE == SORT) sort(p, own, list);
  if (PHASE == ADD) add(p, own, list);
}
