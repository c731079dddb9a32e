//! Works on the memory and the streams of another framework.

use fp8_core::abi::{self, Buffer, DeviceOptions, MAX_RANK, Scales, View};

use crate::tensor::unplaced;
use crate::{Backend, Device, Error, Result, Tensor};

/// Every buffer starts at a multiple of this.
const BUFFER_ALIGNMENT: u64 = 16;

impl Backend {
    /// Opens a device that queues all its work on `stream`, the vendor's own handle, such as a `cudaStream_t`.
    ///
    /// Its memory is reused in the order of that one stream, so open a device for each stream, and capture no graph of it.
    ///
    /// # Safety
    /// `stream` belongs to that device, and outlives what this returns, its clones and its tensors.
    pub unsafe fn open_on(&self, ordinal: u32, options: &DeviceOptions, stream: abi::Stream) -> Result<Device> {
        Device::open(*self, ordinal, options, Some(stream))
    }
}

impl Device {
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
