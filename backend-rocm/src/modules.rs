//! Loads compiled kernels, once each, and launches them.

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::ptr;
use std::sync::{Mutex, PoisonError};

use fp8_backend_gpu::{Geometry, Kernel, Platform, Runtime};
use fp8_core::abi::Stream;
use fp8_sdk::Result;

use crate::card::Card;
use crate::hip::Hip;
use crate::hiprtc::{self, Hiprtc};

/// A kernel in the device's memory. It lives as long as its [`Modules`].
#[derive(Clone, Copy)]
pub(crate) struct Function {
    module: u64,
    handle: u64,
    threads: u32,
}

pub(crate) struct Modules {
    hip: &'static Hip,
    target: String,
    geometry: Geometry,
    /// With each code object, which the runtime may still read when the kernel first runs.
    loaded: Mutex<HashMap<Kernel, (Function, Vec<u8>)>>,
}

impl Modules {
    pub fn new(hip: &'static Hip, card: &Card) -> Result<Self> {
        Hiprtc::get()?;
        Ok(Self { hip, target: card.target.clone(), geometry: card.geometry, loaded: Mutex::default() })
    }
}

impl Runtime for Modules {
    type Loaded = Function;

    fn geometry(&self) -> Geometry {
        self.geometry
    }

    fn load(&self, kernel: &Kernel) -> Result<Function> {
        let (hip, mut loaded) = (self.hip, self.loaded.lock().unwrap_or_else(PoisonError::into_inner));
        if let Some((function, _)) = loaded.get(kernel) {
            return Ok(*function);
        }
        let code = hiprtc::compile(&kernel.source(Platform::Amd), &self.target)?;
        let name = CString::new(kernel.name()).unwrap_or_default();
        // SAFETY: the code object is hipRTC's, for this device, which is current.
        let function = unsafe {
            let module = hip.returned("load a kernel", |made| (hip.hipModuleLoadData)(made, code.as_ptr()))?;
            let handle =
                hip.returned("find a kernel", |found| (hip.hipModuleGetFunction)(found, module, name.as_ptr()))?;
            Function { module, handle, threads: kernel.threads() }
        };
        loaded.insert(kernel.clone(), (function, code));
        Ok(function)
    }

    unsafe fn launch(&self, stream: Stream, kernel: &Function, blocks: u32, arguments: &[u8]) -> Result<()> {
        // The parameters as one buffer: its address after a 1, its size after a 2, and a 3 to end the list.
        let (launch, size) = (self.hip.hipModuleLaunchKernel, arguments.len());
        let mut extra =
            [1, arguments.as_ptr() as usize, 2, &raw const size as usize, 3].map(|word| word as *mut c_void);
        // SAFETY: the caller's promise. The runtime copies the buffer.
        let code = unsafe {
            launch(kernel.handle, blocks, 1, 1, kernel.threads, 1, 1, 0, stream.0, ptr::null_mut(), extra.as_mut_ptr())
        };
        self.hip.check("launch a kernel", code)
    }
}

impl Drop for Modules {
    fn drop(&mut self) {
        for (function, _) in self.loaded.get_mut().unwrap_or_else(PoisonError::into_inner).values() {
            // SAFETY: each module was loaded once, and the device's plans are gone.
            unsafe { (self.hip.hipModuleUnload)(function.module) };
        }
    }
}
