// rstd * (grad_out * weight - n * mean) + grad_residual, where n = x * rstd. Each tile also leaves its share of the
// weight's gradient.

struct Inputs {
  Matrix<bf16> grad_out, x, grad_residual;
  const Element<WEIGHT>* weight;
  const float *rstd, *means;
  float* partials;  // [tiles down][columns]
};
constexpr int RESIDENT_BLOCKS = 2;

struct Producer : ProducerBase {
  struct Shared { Eight<float> sums[16][16]; };

  const Inputs& in;
  const Patch& at;
  const Eight<Element<WEIGHT>> weight;
  Eight<float> grad_weight = {};
  DEVICE Producer(const Inputs& in, const Patch& at) : in(in), at(at), weight(load8(in.weight + at.column, at.count)) {}

  DEVICE Eight<bf16> row(int row, int, bool counts) {
    const auto grad_out = at.load(in.grad_out, row), x = at.load(in.x, row);
    const auto residual = RESIDUAL ? at.load(in.grad_residual, row) : Eight<bf16>{};
    const float rstd = in.rstd[row], mean = in.means[row];
    return Eight<bf16>::from([&](int i) {
      const float n = x[i] * rstd;
      if (counts) grad_weight.values[i] = fused(grad_out[i], n, grad_weight[i]);
      return fused(rstd, fused(-n, mean, grad_out[i] * weight[i]), residual[i]);
    });
  }

  DEVICE void finish(Shared& s) {
    s.sums[at.y][at.x] = grad_weight;
    barrier();
    const int offset = thread_index(), column = at.left + offset;
    if (offset >= TILE || column >= at.columns) return;
    float sum = 0;
    UNROLLED for (int y = 0; y < 16; ++y) sum += s.sums[y][offset / 8][offset % 8];
    in.partials[(i64)(at.top / TILE) * at.columns + column] = sum;
  }
};
