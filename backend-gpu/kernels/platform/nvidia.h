// NVIDIA from sm_89 on, compiled by NVRTC.

constexpr int LANES = 32;
constexpr bool MX_UNITS = __CUDA_ARCH__ / 100 == 12;  // Those of sm_100 take scales only through tcgen05.
// A limit to RESIDENT_BLOCKS. With four producers, sm_100 spills, and Ada and sm_120 lack the shared memory.
constexpr int MOST_BLOCKS = __CUDA_ARCH__ == 900 ? 4 : 3;
#define DEVICE __device__ __forceinline__
#define OFFSET_OF(type, field) __INTADDR__(&((type*)0)->field)
#define ENTRY(name) \
  extern "C" { __device__ u32 shared_bytes = sizeof(Shared); } \
  extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS < MOST_BLOCKS ? RESIDENT_BLOCKS : MOST_BLOCKS) \
  name(const __grid_constant__ Arguments a) { \
    extern __shared__ __align__(16) Shared s[]; \
    await_stream(); \
    run(a, s[0]); \
  }

// From sm_90 on, a kernel is launched while the one before it ends. So each calls this before it touches global memory,
// and none loads through the read-only cache.
DEVICE void await_stream() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE int thread_index() { return threadIdx.x; }
DEVICE u32 block_index() { return blockIdx.x; }
DEVICE int same_in_wave(int x) { return x; }
DEVICE void barrier() { __syncthreads(); }
DEVICE u32 shuffle_xor(u32 value, int mask) { return __shfl_xor_sync(~0u, value, mask); }
DEVICE void atomic_max(u32* at, u32 value) { atomicMax(at, value); }
DEVICE u32 atomic_add(u32* at, u32 value) { return atomicAdd(at, value); }
DEVICE void await_atomics() {}  // The fence after the barrier covers them.
DEVICE void fence() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
DEVICE u32 load_fresh(const u32* at) {
  u32 value;
  asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(value) : "l"(at) : "memory");
  return value;
}
DEVICE void post(u32* at, u32 value) { *(volatile u32*)at = value; }
DEVICE u32 peek(const u32* at) { return *(const volatile u32*)at; }
DEVICE void pause() {}
DEVICE void prefetch(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }
DEVICE void obscure(u32& x) { asm("" : "+r"(x)); }

DEVICE u32 to_bits(float x) { return __float_as_uint(x); }
DEVICE float from_bits(u32 x) { return __uint_as_float(x); }
DEVICE float fused(float a, float b, float c) { return fmaf(a, b, c); }
DEVICE float maximum(float a, float b) { return fmaxf(a, b); }
DEVICE float square_root(float x) { return sqrtf(x); }
DEVICE float logarithm(float x) { return logf(x); }
DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
}
DEVICE float fast_rsqrt(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
}
DEVICE float fast_divide(float a, float b) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(b));
  return a * b;
}

DEVICE u32 max_u16x2(u32 a, u32 b) { return __vmaxu2(a, b); }

DEVICE u32 same_halves(u32 a, u32 b, bool high) { return __byte_perm(a, b, high ? 0x7632 : 0x5410); }

DEVICE u32 pack_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE u16 to_f16(float x) {
  u16 half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
  return half;
}

DEVICE float from_f16(u16 half) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(half));
  return x;
}

template <int FORMAT> DEVICE u32 pack_fp8(const float* v) {
  static_assert(!Fp8<FORMAT>::FNUZ, "NVIDIA computes in the OCP formats");
  u32 bytes;
#define CONVERT(type) \
  asm("{.reg .b16 l, h; cvt.rn.satfinite." type ".f32 l, %2, %1; cvt.rn.satfinite." type ".f32 h, %4, %3;" \
      "mov.b32 %0, {l, h};}" : "=r"(bytes) : "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]))
  if constexpr (FORMAT == E4M3FN) CONVERT("e4m3x2");
  else CONVERT("e5m2x2");
#undef CONVERT
  return bytes;
}

template <int FORMAT> DEVICE void unpack_fp8(float* v, u32 bytes) {
  UNROLLED for (int i = 0; i < 2; ++i) {
    u32 halves;
    if constexpr (FORMAT == E4M3FN) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"((u16)(bytes >> 16 * i)));
    else asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(halves) : "h"((u16)(bytes >> 16 * i)));
    v[2 * i] = from_f16(halves), v[2 * i + 1] = from_f16(halves >> 16);
  }
}

// 16x8 accumulators over 32 bytes. With g = lane / 4 and t = lane % 4, a lane has columns 2t and 2t + 1 of rows g and g + 8.
// It gives words t and t + 4 of column g of b, and of those two rows of a, the rows taking turns.
template <int FIRST, int SECOND> DEVICE void mma_16x8(float* upper, float* lower, const u32* a, const u32* b) {
#define MMA(depth, types) \
  asm("mma.sync.aligned.m16n8k" #depth ".row.col.f32." types ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (FIRST == BF16) MMA(16, "bf16.bf16");
  else if constexpr (FIRST == E4M3FN && SECOND == E4M3FN) MMA(32, "e4m3.e4m3");
  else if constexpr (FIRST == E4M3FN) MMA(32, "e4m3.e5m2");
  else if constexpr (SECOND == E4M3FN) MMA(32, "e5m2.e4m3");
  else MMA(32, "e5m2.e5m2");
#undef MMA
}

// The same with E8M0 scales. Among the four lanes that share g, those of pair A_PAIR give the scales of rows g and g + 8,
// and lane B_LANE gives that of column g.
template <int FIRST, int SECOND, int A_PAIR, int B_LANE>
DEVICE void scaled_mma_16x8(float* upper, float* lower, const u32* a, const u32* b, u32 a_scale, u32 b_scale) {
#define MMA(types) \
  asm("mma.sync.aligned.m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X.f32." types ".f32.ue8m0" \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, %10, {0, %12}, %11, {0, %13};" \
      : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(a_scale), "r"(b_scale), "n"(A_PAIR), "n"(B_LANE))
  if constexpr (FIRST == E4M3FN && SECOND == E4M3FN) MMA("e4m3.e4m3");
  else if constexpr (FIRST == E4M3FN) MMA("e4m3.e5m2");
  else if constexpr (SECOND == E4M3FN) MMA("e5m2.e4m3");
  else MMA("e5m2.e5m2");
#undef MMA
}
