// A tile's share of a sum over all rows, such as a weight's gradient.

struct ColumnSums {
  Eight<float> sums[16][16];

  DEVICE void put(const Eight<float>& terms, const Patch& at) { sums[at.y][at.x] = terms; }

  // Adds up what the threads have put, in a fixed order. `partials` is [tiles down][columns].
  DEVICE void leave(const Patch& at, float* partials) {
    barrier();
    const int offset = thread_index(), column = at.left + offset;
    if (offset >= TILE || column >= at.columns) return;
    float sum = 0;
    UNROLLED for (int y = 0; y < 16; ++y) sum += sums[y][offset / 8][offset % 8];
    partials[(i64)(at.top / TILE) * at.columns + column] = sum;
  }
};
