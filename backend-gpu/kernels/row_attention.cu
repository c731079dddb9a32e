// Causal attention on the ordinary cores, without a score matrix. It serves the heads that `flash_attention.cu`
// cannot take.
//
// A block owns one row of a result, and meets the rows that it depends on THREADS at a time. First each thread works
// out the weight of one of them. Then each thread adds up one column of them all.

enum { FORWARD, QUERY_GRADIENT, KEY_GRADIENTS };
constexpr int MAX_SIZE = 256, PER_THREAD = MAX_SIZE / THREADS;

struct Shared { float probabilities[THREADS], grad_scores[THREADS], peaks[WAVES], sums[WAVES]; };
constexpr int RESIDENT_BLOCKS = 1;

DEVICE float dot(const bf16* a, const bf16* b, int size) {
  float sum = 0;
  for (int first = 0; first < size; first += 8) {
    const auto x = load8(a + first, size - first), y = load8(b + first, size - first);
    UNROLLED for (int i = 0; i < 8; ++i) sum = fused(x[i], y[i], sum);
  }
  return sum;
}

// This thread's columns of a row of results.
struct Row {
  int size;
  float sums[PER_THREAD] = {};

  DEVICE void add(const float* weights, int count, const bf16* rows, i64 stride) {
    UNROLLED for (int j = 0; j < PER_THREAD; ++j) {
      const int column = thread_index() + j * THREADS;
      for (int i = 0; i < count && column < size; ++i) sums[j] = fused(weights[i], rows[i * stride + column], sums[j]);
    }
  }
  DEVICE void multiply(float factor) {
    UNROLLED for (int j = 0; j < PER_THREAD; ++j) sums[j] *= factor;
  }
  DEVICE void store(bf16* to) const {
    UNROLLED for (int j = 0; j < PER_THREAD; ++j) {
      if (thread_index() + j * THREADS < size) to[thread_index() + j * THREADS] = sums[j];
    }
  }
};

// The row that a block owns. The block's index is also the place of a query's statistics.
struct Place {
  int token, head, batch;
  DEVICE Place(int tokens, int heads)
      : token(block_index() % tokens), head(block_index() / tokens % heads), batch(block_index() / tokens / heads) {}
};

DEVICE void forward(const Arguments& p, Shared& s) {
  const auto [query, head, batch] = Place(p.queries, p.heads);
  const int kv_head = head / (p.heads / p.kv_heads), seen = query + 1;

  Row out = {p.value_size};
  float peak = LOWEST, total = 0;
  for (int first = reach_of(p, batch, query).first; first < seen; first += THREADS) {
    const int key = first + thread_index();
    const float score = key < seen ? dot(p.q.at(batch, query, head), p.k.at(batch, key, kv_head), p.size) * p.scale : LOWEST;
    const float higher = maximum(peak, across_block(score, Max(), s.peaks)), fading = fast_exp(peak - higher);
    const float weight = s.probabilities[thread_index()] = key < seen ? fast_exp(score - higher) : 0;
    total = total * fading + across_block(weight, Sum(), s.sums), peak = higher;
    out.multiply(fading);
    out.add(s.probabilities, lesser(seen - first, THREADS), p.v.at(batch, first, kv_head), p.v.token_stride);
  }
  out.multiply(1 / total);
  out.store(p.out.at(batch, query, head));
  if (thread_index() == 0) p.log_sum_exp[block_index()] = peak + logarithm(total);
}

// Leaves the probability of one query and key, and the gradient of their GEMM, in this thread's slots.
DEVICE void weigh(const Arguments& p, Shared& s, int batch, int query, int head, int key, float delta) {
  const int kv_head = head / (p.heads / p.kv_heads);
  const float score = dot(p.q.at(batch, query, head), p.k.at(batch, key, kv_head), p.size) * p.scale;
  const float probability = fast_exp(score - p.log_sum_exp[((i64)batch * p.heads + head) * p.queries + query]);
  const float grad_probability = dot(p.grad_out.at(batch, query, head), p.v.at(batch, key, kv_head), p.value_size);
  s.probabilities[thread_index()] = probability;
  s.grad_scores[thread_index()] = probability * (grad_probability - delta) * p.scale;
}

DEVICE void query_gradient(const Arguments& p, Shared& s) {
  const auto [query, head, batch] = Place(p.queries, p.heads);
  const float delta = dot(p.grad_out.at(batch, query, head), p.out.at(batch, query, head), p.value_size);
  if (thread_index() == 0) p.deltas[block_index()] = delta;

  Row grad_q = {p.size};
  for (int first = reach_of(p, batch, query).first; first <= query; first += THREADS) {
    const int count = lesser(query + 1 - first, THREADS);
    if (thread_index() < count) weigh(p, s, batch, query, head, first + thread_index(), delta);
    barrier();
    grad_q.add(s.grad_scores, count, p.k.at(batch, first, head / (p.heads / p.kv_heads)), p.k.token_stride);
    barrier();
  }
  grad_q.store(p.grad_q.at(batch, query, head));
}

DEVICE void key_gradients(const Arguments& p, Shared& s) {
  const auto [key, kv_head, batch] = Place(p.keys, p.kv_heads);
  const int group = p.heads / p.kv_heads, end = reach_of(p, batch, key).last + 1;

  Row grad_k = {p.size}, grad_v = {p.value_size};
  for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
    const float* const deltas = p.deltas + ((i64)batch * p.heads + head) * p.queries;
    for (int first = key; first < end; first += THREADS) {
      const int count = lesser(end - first, THREADS), query = first + thread_index();
      if (query < end) weigh(p, s, batch, query, head, key, deltas[query]);
      barrier();
      grad_k.add(s.grad_scores, count, p.q.at(batch, first, head), p.q.token_stride);
      grad_v.add(s.probabilities, count, p.grad_out.at(batch, first, head), p.grad_out.token_stride);
      barrier();
    }
  }
  grad_k.store(p.grad_k.at(batch, key, kv_head));
  grad_v.store(p.grad_v.at(batch, key, kv_head));
}

DEVICE void run(const Arguments& p, Shared& s) {
  if constexpr (PASS == FORWARD) forward(p, s);
  else if constexpr (PASS == QUERY_GRADIENT) query_gradient(p, s);
  else key_gradients(p, s);
}
