// Follows a kernel's source.

extern "C" const u64 shared_bytes = sizeof(Shared), argument_bytes = sizeof(Arguments);
extern "C" void entry(const Lane* lane, const Arguments* arguments, Shared* shared) {
  current = lane;
  run(*arguments, *shared);
}
