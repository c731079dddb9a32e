//! cuBLASLt's numbers, for the code that drives it in `fp8-backend-gpu`.

use std::mem::offset_of;

use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::*;
use cudarc::cublaslt::sys::{self, cublasLtMatmulHeuristicResult_t as Choice, cudaDataType};
use fp8_backend_gpu::{BlasLt, Dialect, ScaleMode};
use fp8_core::DType;
use fp8_sdk::Result;

use crate::functions;
use crate::libraries::CUBLASLT;

const DIALECT: Dialect = Dialect {
    title: "cuBLASLt",
    prefix: "cublasLt",
    sums_in_f32: sys::cublasComputeType_t::CUBLAS_COMPUTE_32F as u32,
    operations: [0, 1],
    operation_attributes: [CUBLASLT_MATMUL_DESC_TRANSA as u32, CUBLASLT_MATMUL_DESC_TRANSB as u32],
    scale_attributes: [CUBLASLT_MATMUL_DESC_A_SCALE_POINTER as u32, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER as u32],
    fast_attribute: Some(CUBLASLT_MATMUL_DESC_FAST_ACCUM as u32),
    // The other reductions of split-K round partial results to the output's type.
    preferences: &[[
        CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK as u32,
        sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32,
    ]],
    alignment_preferences: Some([
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES as u32,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES as u32,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES as u32,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES as u32,
    ]),
    formats: &[
        (DType::E4M3FN, cudaDataType::CUDA_R_8F_E4M3 as u32),
        (DType::E5M2, cudaDataType::CUDA_R_8F_E5M2 as u32),
    ],
    scale_modes: &[],
    choice_words: [size_of::<Choice>() / 8, offset_of!(Choice, workspaceSize) / 8],
};

/// Starts the library in the current context, and returns its version too.
pub(crate) fn start(scale_modes: &'static [ScaleMode]) -> Result<(BlasLt, usize)> {
    let library = CUBLASLT.open()?;
    // SAFETY: the library is loaded.
    let version = unsafe { functions::cublasLtGetVersion() };
    if version < 120_900 {
        return Err(CUBLASLT.unfit(format!("{}.{}", version / 10_000, version / 100 % 100), "12.9 or later"));
    }
    // SAFETY: the numbers are those of its header.
    Ok((unsafe { BlasLt::new(library, Dialect { scale_modes, ..DIALECT }) }?, version))
}
