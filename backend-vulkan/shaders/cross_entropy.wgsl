// A block takes a token.
#read targets gradient_scale
#write logits losses
#entries cross_entropy

fn cross_entropy() {
  let classes = p.logits.shape.w;
  let wanted = targets_int(0, block);
  var peak = LOWEST;
  for (var c = thread; c < classes; c += THREADS) { peak = max(peak, logits(block, c)); }
  peak = across_block(peak, true);
  var total = 0f;
  for (var c = thread; c < classes; c += THREADS) { total += exp(logits(block, c) - peak); }
  total = across_block(total, false);

  let without_target = select(not_a_number(), 0, wanted >= SIGN);
  // The thread that will overwrite the target's logit reads it.
  if thread == wanted % THREADS {
    var loss = without_target;
    if wanted < classes { loss = log(total) - (logits(block, wanted) - peak); }
    set_losses(0, block, loss);
  }
  if !has(p.gradient_scale) { return; }
  for (var c = thread; c < classes; c += THREADS) {
    let gradient = (exp(logits(block, c) - peak) / total - f32(c == wanted)) * gradient_scale(0, 0);
    set_logits(block, c, select(without_target, gradient, wanted < classes));
  }
}
