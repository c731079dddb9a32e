//! The AMD backend of fp8, for the MI300 and MI350.
//!
//! Link it with `use fp8_backend_rocm as _;`. Building needs no ROCm: the HIP runtime, hipRTC and hipBLASLt are opened
//! when a device is. It has run in emulation, and never on AMD hardware.

mod attention;
mod card;
mod dense_scales;
mod device;
mod dispatch;
mod gemm;
mod hip;
mod hipblaslt;
mod hiprtc;
mod libraries;
mod modules;

pub use device::Rocm;
#[doc(hidden)]
pub use {attention::launch_attention, gemm::MfmaGemm, hiprtc::compile, modules::MAX_THREADS};

/// Its collectives, on RCCL.
pub type Collectives = fp8_backend_gpu::Nccl<Rocm>;

fp8_sdk::register!(Rocm, Collectives);
