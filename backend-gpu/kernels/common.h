// Element types, access to eight values at once, and reductions, for all kernels.

DEVICE float not_a_number() { return from_bits(0x7FC00000); }
constexpr float LOWEST = -3.4028235e38f, LOG2_E = 1.4426950409f;
DEVICE float fast_exp(float x) { return fast_exp2(x * LOG2_E); }

template <class T> DEVICE T lesser(T a, T b) { return a < b ? a : b; }
template <class T> DEVICE T greater(T a, T b) { return a < b ? b : a; }
template <class T> DEVICE T ceil_div(T a, int b) { return (a + b - 1) / b; }

// Which of the stored scales along an axis covers a place, for scale blocks of SIZE.
template <int SIZE> DEVICE int scale_block_of(int place) { return SIZE == 0 ? 0 : (u32)place / (SIZE > 0 ? SIZE : GROUP_ALIGNMENT); }
// Where a row's four bytes are in a tile of TILED scales.
DEVICE int in_scale_tile(u32 row) { return row % 32 * 16 + row / 32 % 4 * 4; }

// ---- Element types ----

struct bf16 {
  u16 bits;
  DEVICE operator float() const { return from_bits((u32)bits << 16); }
  DEVICE void operator=(float x) { bits = pack_bf16(x, 0); }
};

struct f16 {
  u16 bits;
  DEVICE operator float() const { return from_f16(bits); }
  DEVICE void operator=(float x) { bits = to_f16(x); }
};

template <int FORMAT> struct fp8 {
  u8 bits;
  DEVICE operator float() const {
    using F = Fp8<FORMAT>;
    const u32 magnitude = bits & 0x7F, sign = (u32)(bits & 0x80) << 24;
    if (F::FNUZ ? bits == 0x80 : magnitude > (F::E4M3 ? 0x7E : 0x7C)) return not_a_number();
    if (FORMAT == E5M2 && magnitude == 0x7C) return from_bits(sign | 0x7F800000);
    // Placed at the bottom of f32's range, subnormals line up too. A multiplication then corrects the bias.
    return from_bits(sign | magnitude << (23 - F::MANTISSA)) * from_bits((u32)(254 - F::BIAS) << 23);
  }
};

struct e8m0 {
  u8 bits;
  DEVICE operator float() const { return bits == 255 ? not_a_number() : from_bits(bits ? bits << 23 : 1 << 22); }
};

template <int DTYPE> struct TypeOf { using Type = fp8<DTYPE>; };
template <> struct TypeOf<F32> { using Type = float; };
template <> struct TypeOf<BF16> { using Type = bf16; };
template <> struct TypeOf<F16> { using Type = f16; };
template <int DTYPE> using Element = typename TypeOf<DTYPE>::Type;

template <class T> struct Matrix {
  T* data;
  i64 stride;
  DEVICE T* operator[](i64 row) const { return data + row * stride; }
};

// ---- Eight values ----

template <class T> struct alignas(16) Eight {
  T values[8];
  DEVICE float operator[](int i) const { return values[i]; }
  DEVICE T raw(int i) const { return values[i]; }
  template <class F> DEVICE static Eight from(F value) {
    Eight eight;
    UNROLLED for (int i = 0; i < 8; ++i) eight.values[i] = value(i);
    return eight;
  }
};

DEVICE float bf16_in(const u32 (&pairs)[4], int i) { return from_bits(i % 2 ? pairs[i / 2] & 0xFFFF0000 : pairs[i / 2] << 16); }

// Two to a register, and rounded two at a time.
template <> struct alignas(16) Eight<bf16> {
  u32 pairs[4];
  DEVICE float operator[](int i) const { return bf16_in(pairs, i); }
  DEVICE bf16 raw(int i) const { return {(u16)(pairs[i / 2] >> i % 2 * 16)}; }
  template <class F> DEVICE static Eight from(F value) {
    Eight eight;
    UNROLLED for (int i = 0; i < 4; ++i) eight.pairs[i] = pack_bf16(value(2 * i), value(2 * i + 1));
    return eight;
  }
};

// VECTORS says that every run of eight is whole, packed and aligned to 16 bytes. Otherwise only the first `count`
// values exist, `step` apart, and the rest load as zero.
template <class T> DEVICE Eight<T> load8(const T* from, int count, i64 step = 1) {
  if constexpr (VECTORS) return *(const Eight<T>*)from;
  else return Eight<T>::from([&](int i) { return i < count ? (float)from[i * step] : 0.f; });
}

template <class T> DEVICE void store8(T* to, const Eight<T>& eight, int count, i64 step = 1) {
  if constexpr (VECTORS) {
    *(Eight<T>*)to = eight;
  } else {
    UNROLLED for (int i = 0; i < 8; ++i) {
      if (i < count) to[i * step] = eight.raw(i);
    }
  }
}

// ---- Reductions. Every thread takes part, and every thread gets the result. ----

struct Sum { DEVICE float operator()(float a, float b) const { return a + b; } };
struct Max { DEVICE float operator()(float a, float b) const { return maximum(a, b); } };
// Magnitudes are compared as integers, so that a NaN wins where `maximum` would drop it.
struct MaxBits { DEVICE float operator()(float a, float b) const { return from_bits(greater(to_bits(a), to_bits(b))); } };

constexpr int WAVES = THREADS / LANES;

// Or across each TEAM of neighbouring lanes.
template <int TEAM = LANES, class Combine> DEVICE float across_wave(float value, Combine combine) {
  UNROLLED for (int mask = TEAM / 2; mask > 0; mask /= 2) value = combine(value, from_bits(shuffle_xor(to_bits(value), mask)));
  return value;
}

// `scratch` may be used again after the block's next barrier.
template <class Combine> DEVICE float across_block(float value, Combine combine, float (&scratch)[WAVES]) {
  value = across_wave(value, combine);
  if (thread_index() % LANES == 0) scratch[thread_index() / LANES] = value;
  barrier();
  value = scratch[0];
  UNROLLED for (int wave = 1; wave < WAVES; ++wave) value = combine(value, scratch[wave]);
  return value;
}
