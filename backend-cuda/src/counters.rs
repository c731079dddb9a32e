//! The counters from which a persistent kernel's blocks draw their work, and how many blocks it gets.

use std::collections::HashMap;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, PoisonError};

use cudarc::driver::sys::{self, CUstreamCaptureMode, CUstreamCaptureStatus};
use fp8_core::abi::Stream;
use fp8_sdk::Result;

use crate::driver::{Check, raw, returned};

const WORDS: usize = 2;

/// Kernels that are sure not to overlap.
#[derive(PartialEq, Eq, Hash)]
enum Order {
    /// Those of a stream, by its number, which unlike its handle is never that of another.
    Stream(u64),
    /// Those that one graph captures from one stream. It may be replayed on any other, and beside any other graph.
    Graph { capture: u64, stream: u64 },
}

impl Order {
    /// # Safety
    /// The stream is live, and its device's context is current.
    unsafe fn of(stream: Stream) -> Result<Self> {
        let (handle, mut capture) = (raw(stream), 0);
        // SAFETY: the caller's promise. Both calls write their results, and the first skips those that are null.
        unsafe {
            let status = returned("ask whether a stream is captured", |status| {
                sys::cuStreamGetCaptureInfo_v3(
                    handle,
                    status,
                    &mut capture,
                    null_mut(),
                    null_mut(),
                    null_mut(),
                    null_mut(),
                )
            })?;
            if status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
                return Ok(Self::Graph { capture, stream: stream.0 });
            }
            returned("identify a stream", |number| sys::cuStreamGetId(handle, number)).map(Self::Stream)
        }
    }
}

/// Each [`Order`] has its own. A kernel leaves them at zero, which spares every launch a clearing.
#[derive(Default)]
pub(crate) struct Counters {
    addresses: Mutex<HashMap<Order, u64>>,
    /// The multiprocessors that are left to collectives.
    room: AtomicU32,
}

impl Counters {
    pub fn leave_room(&self, multiprocessors: u32) {
        self.room.store(multiprocessors, Ordering::Relaxed);
    }

    /// The blocks to launch on a GPU of so many `multiprocessors`. Collectives get a quarter at most.
    pub fn blocks(&self, multiprocessors: u32) -> u32 {
        multiprocessors - self.room.load(Ordering::Relaxed).min(multiprocessors / 4)
    }

    /// # Safety
    /// The stream is live, and its device's context is current.
    pub unsafe fn of(&self, stream: Stream) -> Result<u64> {
        let mut addresses = self.addresses.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the caller's promise; the allocation writes its result.
        unsafe {
            let order = Order::of(stream)?;
            if let Some(&address) = addresses.get(&order) {
                return Ok(address);
            }
            // While any stream is captured, only a relaxed thread may allocate.
            let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
            sys::cuThreadExchangeStreamCaptureMode(&mut mode).check("relax a capture")?;
            let address = returned("allocate", |made| sys::cuMemAlloc_v2(made, 4 * WORDS));
            sys::cuThreadExchangeStreamCaptureMode(&mut mode).check("restore a capture's mode")?;
            let address = address?;
            sys::cuMemsetD32Async(address, 0, WORDS, raw(stream)).check("clear memory")?;
            addresses.insert(order, address);
            Ok(address)
        }
    }
}

impl Drop for Counters {
    fn drop(&mut self) {
        for &address in self.addresses.get_mut().unwrap_or_else(PoisonError::into_inner).values() {
            // SAFETY: each was allocated once, and the device's work is done.
            unsafe { sys::cuMemFree_v2(address) };
        }
    }
}
