// Four rows by four steps of a GEMM's operand `$`, step by step. The steps stop at `end`.
fn $_operand(matrix: u32, row: u32, step: u32, end: u32) -> mat4x4f {
  if p.$.dtype >= E4M3FN { return transpose($_decoded(matrix, row, step, end)); }
  // A view that is packed along its rows comes with its axes swapped.
  let swapped = p.$_swapped != 0;
  let at = vec4(0, matrix, row, step);
  let piece = $_piece(select(at, at.xywz, swapped), select(vec2(p.$.shape.z, end), vec2(end, p.$.shape.w), swapped));
  if swapped { return piece; }
  return transpose(piece);
}

// Rows are padded with zeros, so only whole words need a check. What lies below the last row goes to no result.
fn $_decoded(matrix: u32, row: u32, step: u32, end: u32) -> mat4x4f {
  if step >= end { return mat4x4f(); }
  let rows = min(row + vec4(0u, 1, 2, 3), vec4(p.$.shape.z - 1));
  let first = vec4(0, matrix, 0, step);
  let i = (place(p.$, first) + rows * p.$.strides.z) / 4;
  let words = vec4($_words[i.x], $_words[i.y], $_words[i.z], $_words[i.w]);

  let scale_blocks = place(p.$_scales, scale_block_of(p.$_scales, first)) + (rows >> p.$_scales.unit.xxxx) * p.$_scales.strides.z;
  let mx = p.$_scales.dtype == E8M0;
  let j = select(scale_blocks, scale_blocks / 4, mx);
  var scales = vec4($_scales_words[j.x], $_scales_words[j.y], $_scales_words[j.z], $_scales_words[j.w]);
  if mx {
    let bytes = (scales >> (scale_blocks % 4 * 8)) & vec4(0xFFu);
    scales = (bytes << vec4(23u)) | select(vec4u(), vec4(1u << 22), (bytes + 1) % 256 < vec4(2u));
  }
  let format = format_of(p.$.dtype);
  return mat4x4(
    decode(format, bytes_of(words.x)) * real(scales.x), decode(format, bytes_of(words.y)) * real(scales.y),
    decode(format, bytes_of(words.z)) * real(scales.z), decode(format, bytes_of(words.w)) * real(scales.w),
  );
}
