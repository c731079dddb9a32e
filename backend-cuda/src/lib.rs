//! The NVIDIA backend of fp8.
//!
//! Link it with `use fp8_backend_cuda as _;`. Building needs no CUDA toolkit: the driver, NVRTC, cuBLASLt and cuDNN are
//! opened when a device is.

mod chip;
mod counters;
mod cublaslt;
mod cudnn;
mod device;
mod dispatch;
mod driver;
mod functions;
mod libraries;
mod mma;
mod modules;
mod nvrtc;
mod pinned;
mod simulation;
#[cfg(test)]
mod testing;
mod tma;

pub use device::Cuda;
#[doc(hidden)]
pub use nvrtc::{Built, inspect};

/// Its collectives, on NCCL.
pub type Collectives = fp8_backend_gpu::Nccl<Cuda>;

fp8_sdk::register!(Cuda, Collectives);
