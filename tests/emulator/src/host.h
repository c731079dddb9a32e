// The platform header of the emulator. LANES is defined before it.

#define DEVICE inline

// A thread of the block, as block.rs has it.
struct Lane {
  u32 thread, block;
  u32 (*meet)(const Lane*, u32 mask, u32 value);  // A barrier if the mask is 0, else a shuffle.
};
static thread_local const Lane* current;

#define ENTRY(name) \
  extern "C" const u64 shared_bytes = sizeof(Shared); \
  extern "C" void entry(const Lane* lane, const Arguments* arguments, Shared* shared) { \
    current = lane; \
    run(*arguments, *shared); \
  }

DEVICE u32 shuffle_xor(u32 value, int mask) {
  const Lane* const self = current;  // Other lanes run in between.
  value = self->meet(self, mask, value);
  current = self;
  return value;
}
DEVICE void barrier() { shuffle_xor(0, 0); }
DEVICE int thread_index() { return current->thread; }
DEVICE u32 block_index() { return current->block; }
DEVICE void atomic_max(u32* at, u32 value) { *at = *at < value ? value : *at; }
DEVICE void atomic_add(u32* at, u32 value) { *at += value; }
DEVICE void fence() {}
DEVICE u32 load_fresh(const u32* at) { return *at; }

DEVICE float fast_exp(float x) { return __builtin_expf(x); }
DEVICE float fast_divide(float a, float b) { return a / b; }

// Counts whole steps of the format's spacing at this magnitude. A carry into the next binade is the next exponent.
template <int FORMAT> DEVICE u32 to_fp8(float x) {
  using F = Fp8<FORMAT>;
  if (x != x) return F::FNUZ ? 0x80 : 0x7F;
  const float magnitude = __builtin_fminf(__builtin_fabsf(x), F::LARGEST);
  const int exponent = __builtin_elementwise_max((int)(__builtin_bit_cast(u32, magnitude) >> 23) - 127, 1 - F::BIAS);
  const float per_step = __builtin_bit_cast(float, (127 + F::MANTISSA - exponent) << 23);
  const u32 code = ((exponent + F::BIAS - 1) << F::MANTISSA) + (u32)__builtin_rintf(magnitude * per_step);
  return code | (__builtin_signbit(x) && (code || !F::FNUZ) ? 0x80 : 0);
}

template <int FORMAT> DEVICE u32 pack_fp8(const float* v) {
  return to_fp8<FORMAT>(v[0]) | to_fp8<FORMAT>(v[1]) << 8 | to_fp8<FORMAT>(v[2]) << 16 | to_fp8<FORMAT>(v[3]) << 24;
}
