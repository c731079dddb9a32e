// (softmax(logits) - onehot(target)) * scale, from what cross_entropy.cu has left of each token.

struct Inputs {
  Matrix<Element<LOGITS>> logits;
  const Softmax* softmaxes;
};
constexpr int RESIDENT_BLOCKS = 3;

struct Producer : ProducerBase {
  const Inputs& in;
  const Patch& at;
  DEVICE Producer(const Inputs& in, const Patch& at) : in(in), at(at) {}

  DEVICE Eight<bf16> row(int row, int, bool) {
    const Softmax softmax = in.softmaxes[row];
    return softmax.gradient<bf16>(at.load(in.logits, row), at.column);
  }
};
