//! The table of functions that is a backend.

use core::ffi::{CStr, c_char, c_void};
use core::fmt;

use super::{Buffer, Collectives, Device, Event, Flavor, Growable, OpCode, Plan, ScaleLayout, Status, Stream, View};
use crate::Architecture;

/// Changes when something is removed or altered. A host refuses a plugin of another major version.
pub const MAJOR: u32 = 1;
/// Changes when something is added. Any two minor versions work together.
pub const MINOR: u32 = 3;

/// What a plugin exports: `const Backend *fp8_backend(void)`.
pub const ENTRY_SYMBOL: &CStr = c"fp8_backend";

/// What a Rust plugin also exports: an `extern "C" fn() -> &'static TypeLayout` that returns its [`layout`].
#[cfg(feature = "layout")]
#[doc(hidden)]
pub const LAYOUT_SYMBOL: &CStr = c"fp8_backend_layout";

/// The layout of every type that crosses the ABI, op arguments included.
#[cfg(feature = "layout")]
#[doc(hidden)]
pub fn layout() -> &'static abi_stable::type_layout::TypeLayout {
    #[repr(C)]
    #[derive(abi_stable::StableAbi)]
    struct Everything {
        table: Backend,
        ops: super::ops::WireOps,
    }
    <Everything as abi_stable::StableAbi>::LAYOUT
}

/// Short UTF-8 text, padded with zeros.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct Name {
    bytes: [u8; 64],
}

impl Name {
    /// As much of `text` as fits.
    pub fn new(text: &str) -> Self {
        let (mut bytes, length) = ([0; 64], text.floor_char_boundary(63));
        bytes[..length].copy_from_slice(&text.as_bytes()[..length]);
        Self { bytes }
    }

    /// The text, up to its first zero or invalid byte.
    pub fn as_str(&self) -> &str {
        let valid = self.bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        valid.split('\0').next().unwrap_or("")
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.as_str(), f)
    }
}

/// How to open a device. A backend that cannot honour an option answers `UNSUPPORTED`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct DeviceOptions {
    size: u64,
    /// The same inputs give the same bits in every run, so nothing is chosen by timing.
    pub deterministic: super::Flag,
    /// Use the plainest code: a CPU's reference path, or a GPU's portable kernels without vendor libraries.
    pub plain: super::Flag,
    /// The formats to compute in; if absent, the device's own.
    pub flavor: Flavor,
    reserved: u32,
}

// SAFETY: `repr(C)`, starts with its size, holds only integers.
unsafe impl Growable for DeviceOptions {}

impl Default for DeviceOptions {
    fn default() -> Self {
        let (size, off) = (size_of::<Self>() as u64, false.into());
        Self { size, deterministic: off, plain: off, flavor: Flavor::default(), reserved: 0 }
    }
}

/// What an open device is, and what it wants.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct DeviceInfo {
    size: u64,
    /// The product's name.
    pub name: Name,
    /// The instruction set, such as `sm_90` or `gfx942`.
    pub architecture: Name,
    /// The formats that it computes in. A view in another flavor is an error.
    pub flavor: Flavor,
    /// The order in which its kernels want scales.
    pub scale_layout: ScaleLayout,
    /// Buffers are host addresses, and a launch is complete when it returns. Another such backend may then run the ops
    /// that this one lacks.
    pub host_memory: super::Flag,
    /// It has matrix units for FP8. Without them FP8 is emulated, with the same bytes.
    pub native_fp8: super::Flag,
    /// Bytes of memory.
    pub total_memory: u64,
    /// Bytes of memory that could be allocated now.
    pub free_memory: u64,
    /// The dense peak in BF16, in FLOP/s, if it is known.
    pub peak_bf16: f64,
    /// The dense peak in FP8, in FLOP/s, if it is known.
    pub peak_fp8: f64,
    /// The most bytes in one buffer, if there is such a limit.
    pub max_allocation: u64,
    /// It is software that stands in for a GPU, and is used only when it is named.
    pub simulated: super::Flag,
    /// Its GEMM takes F16 as fast as BF16. Since version 1.3.
    pub f16_gemm: super::Flag,
}

// SAFETY: `repr(C)`, starts with its size, holds only numbers.
unsafe impl Growable for DeviceInfo {}

impl DeviceInfo {
    /// Whether its matrix units apply block scales themselves, which they do only for powers of two.
    pub fn applies_scales(&self) -> bool {
        self.scale_layout == ScaleLayout::TILED
            || Architecture::find(self.architecture.as_str()).is_some_and(|architecture| architecture.mx)
    }
}

impl Default for DeviceInfo {
    fn default() -> Self {
        Self {
            size: size_of::<Self>() as u64,
            name: Name::new(""),
            architecture: Name::new(""),
            flavor: Flavor::default(),
            scale_layout: ScaleLayout::default(),
            host_memory: false.into(),
            native_fp8: false.into(),
            total_memory: 0,
            free_memory: 0,
            peak_bf16: 0.0,
            peak_fp8: 0.0,
            max_allocation: 0,
            simulated: false.into(),
            f16_gemm: false.into(),
        }
    }
}

/// A backend. Every function is present unless it says otherwise, and may be called from any thread; a stream serves one thread at a time.
///
/// Nothing unwinds out of a function, and memory is freed by the side that allocated it.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
#[non_exhaustive]
pub struct Backend {
    /// The [`MAJOR`] version that it was built with.
    pub major: u32,
    /// The [`MINOR`] version that it was built with.
    pub minor: u32,
    /// The size of this table in bytes.
    pub size: u64,
    /// What users call it, such as `cuda`.
    pub name: *const c_char,
    /// When the user names no backend, the highest that has a device is chosen. The CPU has 0.
    pub priority: i64,

    /// Why this thread's last call failed. The text lasts until its next call.
    pub last_error: Option<unsafe extern "C" fn() -> *const c_char>,
    /// Counts the devices. A missing driver is `UNAVAILABLE`, with the remedy as the error.
    pub device_count: Option<unsafe extern "C" fn(count: *mut u32) -> Status>,
    /// Opens a device.
    pub open: Option<unsafe extern "C" fn(ordinal: u32, options: *const DeviceOptions, device: *mut Device) -> Status>,
    /// Closes a device whose buffers, streams, events and plans are gone.
    pub close: Option<unsafe extern "C" fn(device: Device) -> Status>,
    /// Fills `info` as far as its size, which the host has set, allows.
    pub info: Option<unsafe extern "C" fn(device: Device, info: *mut DeviceInfo) -> Status>,

    /// Allocates at least one byte, at a multiple of 256.
    pub allocate: Option<unsafe extern "C" fn(device: Device, bytes: u64, buffer: *mut Buffer) -> Status>,
    /// Frees a buffer that no queued work uses. `bytes` is what was asked for.
    pub free: Option<unsafe extern "C" fn(device: Device, buffer: Buffer, bytes: u64) -> Status>,
    /// Queues a copy to the device. `from` may be reused as soon as this returns.
    pub upload: Option<
        unsafe extern "C" fn(
            device: Device,
            stream: Stream,
            to: Buffer,
            offset: u64,
            from: *const u8,
            bytes: u64,
        ) -> Status,
    >,
    /// Waits for the stream, and copies from the device.
    pub download: Option<
        unsafe extern "C" fn(
            device: Device,
            stream: Stream,
            from: Buffer,
            offset: u64,
            to: *mut u8,
            bytes: u64,
        ) -> Status,
    >,

    /// Makes a stream.
    pub create_stream: Option<unsafe extern "C" fn(device: Device, stream: *mut Stream) -> Status>,
    /// Destroys a stream once its work is done.
    pub destroy_stream: Option<unsafe extern "C" fn(device: Device, stream: Stream) -> Status>,
    /// Waits until a stream's work is done.
    pub wait: Option<unsafe extern "C" fn(device: Device, stream: Stream) -> Status>,

    /// Makes an event at the stream's present end.
    pub record_event: Option<unsafe extern "C" fn(device: Device, stream: Stream, event: *mut Event) -> Status>,
    /// Destroys an event.
    pub destroy_event: Option<unsafe extern "C" fn(device: Device, event: Event) -> Status>,
    /// Holds a stream's later work back until the event has happened.
    pub follow_event: Option<unsafe extern "C" fn(device: Device, stream: Stream, event: Event) -> Status>,
    /// Waits for `end`, and gives the seconds since `start`.
    pub elapsed: Option<unsafe extern "C" fn(device: Device, start: Event, end: Event, seconds: *mut f64) -> Status>,

    /// Compiles and tunes an op, or answers `UNSUPPORTED`. The views' buffers are not touched, and may be null.
    pub prepare: Option<
        unsafe extern "C" fn(
            device: Device,
            op: OpCode,
            arguments: *const c_void,
            plan: *mut Plan,
            workspace_bytes: *mut u64,
        ) -> Status,
    >,
    /// Destroys a plan that no queued work uses.
    pub release: Option<unsafe extern "C" fn(device: Device, plan: Plan) -> Status>,
    /// Queues a prepared op, and never allocates, compiles or waits.
    ///
    /// The arguments are those of `prepare`, but for buffers, and offsets that differ by multiples of 16. `workspace`
    /// is null if the plan needs none. Otherwise it starts at a multiple of 256, and may hold anything.
    pub launch: Option<
        unsafe extern "C" fn(
            device: Device,
            stream: Stream,
            plan: Plan,
            op: OpCode,
            arguments: *const c_void,
            workspace: *const View,
        ) -> Status,
    >,

    /// Null if its devices only work alone.
    pub collectives: *const Collectives,
    /// The minor version whose every op and field `prepare` either serves or refuses. The host asks for none of a later
    /// one. Write a number, which a newer header does not raise. Zero stands for 2. Since version 1.3.
    pub implements: u64,
    /// Makes a stream whose work goes ahead of other streams', for collectives. It and the two functions after it may be
    /// null. Since version 1.3.
    pub create_urgent_stream: Option<unsafe extern "C" fn(device: Device, stream: *mut Stream) -> Status>,
    /// Asks kernels that are launched from now on, and would keep every multiprocessor until they end, to leave so many
    /// to collectives. It changes no result.
    pub leave_room: Option<unsafe extern "C" fn(device: Device, multiprocessors: u32) -> Status>,
    /// Queues work that stands for a collective. It fills `to` with `from` over and over, both packed vectors of bytes that
    /// may be empty, and holds so many `multiprocessors` for at least so many `seconds`.
    pub simulate_transfer: Option<
        unsafe extern "C" fn(
            device: Device,
            stream: Stream,
            from: *const View,
            to: *const View,
            multiprocessors: u32,
            seconds: f64,
        ) -> Status,
    >,
    /// Allocates host memory that stays in place, so that the device can copy it while it computes. The buffer is its
    /// address, a multiple of 256. It and the three functions after it may be null together. Since version 1.3.
    pub allocate_pinned: Option<unsafe extern "C" fn(device: Device, bytes: u64, buffer: *mut Buffer) -> Status>,
    /// Frees pinned memory that no queued work uses. `bytes` is what was asked for.
    pub free_pinned: Option<unsafe extern "C" fn(device: Device, buffer: Buffer, bytes: u64) -> Status>,
    /// Queues a copy from pinned memory to the device, and does not wait. `from` is read when the stream comes to it.
    pub upload_pinned: Option<
        unsafe extern "C" fn(
            device: Device,
            stream: Stream,
            to: Buffer,
            offset: u64,
            from: *const u8,
            bytes: u64,
        ) -> Status,
    >,
    /// Queues a copy from the device to pinned memory, and does not wait.
    pub download_pinned: Option<
        unsafe extern "C" fn(
            device: Device,
            stream: Stream,
            from: Buffer,
            offset: u64,
            to: *mut u8,
            bytes: u64,
        ) -> Status,
    >,
}

impl Backend {
    /// A table of this version that has no functions yet.
    pub const fn new(name: &'static CStr) -> Self {
        // SAFETY: zero is absent in every field.
        let absent = unsafe { core::mem::zeroed() };
        Self { major: MAJOR, minor: MINOR, size: size_of::<Self>() as u64, name: name.as_ptr(), ..absent }
    }
}

// SAFETY: a table is never changed, nor is what it points to.
unsafe impl Send for Backend {}
// SAFETY: as above.
unsafe impl Sync for Backend {}
