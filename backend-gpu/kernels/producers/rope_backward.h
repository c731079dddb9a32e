// The inverse rotation of the queries' and keys' heads, and if they were NORMED the norm's backward pass too. The values'
// heads pass as they are. A tile has whole heads or half of one, and the sums over a head stay within a row's threads.

constexpr bool WIDE = SIZE > TILE;
constexpr int SHARERS = (WIDE ? TILE : SIZE) / 8;
static_assert(!WIDE || PAIRS == TILE);

struct Inputs {
  Matrix<bf16> grad_out, x;
  const Element<WEIGHT>* weight;
  float* partials;  // Of the weight's gradient, for each head apart.
  float* bias_partials;
  RopeTable table;
  int query_columns, rotated_columns;
  float epsilon;
};
constexpr bool SM_120 = MX_UNITS && LANES == 32;  // Its assembler keeps more of a wide head's loads in flight.
// Beside a norm's sums, those of a bias take the registers of a block.
constexpr int RESIDENT_BLOCKS = WIDE && NORMED && SM_120 ? 1 : (NORMED ? 3 - BIASED : 4) - WIDE;

struct Producer : ProducerBase {
  struct Shared { ColumnSums sums[NORMED && BIASED ? 2 : 1]; };  // The weight's are first, and the bias's last.

  const Inputs& in;
  const Patch& at;
  const bool is_high = at.column % (2 * PAIRS) >= PAIRS;
  Eight<bf16> results[8];
  Eight<float> grad_weight = {}, grad_bias = {};

  DEVICE Producer(const Inputs& in, const Patch& at) : in(in), at(at) {
    if (at.left >= in.rotated_columns) UNROLLED for (int i = 0; i < 8; ++i) results[i] = at.load(in.grad_out, at.row(i));
    else if constexpr (WIDE) rotate_half_of_a_head();
    else rotate_whole_heads();
    if (WIDE || at.left >= in.rotated_columns) UNROLLED for (int place = 0; place < 8; ++place) add_to_bias(place);
  }

  // Right before the quantizers, the assembler would keep these terms in f32 for them, which spills.
  DEVICE void add_to_bias(int place) {
    if (BIASED && at.has_row(place)) UNROLLED for (int i = 0; i < 8; ++i) grad_bias.values[i] += results[place][i];
  }

  DEVICE const Element<WEIGHT>* weight_at(int column) const { return in.weight + (column < in.query_columns ? 0 : SIZE) + column % SIZE; }

  // A thread's share of the two sums over a head that the norm needs.
  struct Sums {
    float squares = 0, dot = 0;
    template <class Weight> DEVICE void add(const Eight<float>& grad, const Weight& weight, const Eight<bf16>& x) {
      UNROLLED for (int i = 0; i < 8; ++i) squares = fused(x[i], x[i], squares), dot = fused(grad[i] * weight[i], x[i], dot);
    }
  };

  // Makes `grad` that of the norm's input.
  template <class Weight> DEVICE void pass_norm(Eight<float>& grad, const Weight& weight, const Eight<bf16>& x, const Sums& sums, int place) {
    const float rstd = fast_rsqrt(across_head<SHARERS>(sums.squares) / SIZE + in.epsilon);
    const float mean = across_head<SHARERS>(sums.dot) / SIZE * rstd;
    UNROLLED for (int i = 0; i < 8; ++i) {
      const float n = x[i] * rstd;
      if (at.has_row(place)) grad_weight.values[i] = fused(grad[i], n, grad_weight[i]);
      grad.values[i] = rstd * fused(-n, mean, grad[i] * weight[i]);
    }
  }

  // The low values of four pairs, and then the high ones.
  DEVICE static Eight<bf16> load_pairs(const Matrix<bf16>& from, int row, int column) {
    const bf16* const first = below(from.data + column, row, from.stride);
    const Bytes low = *(const Bytes*)first, high = *(const Bytes*)(first + PAIRS);
    return {low.words[0], low.words[1], high.words[0], high.words[1]};
  }

  // From the pairs' order to that of the thread's own columns: the two threads swap the words that are the other's.
  DEVICE void swap(u32& low, u32& high) const {
    const u32 other = shuffle_xor(is_high ? low : high, PAIRS / 8);
    low = is_high ? other : low, high = is_high ? high : other;
  }
  DEVICE void swap(Eight<float>& sums) const {
    UNROLLED for (int i = 0; i < 4; ++i) {
      u32 low = to_bits(sums[i]), high = to_bits(sums[i + 4]);
      swap(low, high);
      sums.values[i] = from_bits(low), sums.values[i + 4] = from_bits(high);
    }
  }

  // The two threads whose columns are PAIRS apart have eight pairs between them, and each works on four. So no angle is
  // loaded twice. The values after a head's rotated part are paired in the same way, and not turned.
  DEVICE void rotate_whole_heads() {
    const int pair = at.column % PAIRS + 4 * is_high, column = at.column / (2 * PAIRS) * 2 * PAIRS + pair;
    const bool turns = 2 * PAIRS == SIZE || column % SIZE < PAIRS;
    // A tile may also have values. Their threads take part in the shuffles, with the input of the first head.
    const bool is_rotated = column < in.rotated_columns;
    const auto weight = Eight<float>::from([&](int i) { return NORMED ? (float)weight_at(column)[i / 4 * PAIRS + i % 4] : 0; });
    // The rows are asked for ahead of their turn, as far as registers allow. The compiler would wait for each by itself.
    constexpr int AHEAD = NORMED ? 4 : 8;
    auto load = [&](int place) { results[place] = load_pairs(in.grad_out, at.row(place), column); };
    UNROLLED for (int place = 0; place < AHEAD; ++place) load(place);
    if (NORMED && is_rotated) prefetch(below(in.x.data + at.column, at.row(at.x % 8), in.x.stride));
    UNROLLED for (int place = 0; place < 8; ++place) {
      if (place + AHEAD < 8) load(place + AHEAD);
      const int row = at.row(place);
      const auto grad_out = results[place];
      const Angles angles(in.table, row, pair, 4);
      auto grad = Eight<float>::from([&](int i) {
        const float turned = fused(grad_out[i], angles.cos(i % 4), (i < 4 ? grad_out[i + 4] : -grad_out[i - 4]) * angles.sin(i % 4));
        return turns ? turned : grad_out[i];
      });
      if constexpr (NORMED) {
        const auto x = load_pairs(in.x, row, is_rotated ? column : pair);
        Sums sums;
        sums.add(grad, weight, x);
        pass_norm(grad, weight, x, sums, place);
      }
      auto& result = results[place] = is_rotated ? Eight<bf16>::from([&](int i) { return grad[i]; }) : grad_out;
      add_to_bias(place);
      swap(result.pairs[0], result.pairs[2]), swap(result.pairs[1], result.pairs[3]);
    }
    if constexpr (BIASED) swap(grad_bias);
  }

  // A thread also reads the partners of its columns. They are the neighbouring block's, so one of the two finds them cached.
  DEVICE void rotate_half_of_a_head() {
    const int partner = at.column ^ PAIRS;
    const float sign = is_high ? -1 : 1;
    auto load_weight = [&](int column) { return NORMED ? load8(weight_at(column), 8) : Eight<Element<WEIGHT>>{}; };
    const auto weight = load_weight(at.column), partner_weight = load_weight(partner);
    Sums sums[8];
    UNROLLED for (int place = 0; place < 8; ++place) {
      const int row = at.row(place);
      auto load_partners = [&](const Matrix<bf16>& from) { return load8(below(from.data + partner, row, from.stride), 8); };
      const auto own = at.load(in.grad_out, row), other = load_partners(in.grad_out);
      const Angles angles(in.table, row, at.column % PAIRS, 8);
      auto turned = [&](const Eight<bf16>& a, const Eight<bf16>& b, float sign) {
        return Eight<float>::from([&](int i) { return fused(a[i], angles.cos(i), sign * b[i] * angles.sin(i)); });
      };
      const auto grad = turned(own, other, sign);
      results[place] = Eight<bf16>::from([&](int i) { return grad[i]; });
      if constexpr (NORMED) {
        sums[place].add(grad, weight, at.load(in.x, row));
        sums[place].add(turned(other, own, -sign), partner_weight, load_partners(in.x));
      }
    }
    if constexpr (!NORMED) return;
    // No load passes this. The compiler would otherwise keep `x` beside all of the above, which spills.
    barrier();
    UNROLLED for (int place = 0; place < 8; ++place) {
      auto grad = Eight<float>::from([&](int i) { return results[place][i]; });
      pass_norm(grad, weight, at.load(in.x, at.row(place)), sums[place], place);
      results[place] = Eight<bf16>::from([&](int i) { return grad[i]; });
    }
  }

  DEVICE void start(Shared& s) const {
    if constexpr (BIASED) s.sums[NORMED].put(grad_bias, at);
  }

  DEVICE Eight<bf16> row(int, int place, bool) const { return results[place]; }

  DEVICE void finish(Shared& s) {
    if constexpr (BIASED) s.sums[NORMED].leave(at, in.bias_partials);
    if constexpr (!NORMED) return;
    if constexpr (!WIDE) swap(grad_weight);
    s.sums[0].put(grad_weight, at);
    s.sums[0].leave(at, in.partials);
  }
};
