// Counts what a kernel moves. COUNTS is the address of: accesses to shared memory, bank conflicts, bytes of global memory.

static bool reading;

// Lanes conflict if they are served together and use the same banks. A write serves neighbours. A read of 16 bytes serves
// lanes 0-3 with 20-23, 4-7 with 16-19, and so on; with gfx950's 64 banks, two such sets at once.
inline int phase_of(int lane, int bytes, bool read) {
  const int quad = lane % 32 / 4, set = quad < 4 ? quad : (quad - 4) ^ 1;
  return !read ? lane * bytes / 128 : lane / 32 * 4 + (HOST_FNUZ ? set : set == 1 || set == 2);
}

inline void trace_shared(const void* at, int bytes) {
  const bool read = reading;
  reading = false;
  const unsigned long* const all = gather((unsigned long)at);
  if (own_lane() > 0) return;
  unsigned taken[8] = {};
  for (int lane = 0; lane < 64; ++lane) {
    const unsigned banks = 1u << all[lane] % (read && !HOST_FNUZ ? 256 : 128) / bytes;
    unsigned& phase = taken[phase_of(lane, bytes, read)];
    ++COUNTS[0], COUNTS[1] += (phase & banks) != 0, phase |= banks;
  }
}
