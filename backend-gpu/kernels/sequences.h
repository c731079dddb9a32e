// The heads of a batch of sequences, and their documents.

struct Heads {
  bf16* data;
  i64 batch_stride, token_stride, head_stride;
  DEVICE bf16* at(int batch, int token, int head) const {
    return data + batch * batch_stride + token * token_stride + head * head_stride;
  }
};

// The tokens of a sequence that share a document with this one. Whatever the table holds, it is among them.
struct Document { int first, last; };
DEVICE Document find_document(const int* table, int entries, int tokens, int batch, int token) {
  const i64 before = (i64)batch * tokens, own = lesser(token, tokens - 1);
  int low = 0, high = entries - 1;
  while (high - low > 1) {
    const int middle = low + (high - low) / 2;
    if (table[middle] <= before + own) low = middle;
    else high = middle;
  }
  const i64 first = table[low] - before, last = table[high] - before - 1;
  return {(int)lesser(greater<i64>(first, 0), own), (int)lesser<i64>(greater(last, own), tokens - 1)};
}
