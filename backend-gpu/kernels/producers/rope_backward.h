// The inverse rotation of the queries' and keys' heads, and if they were NORMED the norm's backward pass too. The values'
// heads pass as they are. A tile has whole heads, so the sums over one stay within a row's threads.

constexpr int PAIRS = SIZE / 2, SHARERS = SIZE / 8;

struct Inputs {
  Matrix<bf16> grad_out, x;
  const Element<WEIGHT>* weight;
  float* partials;  // Of the weight's gradient, for each head apart.
  RopeTable table;
  int query_columns, rotated_columns;
  float epsilon;
};
constexpr int RESIDENT_BLOCKS = NORMED ? 3 : 4;

struct Producer : ProducerBase {
  using Shared = ColumnSums;

  const Inputs& in;
  const Patch& at;
  // The two threads whose columns are half a head apart have eight pairs between them, and each works on four.
  // So no angle is loaded twice.
  const bool is_high = at.column % SIZE >= PAIRS;
  const int pair = at.column % PAIRS + 4 * is_high, column = at.column / SIZE * SIZE + pair;
  Eight<bf16> results[8];
  Eight<float> grad_weight = {};

  DEVICE Producer(const Inputs& in, const Patch& at) : in(in), at(at) {
    if (at.left < in.rotated_columns) rotate();
    else UNROLLED for (int i = 0; i < 8; ++i) results[i] = at.load(in.grad_out, at.row(i));
  }

  // The low values of the four pairs, and then the high ones.
  DEVICE static Eight<bf16> load_pairs(const Matrix<bf16>& from, int row, int column) {
    const bf16* const first = below(from.data + column, row, from.stride);
    const Bytes low = *(const Bytes*)first, high = *(const Bytes*)(first + PAIRS);
    return {low.words[0], low.words[1], high.words[0], high.words[1]};
  }

  // From the pairs' order to that of the thread's own columns: the two threads swap the words that are the other's.
  DEVICE void swap(u32& low, u32& high) const {
    const u32 other = shuffle_xor(is_high ? low : high, SHARERS / 2);
    low = is_high ? other : low, high = is_high ? high : other;
  }

  DEVICE void rotate() {
    // A tile may also have values. Their threads take part in the shuffles, with the input of the first head.
    const bool is_rotated = column < in.rotated_columns;
    const int first_weight = (column < in.query_columns ? 0 : SIZE) + pair;
    const auto weight = Eight<float>::from([&](int i) { return NORMED ? (float)in.weight[first_weight + i / 4 * PAIRS + i % 4] : 0; });
    UNROLLED for (int place = 0; place < 8; ++place) {
      const int row = at.row(place);
      const auto grad_out = load_pairs(in.grad_out, row, column);
      const Angles angles(in.table, row, pair, 4);
      auto grad = Eight<float>::from([&](int i) {
        return fused(grad_out[i], angles.cos(i % 4), (i < 4 ? grad_out[i + 4] : -grad_out[i - 4]) * angles.sin(i % 4));
      });
      if constexpr (NORMED) {
        const auto x = load_pairs(in.x, row, is_rotated ? column : pair);
        float squares = 0, dot = 0;
        UNROLLED for (int i = 0; i < 8; ++i) squares = fused(x[i], x[i], squares), dot = fused(grad[i] * weight[i], x[i], dot);
        const float rstd = fast_rsqrt(across_head<SHARERS>(squares) / SIZE + in.epsilon);
        const float mean = across_head<SHARERS>(dot) / SIZE * rstd;
        UNROLLED for (int i = 0; i < 8; ++i) {
          const float n = x[i] * rstd;
          if (at.top + at.y * 8 + place < at.rows) grad_weight.values[i] = fused(grad[i], n, grad_weight[i]);
          grad.values[i] = rstd * fused(-n, mean, grad[i] * weight[i]);
        }
      }
      auto& result = results[place] = is_rotated ? Eight<bf16>::from([&](int i) { return grad[i]; }) : grad_out;
      swap(result.pairs[0], result.pairs[2]), swap(result.pairs[1], result.pairs[3]);
    }
  }

  DEVICE Eight<bf16> row(int, int place, bool) const { return results[place]; }

  DEVICE void finish(Shared& s) {
    if constexpr (!NORMED) return;
    UNROLLED for (int i = 0; i < 4; ++i) {
      u32 low = to_bits(grad_weight[i]), high = to_bits(grad_weight[i + 4]);
      swap(low, high);
      grad_weight.values[i] = from_bits(low), grad_weight.values[i + 4] = from_bits(high);
    }
    s.leave(grad_weight, at, in.partials);
  }
};
