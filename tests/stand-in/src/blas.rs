//! A cuBLASLt that accepts no GEMM, and a cuDNN that is too old, which leaves all to our own kernels.

use crate::functions;

functions! {
    fn cublasLtCreate() {}
    fn cublasLtDestroy() {}
    fn cublasLtMatmulDescCreate() {}
    fn cublasLtMatmulDescDestroy() {}
    fn cublasLtMatmulDescSetAttribute() {}
    fn cublasLtMatrixLayoutCreate() {}
    fn cublasLtMatrixLayoutDestroy() {}
    fn cublasLtMatmulPreferenceCreate() {}
    fn cublasLtMatmulPreferenceDestroy() {}
    fn cublasLtMatmulPreferenceSetAttribute() {}
    fn cublasLtMatmul() {}

    fn cublasLtMatmulAlgoGetHeuristic(_: u64, _: u64, _: u64, _: u64, _: u64, _: u64, _: u64, _: i32, _: u64, found: &mut i32) {
        *found = 0
    }
    fn cublasLtGetVersion() -> usize { 139_900 }
    fn cudnnGetVersion() -> usize { 0 }
}
