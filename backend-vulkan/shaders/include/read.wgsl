// Reads the view `$`, of f32, BF16 or i32.

@group(0) @binding(BINDING) var<storage, ACCESS> $_halves: array<u16>;
@group(0) @binding(BINDING) var<storage, ACCESS> $_words: array<u32>;
@group(0) @binding(BINDING) var<storage, ACCESS> $_pairs: array<vec2u>;
@group(0) @binding(BINDING) var<storage, ACCESS> $_quads: array<vec4u>;

fn $_at(at: vec4u) -> f32 {
  let i = place(p.$, at);
  if p.$.dtype == BF16 { return real(u32($_halves[i]) << 16); }
  return real($_words[i]);
}

fn $(row: u32, column: u32) -> f32 { return $_at(vec4(0, 0, row, column)); }

// A negative index is out of every range.
fn $_int(row: u32, column: u32) -> u32 { return $_words[place(p.$, vec4(0, 0, row, column))]; }

fn $_byte(at: vec4u) -> u32 {
  let i = place(p.$, at);
  return extractBits($_words[i / 4], i % 4 * 8, 8);
}
