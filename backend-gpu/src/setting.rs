//! What the outcome of a self-check or of autotuning holds for.

use fp8_sdk::{Error, Result};
use sha2::{Digest, Sha256};

use crate::compile_cached;
use crate::kernel::{File, kernel_file};

/// Those of the portable GEMMs, attention and the producers that exchange data, and the headers that vendors' kernels take.
const SOURCES: [File; 29] = [
    kernel_file!("gemm.cu"),
    kernel_file!("dequantize.cu"),
    kernel_file!("group_tables.cu"),
    kernel_file!("flash_attention.cu"),
    kernel_file!("row_attention.cu"),
    kernel_file!("attention_queries.cu"),
    kernel_file!("produce.cu"),
    kernel_file!("producers/copy.h"),
    kernel_file!("producers/rms_norm.h"),
    kernel_file!("producers/rms_norm_backward.h"),
    kernel_file!("producers/row_sums.h"),
    kernel_file!("producers/tile.h"),
    kernel_file!("attention.h"),
    kernel_file!("attention_workspace.h"),
    kernel_file!("casts.h"),
    kernel_file!("common.h"),
    kernel_file!("divisor.h"),
    kernel_file!("gemm.h"),
    kernel_file!("groups.h"),
    kernel_file!("operand.h"),
    kernel_file!("prelude.h"),
    kernel_file!("scale.h"),
    kernel_file!("sequences.h"),
    kernel_file!("activation.h"),
    kernel_file!("tiles.h"),
    kernel_file!("platform/amd.h"),
    kernel_file!("platform/mfma.h"),
    kernel_file!("platform/mma_sync.h"),
    kernel_file!("platform/nvidia.h"),
];

/// A card, its libraries and our code.
pub(crate) struct Setting {
    /// Names the card and the libraries' versions.
    pub machine: String,
    code: Sha256,
}

impl Setting {
    pub fn new(machine: String) -> Self {
        let code = Sha256::new_with_prefix(env!("CARGO_PKG_VERSION"));
        Self { machine, code }.with_sources(&SOURCES.map(|file| file.text))
    }

    pub fn with_sources(mut self, sources: &[&str]) -> Self {
        sources.iter().for_each(|source| self.code.update(source));
        self
    }

    /// The outcome of the `measure`, which runs only if the cache has none of that `name` in this setting.
    pub fn remembered(&self, name: &str, measure: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
        compile_cached(&format!("{:x} {} {name}", self.code.clone().finalize(), self.machine), measure)
    }

    /// That outcome, if the cache has it.
    pub fn recalled(&self, name: &str) -> Option<Vec<u8>> {
        self.remembered(name, || Err(Error::failed("it has not run"))).ok()
    }
}
