// AMD's gfx942 and gfx950, compiled as HIP without its headers.

constexpr int LANES = 64;
#define DEVICE __attribute__((device, always_inline)) inline
#define OFFSET_OF(type, field) __builtin_offsetof(type, field)
#define ENTRY(name) \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(THREADS, THREADS))) void name(const Arguments a) { \
    __attribute__((shared)) Shared s; \
    run(a, s); \
  }

DEVICE int thread_index() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE u32 block_index() { return __builtin_amdgcn_workgroup_id_x(); }
// A barrier ignores which lanes are active, so a branch around one must be a scalar branch.
DEVICE int same_in_wave(int x) { return __builtin_amdgcn_readfirstlane(x); }
DEVICE void barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
DEVICE u32 shuffle_xor(u32 value, int mask) {
  return __builtin_amdgcn_ds_bpermute((thread_index() % LANES ^ mask) * 4, value);
}
// With the default scope, the whole system, LLVM 19 and 20 make a maximum a loop of compare-and-swap.
DEVICE void atomic_max(u32* at, u32 value) { __hip_atomic_fetch_max(at, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT); }
DEVICE u32 atomic_add(u32* at, u32 value) { return __hip_atomic_fetch_add(at, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT); }
DEVICE void post(u32* at, u32 value) { __hip_atomic_store(at, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT); }
DEVICE u32 peek(const u32* at) { return __hip_atomic_load(at, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT); }

// Waits until no more than so many of the wave's accesses to global memory are in flight. Loads return in order.
template <int IN_FLIGHT> DEVICE void await_memory() {
  constexpr int NO_OTHER_COUNTER = 0xF70;
  __builtin_amdgcn_s_waitcnt(IN_FLIGHT / 16 << 14 | NO_OTHER_COUNTER | IN_FLIGHT % 16);
}

// A barrier does not wait for atomics. Once they are done, all dies see them, so a fence has nothing left to do. A real
// one would write back the die's whole L2, and an acquiring load would invalidate it.
DEVICE void await_atomics() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  await_memory<0>();
}
DEVICE void fence() {}
DEVICE u32 load_fresh(const u32* at) { return peek(at); }
DEVICE void pause() { __builtin_amdgcn_s_sleep(1); }
DEVICE void prefetch(const void*) {}
DEVICE void obscure(u32&) {}

DEVICE u32 to_bits(float x) { return __builtin_bit_cast(u32, x); }
DEVICE float from_bits(u32 x) { return __builtin_bit_cast(float, x); }
DEVICE float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
DEVICE float maximum(float a, float b) { return __builtin_fmaxf(a, b); }
DEVICE float square_root(float x) { return __builtin_sqrtf(x); }
DEVICE float logarithm(float x) { return __builtin_logf(x); }
DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
DEVICE float fast_rsqrt(float x) { return __builtin_amdgcn_rsqf(x); }
DEVICE float fast_divide(float a, float b) { return a * __builtin_amdgcn_rcpf(b); }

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

DEVICE u16 to_f16(float x) { return __builtin_bit_cast(u16, (_Float16)x); }
DEVICE float from_f16(u16 half) { return __builtin_bit_cast(_Float16, half); }

template <int FORMAT> DEVICE u32 pack_fp8(const float* v) {
  // One encoding means FNUZ on gfx942 and OCP on gfx950, so only this line can catch the wrong one.
#ifdef __gfx942__
  static_assert(Fp8<FORMAT>::FNUZ, "gfx942 computes in the FNUZ formats");
#else
  static_assert(!Fp8<FORMAT>::FNUZ, "gfx950 computes in the OCP formats");
#endif
  // The conversion does not saturate. The clamp loses a NaN, which its block's scale keeps.
  auto at = [&](int i) { return __builtin_amdgcn_fmed3f(v[i], -Fp8<FORMAT>::LARGEST, Fp8<FORMAT>::LARGEST); };
  if constexpr (Fp8<FORMAT>::E4M3) {
    return __builtin_amdgcn_cvt_pk_fp8_f32(at(2), at(3), __builtin_amdgcn_cvt_pk_fp8_f32(at(0), at(1), 0, false), true);
  } else {
    return __builtin_amdgcn_cvt_pk_bf8_f32(at(2), at(3), __builtin_amdgcn_cvt_pk_bf8_f32(at(0), at(1), 0, false), true);
  }
}

template <int FORMAT> DEVICE void unpack_fp8(float* v, u32 bytes) {
  constexpr bool E4M3 = Fp8<FORMAT>::E4M3;
  const auto low = E4M3 ? __builtin_amdgcn_cvt_pk_f32_fp8(bytes, false) : __builtin_amdgcn_cvt_pk_f32_bf8(bytes, false);
  const auto high = E4M3 ? __builtin_amdgcn_cvt_pk_f32_fp8(bytes, true) : __builtin_amdgcn_cvt_pk_f32_bf8(bytes, true);
  v[0] = low[0], v[1] = low[1], v[2] = high[0], v[3] = high[1];
}
