// RMSNorm. A block takes a token, but for the weight's gradient, where a thread takes a column of some tokens.
#read x weight grad_out grad_residual
#write rstd plain partials
#numbers epsilon:f32
#entries rms_norm rms_norm_backward rms_norm_weights

fn rms_norm() {
  let width = p.x.shape.w;
  var squares = 0f;
  for (var i = thread; i < width; i += THREADS) { squares += x(block, i) * x(block, i); }
  let factor = inverseSqrt(across_block(squares, false) / f32(width) + p.epsilon);
  if thread == 0 { set_rstd(0, block, factor); }
  for (var i = thread; i < width; i += THREADS) { set_plain(block, i, x(block, i) * factor * weight(0, i)); }
}

fn rms_norm_backward() {
  let width = p.x.shape.w;
  let factor = rstd(0, block);
  var sum = 0f;
  for (var i = thread; i < width; i += THREADS) { sum += grad_out(block, i) * weight(0, i) * (x(block, i) * factor); }
  let mean = across_block(sum, false) / f32(width);
  for (var i = thread; i < width; i += THREADS) {
    var gradient = factor * (grad_out(block, i) * weight(0, i) - x(block, i) * factor * mean);
    if has(p.grad_residual) { gradient += grad_residual(block, i); }
    set_plain(block, i, gradient);
  }
}

fn rms_norm_weights() {
  let at = unravel(index(), p.partials.shape);
  if at.x > 0 { return; }
  var sum = 0f;
  for (var t = at.y; t < p.x.shape.z; t += p.partials.shape.y) { sum += grad_out(t, at.w) * (x(t, at.w) * rstd(0, t)); }
  set_partials_at(at, sum);
}
