// The arithmetic that AMD and the host share, as both are compiled by Clang. It follows their own header.

#define OFFSET_OF(type, field) __builtin_offsetof(type, field)

DEVICE void post(u32* at, u32 value) { __atomic_store_n(at, value, __ATOMIC_RELAXED); }
DEVICE u32 peek(const u32* at) { return __atomic_load_n(at, __ATOMIC_RELAXED); }
DEVICE void prefetch(const void*) {}
DEVICE void obscure(u32&) {}

DEVICE u32 to_bits(float x) { return __builtin_bit_cast(u32, x); }
DEVICE float from_bits(u32 x) { return __builtin_bit_cast(float, x); }
DEVICE float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
DEVICE float maximum(float a, float b) { return __builtin_fmaxf(a, b); }
DEVICE float square_root(float x) { return __builtin_sqrtf(x); }
DEVICE float logarithm(float x) { return __builtin_logf(x); }
DEVICE u16 to_f16(float x) { return __builtin_bit_cast(u16, (_Float16)x); }
DEVICE float from_f16(u16 half) { return __builtin_bit_cast(_Float16, half); }

DEVICE u32 max_u16x2(u32 a, u32 b) {
  typedef u16 Pair __attribute__((ext_vector_type(2)));
  return __builtin_bit_cast(u32, __builtin_elementwise_max(__builtin_bit_cast(Pair, a), __builtin_bit_cast(Pair, b)));
}

DEVICE u32 same_halves(u32 a, u32 b, bool high) { return high ? a >> 16 | (b & 0xFFFF0000) : (a & 0xFFFF) | b << 16; }

DEVICE u32 pack_bf16(float low, float high) {
#if defined(__gfx950__) && defined(__AMDGPU__)
  typedef __bf16 Pair __attribute__((ext_vector_type(2)));
  return __builtin_bit_cast(u32, (Pair{(__bf16)low, (__bf16)high}));
#else
  auto round = [](float x) { return x != x ? 0x7FFF : (to_bits(x) + 0x7FFF + (to_bits(x) >> 16 & 1)) >> 16; };
  return round(low) | round(high) << 16;
#endif
}
