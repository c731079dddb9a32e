// The matrix-tile primitive, and the shared memory that feeds it.
//
// A wave computes 16x16 accumulators of a b^T at a time. A *line* is a row of either operand, and a *fragment* is 64 bytes
// of 16 lines. Each lane belongs to a *quarter*. It holds that chunk of LINES lines of a fragment, and that run of four
// columns of LINES rows of the accumulators. A platform provides:
//
//   LINES, QUARTER_STEP             the latter is the distance between lanes that share their lines
//   a_line(lane, i), b_line(..)     a lane's i-th line of each operand; those of `a` are also its rows of the accumulators
//   swizzle(line)                   what permutes a line's chunks, so that lanes which work together use distinct banks
//   multiply_bf16(acc, a, b)         adds the product of two fragments
//   multiply_fp8<A, B>(acc, a, b)    the same for two fragments of each
//   PRECISE_FP8_SUMS                whether that sums as exactly as f32
//   multiply_mx<A, B>(..)           the same with MX scales, of which a lane gives LINES for each operand
//   mx_share(is_a, quarter, i)      which of its lines the i-th of those belongs to, and which of the four blocks
//   MX_UNITS                        whether the matrix units apply them, so that they cost nothing
//   MX_CHUNKS_SPLIT                 whether a lane's chunk must be a quarter of each of two blocks, not half of one
//   DIES                            how many caches the blocks are dealt out to, in turn

template <int, int> DEVICE void multiply_mx();  // So that the name is known on every platform.

using Fragment = Chunk[LINES];
using Sums = float[LINES][4];

DEVICE int lane() { return (u32)thread_index() % LANES; }
DEVICE int wave() { return same_in_wave((u32)thread_index() / LANES); }
DEVICE int quarter() { return lane() / QUARTER_STEP % 4; }

// Over the lanes that share a row of the accumulators.
template <class Combine> DEVICE float across_quarters(float value, Combine combine) {
  value = combine(value, from_bits(shuffle_xor(to_bits(value), QUARTER_STEP)));
  return combine(value, from_bits(shuffle_xor(to_bits(value), 2 * QUARTER_STEP)));
}

// ---- Lines of 128 bytes in shared memory ----

struct Line { Chunk chunks[8]; };

// Lines that are written TRANSPOSED are written eight apart, so their swizzle also differs between those.
DEVICE int swizzle_by_eights(int line) { return line / 8 % 4 * 2 + line / 32 % 2; }

// Line `first + line`, where `first` is a multiple of 16 and `lines` one of 64. A constant `first` costs no register.
template <class T, bool TRANSPOSED> DEVICE T& in_line(Line* lines, int first, int line, int chunk, int half = 0) {
  chunk ^= swizzle(line) ^ (TRANSPOSED ? swizzle_by_eights(line) : 0);
  const u32 offset = line * sizeof(Line) + chunk * sizeof(Chunk) + half * sizeof(T);
  char* const own = (char*)lines + (offset ^ (TRANSPOSED ? swizzle_by_eights(first) * 16 : 0));
  return *(T*)(own + first * (int)sizeof(Line));
}

template <bool IS_A, bool TRANSPOSED> DEVICE void load_fragment(Fragment& fragment, Line* lines, int first, int half) {
  UNROLLED for (int i = 0; i < LINES; ++i) {
    const int line = IS_A ? a_line(lane(), i) : b_line(lane(), i);
    fragment[i] = in_line<Chunk, TRANSPOSED>(lines, first, line, 4 * half + quarter());
  }
}

// How 256 threads share 64x128 values of BF16 that they transpose: each takes one chunk of four rows, which are the same
// *place* in eight lines. Neighbours read whole rows of global memory together, and write distinct banks.
struct Transposer {
  int chunk, place;
  DEVICE Transposer(int thread) : chunk(thread % 8 + thread / 16 % 2 * 8), place(thread / 8 % 2 + thread / 32 * 2) {}

  DEVICE void store(Line* lines, int to_chunk, const Chunk (&rows)[4]) const {
    UNROLLED for (int i = 0; i < 8; ++i) {
      auto pair = [&](int row) { return same_halves(rows[row].words[i / 2], rows[row + 1].words[i / 2], i % 2); };
      in_line<Bytes, true>(lines, 0, chunk * 8 + i, to_chunk, place % 2) = {pair(0), pair(2)};
    }
  }
};

// Runs `fill(buffer)` and then `use(buffer)` for each step. With two buffers, half of the waves fill the next one before
// they use this one, and half after. So while some move data, the others have the matrix units.
template <int BUFFERS, class Fill, class Use> DEVICE void pipeline(int steps, Fill fill, Use use) {
  const int lead = BUFFERS == 2 && wave() >= WAVES / 2;
  for (int step = -lead; step < steps; ++step) {
    const bool fills = step + lead < steps;
    if (BUFFERS == 1) barrier();
    if (fills) fill((step + lead) % BUFFERS);
    if (!lead) barrier();
    if (step >= 0) use(step % BUFFERS);
    if (lead && fills) barrier();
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
    *(Bytes*)to = {pack_bf16(values[0], values[1]), pack_bf16(values[2], values[3])};
  } else {
    *(Four<float>*)to = {values[0], values[1], values[2], values[3]};
  }
}
