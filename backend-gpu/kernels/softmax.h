// The gradient of a token's loss, in whichever kernel makes it.

struct alignas(16) Softmax {
  float peak;   // Of the logits.
  float share;  // The gradient's scale over the sum of exp(logit - peak).
  float scale;
  int target;  // Negative if the token is ignored.

  // Of eight logits, from that of class `first` on.
  template <class Result, class Logits> DEVICE Eight<Result> gradient(const Logits& logits, int first) const {
    u32 place = target - first;
    obscure(place);  // Or the compiler adds `first` to each index anew.
    return Eight<Result>::from([&](int i) { return target < 0 ? 0 : fused(fast_exp(logits[i] - peak), share, i == place ? -scale : 0); });
  }
};
