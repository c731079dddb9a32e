//! Portable GPU kernels and their launch code, shared by the vendor backends of fp8.
//!
//! A vendor implements [`Runtime`], which compiles source text and launches the result. [`Plan`] then serves every op.
//! The kernels are in `kernels/`; `kernels/prelude.h` says what they expect of a platform.

mod autotune;
mod blaslt;
mod cache;
mod choice;
mod gemm_config;
mod host_pages;
mod kernel;
mod launch;
mod miniature;
mod module_cache;
mod nccl;
mod ops;
pub mod own;
mod plan;
mod scratch;
mod self_check;
mod setting;
mod synthetic;
mod turns;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use blaslt::{BlasLt, Dialect, GroupedBlasLt, GroupedMatmul, Matmul, ScaleMode};
pub use cache::compile_cached;
pub use choice::Chooser;
pub use gemm_config::GemmConfig;
pub use host_pages::resident_pages;
pub use kernel::{Kernel, NVIDIA_ARITHMETIC, Platform};
pub use launch::address;
pub use module_cache::ModuleCache;
pub use nccl::{Nccl, Vendor, check_links};
pub use ops::Grouping;
pub use plan::{Geometry, Plan, Runtime};

/// No lock here guards anything that a panic could leave half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
