// Picks a token's experts, or takes the gradient of its logits. A block is one wave, in which each TEAM of lanes takes a token.

struct Arguments {
  Matrix<float> logits;
  Matrix<Element<GRAD>> grad_logits;
  int* topk_indices;
  float* weights;  // Going BACKWARD, their gradient.
  const float* bias;
  const int* groups;
  int tokens, experts, top_k, clusters, kept_clusters, softmax, normalize;
  float scale, balance;
};
struct Token {
  float p[MOST_EXPERTS], scores[MOST_EXPERTS], cluster_scores[MOST_EXPERTS / 2];
  int kept[MOST_EXPERTS / 2], topk_indices[MOST_EXPERTS];
  int padding[TEAM];  // Gives each team its own banks.
};
struct Shared { Token tokens[THREADS / TEAM]; };
constexpr int RESIDENT_BLOCKS = 1;

// A team past the end repeats the last token, as the whole wave takes part in the reductions. It writes no results.
DEVICE int own_token() { return block_index() * (THREADS / TEAM) + thread_index() / TEAM; }
DEVICE int token(const Arguments& p) { return lesser(own_token(), p.tokens - 1); }
DEVICE bool writes(const Arguments& p) { return own_token() < p.tokens; }

#define EACH(index, count) for (int index = thread_index() % TEAM; index < (count); index += TEAM)

// Reduces `term` over the experts. It is also a barrier.
template <class Combine, class Term> DEVICE float over_experts(const Arguments& p, float value, Combine combine, Term term) {
  EACH(e, p.experts) value = combine(value, term(e));
  barrier();
  return across_wave<TEAM>(value, combine);
}

// Fills `s.p`, and returns its sum, which is NaN if a logit is.
DEVICE float probabilities(const Arguments& p, Token& s) {
  const float* const logits = p.logits[token(p)];
  if (!p.softmax) return over_experts(p, 0, Sum(), [&](int e) { return s.p[e] = 1 / (1 + fast_exp(-logits[e])); });
  const float peak = over_experts(p, LOWEST, Max(), [&](int e) { return logits[e]; });
  const float total = over_experts(p, 0, Sum(), [&](int e) { return fast_exp(logits[e] - peak); });
  return over_experts(p, 0, Sum(), [&](int e) { return s.p[e] = fast_exp(logits[e] - peak) / total; });
}

// How many scores are better than one of them, counted up to `enough`. Of equals the first is better.
DEVICE int rank(const float* scores, int count, int own, int enough) {
  int better = 0;
  for (int i = 0; i < count && better < enough; ++i) better += scores[i] > scores[own] || (scores[i] == scores[own] && i < own);
  return better;
}

// Puts the experts outside the best clusters below all others.
DEVICE void limit_to_clusters(const Arguments& p, Token& s) {
  const int size = p.experts / p.clusters;
  EACH(cluster, p.clusters) {
    float first = LOWEST, second = LOWEST;
    for (int i = 0; i < size; ++i) {
      const float score = s.scores[cluster * size + i];
      second = maximum(second, lesser(first, score)), first = maximum(first, score);
    }
    s.cluster_scores[cluster] = maximum(first + second, LOWEST);
  }
  barrier();
  EACH(cluster, p.clusters) s.kept[cluster] = rank(s.cluster_scores, p.clusters, cluster, p.kept_clusters) < p.kept_clusters;
  barrier();
  EACH(e, p.experts) s.scores[e] = s.kept[e / size] ? s.scores[e] : from_bits(0xFF800000);
  barrier();
}

DEVICE void forward(const Arguments& p, Token& s, int* topk_indices, float* weights, float total) {
  // `maximum` drops a NaN, so that every expert has a score.
  EACH(e, p.experts) s.scores[e] = maximum(s.p[e] + (p.bias ? p.bias[e] : 0), LOWEST);
  barrier();
  if (p.clusters > 0) limit_to_clusters(p, s);
  // Each round takes the first of the best experts that are left. A NaN, which is neither best nor equal, marks it as taken.
  for (int k = 0; k < p.top_k; ++k) {
    const float best = over_experts(p, from_bits(0xFF800000), Max(), [&](int e) { return s.scores[e]; });
    const int expert = -over_experts(p, LOWEST, Max(), [&](int e) { return s.scores[e] == best ? -e : LOWEST; });
    if (expert % TEAM == thread_index() % TEAM) s.topk_indices[k] = expert, s.scores[expert] = not_a_number();
  }
  barrier();
  if (!writes(p)) return;
  EACH(k, p.top_k) {
    topk_indices[k] = s.topk_indices[k];
    float sum = 0;
    for (int i = 0; i < p.top_k; ++i) sum += s.p[s.topk_indices[i]];
    weights[k] = total != total ? total : s.p[s.topk_indices[k]] / (p.normalize ? sum + 1e-20f : 1) * p.scale;
  }
}

DEVICE void backward(const Arguments& p, Token& s, const int* topk_indices, const float* grad_weights, float total) {
  float sum = 0, weighted = 0;
  for (int k = 0; k < p.top_k; ++k) {
    const float picked = (u32)topk_indices[k] < (u32)p.experts ? s.p[topk_indices[k]] : not_a_number();
    sum += picked, weighted = fused(grad_weights[k], picked, weighted);
  }
  const float divisor = p.normalize ? sum + 1e-20f : 1, common = p.normalize || sum != sum ? weighted / divisor : 0;

  auto load = [&](int e) { return p.groups ? p.groups[2 * e + 1] * ((float)p.experts / p.tokens / p.top_k) : 0; };
  const float mean_load = over_experts(p, 0, Sum(), [&](int e) { return load(e) * s.p[e]; }) / total;
  float* const grad_p = s.scores;
  const float mean = over_experts(p, 0, Sum(), [&](int e) {
    grad_p[e] = common != common ? common : p.balance != 0 ? p.balance / p.tokens * (load(e) - mean_load) / total : 0;
    for (int k = 0; k < p.top_k; ++k) grad_p[e] += topk_indices[k] == e ? p.scale * (grad_weights[k] - common) / divisor : 0;
    return grad_p[e] * s.p[e];
  });
  if (!writes(p)) return;
  EACH(e, p.experts) p.grad_logits[token(p)][e] = s.p[e] * (p.softmax ? grad_p[e] - mean : grad_p[e] * (1 - s.p[e]));
}

DEVICE void run(const Arguments& p, Shared& shared) {
  Token& s = shared.tokens[thread_index() / TEAM];
  const i64 first = (i64)token(p) * p.top_k;
  const float total = probabilities(p, s);
  if (BACKWARD) backward(p, s, p.topk_indices + first, p.weights + first, total);
  else forward(p, s, p.topk_indices + first, p.weights + first, total);
}
