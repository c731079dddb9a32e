//! Pinned host memory: pages of our own that the driver registers, which is several times faster than its allocating them.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use cudarc::driver::sys;
use fp8_backend_gpu::resident_pages;
use fp8_core::abi::Buffer;
use fp8_sdk::Result;
use memmap2::MmapMut;

use crate::driver::{Check, returned};

/// The registered pages of one device, by their address. Its context is current in each call.
#[derive(Default)]
pub(crate) struct Pinned(Mutex<HashMap<u64, MmapMut>>);

impl Pinned {
    pub fn allocate(&self, bytes: usize) -> Result<Buffer> {
        if let Ok(mut pages) = resident_pages(bytes)
            // SAFETY: the pages are kept until they are unregistered.
            && unsafe { sys::cuMemHostRegister_v2(pages.as_mut_ptr().cast(), pages.len(), 0) } == sys::CUresult::CUDA_SUCCESS
        {
            let address = pages.as_ptr() as u64;
            self.registered().insert(address, pages);
            return Ok(Buffer(address));
        }
        // Not every platform lets the driver register memory.
        // SAFETY: the call writes its result.
        unsafe { returned("pin host memory", |made| sys::cuMemHostAlloc(made, bytes.max(1), 0)) }
            .map(|address| Buffer(address as u64))
    }

    /// # Safety
    /// It has allocated the buffer, which is not used again.
    pub unsafe fn free(&self, Buffer(address): Buffer) -> Result<()> {
        let pages = self.registered().remove(&address);
        let free = if pages.is_some() { sys::cuMemHostUnregister } else { sys::cuMemFreeHost };
        // SAFETY: the caller's promise.
        unsafe { free(address as *mut _) }.check("free pinned memory")
    }

    fn registered(&self) -> MutexGuard<'_, HashMap<u64, MmapMut>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
