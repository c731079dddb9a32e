//! Portable GPU kernels and their launch code, shared by the vendor backends of fp8.
