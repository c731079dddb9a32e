// Matrix tiles on NVIDIA's `mma.sync`, as pairs of its 16x8 GEMMs. It follows a header that has those instructions.

constexpr int LINES = 2, QUARTER_STEP = 1, DIES = 1;
constexpr bool PRECISE_FP8_SUMS = false, MX_CHUNKS_SPLIT = true;

DEVICE int a_line(int lane, int i) { return lane / 4 + 8 * i; }
// An instruction gives a lane two neighbouring columns. In this order of b's lines, the pair gives it four.
DEVICE int b_line(int lane, int i) { return lane / 8 * 4 + 2 * i + lane / 4 % 2; }
// Eight lanes read together: half of each of two neighbouring lines.
DEVICE int swizzle(int line) { return line % 2 * 4 + line / 2 % 4; }
// An instruction takes the scales of a's two lines from a pair of lanes, and that of b's line from one lane.
DEVICE MxShare mx_share(bool is_a, int quarter, int i) { return is_a ? MxShare{quarter % 2, quarter / 2 * 2 + i} : MxShare{i, quarter}; }

template <int FIRST, int SECOND> DEVICE void multiply_fragments(float (&acc)[2][4], const Chunk (&a)[2], const Chunk (&b)[2]) {
  UNROLLED for (int w = 0; w < 4; w += 2) {
    const u32 words[4] = {a[0].words[w], a[1].words[w], a[0].words[w + 1], a[1].words[w + 1]};
    UNROLLED for (int j = 0; j < 2; ++j) mma_16x8<FIRST, SECOND>(&acc[0][2 * j], &acc[1][2 * j], words, &b[j].words[w]);
  }
}

DEVICE void multiply_bf16(float (&acc)[2][4], const Chunk (&a)[2], const Chunk (&b)[2]) {
  multiply_fragments<BF16, BF16>(acc, a, b);
}

template <int FIRST, int SECOND> DEVICE void multiply_fp8(float (&acc)[2][4], const Chunk (&a)[2][2], const Chunk (&b)[2][2]) {
  UNROLLED for (int half = 0; half < 2; ++half) multiply_fragments<FIRST, SECOND>(acc, a[half], b[half]);
}

struct e8m0;

// Where the matrix units take no scales, the lanes fetch them from those that would have given them.
template <int FIRST, int SECOND, int BLOCK, class Scale = e8m0>
DEVICE void multiply_block(float (&acc)[2][4], const Chunk (&a)[2], const Chunk (&b)[2], u32 a_scale, const int (&b_scales)[2]) {
  constexpr int W = BLOCK % 2 * 2;
  const u32 words[4] = {a[0].words[W], a[1].words[W], a[0].words[W + 1], a[1].words[W + 1]};
  const int lane = thread_index() % LANES;
  auto fetch = [&](u32 byte, int from) { return (float)Scale{(u8)shuffle_xor(byte, lane ^ from)}; };
  UNROLLED for (int j = 0; j < 2; ++j) {
    if constexpr (MX_UNITS) {
      scaled_mma_16x8<FIRST, SECOND, BLOCK / 2, BLOCK>(&acc[0][2 * j], &acc[1][2 * j], words, &b[j].words[W], a_scale, b_scales[j]);
    } else {
      float part[2][2] = {}, rows[2], columns[2];
      mma_16x8<FIRST, SECOND>(part[0], part[1], words, &b[j].words[W]);
      UNROLLED for (int i = 0; i < 2; ++i) {
        rows[i] = fetch(a_scale, lane / 4 * 4 + BLOCK / 2 * 2 + i), columns[i] = fetch(b_scales[j], (lane % 4 * 2 + i) * 4 + BLOCK);
      }
      UNROLLED for (int x = 0; x < 4; ++x) {
        float& sum = acc[x / 2][2 * j + x % 2];
        sum = fused(part[x / 2][x % 2], rows[x / 2] * columns[x % 2], sum);
      }
    }
  }
}

template <int FIRST, int SECOND>
DEVICE void multiply_mx(float (&acc)[2][4], const Chunk (&a)[2][2], const Chunk (&b)[2][2], const int (&a_scales)[2],
                        const int (&b_scales)[2]) {
  multiply_block<FIRST, SECOND, 0>(acc, a[0], b[0], a_scales[0], b_scales);
  multiply_block<FIRST, SECOND, 1>(acc, a[0], b[0], a_scales[1], b_scales);
  multiply_block<FIRST, SECOND, 2>(acc, a[1], b[1], a_scales[0], b_scales);
  multiply_block<FIRST, SECOND, 3>(acc, a[1], b[1], a_scales[1], b_scales);
}
