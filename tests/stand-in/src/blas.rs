//! A hipBLASLt that accepts every GEMM and computes nothing, for the self-check to catch. cuBLASLt accepts none, and
//! cuDNN is too old, which leaves all to our own kernels.

use crate::functions;

functions! {
    fn hipblasLtCreate | cublasLtCreate() {}
    fn hipblasLtDestroy | cublasLtDestroy() {}
    fn hipblasLtMatmulDescCreate | cublasLtMatmulDescCreate() {}
    fn hipblasLtMatmulDescDestroy | cublasLtMatmulDescDestroy() {}
    fn hipblasLtMatmulDescSetAttribute | cublasLtMatmulDescSetAttribute() {}
    fn hipblasLtMatrixLayoutCreate | cublasLtMatrixLayoutCreate() {}
    fn hipblasLtMatrixLayoutDestroy | cublasLtMatrixLayoutDestroy() {}
    fn hipblasLtMatmulPreferenceCreate | cublasLtMatmulPreferenceCreate() {}
    fn hipblasLtMatmulPreferenceDestroy | cublasLtMatmulPreferenceDestroy() {}
    fn hipblasLtMatmulPreferenceSetAttribute | cublasLtMatmulPreferenceSetAttribute() {}
    fn hipblasLtMatmul | cublasLtMatmul() {}

    fn hipblasLtMatmulAlgoGetHeuristic(_: u64, _: u64, _: u64, _: u64, _: u64, _: u64, _: u64, _: i32, _: u64, found: &mut i32) {
        *found = 1
    }
    fn cublasLtMatmulAlgoGetHeuristic(_: u64, _: u64, _: u64, _: u64, _: u64, _: u64, _: u64, _: i32, _: u64, found: &mut i32) {
        *found = 0
    }
    fn hipblasLtGetVersion(_: u64, version: &mut i32) { *version = 109_900 }
    fn cublasLtGetVersion() -> usize { 139_900 }
    fn cudnnGetVersion() -> usize { 0 }
}
