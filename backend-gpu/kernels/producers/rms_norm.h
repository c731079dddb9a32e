// x * rstd * weight, where a row's statistic is rstd = 1 / sqrt(mean(x^2) + epsilon)

struct Inputs {
  RowSums sums;
  Matrix<bf16> x;
  const Element<WEIGHT>* weight;
  float epsilon;
};
constexpr int RESIDENT_BLOCKS = SUMMING && VECTORS ? 4 : 3;  // Blocks that wait load nothing, so more must be resident.

struct Producer : ProducerBase {
  using Shared = RowStatistics;

  const Inputs& in;
  const Patch& at;
  const Eight<Element<WEIGHT>> weight;
  Eight<bf16> rows[8];
  const float* rstds;
  DEVICE Producer(const Inputs& in, const Patch& at) : in(in), at(at), weight(load8(in.weight + at.column, at.count)) {}

  DEVICE Eight<bf16> load(int row) const { return at.load(in.x, row); }
  DEVICE float term(const Eight<bf16>& x) const {
    float sum = 0;
    UNROLLED for (int i = 0; i < 8; ++i) sum = fused(x[i], x[i], sum);
    return sum;
  }
  DEVICE float statistic(float mean, int) const { return 1 / square_root(mean + in.epsilon); }

  DEVICE void start(Shared& s) {
    UNROLLED for (int i = 0; i < 8; ++i) rows[i] = load(at.row(i));
    rstds = find_statistics(*this, s);
  }

  DEVICE Eight<bf16> row(int, int place, bool) {
    const auto x = as_if_new(rows[place]);
    const float rstd = rstds[place];
    return Eight<bf16>::from([&](int i) { return x[i] * rstd * weight[i]; });
  }
};
