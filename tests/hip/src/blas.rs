//! A hipBLASLt that accepts every product and computes nothing, for the self-check to catch.

use crate::succeeding;

succeeding! {
    fn hipblasLtCreate() {}
    fn hipblasLtDestroy() {}
    fn hipblasLtMatmulDescCreate() {}
    fn hipblasLtMatmulDescDestroy() {}
    fn hipblasLtMatmulDescSetAttribute() {}
    fn hipblasLtMatrixLayoutCreate() {}
    fn hipblasLtMatrixLayoutDestroy() {}
    fn hipblasLtMatmulPreferenceCreate() {}
    fn hipblasLtMatmulPreferenceDestroy() {}
    fn hipblasLtMatmulPreferenceSetAttribute() {}
    fn hipblasLtMatmulAlgoGetHeuristic(_: u64, _: u64, _: u64, _: u64, _: u64, _: u64, _: u64, _: i32, _: u64, found: &mut i32) {
        *found = 1;
    }
    fn hipblasLtMatmul() {}
}
