// What both passes of AMD's attention build on: MFMA tiles of 32x32, and the LDS that feeds them.
//
// An operand's *slice* is 16 values of K for 32 lines. Lane l has line l % 32, and the eight values of its *half*, l / 32.
// Of the results it has column l % 32, and 16 rows. Those, in two slices, can be the next GEMM's K without leaving the lane.

static_assert(SIZE % 64 == 0 && VALUE_SIZE % 64 == 0 && VECTORS);
constexpr float MINUS_INFINITY = -__builtin_inff();

using Slice = Vector<u32, 4>;
using Square = Vector<float, 16>;

DEVICE int own_line() { return lane() % 32; }
DEVICE int own_half() { return lane() / 32; }
// The row of the lane's i-th result, less that of its first, which is `4 * own_half()`.
constexpr int row_of_result(int i) { return i / 4 * 8 + i % 4; }

// Adds `rows columns^T`.
DEVICE void multiply(Square& acc, Slice rows, Slice columns) {
#ifdef __gfx950__
  using Values = Vector<__bf16, 8>;
  acc = __builtin_amdgcn_mfma_f32_32x32x16_bf16(__builtin_bit_cast(Values, rows), __builtin_bit_cast(Values, columns), acc, 0, 0, 0);
#else
  auto four = [](Slice slice, int i) { return __builtin_bit_cast(Vector<short, 4>, i ? slice.hi : slice.lo); };
  UNROLLED for (int i = 0; i < 2; ++i) acc = __builtin_amdgcn_mfma_f32_32x32x8bf16_1k(four(rows, i), four(columns, i), acc, 0, 0, 0);
#endif
}

// Eight of the lane's results as a slice. gfx942 has no conversion, and rounds ties away from zero in a third of the time.
DEVICE Slice slice_of(const Square& results, int slice) {
  Slice packed;
  UNROLLED for (int i = 0; i < 4; ++i) {
    const float low = results[8 * slice + 2 * i], high = results[8 * slice + 2 * i + 1];
    packed[i] = GFX950 ? pack_bf16(low, high) : __builtin_amdgcn_perm(to_bits(high) + 0x8000, to_bits(low) + 0x8000, 0x07060302);
  }
  return packed;
}

// ---- Global memory ----

// Up to `count` tokens of one head, from `first` on. Those outside the sequence, and columns past `size`, read as zero.
struct Tokens {
  Descriptor buffer;
  u32 stride;
  int size;

  DEVICE Tokens(const Heads& of, int batch, int head, int first, int end, int count, int size) : stride(of.token_stride * sizeof(bf16)), size(size) {
    buffer = buffer_of_rows(of.at(batch, first, head), lesser(end - first, count), stride, size * sizeof(bf16));
  }
  DEVICE u32 offset(int token, int column) const { return only_if(column < size, token * stride + column * sizeof(bf16)); }

  template <int SLICES> DEVICE void load(Slice (&slices)[SLICES]) const {
    UNROLLED for (int i = 0; i < SLICES; ++i) slices[i] = load_from<Slice>(buffer, offset(own_line(), 16 * i + 8 * own_half()));
  }

  // The columns of these accumulators are the tokens.
  template <int SQUARES> DEVICE void store(const Square (&acc)[SQUARES], float factor) const {
    UNROLLED for (int x = 0; x < 4 * SQUARES; ++x) {
      auto pair = [&](int i) { return pack_bf16(acc[x / 4][x % 4 * 4 + i] * factor, acc[x / 4][x % 4 * 4 + i + 1] * factor); };
      store_to(buffer, offset(own_line(), 8 * x + 4 * own_half()), Bytes{pair(0), pair(2)});
    }
  }
};

// ---- LDS ----

#if defined(__gfx950__) && defined(__AMDGPU__)
DEVICE Vector<u32, 2> read_transposing(void* at) {
  return __builtin_bit_cast(Vector<u32, 2>, __builtin_amdgcn_ds_read_tr16_b64_v4i16((__attribute__((address_space(3))) Vector<short, 4>*)at));
}
#endif

// TOKENS rows of WIDTH values, in *planes* of 64 columns.
template <int TOKENS, int WIDTH> struct ByToken {
  Line planes[WIDTH / 64][TOKENS];

  // Each chip's swizzle leaves its reads without bank conflicts, those that transpose too.
  template <class T> DEVICE T& at(u32 token, u32 column) {
    const u32 swizzle = GFX950 ? token / 2 % 2 * 4 + token / 4 % 4 : token % 8;
    return *(T*)((u8*)&planes[column / 64][token] + (column % 64 * sizeof(bf16) ^ swizzle * sizeof(Chunk)));
  }

  // Its lines are 32 tokens, and its K the columns.
  DEVICE Slice slice(int first_token, int index) {
    return *(Slice*)((Line*)&at<Slice>(own_line(), index % 4 * 16 + own_half() * 8) + index / 4 * TOKENS + first_token);
  }

#ifdef __gfx950__
  // Its lines are 32 columns, and its K the tokens, in the order of a lane's results. Each 16 lanes point to four tokens'
  // 16 columns, and each gets one column.
  DEVICE Slice transposed_slice(int first_column, int index) {
    auto four = [&](int i) {
      Bytes& first = at<Bytes>(8 * i + 4 * own_half() + lane() % 16 / 4, first_column % 64 + own_line() / 16 * 16 + lane() % 4 * 4);
      return read_transposing((Line*)&first + first_column / 64 * TOKENS + 16 * index);
    };
    const Vector<u32, 2> low = four(0), high = four(1);
    return {low[0], low[1], high[0], high[1]};
  }
#endif
};

// gfx942 has no such reads, and keeps a transposed copy: a line for each column, with four slices of tokens.
template <int WIDTH> struct ByColumn {
  Line lines[WIDTH];

  DEVICE Chunk& at(u32 column, int chunk) { return lines[column].chunks[chunk ^ (column ^ column / 8) % 8]; }
  DEVICE Slice transposed_slice(int first_column, int index) {
    return *(Slice*)((Line*)&at(first_column % 64 + own_line(), 2 * index + own_half()) + first_column / 64 * 64);
  }
};

// Brings TOKENS rows of WIDTH values to LDS through registers. In each round, a thread has a chunk of two neighbouring
// tokens. Threads that find no plane left repeat the last.
template <int TOKENS, int WIDTH> struct Stager {
  static constexpr int PLANES = WIDTH / 64, PLANES_AT_ONCE = THREADS / (4 * TOKENS), ROUNDS = (PLANES + PLANES_AT_ONCE - 1) / PLANES_AT_ONCE;
  // Which word of a transposed line its tokens are.
  const u32 word = (u32)thread_index() / 8 % (TOKENS / 2);
  Slice held[ROUNDS][2];

  DEVICE u32 token() const { return word / 8 * 16 + word / 4 % 2 * 4 + word / 2 % 2 * 8 + word % 2 * 2; }
  DEVICE u32 column(int round) const {
    return lesser<u32>(round * PLANES_AT_ONCE + (u32)thread_index() / (4 * TOKENS), PLANES - 1) * 64 + (u32)thread_index() % 8 * 8;
  }

  DEVICE void fetch(const Tokens& from) {
    keep_order();  // So that these take the registers of the ones before.
    UNROLLED for (int x = 0; x < 2 * ROUNDS; ++x) held[x / 2][x % 2] = load_from<Slice>(from.buffer, from.offset(token() + x % 2, column(x / 2)));
    keep_order();
  }

  DEVICE void put(ByToken<TOKENS, WIDTH>& to) const {
    UNROLLED for (int x = 0; x < 2 * ROUNDS; ++x) to.template at<Slice>(token() + x % 2, column(x / 2)) = held[x / 2][x % 2];
  }

  template <int LINES> DEVICE void put(ByColumn<LINES>& to, int first_slice = 0) const {
    UNROLLED for (int x = 0; x < 8 * ROUNDS; ++x) {
      const int round = x / 8, i = x % 8;
      const u32 pair = __builtin_amdgcn_perm(held[round][1][i / 2], held[round][0][i / 2], i % 2 ? 0x07060302 : 0x05040100);
      to.at(column(round) + i, 2 * first_slice + word / 4).words[word % 4] = pair;
    }
  }
};

// Runs `use(i, slice)` on each of COUNT slices, which `read(i)` asks of the LDS a few turns before.
template <int COUNT, class Read, class Use> DEVICE void stream_slices(Read read, Use use) {
  constexpr int AHEAD = GFX950 ? 4 : 2;
  Slice slices[COUNT];
  UNROLLED for (int i = 0; i < COUNT + AHEAD; ++i) {
    if (i < COUNT) slices[i] = read(i);
    if (i >= AHEAD) {
      if (!GFX950) pin(slices[i - AHEAD]);
      use(i - AHEAD, slices[i - AHEAD]);
    }
    keep_order_of_reads();
  }
}
