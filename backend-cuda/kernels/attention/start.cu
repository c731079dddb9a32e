// Finds the `Starts` of a tile of queries, and clears its `Sums`.

constexpr int THREADS = 256, SHARERS = VALUE_SIZE / 8, ROUNDS = QUERIES * SHARERS / THREADS;  // SHARERS take a query.
extern "C" { __device__ u32 shared_bytes = 0; }

extern "C" __global__ void __launch_bounds__(THREADS) attention_start(const __grid_constant__ Problem p) {
  portable::await_stream();
  const QueryTile at(p);
  auto row = [](int round) { return (round * THREADS + (int)threadIdx.x) / SHARERS; };
  float deltas[ROUNDS] = {}, logarithms[ROUNDS];
  UNROLLED for (int i = 0; i < ROUNDS; ++i) {
    const int query = min(at.first + row(i), p.tokens - 1);
    auto load = [&](const Heads& from) { return portable::load8(from.at(at.batch, query, at.head) + threadIdx.x % SHARERS * 8, 8); };
    const auto out = load(p.out_heads), grad_out = load(p.grad_out_heads);
    logarithms[i] = p.log_sum_exp[((i64)at.batch * p.heads + at.head) * p.tokens + query];
    UNROLLED for (int j = 0; j < 8; ++j) deltas[i] = fmaf(out[j], grad_out[j], deltas[i]);
  }

  float4* const sums = (float4*)&p.sums[at.index];
  UNROLLED for (int i = 0; i < sizeof(Sums) / 16; i += THREADS) sums[i + threadIdx.x] = {};
  UNROLLED for (int i = 0; i < ROUNDS; ++i) {
    UNROLLED for (int mask = SHARERS / 2; mask > 0; mask /= 2) deltas[i] += __shfl_xor_sync(~0u, deltas[i], mask);
    const bool exists = at.first + row(i) < p.tokens;
    if (threadIdx.x % SHARERS == 0) p.starts[at.index].scores[row(i)] = exists ? -logarithms[i] / p.scale : 0;
    if (threadIdx.x % SHARERS == 1) p.starts[at.index].grad_weights[row(i)] = exists ? -deltas[i] : 0;
  }
}
