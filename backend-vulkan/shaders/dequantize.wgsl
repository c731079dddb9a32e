#read x x_scales
#write out
#include fp8 quantized:x
#entries dequantize

fn dequantize() {
  let at = unravel(index(), p.out.shape);
  if at.x == 0 { set_out_at(at, x_value(at)); }
}
