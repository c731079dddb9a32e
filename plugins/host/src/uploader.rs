//! Uploads much data piece by piece. The caller writes each piece while the one before is on its way.

use std::slice;

use fp8_core::DType;

use crate::driver::{Place, Queue};
use crate::memory::Pool;
use crate::tensor::packed_view;
use crate::{Error, ErrorKind, Result, Stream, Tensor};

/// See [`upload`](Self::upload).
#[doc(hidden)]
pub struct Uploader<'a> {
    stream: &'a Stream,
    /// Two pinned buffers that take turns, if the device has use for them. No copy reads the first.
    staging: Option<[Tensor; 2]>,
}

impl<'a> Uploader<'a> {
    /// For pieces of at most so many `bytes`. Its memory is apart from the device's pinned tensors, and no part of their peak.
    pub fn new(stream: &'a Stream, bytes: usize) -> Result<Self> {
        let device = stream.device();
        if device.is_dry_run() || device.info().host_memory.is_set() {
            return Ok(Self { stream, staging: None });
        }
        let view = packed_view(DType::U8, &[2 * bytes])?;
        let both = match Pool::new(Some(device.0.driver.clone()), Place::Pinned, device.info()).take(view.span()) {
            Err(error) if matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::OutOfMemory) => None,
            block => Some(Tensor::new(block?, view)),
        };
        let halves = |both: Tensor| Ok::<_, Error>([both.slice(0, 0..bytes)?, both.slice(0, bytes..2 * bytes)?]);
        Ok(Self { stream, staging: both.map(halves).transpose()? })
    }

    /// Queues a copy to a packed tensor of the bytes that `write` gives. It must write them all, and not use the stream.
    pub fn upload<E: From<Error>>(
        &mut self,
        to: &Tensor,
        write: impl FnOnce(&mut [u8]) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let (stream, device, length) = (self.stream, self.stream.device(), to.view().span() as usize);
        stream.check_transfer::<u8>(&to.bytes(), length)?;
        to.check_holds(length as u64)?;
        if device.has_pinned(to) || device.info().host_memory.is_set() {
            let mut written = Ok(());
            // SAFETY: the address has so many bytes, and no queued work is left that could use them.
            stream.on_the_host(to, |address| written = write(unsafe { slice::from_raw_parts_mut(address, length) }))?;
            return written;
        }
        let Some(staging) = &mut self.staging else {
            let mut bytes = vec![0; length];
            write(&mut bytes)?;
            return Ok(stream.upload(&to.bytes(), &bytes)?);
        };
        let from = *staging[0].slice(0, 0..length)?.view();
        // SAFETY: the buffer has so many bytes, and nothing else uses it.
        write(unsafe { slice::from_raw_parts_mut((from.buffer.0 + from.offset) as *mut u8, length) })?;
        // The copy from the other buffer has mostly ended by now.
        stream.wait()?;
        staging.swap(0, 1);
        // SAFETY: both are packed and equally long. Either's memory is freed or used again only after the stream's work.
        Ok(unsafe { device.0.driver.copy(Queue::Main, &from, to.view()) }?)
    }
}
