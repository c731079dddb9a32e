// Global memory through buffer instructions, which check each lane's offset against a size. What lies outside loads as zero
// and is not stored, so an edge needs no branch, and the number of accesses in flight is always known.

using Descriptor = Vector<u32, 4>;
constexpr u32 OUTSIDE = 1u << 31;  // No buffer is as large, and no offset.

DEVICE u32 only_if(bool condition, u32 offset) { return condition ? offset : OUTSIDE; }

// Both arguments are the same in all lanes.
DEVICE Descriptor buffer_at(const void* first, u32 bytes) {
  constexpr u32 RAW_32_BITS = 0x20000;
  return {(u32)(u64)first, (u32)((u64)first >> 32) & 0xFFFF, bytes, RAW_32_BITS};
}

// So many rows of `row_bytes`, which are `stride` bytes apart.
DEVICE Descriptor buffer_of_rows(const void* first, int rows, u32 stride, int row_bytes) {
  const u32 bytes = (rows - 1) * stride + row_bytes;
  return buffer_at(first, lesser(rows, row_bytes) > 0 ? bytes : 0);
}

#ifdef __AMDGPU__
// LLVM's own intrinsics, since Clang has had builtins for them only from version 19 on.
#define INTRINSIC(name) __asm("llvm.amdgcn.raw.buffer." name)
__attribute__((device)) u16 raw_load_2(Descriptor, u32 offset, u32, u32) INTRINSIC("load.i16");
__attribute__((device)) u32 raw_load_4(Descriptor, u32 offset, u32, u32) INTRINSIC("load.i32");
__attribute__((device)) Vector<u32, 4> raw_load_16(Descriptor, u32 offset, u32, u32) INTRINSIC("load.v4i32");
__attribute__((device)) void raw_store(u8, Descriptor, u32 offset, u32, u32) INTRINSIC("store.i8");
__attribute__((device)) void raw_store(u32, Descriptor, u32 offset, u32, u32) INTRINSIC("store.i32");
__attribute__((device)) void raw_store(Vector<u32, 2>, Descriptor, u32 offset, u32, u32) INTRINSIC("store.v2i32");
__attribute__((device)) void raw_store(Vector<u32, 4>, Descriptor, u32 offset, u32, u32) INTRINSIC("store.v4i32");
__attribute__((device)) float raw_add(float, Descriptor, u32 offset, u32, u32) INTRINSIC("atomic.fadd.f32");

// Loads a T for each lane straight to LDS, where the wave's lie side by side from `to` on. Only `await_memory` waits for it.
// This is assembly because LLVM would wait for all such loads before any access to LDS. It then knows nothing of the
// hazards either: five wait states must follow a vector instruction that writes the descriptor, and one a write of m0.
template <class T> DEVICE void load_to_lds(T* to, Descriptor from, u32 offset) {
  const u32 address = (u64)(__attribute__((address_space(3))) T*)to;
#define LOAD(size) \
  asm volatile("s_mov_b32 m0, %0\n\ts_nop 3\n\tbuffer_load_" size " %1, %2, 0 offen lds" ::"s"(address), "v"(offset), "s"(from) : "memory")
  if constexpr (sizeof(T) == 16) LOAD("dwordx4");
  else LOAD("dword");
#undef LOAD
}
#endif

template <class T> struct Pair { T first, second; };

template <class T> DEVICE T load_from(Descriptor buffer, u32 offset) {
  if constexpr (sizeof(T) == 2) return raw_load_2(buffer, offset, 0, 0);
  else if constexpr (sizeof(T) == 4) return __builtin_bit_cast(T, raw_load_4(buffer, offset, 0, 0));
  else if constexpr (sizeof(T) == 16) return __builtin_bit_cast(T, raw_load_16(buffer, offset, 0, 0));
  else return __builtin_bit_cast(T, (Pair<Chunk>{load_from<Chunk>(buffer, offset), load_from<Chunk>(buffer, offset + 16)}));
}

template <class T> DEVICE void store_to(Descriptor buffer, u32 offset, const T& value) {
  if constexpr (sizeof(T) <= 4) {
    raw_store(value, buffer, offset, 0, 0);
  } else if constexpr (sizeof(T) <= 16) {
    raw_store(__builtin_bit_cast(Vector<u32, sizeof(T) / 4>, value), buffer, offset, 0, 0);
  } else {
    const auto chunks = __builtin_bit_cast(Pair<Chunk>, value);
    store_to(buffer, offset, chunks.first), store_to(buffer, offset + 16, chunks.second);
  }
}

// Atomically.
DEVICE void add_to(Descriptor buffer, u32 offset, float value) { raw_add(value, buffer, offset, 0, 0); }
