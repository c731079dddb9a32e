//! Loads compiled kernels, once each, and launches them.

use std::ffi::{CString, c_void};
use std::ptr;

use fp8_backend_gpu::{Geometry, Kernel, ModuleCache, Platform, Runtime};
use fp8_core::abi::Stream;
use fp8_sdk::Result;

use crate::card::Card;
use crate::hip::Hip;
use crate::hiprtc::{self, Hiprtc};

/// HIP counts the threads of a grid in 32 bits.
pub const MAX_THREADS: u64 = u32::MAX as u64;

/// A kernel in the device's memory. It lives as long as its [`Modules`].
#[derive(Clone, Copy)]
pub(crate) struct Function {
    handle: u64,
    threads: u32,
}

struct Module {
    hip: &'static Hip,
    handle: u64,
    /// The runtime may still read the code object when the kernel first runs.
    _code: Vec<u8>,
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: this is its only owner, and no plan holds its function any more.
        unsafe { (self.hip.hipModuleUnload)(self.handle) };
    }
}

pub(crate) struct Modules {
    hip: &'static Hip,
    target: String,
    geometry: Geometry,
    dies: u32,
    cache: ModuleCache<(Module, Function)>,
}

impl Modules {
    pub fn new(hip: &'static Hip, card: &Card) -> Result<Self> {
        Hiprtc::get()?;
        let Card { geometry, dies, .. } = *card;
        Ok(Self { hip, target: card.target.clone(), geometry, dies, cache: ModuleCache::default() })
    }

    fn load_module(&self, name: &str, source: &str, threads: u32) -> Result<(Module, Function)> {
        let (code, name) = (hiprtc::compile(source, &self.target)?, CString::new(name).unwrap_or_default());
        let hip = self.hip;
        // SAFETY: the code object is hipRTC's, for this device, which is current.
        unsafe {
            let loaded = hip.returned("load a kernel", |made| (hip.hipModuleLoadData)(made, code.as_ptr()))?;
            let module = Module { hip, handle: loaded, _code: code };
            let handle =
                hip.returned("find a kernel", |found| (hip.hipModuleGetFunction)(found, loaded, name.as_ptr()))?;
            Ok((module, Function { handle, threads }))
        }
    }
}

impl Runtime for Modules {
    type Loaded = Function;

    const MAX_THREADS: u64 = MAX_THREADS;

    fn geometry(&self) -> Geometry {
        self.geometry
    }

    fn load(&self, kernel: &Kernel) -> Result<Function> {
        let source = format!("#define DEVICE_DIES {}\n{}", self.dies, kernel.source(Platform::Amd));
        let load = || self.load_module(kernel.name(), &source, kernel.threads());
        self.cache.get_or_load(&source, load).map(|loaded| loaded.1)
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
