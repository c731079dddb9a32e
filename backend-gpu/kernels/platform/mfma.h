// Matrix tiles on AMD's MFMA instructions. Those give a lane four results down a column, so the operands swap places.

#ifndef DEVICE_DIES  // The backend defines it.
#define DEVICE_DIES 8
#endif
constexpr int LINES = 1, QUARTER_STEP = 16, DIES = DEVICE_DIES;
constexpr bool PRECISE_FP8_SUMS = true, MX_UNITS = true, MX_CHUNKS_SPLIT = false;

DEVICE int a_line(int lane, int) { return lane % 16; }
DEVICE int b_line(int lane, int) { return lane % 16; }
DEVICE int swizzle(int line) { return line % 8; }
// The block whose scale a lane gives is not the one that it holds.
DEVICE MxShare mx_share(bool, int quarter, int) { return {0, quarter}; }

template <class T, int N> using Vector = T __attribute__((ext_vector_type(N)));

template <class Instruction> DEVICE void accumulate(float (&acc)[1][4], Instruction mfma) {
  const Vector<float, 4> after = mfma(Vector<float, 4>{acc[0][0], acc[0][1], acc[0][2], acc[0][3]});
  UNROLLED for (int i = 0; i < 4; ++i) acc[0][i] = after[i];
}

#ifdef __gfx950__

DEVICE void multiply_bf16(float (&acc)[1][4], const Chunk (&a)[1], const Chunk (&b)[1]) {
  auto eight = [](const Chunk& chunk) { return __builtin_bit_cast(Vector<__bf16, 8>, chunk); };
  accumulate(acc, [&](auto c) { return __builtin_amdgcn_mfma_f32_16x16x32_bf16(eight(b[0]), eight(a[0]), c, 0, 0, 0); });
}

DEVICE Vector<int, 8> both_halves(const Chunk (&halves)[2][1]) {
  const u32 *const low = halves[0][0].words, *const high = halves[1][0].words;
  return __builtin_bit_cast(Vector<int, 8>, (Vector<u32, 8>{low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]}));
}

// The scales must differ by lane, or seem to. The chip reads a scale from bits 23 to 30 if it is a constant or in a scalar
// register, where LLVM 20 puts one that the whole wave shares.
template <int FIRST, int SECOND>
DEVICE void multiply_mx(float (&acc)[1][4], const Chunk (&a)[2][1], const Chunk (&b)[2][1], const int (&a_scales)[1],
                        const int (&b_scales)[1]) {
  static_assert(!Fp8<FIRST>::FNUZ && !Fp8<SECOND>::FNUZ, "gfx950 computes in the OCP formats");
  accumulate(acc, [&](auto c) {
    return __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(both_halves(b), both_halves(a), c, SECOND == E5M2, FIRST == E5M2, 0,
                                                            b_scales[0], 0, a_scales[0]);
  });
}

// The older FP8 instructions run at half this one's rate. Two literal zeros select its form without scales.
template <int FIRST, int SECOND> DEVICE void multiply_fp8(float (&acc)[1][4], const Chunk (&a)[2][1], const Chunk (&b)[2][1]) {
  static_assert(!Fp8<FIRST>::FNUZ && !Fp8<SECOND>::FNUZ, "gfx950 computes in the OCP formats");
  accumulate(acc, [&](auto c) {
    return __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(both_halves(b), both_halves(a), c, SECOND == E5M2, FIRST == E5M2, 0, 0, 0, 0);
  });
}

#else

DEVICE long eight_bytes(const Chunk& chunk, int half) { return chunk.words[2 * half] | (u64)chunk.words[2 * half + 1] << 32; }

DEVICE void multiply_bf16(float (&acc)[1][4], const Chunk (&a)[1], const Chunk (&b)[1]) {
  UNROLLED for (int i = 0; i < 2; ++i) {
    auto four = [&](const Chunk& chunk) { return __builtin_bit_cast(Vector<short, 4>, eight_bytes(chunk, i)); };
    accumulate(acc, [&](auto c) { return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(four(b[0]), four(a[0]), c, 0, 0, 0); });
  }
}

template <int FIRST, int SECOND> DEVICE void multiply_fp8(float (&acc)[1][4], const Chunk (&a)[2][1], const Chunk (&b)[2][1]) {
  static_assert(Fp8<FIRST>::FNUZ && Fp8<SECOND>::FNUZ, "gfx942 computes in the FNUZ formats");
  UNROLLED for (int i = 0; i < 4; ++i) {
    const long x = eight_bytes(b[i / 2][0], i % 2), y = eight_bytes(a[i / 2][0], i % 2);
    accumulate(acc, [&](auto c) {
      constexpr bool X = Fp8<SECOND>::E4M3, Y = Fp8<FIRST>::E4M3;
      if constexpr (X && Y) return __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(x, y, c, 0, 0, 0);
      else if constexpr (X) return __builtin_amdgcn_mfma_f32_16x16x32_fp8_bf8(x, y, c, 0, 0, 0);
      else if constexpr (Y) return __builtin_amdgcn_mfma_f32_16x16x32_bf8_fp8(x, y, c, 0, 0, 0);
      else return __builtin_amdgcn_mfma_f32_16x16x32_bf8_bf8(x, y, c, 0, 0, 0);
    });
  }
}

#endif
