// How AMD's own kernels hold the compiler to their order of work.

#ifdef __gfx950__
constexpr bool GFX950 = true;
#else
constexpr bool GFX950 = false;
#endif

// No instruction is moved across this.
DEVICE void keep_order() { __builtin_amdgcn_sched_barrier(0); }
// The same, but vector and scalar arithmetic may cross, to fill the time of MFMAs.
DEVICE void keep_order_of_reads() { __builtin_amdgcn_sched_barrier(0x406); }

#ifdef __AMDGPU__
// The value is in its registers by here, whole, and not paired with another in a packed instruction.
template <class T> DEVICE void pin(T& x) { asm volatile("" : "+v"(x)); }
#endif

DEVICE void end_half_phase() {
  keep_order();
  barrier();
  keep_order();
}
