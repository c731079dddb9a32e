// Copies MX scales from our order, in which those of neighbouring rows are neighbours, to hipBLASLt's: row by row.
// A thread takes four of a row.

struct Arguments {
  const u8* from;
  u32* to;
  i64 block_stride;
  int rows, words_per_row;
};
struct Shared {};

DEVICE void run(const Arguments& p, Shared&) {
  const u32 index = block_index() * THREADS + thread_index(), row = index % p.rows, word = index / p.rows;
  if (word >= p.words_per_row) return;
  u32 bytes = 0;
  UNROLLED for (int i = 0; i < 4; ++i) bytes |= (u32)p.from[(4 * word + i) * p.block_stride + row] << 8 * i;
  p.to[row * p.words_per_row + word] = bytes;
}
