// Follows the source of a kernel for AMD.

extern "C" const unsigned shared_bytes = sizeof(Shared), argument_bytes = sizeof(Arguments), cluster_blocks = 1;
extern "C" const char* const assembly_texts[] = {nullptr};
extern "C" void entry(const Lane* lane, const Arguments* arguments) {
  current = lane;
  run(*arguments, *(Shared*)lane->shared);
  end_accesses();
}
