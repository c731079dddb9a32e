//! Loads compiled kernels, once each, and launches them.

use std::ffi::CString;
use std::{mem, ptr};

use cudarc::driver::sys::{self, CUfunction_attribute};
use fp8_backend_gpu::{Geometry, Kernel, ModuleCache, Platform, Runtime};
use fp8_core::abi::Stream;
use fp8_sdk::Result;

use crate::chip::Chip;
use crate::driver::{Check, Context, raw, returned};
use crate::nvrtc;

/// A kernel in the device's memory. It lives as long as its [`Modules`].
#[derive(Clone, Copy)]
pub(crate) struct Function {
    handle: sys::CUfunction,
    threads: u32,
    shared_bytes: u32,
    starts_early: bool,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Function {}
// SAFETY: as above.
unsafe impl Sync for Function {}

impl Function {
    /// # Safety
    /// `parameter` points to the kernel's one parameter, whose addresses lead to live device memory.
    pub unsafe fn launch(&self, stream: Stream, blocks: u32, parameter: *const u8) -> Result<()> {
        // SAFETY: it is plain data, for which zero is a value.
        let mut early: sys::CUlaunchAttribute = unsafe { mem::zeroed() };
        early.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        early.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: self.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.shared_bytes,
            hStream: raw(stream),
            attrs: &raw mut early,
            numAttrs: self.starts_early.into(),
        };
        let mut parameters = [parameter.cast_mut().cast()];
        // SAFETY: the caller's promise. The driver copies the parameter.
        unsafe { sys::cuLaunchKernelEx(&config, self.handle, parameters.as_mut_ptr(), ptr::null_mut()) }
            .check("launch a kernel")
    }
}

struct Module(sys::CUmodule);

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: this is its only owner, and no plan holds its function any more.
        unsafe { sys::cuModuleUnload(self.0) };
    }
}

pub(crate) struct Modules {
    target: String,
    geometry: Geometry,
    starts_early: bool,
    cache: ModuleCache<(Module, Function)>,
}

impl Modules {
    pub fn new(context: &Context, chip: &Chip) -> Self {
        let Context { multiprocessors, shared_bytes, .. } = *context;
        let geometry = Geometry { lanes: 32, multiprocessors, shared_bytes, mx: chip.applies_mx_scales() };
        Self {
            target: chip.target(),
            geometry,
            starts_early: chip.starts_kernels_early(),
            cache: ModuleCache::default(),
        }
    }

    /// The source has a global `shared_bytes`, which is the dynamic shared memory of a block, and its kernel calls
    /// `await_stream`.
    pub fn function(&self, name: &str, source: String, threads: u32) -> Result<Function> {
        self.cache.get_or_load(&source, || self.load_module(name, &source, threads)).map(|loaded| loaded.1)
    }

    fn load_module(&self, name: &str, source: &str, threads: u32) -> Result<(Module, Function)> {
        let (cubin, name) = (nvrtc::compile(source, &self.target)?, CString::new(name).unwrap_or_default());
        // SAFETY: the cubin is NVRTC's, for this device, whose context is current.
        unsafe {
            let module = Module(returned("load a kernel", |made| sys::cuModuleLoadData(made, cubin.as_ptr().cast()))?);
            let handle = returned("find a kernel", |found| sys::cuModuleGetFunction(found, module.0, name.as_ptr()))?;
            let global = |at| sys::cuModuleGetGlobal_v2(at, ptr::null_mut(), module.0, c"shared_bytes".as_ptr());
            let global = returned("find a kernel's size", global)?;
            let shared_bytes =
                returned("read a kernel's size", |to: *mut u32| sys::cuMemcpyDtoH_v2(to.cast(), global, 4))?;
            let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            sys::cuFuncSetAttribute(handle, limit, shared_bytes as i32).check("give a kernel its shared memory")?;
            Ok((module, Function { handle, threads, shared_bytes, starts_early: self.starts_early }))
        }
    }
}

impl Runtime for Modules {
    type Loaded = Function;

    fn geometry(&self) -> Geometry {
        self.geometry
    }

    fn load(&self, kernel: &Kernel) -> Result<Function> {
        self.function(kernel.name(), kernel.source(Platform::Nvidia), kernel.threads())
    }

    unsafe fn launch(&self, stream: Stream, kernel: &Function, blocks: u32, arguments: &[u8]) -> Result<()> {
        // SAFETY: the caller makes the same promise.
        unsafe { kernel.launch(stream, blocks, arguments.as_ptr()) }
    }
}
