// A thread takes a token.
#read logits bias grad_weights groups
#write picks weights ranks grad_logits
#numbers softmax:u32 normalize:u32 scale:f32 clusters:u32 kept_clusters:u32 balance:f32
#entries route route_backward

var<private> log_divisor: f32;

fn start(t: u32) {
  if p.softmax == 0 { return; }
  var peak = LOWEST;
  var total = 0f;
  for (var e = 0u; e < p.logits.shape.w; e++) { peak = max(peak, logits(t, e)); }
  for (var e = 0u; e < p.logits.shape.w; e++) { total += exp(logits(t, e) - peak); }
  log_divisor = peak + log(total);
}

fn probability(t: u32, e: u32) -> f32 {
  return select(sigmoid(logits(t, e)), exp(logits(t, e) - log_divisor), p.softmax != 0);
}

fn factor() -> f32 { return select(p.scale, 1, p.scale == 0); }

// Scores are kept as integers of the same order, in which a NaN has a place too. 0 is below them all.
fn to_rank(score: f32) -> u32 { return max(select(bits(score) | SIGN, ~bits(score), bits(score) >= SIGN), 1); }
fn to_score(rank: u32) -> f32 { return real(select(~rank, rank & ~SIGN, rank >= SIGN)); }

// The first of the highest among `count` of a token's ranks, but for the one that is `skipped`.
fn best(t: u32, first: u32, count: u32, skipped: u32) -> u32 {
  var found = vec2(first, 0);
  for (var i = first; i < first + count; i++) {
    if i != skipped && ranks_int(t, i) > found.y { found = vec2(i, ranks_int(t, i)); }
  }
  return found.x;
}

// The ranks of the clusters follow those of the experts.
fn rule_out_clusters(t: u32, experts: u32) {
  let size = experts / p.clusters;
  for (var c = 0u; c < p.clusters; c++) {
    let first = best(t, c * size, size, experts);
    let second = best(t, c * size, size, first);
    set_ranks_int(t, experts + c, to_rank(to_score(ranks_int(t, first)) + to_score(ranks_int(t, second))));
  }
  for (var kept = 0u; kept < p.kept_clusters; kept++) { set_ranks_int(t, best(t, experts, p.clusters, 0), 0); }
  for (var e = 0u; e < experts; e++) {
    if ranks_int(t, experts + e / size) != 0 { set_ranks_int(t, e, 0); }
  }
}

fn route() {
  let t = index();
  let experts = p.logits.shape.w;
  if t >= p.logits.shape.z { return; }
  start(t);
  var scale = factor();
  for (var e = 0u; e < experts; e++) {
    var score = probability(t, e);
    if max(magnitude(score), magnitude(logits(t, e))) > INFINITY { scale = not_a_number(); }
    if has(p.bias) { score += bias(0, e); }
    set_ranks_int(t, e, to_rank(score));
  }
  if p.clusters > 0 { rule_out_clusters(t, experts); }

  var total = 0f;
  for (var k = 0u; k < p.picks.shape.w; k++) {
    let expert = best(t, 0, experts, experts);
    set_ranks_int(t, expert, 0);
    set_picks_int(t, k, expert);
    total += probability(t, expert);
  }
  let divisor = select(1, total + 1e-20, p.normalize != 0);
  for (var k = 0u; k < p.picks.shape.w; k++) { set_weights(t, k, probability(t, picks_int(t, k)) / divisor * scale); }
}

// The factor on an expert's share of the probability in the loss that evens out the load.
fn pressure(e: u32) -> f32 {
  if !has(p.groups) { return 0; }
  let tokens = f32(p.picks.shape.z);
  return p.balance / tokens * f32(groups_int(e, 1)) * f32(p.logits.shape.w) / (tokens * f32(p.picks.shape.w));
}

// `all` and `picked` are the sums that divide, each with the weighted sum of the gradients of its quotients.
fn grad_probability(t: u32, e: u32, all: vec2f, picked: vec2f) -> f32 {
  var gradient = (pressure(e) - all.y / all.x) / all.x;
  for (var k = 0u; k < p.picks.shape.w; k++) {
    if picks_int(t, k) == e { gradient += (grad_weights(t, k) * factor() - picked.y / picked.x) / picked.x; }
  }
  return gradient;
}

fn route_backward() {
  let t = index();
  let experts = p.logits.shape.w;
  if t >= p.logits.shape.z { return; }
  start(t);
  var all = vec2(1e-20f, 0);
  var picked = vec2(1e-20f, 0);
  var stray = false;
  for (var e = 0u; e < experts; e++) { all += vec2(1, pressure(e)) * probability(t, e); }
  for (var k = 0u; k < p.picks.shape.w; k++) {
    stray |= picks_int(t, k) >= experts;
    picked += vec2(1, grad_weights(t, k) * factor()) * probability(t, min(picks_int(t, k), experts - 1));
  }
  if p.normalize == 0 { picked = vec2(1, 0); }

  var mean = 0f;
  for (var e = 0u; e < experts * p.softmax; e++) { mean += grad_probability(t, e, all, picked) * probability(t, e); }
  for (var e = 0u; e < experts; e++) {
    let gradient = grad_probability(t, e, all, picked);
    let own = probability(t, e);
    let result = own * select(gradient * (1 - own), gradient - mean, p.softmax != 0);
    set_grad_logits(t, e, select(result, not_a_number(), stray));
  }
}
