//! Our kernels on `mma.sync`, for Ada and sm_120.

pub(crate) mod attention;
mod gemm;

pub(crate) use gemm::{MmaConfig, MmaGemm};

const THREADS: u32 = 256;

pub(crate) fn sources() -> Vec<&'static str> {
    gemm::FILES.iter().chain(attention::FILES).map(|file| file.text).collect()
}
