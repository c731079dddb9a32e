// The matrix-tile primitive, and the shared memory that feeds it.
//
// A wave computes 16x16 sums of a b^T at a time. A *line* is a row of either operand, and a *fragment* is 64 bytes of 16
// lines. Each lane belongs to a *quarter*. It holds that chunk of LINES lines of a fragment, and that run of four
// columns of LINES rows of the sums. A platform provides:
//
//   LINES, QUARTER_STEP             the latter is the distance between lanes that share their lines
//   a_line(lane, i), b_line(..)     a lane's i-th line of each operand; those of `a` are also its rows of the sums
//   swizzle(line)                   what permutes a line's chunks, so that lanes which work together use distinct banks
//   multiply_bf16(sums, a, b)       adds the product of two fragments
//   multiply_fp8<A, B>(sums, a, b)  the same for two fragments of each
//   PRECISE_FP8_SUMS                whether that sums as exactly as f32
//   multiply_mx<A, B>(..)           the same with the hardware's MX scales, if it has them
//   DIES                            how many caches the blocks are dealt out to, in turn

template <int, int> DEVICE void multiply_mx();  // So that the name is known on every platform.

using Fragment = Chunk[LINES];
using Sums = float[LINES][4];

DEVICE int lane() { return (u32)thread_index() % LANES; }
DEVICE int wave() { return (u32)thread_index() / LANES; }
DEVICE int quarter() { return lane() / QUARTER_STEP % 4; }

// Over the lanes that share a row of the sums.
template <class Combine> DEVICE float across_quarters(float value, Combine combine) {
  value = combine(value, from_bits(shuffle_xor(to_bits(value), QUARTER_STEP)));
  return combine(value, from_bits(shuffle_xor(to_bits(value), 2 * QUARTER_STEP)));
}

// ---- Lines of 128 bytes in shared memory. The swizzle repeats every eight. ----

struct Line { Chunk chunks[8]; };
struct alignas(8) HalfChunk { u32 words[2]; };

// `first` is a multiple of eight. It is added last, so that a constant one costs neither a register nor an instruction.
template <class T> DEVICE T& in_line(Line* lines, int first, int line, int chunk, int half = 0) {
  char* const own = (char*)lines + (u32)(line * sizeof(Line) + (chunk ^ swizzle(line)) * sizeof(Chunk) + half * sizeof(T));
  return *(T*)(own + first * (int)sizeof(Line));
}

template <bool IS_A> DEVICE void load_fragment(Fragment& fragment, Line* lines, int first, int half) {
  UNROLLED for (int i = 0; i < LINES; ++i) {
    fragment[i] = in_line<Chunk>(lines, first, IS_A ? a_line(lane(), i) : b_line(lane(), i), 4 * half + quarter());
  }
}

// Each of the eight columns of four rows of BF16 goes to a line of its own. Of 16 neighbouring threads, each must fill
// another place of the same lines.
DEVICE void store_transposed(Line* lines, int first_line, int chunk, int half, const Chunk (&rows)[4]) {
  UNROLLED for (int i = 0; i < 8; ++i) {
    auto pair = [&](int row) { return same_halves(rows[row].words[i / 2], rows[row + 1].words[i / 2], i % 2); };
    in_line<HalfChunk>(lines + first_line, 0, i, chunk, half) = {pair(0), pair(2)};
  }
}

// ---- Global memory ----

// Zero unless `count` of its values exist. Quantized rows are padded to whole chunks.
template <class T> DEVICE Chunk load_chunk(const T* from, int count) {
  if (count <= 0) return {};
  if constexpr (VECTORS || sizeof(T) == 1) return *(const Chunk*)from;
  Chunk chunk = {};
  UNROLLED for (int i = 0; i < 8; ++i) chunk.words[i / 2] |= (u32)(i < count ? from[i].bits : 0) << i % 2 * 16;
  return chunk;
}

template <class T> struct alignas(4 * sizeof(T)) Four { T values[4]; };

template <class T> DEVICE Four<T> load4(const T* from, int count) {
  if constexpr (VECTORS) return *(const Four<T>*)from;
  Four<T> four = {};
  UNROLLED for (int i = 0; i < 4; ++i) four.values[i] = i < count ? from[i] : T{};
  return four;
}

template <class T> DEVICE void store4(T* to, const float (&values)[4], int count) {
  if constexpr (!VECTORS) {
    UNROLLED for (int i = 0; i < 4; ++i) {
      if (i < count) to[i] = values[i];
    }
  } else if constexpr (sizeof(T) == 2) {
    *(HalfChunk*)to = {pack_bf16(values[0], values[1]), pack_bf16(values[2], values[3])};
  } else {
    *(Four<float>*)to = {values[0], values[1], values[2], values[3]};
  }
}
