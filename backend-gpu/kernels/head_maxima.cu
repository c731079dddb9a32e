// The largest log-sum-exp of each head. A block takes one head.

struct Arguments {
  const float* log_sum_exp;
  float* maxima;
  i64 batch, heads, queries;
  float factor;
};
struct Shared { float scratch[WAVES]; };
constexpr int RESIDENT_BLOCKS = 1;

DEVICE void run(const Arguments& p, Shared& s) {
  float largest = p.maxima[block_index()];
  for (i64 sequence = 0; sequence < p.batch; ++sequence) {
    const float* const own = p.log_sum_exp + (sequence * p.heads + block_index()) * p.queries;
    for (i64 i = thread_index(); i < p.queries; i += THREADS) largest = maximum(largest, p.factor * own[i]);
  }
  largest = across_block(largest, Max(), s.scratch);
  if (thread_index() == 0) p.maxima[block_index()] = largest;
}
