// The arguments of both attention kernels.

struct Heads {
  bf16* data;
  i64 batch_stride, token_stride, head_stride;
  DEVICE bf16* at(int batch, int token, int head) const {
    return data + batch * batch_stride + token * token_stride + head * head_stride;
  }
};

struct Arguments {
  Heads q, k, v, out, grad_out, grad_q, grad_k, grad_v;
  float* log_sum_exp;
  float* deltas;         // What the pass over the queries leaves for those over the keys, such as grad_out . out.
  const int* positions;  // May be null.
  int batch, queries, keys, heads, kv_heads, size, value_size;
  float scale;
};
