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
  const int* documents;  // Only with DOCUMENTS.
  int entries, batch, queries, keys, heads, kv_heads, size, value_size;
  float scale;
};

// The tokens of a sequence that share a document with this one. Whatever the table holds, it is among them.
struct Document { int first, last; };
DEVICE Document document_of(const Arguments& p, int batch, int token) {
  if (!DOCUMENTS) return {0, p.queries - 1};
  const i64 before = (i64)batch * p.queries, own = lesser(token, p.queries - 1);
  int low = 0, high = p.entries - 1;
  while (high - low > 1) {
    const int middle = low + (high - low) / 2;
    if (p.documents[middle] <= before + own) low = middle;
    else high = middle;
  }
  const i64 first = p.documents[low] - before, last = p.documents[high] - before - 1;
  return {(int)lesser(greater<i64>(first, 0), own), (int)lesser<i64>(greater(last, own), p.queries - 1)};
}
