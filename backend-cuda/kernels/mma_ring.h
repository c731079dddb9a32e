// How the operands of `mma.sync` travel: by `cp.async` into a ring of stages in shared memory, and by `ldmatrix` from
// there into registers. A *line* is a row of a or b, and a stage has one *step* of STEP_BYTES of each line of a tile.

#define ROLLED _Pragma("unroll 1")

constexpr int STEP = FP8 ? STEP_BYTES : STEP_BYTES / 2;  // In values of K.

DEVICE int lane() { return (u32)thread_index() % LANES; }
// The shuffle also proves the value uniform, so that a branch on it needs no reconvergence.
template <class T> DEVICE T of_first_lane(T value) { return __shfl_sync(~0u, value, 0); }

// The four lanes that share a row exchange words, so that lane t gets the t-th of each.
DEVICE void transpose_in_quad(Chunk& chunk) {
  UNROLLED for (int mask = 1; mask < 4; mask *= 2) {
    UNROLLED for (int pair = 0; pair < 2; ++pair) {
      u32 &low = chunk.words[pair * (3 - mask)], &high = chunk.words[pair * (3 - mask) + mask];
      const bool keeps_high = lane() & mask;
      const u32 received = shuffle_xor(keeps_high ? low : high, mask);
      low = keeps_high ? received : low, high = keeps_high ? high : received;
    }
  }
}

// 16 bytes, or zeros for what does not exist. The hint brings a line's next step into L2.
DEVICE void copy_chunk(u32 to, const void* from, bool exists) {
  asm volatile("{.reg .pred absent; setp.eq.u32 absent, %2, 0; cp.async.cg.shared.global.L2::256B [%0], [%1], 16, absent;}"
               ::"r"(to), "l"(from), "r"((u32)exists) : "memory");
}
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Returns once all but this thread's last N commits have landed.
template <int N> DEVICE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(N) : "memory"); }
// Idle warps meet the others from a loop of their own, which neither `__syncthreads` nor `bar.sync` allows.
DEVICE void barrier_across_loops() { asm volatile("barrier.sync 1, %0;" ::"n"(THREADS) : "memory"); }

// Four matrices of 8x8 values, each of whose rows one lane names.
template <bool TRANSPOSED> DEVICE void load_matrices(u32 (&words)[4], u32 row) {
#define LOAD_MATRICES(how) \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(row) : "memory")
  if constexpr (TRANSPOSED) LOAD_MATRICES(".trans");
  else LOAD_MATRICES("");
#undef LOAD_MATRICES
}

// One operand's part of a stage. It keeps the rows of global memory, which are its lines, or if it is TRANSPOSED its
// places along K. Any eight neighbouring rows have the same chunk in distinct banks, which is what `ldmatrix` reads at once.
template <class T, int TILE_LINES, bool TRANSPOSED> struct Panel {
  static constexpr int BYTES = TILE_LINES * STEP_BYTES, ROW_BYTES = TRANSPOSED ? 2 * TILE_LINES : STEP_BYTES;
  static constexpr int ROW_CHUNKS = ROW_BYTES / 16, CHUNK_VALUES = 16 / sizeof(T);
  // A thread copies so many chunks of a step, from rows that are so far apart.
  static constexpr int COPIES = BYTES / 16 / THREADS, APART = THREADS / ROW_CHUNKS;
  static_assert(APART % 8 == 0 && COPIES > 0 && !(TRANSPOSED && FP8));

  DEVICE static u32 offset(u32 row, u32 chunk) { return row * ROW_BYTES + (chunk ^ (ROW_CHUNKS == 4 ? row / 2 % 4 : row % 8)) * 16; }

  // A thread's place in global memory, and what is left of the tile from there.
  struct Cursor {
    const T* from;
    int rows, columns;

    template <class Source> DEVICE static i64 stride(const Source& source) { return TRANSPOSED ? source.column_stride : source.row_stride; }
    DEVICE static int row() { return (u32)thread_index() / ROW_CHUNKS; }
    DEVICE static int chunk() { return (u32)thread_index() % ROW_CHUNKS; }

    template <class Source> DEVICE void aim(const Source& source, int matrix, int line, int last_line, int k, int last_k) {
      const int top = (TRANSPOSED ? k : line) + row(), left = (TRANSPOSED ? line : k) + chunk() * CHUNK_VALUES;
      from = source.data + matrix * source.matrix_stride + top * stride(source) + left;
      rows = (TRANSPOSED ? last_k : last_line) - top, columns = (TRANSPOSED ? last_line : last_k) - left;
    }

    template <class Source> DEVICE void copy(const Source& source, u32 panel, int i) const {
      copy_chunk(panel + offset(row(), chunk()) + i * THREADS * 16, from + i * APART * stride(source), i * APART < (columns > 0 ? rows : 0));
    }

    template <class Source> DEVICE void advance(const Source& source) {
      from += TRANSPOSED ? STEP * stride(source) : STEP;
      (TRANSPOSED ? rows : columns) -= STEP;
    }
  };

  // The `slice`-th 32 bytes of the `sixteen`-th 16 lines from the `first`, which is a multiple of their span. The words
  // of a are by lines and then by K, and those of b the other way round.
  template <bool IS_A> DEVICE static void read(u32 (&words)[4], u32 panel, int first, int sixteen, int slice) {
    const u32 in_eight = lane() % 8, lower = IS_A ? lane() / 8 % 2 : lane() / 16, deeper = IS_A ? lane() / 16 : lane() / 8 % 2;
    // The swizzle is the same for a lane's every row, so the constants stay apart from what depends on the lane.
    const u32 own = TRANSPOSED ? offset(8 * deeper + in_eight, first / 8 + lower) : offset(first + 8 * lower + in_eight, deeper);
    load_matrices<TRANSPOSED>(words, panel + (own ^ 32 * (TRANSPOSED ? sixteen : slice)) + 16 * ROW_BYTES * (TRANSPOSED ? slice : sixteen));
  }
};
