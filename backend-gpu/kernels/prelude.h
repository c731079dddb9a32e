// What every platform header builds on. A kernel is compiled as: its constants, this file, some headers of platform/,
// common.h, its own files, and the platform's ENTRY.
//
// A kernel defines `struct Arguments`, `struct Shared`, `RESIDENT_BLOCKS` (how many blocks should fit a multiprocessor)
// and `run(const Arguments&, Shared&)`. Grids and blocks have one dimension, and a block has THREADS threads.
//
// A platform provides:
//   LANES, DEVICE, ENTRY(name)
//   thread_index(), block_index(), barrier(), shuffle_xor(value, mask), atomic_max(at, value), atomic_add(at, value)
//   await_atomics(), a barrier and one thread's fence(), after which other blocks see the block's atomics by load_fresh(at)
//   post(at, value) and peek(at), for a word that other blocks await and that orders nothing else
//   three hints: pause() between polls, prefetch(at), and obscure(x), after which the compiler knows nothing of x
//   to_bits(x), from_bits(x), fused(a, b, c), maximum(a, b), square_root(x), logarithm(x),
//   fast_exp2(x), fast_rsqrt(x), fast_divide(a, b)
//   same_in_wave(x) for an x that is, so that a barrier may depend on it
//   the matrix tiles that tiles.h describes
//   max_u16x2(a, b), same_halves(a, b, high), pack_bf16(low, high), to_f16(x), from_f16(x), pack_fp8<FORMAT>(four),
//   unpack_fp8<FORMAT>(four, bytes)
//
// Multiplications are never contracted into additions unless the source says `fused`, so two variants of a kernel round
// alike.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

#define UNROLLED _Pragma("unroll")

struct alignas(8) Bytes { u32 words[2]; };
struct alignas(16) Chunk { u32 words[4]; };
struct MxShare { int line, block; };

// The numbers of the ABI.
enum { F32 = 1, BF16, F16, I32, E4M3FN, E5M2, E4M3FNUZ, E5M2FNUZ };
enum { ANY = 1, POWER_OF_TWO, MX_CEIL, MX_FLOOR };
constexpr int GROUP = -1, GROUP_ALIGNMENT = 128;  // A scale block's size if it spans a group, and the stretch that each of its scales covers.

template <int FORMAT> struct Fp8 {
  static constexpr bool FNUZ = FORMAT >= E4M3FNUZ, E4M3 = FORMAT == E4M3FN || FORMAT == E4M3FNUZ;
  static constexpr int MANTISSA = E4M3 ? 3 : 2, BIAS = (E4M3 ? 7 : 15) + FNUZ;
  static constexpr float LARGEST = !E4M3 ? 57344 : FNUZ ? 240 : 448;
};
