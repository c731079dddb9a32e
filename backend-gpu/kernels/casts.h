// The amax of eight values, and their cast to FP8.

// The largest magnitudes at the even and at the odd places.
DEVICE u32 largest_pair(const Eight<bf16>& x) {
  u32 both = 0;
  UNROLLED for (u32 pair : x.pairs) both = max_u16x2(both, pair & 0x7FFF7FFF);
  return both;
}

// The amax of `low` in the low half, and that of `high` in the high half.
DEVICE u32 amaxes_of(const Eight<bf16>& low, const Eight<bf16>& high) {
  const u32 of_low = largest_pair(low), of_high = largest_pair(high);
  return max_u16x2(same_halves(of_low, of_high, false), same_halves(of_low, of_high, true));
}

template <int FORMAT, class F> DEVICE Bytes to_fp8(F value) {
  const auto scaled = Eight<float>::from(value);
  return {pack_fp8<FORMAT>(scaled.values), pack_fp8<FORMAT>(scaled.values + 4)};
}
