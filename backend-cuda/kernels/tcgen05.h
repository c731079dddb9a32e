// The GEMMs of sm_100, which one thread issues for a pair of blocks. Each block has 128 rows of a and half of b in its
// shared memory, and its rows of the accumulators in its tensor memory: 128 rows of 512 words, with the address
// `row << 16 | column`. An address or a descriptor means the same place in both blocks. Copies and GEMMs are asynchronous.

// One whole warp of each block takes all of it, once both blocks run, and leaves its address in shared memory.
DEVICE void take_tensor_memory(u32& to) {
  asm volatile("tcgen05.alloc.cta_group::2.sync.aligned.shared::cta.b32 [%0], 512;" ::"r"(address(&to)) : "memory");
}
// The same warps, once neither block uses it.
DEVICE void free_tensor_memory(u32 start) {
  asm volatile("tcgen05.dealloc.cta_group::2.sync.aligned.b32 %0, 512;" ::"r"(start) : "memory");
}
// A barrier orders accesses to tensor memory only between these two.
DEVICE void before_barrier() { asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory"); }
DEVICE void after_barrier() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }

// At the scope of the cluster. It releases no memory, since `release.cluster` would wait for all of the GPU.
DEVICE void arrive_in_first_block(u64& barrier) {
  asm volatile("{.reg .b32 a; mapa.shared::cluster.u32 a, %0, 0; mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [a];}"
               ::"r"(address(&barrier)) : "memory");
}
// Makes the next such arrival release this block's shared memory.
DEVICE void publish_to_pair() { asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory"); }

// Arrives in both blocks, once all that this thread has issued is done.
DEVICE void commit(u64& barrier) {
  asm volatile("tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%0], %1;"
               ::"r"(address(&barrier)), "h"((short)0b11) : "memory");
}

// The four E8M0 bytes of each of 128 rows, in the TILED layout. They take four columns of tensor memory.
struct alignas(128) ScaleTile { u8 bytes[512]; };
// Each block's go to its own tensor memory. The descriptor's high word says: no swizzle, version 1, and 128 bytes from
// one run of 8 rows to the next. A copy stays behind the thread's earlier GEMMs, which read the columns that it writes: PTX 9.4
// says so of their "metadata", and CUTLASS relies on it for scales.
DEVICE void copy_scales(u32 to, const ScaleTile& from) {
  const u64 described = 0x4008ull << 32 | (address(&from) & 0x3FFFF) >> 4;
  asm volatile("tcgen05.cp.cta_group::2.32x128b.warpx4 [%0], %1;" ::"r"(to), "l"(described) : "memory");
}

// 256x256 accumulators over 32 bytes of K. With scales, they are the `block`-th of their four, and each block of the pair
// has those of its own rows and of all columns.
DEVICE void multiply(u32 acc, u32 a, u32 b, bool add, u32 a_scales, u32 b_scales, u32 block) {
  constexpr u32 SHAPE = A_FORMAT << 7 | B_FORMAT << 10 | A_TRANSPOSED << 15 | B_TRANSPOSED << 16 | TILE_N / 8 << 17 | 2 * TILE_M / 16 << 24;
  constexpr u32 SUMS_IN_F32 = 1 << 4, SCALES_IN_E8M0 = 1 << 23;
  const u32 instruction = SHAPE | (TILED ? SCALES_IN_E8M0 | block << 29 | block << 4 : SUMS_IN_F32);
  // A descriptor's high word says: 128-byte swizzle, version 1, and 1,024 bytes from one run of 8 rows to the next.
#define MMA(kind, scales) \
  asm volatile("{.reg .b64 a, b; mov.b64 a, {%1, 0x40004040}; mov.b64 b, {%2, 0x40004040}; .reg .pred add; setp.ne.u32 add, %4, 0;" \
               "tcgen05.mma.cta_group::2.kind::" kind " [%0], a, b, %3, " scales "add;}" \
               ::"r"(acc), "r"(a), "r"(b), "r"(instruction), "r"((u32)add), "r"(a_scales), "r"(b_scales) : "memory")
  if constexpr (TILED) MMA("mxf8f6f4.block_scale", "[%5], [%6], ");
  else if constexpr (BYTES == 1) MMA("f8f6f4", "");
  else MMA("f16", "");
#undef MMA
}

// Starts to read 32 columns of 16 rows, in the order of an `Accumulator`. Warp w reaches only the 32 rows from w % 4 * 32 on.
DEVICE void read_sums(float* d, u32 from) {
#define OUT4(i) "=f"(d[i]), "=f"(d[i + 1]), "=f"(d[i + 2]), "=f"(d[i + 3])
  asm volatile("tcgen05.ld.sync.aligned.16x256b.x4.b32 {" TEN() "%10,%11,%12,%13,%14,%15}, [%16];"
               : OUT4(0), OUT4(4), OUT4(8), OUT4(12) : "r"(from) : "memory");
#undef OUT4
}
DEVICE void await_sums() { asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory"); }
