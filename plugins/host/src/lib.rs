//! Finds and loads fp8 backends, and drives them through a safe API.
//!
//! A [`Backend`] opens a [`Device`], which makes [`Tensor`]s, and whose [`Stream`] runs the ops of [`fp8_core::abi`].
//!
//! ```
//! use fp8_backend_cpu as _;
//! use fp8_core::{DType, Format, ScaleRule, Scaling, Unit};
//! use fp8_core::abi::{DeviceOptions, Gemm, Outputs, Quantize};
//!
//! let device = fp8_host::Backend::named("cpu")?.open(0, &DeviceOptions::default())?;
//! let stream = device.stream();
//! let x = device.tensor(DType::BF16, &[2, 3])?;
//! stream.upload_f32(&x, &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0])?;
//!
//! let by_row = Scaling { unit: Unit::ROW, rule: ScaleRule::POWER_OF_TWO };
//! let x8 = device.quantized(Format::E4M3FN, &[2, 3], by_row)?;
//! stream.run(Quantize::new(&x).outputs(Outputs { rows: Some(&x8), ..Outputs::default() }))?;
//!
//! let y = device.tensor(DType::F32, &[2, 2])?;
//! stream.run(Gemm::new(&x8, &x8, &y))?;
//! assert_eq!(stream.download_f32(&y)?, [14.0, 32.0, 32.0, 77.0]);
//! # Ok::<(), fp8_host::Error>(())
//! ```

mod aliasing;
mod arena;
mod backend;
mod calls;
mod collectives;
mod coroutine;
mod device;
mod driver;
mod error;
mod foreign;
mod links;
mod loader;
mod lowering;
mod memory;
mod pinned;
mod plans;
mod ranks;
mod search;
mod side;
mod simulation;
mod stream;
mod tensor;
mod timeline;
mod timing;
mod transfer;
mod uploader;

pub use backend::{Backend, Choice};
pub use coroutine::with_coroutine;
pub use device::Device;
pub use error::{Error, ErrorKind, Result};
pub use links::{COLLECTIVE_MULTIPROCESSORS, Links, Traffic};
pub use memory::MemoryUse;
pub use pinned::LinkRates;
pub use ranks::Ranks;
pub use side::{Pending, Side};
pub use stream::{Detours, Stream};
pub use tensor::Tensor;
pub use timeline::{Arithmetic, Call, Entry, Work, mean_keys};
pub use timing::{Event, OpTime};
pub use transfer::Element;
pub use uploader::Uploader;

/// Nothing that a lock here guards is left half changed by a panic, so poisoning is ignored.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
