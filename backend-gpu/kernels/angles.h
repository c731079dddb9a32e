// RoPE's table, as a thread that takes up to eight pairs reads it.

struct RopeTable {
  const float* data;     // [rows][pairs][cosine, sine]
  const int* positions;  // Null to count from 0 in each sequence.
  Divisor rows;
  int pairs;
};

// Those of a token, from one pair on. They are NaN at a position that the table lacks.
struct Angles {
  Eight<float> both[2];
  bool known;

  DEVICE Angles(const RopeTable& table, u32 token, int pair, int count) {
    const u32 position = table.positions ? table.positions[token] : table.rows.remainder(token);
    known = position < table.rows.value;
    const float* const first = table.data + ((known ? position : 0) * (u64)(u32)table.pairs + pair) * 2;
    both[0] = load8(first, 2 * count), both[1] = count > 4 ? load8(first + 8, 2 * count - 8) : Eight<float>{};
  }
  DEVICE float cos(int i) const { return known ? both[i / 4][2 * i % 8] : not_a_number(); }
  DEVICE float sin(int i) const { return both[i / 4][2 * i % 8 + 1]; }
};

// The sum over the SHARERS neighbouring threads that have one head between them.
template <int SHARERS> DEVICE float across_head(float term) {
  UNROLLED for (int mask = SHARERS / 2; mask > 0; mask /= 2) term += from_bits(shuffle_xor(to_bits(term), mask));
  return term;
}
