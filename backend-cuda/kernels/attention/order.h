// The order in which the blocks of a backward pass take their keys. Blocks that run together must be at the same queries,
// or dQ is added up in memory and not in L2.
//
// So they take a band of heads at a time, the first keys first, as those have most turns. One wave of blocks goes from the
// last query down to its keys. The next starts as those end, at its own keys, and so *rises* in step.

struct KeyTile {
  int head, number;  // The head counts through all sequences.
  bool rises;

  DEVICE KeyTile(int block, int heads, int tiles, int multiprocessors) {
    const int band = max(2 * multiprocessors / tiles, 1);  // As many heads as give two waves.
    const int first = block / tiles / band * band, place = block - first * tiles, width = min(band, heads - first);
    head = first + place % width, number = place / width, rises = place / multiprocessors % 2;
  }
};
