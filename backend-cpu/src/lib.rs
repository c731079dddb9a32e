//! The CPU backend of fp8: a plain reference path and a threaded SIMD one.
