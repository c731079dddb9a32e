// Hopper's products, in which a warpgroup takes 64 rows and 32 bytes of K. WGMMA_TYPES is the opcode from its depth on,
// and WGMMA_TAIL its last operands.

// A descriptor's high word says: 128-byte swizzle, and 1,024 bytes from one run of 8 rows to the next.
#define WGMMA(width, sums, a, b, add) \
  "{.reg .b64 a, b; mov.b64 a, {" a ", 0x40000040}; mov.b64 b, {" b ", 0x40000040}; .reg .pred add; setp.ne.u32 add, " add ", 0;" \
  "wgmma.mma_async.sync.aligned.m64n" #width WGMMA_TYPES " {" sums "}, a, b, add, 1, 1" WGMMA_TAIL ";}"

DEVICE void wgmma(Accumulator& d, u32 a, u32 b, bool add) {
  asm volatile(WGMMA(128, FIRST_SIXTY "%60,%61,%62,%63", "%64", "%65", "%66") : REGS64(d) : "r"(a), "r"(b), "r"((u32)add));
}
DEVICE void wgmma(Accumulator& left, Accumulator& right, u32 a, u32 b) {
  asm volatile(WGMMA(256, FIRST_SIXTY TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11) "%120,%121,%122,%123,%124,%125,%126,%127",
                     "%128", "%129", "1") : REGS64(left), REGS64(right) : "r"(a), "r"(b));
}
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
// Returns once all but the last N commits are done.
template <int N> DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(N) : "memory"); }

template <int N> DEVICE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N)); }
template <int N> DEVICE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N)); }
