// The largest log-sum-exp of each head. A block takes one head.
#read log_sum_exp
#write maxima
#numbers factor:f32
#entries head_maxima

fn head_maxima() {
  let shape = p.log_sum_exp.shape;
  var largest = maxima(0, block);
  for (var i = thread; i < shape.y * shape.w; i += THREADS) {
    let value = log_sum_exp_at(vec4(0, i / shape.w, block, i % shape.w));
    if magnitude(value) <= INFINITY { largest = max(largest, p.factor * value); }
  }
  largest = across_block(largest, true);
  if thread == 0 { set_maxima(0, block, largest); }
}
