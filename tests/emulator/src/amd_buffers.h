// AMD's buffer instructions, and the counter of a wave's accesses to global memory.

typedef unsigned Words __attribute__((ext_vector_type(4)));

// Null if it lies outside the buffer. One that is partly inside, or is not aligned, stops the process.
inline char* in_buffer(Words buffer, unsigned offset, unsigned bytes) {
  if (offset >= buffer[2]) return nullptr;
  char* const at = (char*)(buffer[0] | (unsigned long)buffer[1] << 32) + offset;
  if (offset + bytes > buffer[2] || (unsigned long)at % bytes) __builtin_trap();
  return at;
}

// A lane's accesses that are in flight, oldest first. Only a load to LDS has anything left to do: it has poisoned its
// place, and lands when a wait no longer lets it go on. The compiler sees to the waits for loads to registers.
struct InFlight {
  static constexpr unsigned MOST = 64;
  struct Access { void* to; Words value; unsigned bytes; } accesses[MOST];
  unsigned issued, done;

  void await(unsigned left) {
    for (; issued - done > left; ++done) {
      const Access& oldest = accesses[done % MOST];
      if (oldest.to) __builtin_memcpy(oldest.to, &oldest.value, oldest.bytes);
    }
  }
  void issue(const Access& access = {}) { await(MOST - 1), accesses[issued++ % MOST] = access; }
};
static InFlight in_flight[1024];

inline void __builtin_amdgcn_s_waitcnt(int counts) { in_flight[current->thread].await(counts >> 14 << 4 | counts % 16); }

// A block that ends with loads to LDS in flight would have them land in the next block's.
inline void end_accesses() {
  InFlight& own = in_flight[current->thread];
  for (; own.done != own.issued; ++own.done) {
    if (own.accesses[own.done % own.MOST].to) __builtin_trap();
  }
}

template <class T> T read_buffer(Words buffer, unsigned offset) {
  const char* const at = in_buffer(buffer, offset, sizeof(T));
  return at ? *(const T*)at : T{};
}
template <class T> T raw_load(Words buffer, unsigned offset, unsigned, unsigned) {
  in_flight[current->thread].issue();
  return read_buffer<T>(buffer, offset);
}
#define raw_load_2 raw_load<unsigned short>
#define raw_load_4 raw_load<unsigned>
#define raw_load_16 raw_load<Words>

template <class T> void raw_store(T value, Words buffer, unsigned offset, unsigned, unsigned) {
  in_flight[current->thread].issue();
  if (char* const at = in_buffer(buffer, offset, sizeof(T))) *(T*)at = value;
}

inline void raw_add(float value, Words buffer, unsigned offset, unsigned, unsigned) {
  raw_store(read_buffer<float>(buffer, offset) + value, buffer, offset, 0, 0);
}

template <class T> void load_to_lds(T* to, Words buffer, unsigned offset) {
  InFlight::Access load = {to + own_lane(), {}, sizeof(T)};
  *(T*)&load.value = read_buffer<T>(buffer, offset);
  __builtin_memset(load.to, 0xFF, sizeof(T));
  in_flight[current->thread].issue(load);
}

template <class T> void pin(T&) {}
