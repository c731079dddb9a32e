// Moves tokens to their experts' rows, and back.
#read x sources groups weights rows slots addend grad_out
#write plain out grad_weights
#include groups
#numbers top_k:u32
#entries dispatch combine combine_backward

fn weight(t: u32, k: u32) -> f32 {
  if has(p.weights) { return weights(t, k); }
  return 1;
}

fn dispatch() {
  let at = unravel(index(), p.plain.shape);
  if at.x > 0 || is_spare(at.z) { return; }
  let assignment = sources_int(0, at.z);
  let t = assignment / p.top_k;
  var value = select(not_a_number(), 0, assignment >= SIGN);
  if assignment < SIGN && t < p.x.shape.z { value = weight(t, assignment % p.top_k) * x(t, at.w); }
  set_plain_at(at, value);
}

fn slotted(t: u32, k: u32, column: u32) -> f32 {
  if slots_int(t, k) < p.rows.shape.z { return rows(slots_int(t, k), column); }
  return not_a_number();
}

fn combine() {
  let at = unravel(index(), p.out.shape);
  if at.x > 0 { return; }
  var sum = 0f;
  for (var k = 0u; k < p.slots.shape.w; k++) { sum += weight(at.z, k) * slotted(at.z, k, at.w); }
  if has(p.addend) { sum += addend_at(at); }
  set_out_at(at, sum);
}

// A block takes an assignment.
fn combine_backward() {
  let at = unravel(block, p.slots.shape);
  var sum = 0f;
  for (var i = thread; i < p.rows.shape.w; i += THREADS) { sum += grad_out(at.z, i) * slotted(at.z, at.w, i); }
  sum = across_block(sum, false);
  if thread == 0 { set_grad_weights_at(at, sum); }
}
