// (softmax(logits) - onehot(target)) * scale, from what cross_entropy.cu has left of each token.

struct Inputs {
  Matrix<Element<LOGITS>> logits;
  const Softmax* softmaxes;
};
constexpr int RESIDENT_BLOCKS = LOGITS == BF16 ? 3 : 2;

struct Producer : ProducerBase {
  struct Shared { Softmax softmaxes[TILE]; };

  const Inputs& in;
  const Patch& at;
  Eight<Element<LOGITS>> logits[8];
  const Softmax* softmaxes;
  DEVICE Producer(const Inputs& in, const Patch& at) : in(in), at(at) {}

  // A row's gradient has a branch, which no load passes.
  DEVICE void start(Shared& s) {
    UNROLLED for (int i = 0; i < 8; ++i) logits[i] = at.load(in.logits, at.row(i));
    if (at.x < 8) s.softmaxes[at.y * 8 + at.x] = in.softmaxes[at.row(at.x)];
    barrier();
    softmaxes = s.softmaxes + at.y * 8;
  }

  DEVICE Eight<bf16> row(int, int place, bool) {
    const Softmax softmax = softmaxes[place];
    return softmax.gradient<bf16>(logits[place], at.column);
  }
};
