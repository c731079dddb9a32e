// Translates between attention's `documents` and the ragged batch that cuDNN takes.

constexpr int THREADS = 256, TABLES = 5;

struct Arguments {
  const int* documents;
  int* lengths;
  long long* tables;  // Each has the documents' offsets in the elements of one tensor.
  float* by_head;     // [batch, heads, length]
  float* by_token;    // [batch, length, heads]
  long long strides[TABLES], table_stride;
  int entries, batch, heads, length, to_tokens, to_heads;
};

extern "C" { __device__ unsigned shared_bytes = 0; }

extern "C" __global__ void __launch_bounds__(THREADS) ragged(const __grid_constant__ Arguments p) {
  portable::await_stream();
  const long long index = (long long)blockIdx.x * THREADS + threadIdx.x;
  const int tokens = p.batch * p.length;
  if (index < p.entries) {
    // Whatever the table holds, each document lies within the tensors.
    const int start = min(max(p.documents[index], 0), tokens);
    const int end = index + 1 < p.entries ? min(max(p.documents[index + 1], start), tokens) : start;
    p.lengths[index] = min(end - start, p.length);
    for (int table = 0; table < TABLES; ++table) p.tables[table * p.table_stride + index] = start * p.strides[table];
  }
  if (index >= (long long)tokens * p.heads) return;
  const int token = (int)index / p.heads, head = (int)index % p.heads;
  float& other = p.by_head[(token / p.length * p.heads + head) * p.length + token % p.length];
  if (p.to_tokens) p.by_token[index] = other;
  if (p.to_heads) other = p.by_token[index];
}
