// Division by a number that the launch code knows, in three instructions and not twenty.

struct Divisor {
  u32 value, multiplier, shift;

  // Of a number below 2^31.
  DEVICE u32 quotient(u32 number) const { return (u32)((u64)(2 * number) * multiplier >> 32) >> shift; }
  DEVICE u32 remainder(u32 number) const { return number - quotient(number) * value; }
};
