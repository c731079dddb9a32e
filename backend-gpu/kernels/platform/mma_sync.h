// Matrix tiles on NVIDIA's `mma.sync`, as pairs of its 16x8 products. It follows a header that has those instructions.

constexpr int LINES = 2, QUARTER_STEP = 1, DIES = 1;
constexpr bool PRECISE_FP8_SUMS = false;

DEVICE int a_line(int lane, int i) { return lane / 4 + 8 * i; }
// An instruction gives a lane two neighbouring columns. In this order of b's lines, the pair gives it four.
DEVICE int b_line(int lane, int i) { return lane / 8 * 4 + 2 * i + lane / 4 % 2; }
// Eight lanes read together: half of each of two neighbouring lines.
DEVICE int swizzle(int line) { return line % 2 * 4 + line / 2 % 4; }

template <int FIRST, int SECOND> DEVICE void multiply_fragments(float (&sums)[2][4], const Chunk (&a)[2], const Chunk (&b)[2]) {
  UNROLLED for (int w = 0; w < 4; w += 2) {
    const u32 words[4] = {a[0].words[w], a[1].words[w], a[0].words[w + 1], a[1].words[w + 1]};
    UNROLLED for (int j = 0; j < 2; ++j) mma_16x8<FIRST, SECOND>(&sums[0][2 * j], &sums[1][2 * j], words, &b[j].words[w]);
  }
}

DEVICE void multiply_bf16(float (&sums)[2][4], const Chunk (&a)[2], const Chunk (&b)[2]) {
  multiply_fragments<BF16, BF16>(sums, a, b);
}

template <int FIRST, int SECOND> DEVICE void multiply_fp8(float (&sums)[2][4], const Chunk (&a)[2][2], const Chunk (&b)[2][2]) {
  UNROLLED for (int half = 0; half < 2; ++half) multiply_fragments<FIRST, SECOND>(sums, a[half], b[half]);
}
