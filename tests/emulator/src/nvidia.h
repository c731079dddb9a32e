// Stands in for the platform header of NVIDIA on sm_120, whose own is assembly.

constexpr int LANES = HOST_LANES;
constexpr bool MX_UNITS = true;
#define DEVICE inline
#define ENTRY(name)

DEVICE int thread_index() { return current->thread; }
DEVICE u32 block_index() { return current->block; }
DEVICE int same_in_wave(int x) { return x; }
DEVICE void barrier() { meet(true); }
DEVICE u32 shuffle_xor(u32 value, int mask) { return gather(value)[own_lane() ^ mask]; }
DEVICE void atomic_max(u32* at, u32 value) { *at = *at < value ? value : *at; }
DEVICE void atomic_add(u32* at, u32 value) { *at += value; }
DEVICE void fence() {}
DEVICE u32 load_fresh(const u32* at) { return *at; }

DEVICE float fast_exp2(float x) { return __builtin_exp2f(x); }
DEVICE float fast_divide(float a, float b) { return a / b; }

template <int FORMAT> DEVICE u32 pack_fp8(const float* v) {
  u32 bytes = 0;
  for (int i = 0; i < 4; ++i) bytes |= Encoding{FORMAT == E4M3FN, false}.encode(v[i], true) << 8 * i;
  return bytes;
}

template <int FORMAT> DEVICE void unpack_fp8(float* v, u32 bytes) {
  for (int i = 0; i < 4; ++i) v[i] = Encoding{FORMAT == E4M3FN, false}.decode(bytes >> 8 * i & 0xFF);
}

template <int FIRST, int SECOND> __attribute__((noinline)) void mma_16x8(float* upper, float* lower, const u32* a, const u32* b) {
  using Words = Share<FIRST == BF16 ? 4 : 8>;
  auto share = [](int dtype, u32 first, u32 second) {
    const u32 words[2] = {first, second};
    if constexpr (FIRST == BF16) return Words::of_bf16(words);
    else return Words::of_fp8(words, {dtype == E4M3FN, false});
  };
  struct Operands { Words rows[2], column; };
  const Operands* const all = gather(Operands{{share(FIRST, a[0], a[2]), share(FIRST, a[1], a[3])}, share(SECOND, b[0], b[1])});
  for (int x = 0; x < 4; ++x) {
    const int row = own_lane() / 4, column = own_lane() % 4 * 2 + x % 2;
    double sum = 0;
    for (int t = 0; t < 4; ++t) sum += all[4 * row + t].rows[x / 2].dot(all[4 * column + t].column);
    (x / 2 ? lower : upper)[x % 2] += sum;
  }
}

template <int FIRST, int SECOND, int A_PAIR, int B_LANE>
void scaled_mma_16x8(float* upper, float* lower, const u32* a, const u32* b, u32 a_scale, u32 b_scale) {
  float sums[2][2] = {};
  mma_16x8<FIRST, SECOND>(sums[0], sums[1], a, b);
  struct Scales { u8 a, b; };
  const Scales* const all = gather(Scales{(u8)a_scale, (u8)b_scale});
  for (int x = 0; x < 4; ++x) {
    const int row = own_lane() / 4, column = own_lane() % 4 * 2 + x % 2;
    const int first = all[4 * row + 2 * A_PAIR + x / 2].a, second = all[4 * column + B_LANE].b;
    const bool not_a_number = first == 255 || second == 255;
    (x / 2 ? lower : upper)[x % 2] += not_a_number ? __builtin_nanf("") : __builtin_ldexpf(sums[x / 2][x % 2], first + second - 254);
  }
}
