// A token's loss, and its gradient written over the logits, or what a producer needs to make that. A block takes one token.

using Logit = Element<LOGITS>;

struct Arguments {
  Matrix<Logit> logits;
  const int* targets;
  float* losses;
  const float* gradient_scale;  // Null for the loss alone.
  Softmax* softmaxes;           // Null unless a producer follows.
  int classes;
};
struct Shared { float peaks[WAVES], sums[WAVES]; };
// One block loads while the other starts or ends. IN_PLACE, their rows would not stay in the cache until they are read again.
constexpr int RESIDENT_BLOCKS = !IN_PLACE && VECTORS && LOGITS == BF16 ? 2 : 1;

DEVICE void run(const Arguments& p, Shared& s) {
  Logit* const row = p.logits[block_index()];
  const int target = p.targets[block_index()], runs = ceil_div(p.classes, 8);
  const bool ignored = target < 0, known = target < p.classes;
  const float picked = ignored ? 0 : known ? (float)row[target] : not_a_number();  // Before anyone overwrites it.

  // One pass finds the peak and the sum of exponentials below it. `maximum` drops a NaN, and the sum keeps it.
  float peak = LOWEST, sum = 0;
  _Pragma("unroll 4") for (int run = thread_index(); run < runs; run += THREADS) {
    const int count = VECTORS ? 8 : p.classes - run * 8;
    const auto logits = load8(row + run * 8, count);
    float higher = peak;
    UNROLLED for (int i = 0; i < 8; ++i) higher = i < count ? maximum(higher, logits[i]) : higher;
    sum *= fast_exp(peak - higher), peak = higher;
    UNROLLED for (int i = 0; i < 8; ++i) sum += i < count ? fast_exp(logits[i] - peak) : 0;
  }
  const float top = across_block(peak, Max(), s.peaks);
  const float total = across_block(sum * fast_exp(peak - top), Sum(), s.sums);
  if (thread_index() == 0) p.losses[block_index()] = ignored ? 0 : logarithm(total) + (top - picked);
  if (!p.gradient_scale) return;

  const float scale = known ? *p.gradient_scale : not_a_number(), share = scale / total;
  const Softmax softmax = {top, share, fused(fast_exp(picked - top), share, -scale), target};
  if constexpr (!IN_PLACE) {
    if (thread_index() == 0) p.softmaxes[block_index()] = softmax;
    return;
  }

  // Backwards, so that what was read last is read again while it is still cached.
  _Pragma("unroll 4") for (int run = runs - 1 - thread_index(); run >= 0; run -= THREADS) {
    const int count = p.classes - run * 8;
    store8(row + run * 8, softmax.gradient<Logit>(load8(row + run * 8, count), run * 8), count);
  }
}
