// Each row's token, times its assignment's weight.

struct Inputs {
  Activations x;
  const int* sources;
  const float* weights;
  int assignments;
  Divisor top_k;
};
constexpr int RESIDENT_BLOCKS = 3;

struct Producer : ProducerBase {
  // A token is read once for each of its assignments, and a strip of all tokens fits the cache.
  static constexpr bool DOWN_FIRST = true;

  const Inputs& in;
  const Patch& at;
  DEVICE Producer(const Inputs& in, const Patch& at) : in(in), at(at) {}

  DEVICE Eight<bf16> row(int row, int, bool) {
    const int source = in.sources[row];
    const u32 assignment = lesser((u32)source, (u32)in.assignments - 1);
    auto x = rounded(load_activations(in.x, in.top_k.quotient(assignment), at.column, at.count));
    if constexpr (WEIGHTED) {
      const float weight = in.weights[assignment];
      x = Eight<bf16>::from([&](int i) { return x[i] * weight; });
    }
    const u32 otherwise = source < 0 ? 0 : 0x7FC07FC0;  // Padding is zero, and a source out of range NaN.
    UNROLLED for (u32& pair : x.pairs) pair = assignment == source ? pair : otherwise;
    return x;
  }
};
