// `silu(gate) * up`, or with `grad_out` its gradient.
#read gate_up grad_out groups
#write plain
#include groups
#entries swiglu

fn swiglu() {
  let hidden = p.gate_up.shape.w / 2;
  let t = index() / hidden;
  let i = index() % hidden;
  if t >= p.gate_up.shape.z || is_spare(t) { return; }
  let gate = gate_up(t, i);
  let up = gate_up(t, hidden + i);
  let s = sigmoid(gate);
  if !has(p.grad_out) {
    set_plain(t, i, gate * s * up);
    return;
  }
  set_plain(t, i, grad_out(t, i) * up * s * (1 + gate * (1 - s)));
  set_plain(t, hidden + i, grad_out(t, i) * gate * s);
}
