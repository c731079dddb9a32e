// What a kernel on the host knows of its thread, and what both imitated chips are built from. HOST_LANES is defined before it.

// As block.rs has it.
struct Lane {
  unsigned thread, block;
  void (*meet)(const Lane*, bool whole_block);
};

// Each loaded kernel has its own statics, and runs on one thread at a time. They must not be `thread_local`: Clang keeps
// values in the registers of AVX-512 across `__tls_get_addr`, which overwrites them once other libraries have been loaded.
static const Lane* current;

inline void meet(bool whole_block) {
  const Lane* const self = current;  // Other lanes run in between.
  self->meet(self, whole_block);
  current = self;
}

inline int own_lane() { return current->thread % HOST_LANES; }

// Every lane's value. It stays readable until the lane gathers again, by when a faster lane may have written the other half.
template <class T> static const T* gather(const T& own) {
  static T halves[2][HOST_LANES];
  static bool turns[1024];
  T* const all = halves[turns[current->thread] ^= 1];
  all[own_lane()] = own;
  meet(false);
  return all;
}

// An FP8 format as the hardware has it, apart from what the kernels believe.
struct Encoding {
  bool e4m3, fnuz;
  constexpr int mantissa() const { return e4m3 ? 3 : 2; }
  constexpr int bias() const { return (e4m3 ? 7 : 15) + fnuz; }
  constexpr unsigned largest_code() const { return fnuz ? 0x7F : e4m3 ? 0x7E : 0x7B; }

  // Counts whole steps of the format's spacing at this magnitude. A carry into the next binade is the next exponent.
  unsigned encode(float x, bool saturate) const {
    const unsigned nan = fnuz ? 0x80 : 0x7F, sign = __builtin_signbit(x) ? 0x80 : 0;
    if (x != x) return nan;
    const float magnitude = __builtin_fminf(__builtin_fabsf(x), 1e6f);
    const int exponent = __builtin_elementwise_max((int)(__builtin_bit_cast(unsigned, magnitude) >> 23) - 127, 1 - bias());
    const float per_step = __builtin_bit_cast(float, (127 + mantissa() - exponent) << 23);
    const unsigned code = ((exponent + bias() - 1) << mantissa()) + (unsigned)__builtin_rintf(magnitude * per_step);
    if (code <= largest_code()) return code | (code || !fnuz ? sign : 0);
    return saturate ? largest_code() | sign : e4m3 || fnuz ? nan : 0x7C | sign;
  }

  float decode(unsigned byte) const {
    const unsigned code = byte & 0x7F, exponent = code >> mantissa(), fraction = code - (exponent << mantissa());
    if (fnuz ? byte == 0x80 : code > largest_code()) return code == 0x7C ? (byte & 0x80 ? -1 : 1) * __builtin_inff() : __builtin_nanf("");
    const int power = (exponent ? exponent : 1) - bias() - mantissa();
    return (byte & 0x80 ? -1.f : 1.f) * (fraction + (exponent ? 1 << mantissa() : 0)) * __builtin_bit_cast(float, (127 + power) << 23);
  }
};

// A lane's share of an operand of a matrix instruction.
template <int N> struct Share {
  float values[N];

  static Share of_bf16(const void* from) {
    Share share;
    for (int i = 0; i < N; ++i) share.values[i] = __builtin_bit_cast(float, (unsigned)((const unsigned short*)from)[i] << 16);
    return share;
  }
  static Share of_fp8(const void* from, Encoding encoding) {
    Share share;
    for (int i = 0; i < N; ++i) share.values[i] = encoding.decode(((const unsigned char*)from)[i]);
    return share;
  }

  double dot(const Share& other, int first = 0, int count = N) const {
    double sum = 0;
    for (int i = first; i < first + count; ++i) sum += (double)values[i] * other.values[i];
    return sum;
  }
};
