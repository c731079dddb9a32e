// x * rstd * weight

struct Inputs {
  Matrix<bf16> x;
  const Element<WEIGHT>* weight;
  const float* rstd;
};
constexpr int RESIDENT_BLOCKS = 3;

struct Producer : ProducerBase {
  const Inputs& in;
  const Patch& at;
  const Eight<Element<WEIGHT>> weight;
  DEVICE Producer(const Inputs& in, const Patch& at) : in(in), at(at), weight(load8(in.weight + at.column, at.count)) {}

  DEVICE Eight<bf16> row(int row, int, bool) {
    const auto x = at.load(in.x, row);
    const float rstd = in.rstd[row];
    return Eight<bf16>::from([&](int i) { return x[i] * rstd * weight[i]; });
  }
};
