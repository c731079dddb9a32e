// out = the sum of split-K's partial results, in their order, plus an addend. A thread takes four neighbours in a row.

using portable::u8, portable::u32, portable::i64, portable::from_bits, portable::pack_bf16;
constexpr int THREADS = 256;

struct Arguments {
  const float4* partials;  // [count][fours]
  u8* out;
  const u8* addend;  // May be null, or `out`.
  i64 out_stride, addend_stride;  // In bytes.
  int count, fours, fours_in_row, out_f32;
};

extern "C" { __device__ u32 shared_bytes = 0; }

extern "C" __global__ void __launch_bounds__(THREADS) split_k_reduce(const __grid_constant__ Arguments p) {
  portable::await_stream();
  const int index = blockIdx.x * THREADS + threadIdx.x, row = index / p.fours_in_row, four = index % p.fours_in_row;
  if (index >= p.fours) return;

  float4 sum = {};
  if (p.addend && p.out_f32) {
    sum = ((const float4*)(p.addend + row * p.addend_stride))[four];
  } else if (p.addend) {
    const uint2 pairs = ((const uint2*)(p.addend + row * p.addend_stride))[four];
    sum = {from_bits(pairs.x << 16), from_bits(pairs.x & 0xFFFF0000), from_bits(pairs.y << 16), from_bits(pairs.y & 0xFFFF0000)};
  }
  _Pragma("unroll 4") for (int split = 0; split < p.count; ++split) {
    const float4 term = p.partials[(i64)split * p.fours + index];
    sum.x += term.x, sum.y += term.y, sum.z += term.z, sum.w += term.w;
  }
  if (p.out_f32) ((float4*)(p.out + row * p.out_stride))[four] = sum;
  else ((uint2*)(p.out + row * p.out_stride))[four] = {pack_bf16(sum.x, sum.y), pack_bf16(sum.z, sum.w)};
}
