// What the optimizers' kernels share. A thread takes eight parameters.

using State = Element<STATE>;
struct Step { float rate, correction1, correction2; u32 seed; };

struct Shared {};
constexpr int RESIDENT_BLOCKS = 1;

DEVICE i64 first_of_thread() { return ((i64)block_index() * THREADS + thread_index()) * 8; }
DEVICE float clipping_for(float clip, float sum_squares) { return clip > 0 ? lesser(1.f, clip / (square_root(sum_squares) + 1e-6f)) : 1; }

// The noise of fp8-core's stochastic rounding.
constexpr u32 GOLDEN = 0x9E3779B9;
DEVICE u32 mix(u32 x) {
  x = (x ^ x >> 16) * 0x7FEB352D;
  x = (x ^ x >> 15) * 0x846CA68B;
  return x ^ x >> 16;
}

// Its low half rounds the weight, and its high half the first moment.
DEVICE u32 noise_of(u64 index, u32 seed) { return mix((u32)index ^ mix(seed + (u32)(index >> 32) * GOLDEN)); }

DEVICE bool is_finite(float x) { return (to_bits(x) & 0x7F800000) != 0x7F800000; }

// A value that the state's type holds exactly.
DEVICE float rounded(float x, u32 noise) {
  return STATE == BF16 && is_finite(x) ? from_bits((to_bits(x) + (noise & 0xFFFF)) & 0xFFFF0000) : x;
}
