// Writes the view `$`.

@group(0) @binding(BINDING) var<storage, read_write> $_atomics: array<atomic<u32>>;

fn set_$_at(at: vec4u, value: f32) {
  let i = place(p.$, at);
  if p.$.dtype == BF16 { $_halves[i] = u16(to_bf16(value)); } else { $_words[i] = bits(value); }
}

fn set_$(row: u32, column: u32, value: f32) { set_$_at(vec4(0, 0, row, column), value); }
fn set_$_int(row: u32, column: u32, value: u32) { $_words[place(p.$, vec4(0, 0, row, column))] = value; }

// Most values raise nothing, and need not queue for the atomic.
fn raise_$(at: vec4u, magnitude: u32) {
  let i = place(p.$, at);
  if magnitude > atomicLoad(&$_atomics[i]) { atomicMax(&$_atomics[i], magnitude); }
}
