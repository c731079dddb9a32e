// The arguments of the kernels for attention without a cache.

struct Arguments {
  Heads q, k, v, out, grad_out, grad_q, grad_k, grad_v;
  float* log_sum_exp;
  float* deltas;         // What the pass over the queries leaves for those over the keys, such as grad_out . out.
  const int* documents;  // Only with DOCUMENTS.
  int entries, batch, queries, keys, heads, kv_heads, size, value_size;
  float scale;
};

constexpr bool BOUNDED = DOCUMENTS || WINDOW > 0;  // Whether the mask is more than causal.

DEVICE Reach reach_of(const Arguments& p, int batch, int token) {
  return find_reach<DOCUMENTS, WINDOW>(p.documents, p.entries, p.queries, batch, token);
}
