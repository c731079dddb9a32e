// rstd * (grad_out * weight - n * mean) + grad_residual, where n = x * rstd, and a row's statistic is the mean of
// grad_out * weight * n. Each tile also leaves its share of the weight's gradient.

struct Inputs {
  RowSums sums;
  Matrix<bf16> grad_out, x, grad_residual;
  const Element<WEIGHT>* weight;
  const float* rstd;
  float* partials;  // [tiles down][columns]
};
constexpr int RESIDENT_BLOCKS = 2;

struct Producer : ProducerBase {
  struct Shared : RowStatistics, ColumnSums {};
  struct Row { Eight<bf16> grad_out, x; };

  const Inputs& in;
  const Patch& at;
  const Eight<Element<WEIGHT>> weight;
  Row rows[8];
  const float* means;
  ColumnSums* column_sums;
  Eight<float> grad_weight = {};
  DEVICE Producer(const Inputs& in, const Patch& at) : in(in), at(at), weight(load8(in.weight + at.column, at.count)) {}

  DEVICE Row load(int row) const { return {at.load(in.grad_out, row), at.load(in.x, row)}; }
  DEVICE float term(const Row& row) const {
    float sum = 0;
    UNROLLED for (int i = 0; i < 8; ++i) sum = fused(row.grad_out[i] * weight[i], row.x[i], sum);
    return sum;
  }
  DEVICE float statistic(float mean, int row) const { return mean * in.rstd[row]; }

  DEVICE void start(Shared& s) {
    UNROLLED for (int i = 0; i < 8; ++i) rows[i] = load(at.row(i));
    // No registers are left for the residual.
    if (RESIDUAL) prefetch(below(in.grad_residual.data + at.column, at.row(at.x % 8), in.grad_residual.stride));
    means = find_statistics(*this, s);
    column_sums = &s;
  }

  DEVICE Eight<bf16> row(int row, int place, bool counts) {
    const auto grad_out = as_if_new(rows[place].grad_out), x = as_if_new(rows[place].x);
    const auto residual = RESIDUAL ? at.load(in.grad_residual, row) : Eight<bf16>{};
    const float rstd = in.rstd[row], mean = means[place];
    const auto result = Eight<bf16>::from([&](int i) {
      const float n = x[i] * rstd;
      if (counts) grad_weight.values[i] = fused(grad_out[i], n, grad_weight[i]);
      return fused(rstd, fused(-n, mean, grad_out[i] * weight[i]), residual[i]);
    });
    if (place == 7) column_sums->put(grad_weight, at);  // Any later, and the compiler keeps its terms, which spills.
    return result;
  }

  DEVICE void finish(Shared& s) { s.leave(at, in.partials); }
};
