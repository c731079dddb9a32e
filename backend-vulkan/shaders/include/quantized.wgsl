// Reads the quantized view `$`.

fn $_code(at: vec4u) -> f32 { return decode(format_of(p.$.dtype), vec4($_byte(at))).x; }

fn $_value(at: vec4u) -> f32 {
  let scale_block = scale_block_of(p.$_scales, at);
  if p.$_scales.dtype == E8M0 { return times_power($_code(at), $_scales_byte(scale_block)); }
  return $_code(at) * real($_scales_words[place(p.$_scales, scale_block)]);
}
