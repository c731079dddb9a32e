// Turns the `Sums` of a tile of queries into their gradient. A thread takes 16 values of each of two queries.

constexpr int THREADS = SIZE / 16 * QUERIES / 2;
extern "C" { __device__ u32 shared_bytes = 0; }

extern "C" __global__ void __launch_bounds__(THREADS) attention_finish(const __grid_constant__ Problem p) {
  portable::await_stream();
  const QueryTile at(p);
  const int column = threadIdx.x % (SIZE / 16) * 16, pair = threadIdx.x / (SIZE / 16);
  const float4* const fours = p.sums[at.index].fours[column / 64 + pair / 32][column / 16 % 4][pair / 4 % 8] + pair % 4;
  float values[2][16];
  UNROLLED for (int i = 0; i < 8; ++i) {
    const float4 four = fours[4 * i];
    values[0][i] = four.x, values[1][i] = four.y, values[0][i + 8] = four.z, values[1][i + 8] = four.w;
  }

  UNROLLED for (int i = 0; i < 4; ++i) {
    const int query = at.first + 2 * pair + i / 2, first = i % 2 * 8;
    const auto eight = portable::Eight<portable::bf16>::from([&](int j) { return values[i / 2][first + j] * p.scale; });
    if (query < p.tokens) __stcg((uint4*)(p.grad_q_heads.at(at.batch, query, at.head) + column + first), (const uint4&)eight);
  }
}
