// Going backward, one launch chains the positions of each token. In the next, the first of each chain adds it up, so the
// sum is repeatable and rounded once.
#read tokens table grad_out
#write out links grad_table
#entries embedding link_tokens embedding_backward

fn embedding() {
  let at = unravel(index(), p.out.shape);
  if at.x > 0 { return; }
  let token = tokens_int(0, at.z);
  var value = not_a_number();
  if token < p.table.shape.z { value = table(token, at.w); }
  set_out_at(at, value);
}

// The first position with the same token after the block's own, and the first before it.
var<workgroup> others: array<atomic<u32>, 2>;

fn link_tokens() {
  let count = p.tokens.shape.w;
  if thread < 2 { atomicStore(&others[thread], count); }
  workgroupBarrier();
  var own = vec2(count);
  for (var i = thread; i < count; i += THREADS) {
    if tokens_int(0, i) == tokens_int(0, block) { own = select(own, min(own, vec2(i)), vec2(i > block, i < block)); }
  }
  atomicMin(&others[0], own.x);
  atomicMin(&others[1], own.y);
  workgroupBarrier();
  if thread < 2 { set_links_int(block, thread, atomicLoad(&others[thread])); }
}

fn embedding_backward() {
  let at = unravel(index(), p.grad_out.shape);
  if at.x > 0 { return; }
  let count = p.tokens.shape.w;
  let token = tokens_int(0, at.z);
  if token >= p.grad_table.shape.z || links_int(at.z, 1) < count { return; }
  var sum = grad_table(token, at.w);
  for (var position = at.z; position < count; position = links_int(position, 0)) { sum += grad_out(position, at.w); }
  set_grad_table(token, at.w, sum);
}
