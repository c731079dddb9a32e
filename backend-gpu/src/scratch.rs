//! Memory and a stream of its own, for trying an op out. There is one at a time.

use std::sync::MutexGuard;

use fp8_core::DType;
use fp8_core::abi::{Buffer, Op, Stream, View};
use fp8_sdk::{Backend, Result};

use crate::turns;

pub(crate) struct Scratch<'a, B: Backend> {
    pub device: &'a B,
    pub stream: Stream,
    buffers: Vec<(Buffer, u64)>,
    _turn: MutexGuard<'static, ()>,
}

impl<'a, B: Backend> Scratch<'a, B> {
    pub fn new(device: &'a B) -> Result<Self> {
        Ok(Self { _turn: turns::trying(), device, stream: device.create_stream()?, buffers: Vec::new() })
    }

    /// A buffer of `bytes` that begins with `start`.
    pub fn allocate(&mut self, bytes: u64, start: &[u8]) -> Result<Buffer> {
        let bytes = bytes.max(start.len() as u64).max(1);
        let buffer = self.device.allocate(bytes)?;
        self.buffers.push((buffer, bytes));
        // SAFETY: the buffer is large enough.
        unsafe { self.device.upload(self.stream, buffer, 0, start) }.map(|()| buffer)
    }

    pub fn workspace(&mut self, bytes: u64) -> Result<View> {
        Ok(View::packed(self.allocate(bytes, &[])?, 0, DType::U8, &[bytes]))
    }

    /// # Safety
    /// `plan` was prepared for this op, whose views lie in this scratch memory.
    pub unsafe fn run(&mut self, (plan, bytes): &(B::Plan, u64), op: &Op<View>) -> Result<()> {
        let workspace = self.workspace(*bytes)?;
        // SAFETY: the caller's promise.
        unsafe { self.device.launch(self.stream, plan, op, Some(&workspace)) }
    }
}

impl<B: Backend> Drop for Scratch<'_, B> {
    fn drop(&mut self) {
        // SAFETY: each was made here, and the queued work is over before any is released.
        unsafe {
            let _ = self.device.wait(self.stream);
            self.buffers.iter().for_each(|&(buffer, bytes)| _ = self.device.free(buffer, bytes));
            let _ = self.device.destroy_stream(self.stream);
        }
    }
}
