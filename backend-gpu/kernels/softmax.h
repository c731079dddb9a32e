// The gradient of a token's loss, in whichever kernel makes it.

struct alignas(16) Softmax {
  float peak;       // Of the logits.
  float share;      // The gradient's scale over the sum of exp(logit - peak).
  float at_target;  // The gradient of the target's logit.
  int target;       // Negative if the token is ignored.

  // Of eight logits, from that of class `first` on.
  template <class Result, class Logits> DEVICE Eight<Result> gradient(const Logits& logits, int first) const {
    const auto others = Eight<Result>::from([&](int i) { return fused(fast_exp(logits[i] - peak), share, 0); });
    const u32 place = (u32)target - first;
    if (place >= 8 && target >= 0) return others;
    return Eight<Result>::from([&](int i) {
      const float other = others[i], gradient = i == place ? at_target : other;
      return target < 0 ? 0 : gradient;
    });
  }
};
