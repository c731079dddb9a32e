//! Works on the memory and the streams of another framework.

use fp8_core::abi::{self, Buffer, DeviceOptions, MAX_RANK, Scales, View};

use crate::memory::Pool;
use crate::tensor::unplaced;
use crate::{Backend, Device, Error, Result, Tensor};

/// Every buffer starts at a multiple of this.
const BUFFER_ALIGNMENT: u64 = 16;

/// Keeps memory of another framework's allocator until it is dropped.
pub(crate) type Loan = Box<dyn Send + Sync>;
pub(crate) type Allocator = Box<dyn Fn(u64) -> Option<(Buffer, Loan)> + Send + Sync>;

impl Backend {
    /// Opens a device that queues all its work on `stream`, the vendor's own handle, such as a `cudaStream_t`.
    ///
    /// Its memory is reused in the order of that one stream, so open a device for each stream, and capture no graph of it.
    /// [`Device::hosted`] allows both.
    ///
    /// # Safety
    /// `stream` belongs to that device, and outlives what this returns, its clones and its tensors.
    pub unsafe fn open_on(&self, ordinal: u32, options: &DeviceOptions, stream: abi::Stream) -> Result<Device> {
        Device::open(*self, ordinal, options, Some(stream))
    }
}

impl Device {
    /// This device, with its prepared ops, on another framework's stream and allocator. `allocate` gives so many bytes, and
    /// what keeps them, if it has room. They may be reused in the stream's order as soon as that is dropped.
    ///
    /// If the stream is `capturing` a graph, an op that has not run on this device before is an error. Each graph then has
    /// workspaces of its own if the allocator keeps memory apart for it, as PyTorch's does.
    ///
    /// # Safety
    /// As for [`Backend::open_on`]. The memory is this device's, and aligned to 256 bytes on a GPU and to 16 elsewhere.
    /// On ROCm, whose BLAS library serves one stream, `stream` is the device's own, and is not captured.
    pub unsafe fn hosted<L: Send + Sync + 'static>(
        &self,
        stream: abi::Stream,
        capturing: bool,
        allocate: impl Fn(u64) -> Option<(Buffer, L)> + Send + Sync + 'static,
    ) -> Self {
        let allocator = Box::new(move |bytes| allocate(bytes).map(|(buffer, loan)| (buffer, Box::new(loan) as Loan)));
        self.beside(self.0.driver.beside(stream, capturing), Pool::from_allocator(allocator))
    }

    /// A tensor in memory that somebody else owns, without a copy. The buffers of `view` are addresses.
    ///
    /// # Safety
    /// The device's buffers are addresses, which Vulkan's are not. The view's [span](View::span) and that of its
    /// [scales](View::scale_span) are memory of this device, until the work that is queued on them is done. Meanwhile
    /// nothing else writes them, or reads what that work writes, unless the stream orders the two. An op that writes one
    /// wrapped tensor gets no other that overlaps it.
    pub unsafe fn wrap(&self, view: &View) -> Result<Tensor> {
        let shape: Vec<_> = view.dims().iter().map(|&length| length as usize).collect();
        let (mut own, quantized) = (unplaced(view.dtype, &shape)?, view.dtype.is_fp8());
        own.strides[..shape.len()].copy_from_slice(view.steps());
        let ranks = if quantized { 2..=3 } else { 0..=MAX_RANK as u32 };
        if !ranks.contains(&view.rank) || !(1..1 << 48).contains(&own.span()) {
            return Err(Error::invalid(format!("{view} cannot be wrapped: its type, rank or strides are impossible")));
        }
        (own.buffer, own.offset) = place(view.buffer, view.offset)?;
        if quantized {
            let (buffer, offset) = place(view.scales.buffer, view.scales.offset)?;
            own.scales = Scales { buffer, offset, ..view.scales };
        }
        Ok(Tensor::borrowed(&self.0.pool, own))
    }
}

/// The same address in an aligned buffer, since plans tell alignment by the offset alone.
fn place(Buffer(address): Buffer, offset: u64) -> Result<(Buffer, u64)> {
    if address == 0 || offset >= 1 << 48 {
        return Err(Error::invalid(format!("there is no memory to wrap at {address:#x} + {offset}")));
    }
    let excess = address % BUFFER_ALIGNMENT;
    Ok((Buffer(address - excess), offset + excess))
}
