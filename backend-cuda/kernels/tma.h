// The PTX that Hopper and sm_100 share, in small wrappers: mbarriers and the tensor memory accelerator (TMA).

using u8 = unsigned char;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

#define DEVICE __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

DEVICE u32 address(const void* shared) { return (u32)__cvta_generic_to_shared(shared); }
DEVICE int ceil_div(int x, u32 y) { return (x + y - 1) / y; }

// True in one lane, always the same. Unlike `lane == 0`, it tells the compiler that a single thread runs what follows.
DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}
// The shuffle proves a value uniform, which keeps what follows from it in the uniform registers that wgmma reads.
DEVICE int uniform(int value) { return __shfl_sync(~0u, value, 0); }
// A uniform value that the compiler cannot see through, and so does not compute again on the critical path.
DEVICE u32 kept(u32 value) { return uniform(value + threadIdx.x % 32); }
DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
// A barrier for the block's first N threads. `bar.sync` would promise that all of its threads come.
template <int N> DEVICE void sync_threads() { asm volatile("barrier.sync 1, %0;" ::"n"(N) : "memory"); }
template <int N> DEVICE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N)); }
template <int N> DEVICE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N)); }
DEVICE void publish_to_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ---- mbarriers ----

DEVICE void barrier_init(u64& barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address(&barrier)), "r"(arrivals) : "memory");
}
// Returns once the phase of this parity is over. On a new barrier, parity 1 counts as over.
DEVICE void barrier_wait(u64& barrier, u32 parity) {
  asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again;}"
               ::"r"(address(&barrier)), "r"(parity) : "memory");
}
// The same at the scope of the cluster, but it may answer no after a while. It acquires only shared memory, which is free,
// whereas `acquire.cluster` would empty L1.
DEVICE bool is_over(u64& barrier, u32 parity) {
  u32 over;
  asm volatile("{.reg .pred p; mbarrier.try_wait.parity.relaxed.cluster.shared.b64 p, [%1], %2;"
               "@p fence.acquire.sync_restrict::shared::cluster.cluster; selp.u32 %0, 1, 0, p;}"
               : "=r"(over) : "r"(address(&barrier)), "r"(parity) : "memory");
  return over;
}
DEVICE void barrier_arrive(u64& barrier) { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address(&barrier)) : "memory"); }
DEVICE void barrier_arrive_expecting(u64& barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address(&barrier)), "r"(bytes) : "memory");
}
DEVICE void barrier_arrive_in_block(u64& barrier, u32 rank) {
  asm volatile("{.reg .b32 a; mapa.shared::cluster.u32 a, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [a];}"
               ::"r"(address(&barrier)), "r"(rank) : "memory");
}

// A place in a ring of stages, and the parity of its barriers' phase.
template <int STAGES> struct RingOf {
  u32 stage = 0, parity = 0;
  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

// ---- A word that one block of a cluster leaves in the other's shared memory ----

DEVICE void post_in_block(int& word, u32 rank, int value) {
  asm volatile("{.reg .b32 a; mapa.shared::cluster.u32 a, %0, %1; st.relaxed.cluster.shared::cluster.s32 [a], %2;}"
               ::"r"(address(&word)), "r"(rank), "r"(value) : "memory");
}
DEVICE int posted(const int& word) {
  int value;
  asm volatile("ld.relaxed.cluster.shared.s32 %0, [%1];" : "=r"(value) : "r"(address(&word)) : "memory");
  return value;
}

// ---- Copies. A load signals its barrier; reads past a tensor's edge give zeros, and writes there are dropped. ----

// The barrier's current phase cannot end before the value has landed.
DEVICE void load_float(float* to, const float* from, u64& barrier) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4; cp.async.mbarrier.arrive.shared.b64 [%2];"
               ::"r"(address(to)), "l"(from), "r"(address(&barrier)) : "memory");
}
// Addresses and size are multiples of 16.
DEVICE void load_bytes(void* to, const void* from, u32 bytes, u64& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(address(to)), "l"(from), "r"(bytes), "r"(address(&barrier)) : "memory");
}

struct alignas(64) TensorMap { u8 opaque[128]; };  // Of a stack of matrices, and the box that one copy moves.

#define TMA_LOAD "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define TMA_OPERANDS "r"(address(box)), "l"(&map), "r"(column), "r"(row), "r"(matrix)
DEVICE void tma_load(void* box, const TensorMap& map, int matrix, int row, int column, u64& barrier) {
  asm volatile(TMA_LOAD " [%0], [%1, {%2, %3, %4}], [%5];" ::TMA_OPERANDS, "r"(address(&barrier)) : "memory");
}
// Writes the same place, and signals the same barrier, in both blocks of a cluster.
DEVICE void tma_load_for_pair(void* box, const TensorMap& map, int matrix, int row, int column, u64& barrier) {
  asm volatile(TMA_LOAD ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;"
               ::TMA_OPERANDS, "r"(address(&barrier)), "h"((short)0b11) : "memory");
}
// Into L2.
DEVICE void tma_prefetch(const TensorMap& map, int matrix, int row, int column) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(column), "r"(row), "r"(matrix));
}
// Results leave L2 before operands do.
#define TMA_WRITE(opcode) \
  "{.reg .b64 p; createpolicy.fractional.L2::evict_first.b64 p;" opcode ".bulk_group.L2::cache_hint [%1, {%2, %3, %4}], [%0], p;}"
DEVICE void tma_store(const void* box, const TensorMap& map, int matrix, int row, int column) {
  asm volatile(TMA_WRITE("cp.async.bulk.tensor.3d.global.shared::cta") ::TMA_OPERANDS : "memory");
}
DEVICE void tma_add(const void* box, const TensorMap& map, int matrix, int row, int column) {
  asm volatile(TMA_WRITE("cp.reduce.async.bulk.tensor.3d.global.shared::cta.add") ::TMA_OPERANDS : "memory");
}
DEVICE void add_floats(void* to, const void* from, u32 bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to), "r"(address(from)), "r"(bytes) : "memory");
}
// The same straight from registers.
DEVICE void add_four(void* to, const float* v) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]) : "memory");
}
DEVICE void tma_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
// Returns once all but this thread's last N commits have finished reading shared memory.
template <int N> DEVICE void tma_wait_read() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(N) : "memory"); }

// A box has rows of 128 bytes, in which the swizzle permutes the eight runs of 16.
using BoxRow = u8[128];
DEVICE u8* swizzled(BoxRow* box, int row, int run) { return &box[row][(run ^ row % 8) * 16]; }

// ---- Eight accumulators of each lane as 16x16 BF16. Lane l names the 16 bytes of row l % 16, half l / 16. ----

using portable::pack_bf16;
// In each half, with any sign. A NaN wins.
DEVICE u32 larger_magnitudes(u32 a, u32 b) {
  asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
DEVICE void store_16x16(void* to, const u32* pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(address(to)), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
}
// Here lane l names the 16 bytes of the transpose's row l % 8 + l / 16 * 8, half l / 8 % 2.
DEVICE void store_16x16_transposed(void* to, const u32* pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(address(to)), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
}
DEVICE u32 pack_f16(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
template <bool IN_F16 = false, bool TRANSPOSED = false> DEVICE void store_16x16(void* to, const float* v) {
  u32 pairs[4];
  UNROLLED for (int i = 0; i < 4; ++i) pairs[i] = IN_F16 ? pack_f16(v[2 * i], v[2 * i + 1]) : pack_bf16(v[2 * i], v[2 * i + 1]);
  if constexpr (TRANSPOSED) store_16x16_transposed(to, pairs);
  else store_16x16(to, pairs);
}
template <bool IN_F16 = false> DEVICE void add_16x16(float* v, const void* from, float factor = 1) {
  u32 pairs[4];
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(address(from)) : "memory");
  UNROLLED for (int i = 0; i < 8; ++i) {
    v[i] += factor * (IN_F16 ? portable::from_f16(pairs[i / 2] >> i % 2 * 16) : portable::bf16_in(pairs, i));
  }
}

// ---- What the tensor cores read and write ----

// A descriptor's low word. A transposed operand also needs the distance between its boxes of 64 columns.
DEVICE u32 descriptor(const void* box, u32 distance = 8192) { return (address(box) & 0x3FFFF) >> 4 | distance >> 4 << 16; }

// 16x128 accumulators in a warp. In lane l, element x is row l/4 + 8*(x/2%2), column 8*(x/4) + 2*(l%4) + x%2.
using Accumulator = float[64];
#define REGS4(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define REGS16(d, i) REGS4(d, i), REGS4(d, i + 4), REGS4(d, i + 8), REGS4(d, i + 12)
#define REGS64(d) REGS16(d, 0), REGS16(d, 16), REGS16(d, 32), REGS16(d, 48)
#define TEN(tens) "%" #tens "0,%" #tens "1,%" #tens "2,%" #tens "3,%" #tens "4,%" #tens "5,%" #tens "6,%" #tens "7,%" #tens "8,%" #tens "9,"
#define FIRST_SIXTY TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5)
// Keeps the compiler from moving a use of these registers past this point.
DEVICE void pin(Accumulator& d) { asm volatile("" : REGS64(d)::"memory"); }
