// What a kernel on the host knows of its thread. HOST_LANES is defined before it.

// As lane.rs has it.
struct Lane {
  unsigned thread, block, blocks, in_cluster, shared_address;
  char* shared;
  void (*meet)(const Lane*, bool whole_block);
  void (*assembly)(const Lane*, const unsigned long* words);
};

// Each loaded kernel has its own statics, and runs on one thread at a time. They must not be `thread_local`: Clang keeps
// values in the registers of AVX-512 across `__tls_get_addr`, which overwrites them once other libraries have been loaded.
static const Lane* current;

inline void meet(bool whole_block) {
  const Lane* const self = current;  // Other lanes run in between.
  self->meet(self, whole_block);
  current = self;
}

inline int own_lane() { return current->thread % HOST_LANES; }

// Every lane's value. It stays readable until the lane gathers again, by when a faster lane may have written the other half.
template <class T> static const T* gather(const T& own) {
  static T halves[1024 / HOST_LANES][2][HOST_LANES];
  static bool turns[1024];
  T* const all = halves[current->in_cluster / HOST_LANES][turns[current->in_cluster] ^= 1];
  all[own_lane()] = own;
  meet(false);
  return all;
}
