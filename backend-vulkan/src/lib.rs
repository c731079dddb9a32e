//! The Vulkan backend of fp8, for every GPU that has no backend of its own.
//!
//! Link it with `use fp8_backend_vulkan as _;`. It keeps real FP8 bytes, in either flavor, and decodes them in its
//! shaders, so it has FP8's numbers and memory without its speed. It has only the primitives, and leaves fusions to the
//! host. The shaders are compiled with the crate, and the loader is opened when a device is.

mod context;
mod device;
mod launch;
mod memory;
mod ops;
mod pipelines;
mod queue;
mod turns;

pub use device::Vulkan;

fp8_sdk::register!(Vulkan);
