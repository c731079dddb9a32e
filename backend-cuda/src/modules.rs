//! Loads compiled kernels, once each, and launches them.

use std::collections::HashMap;
use std::ffi::CString;
use std::sync::{Arc, Mutex, PoisonError};
use std::{mem, ptr};

use cudarc::driver::sys::{self, CUfunction_attribute};
use fp8_backend_gpu::{Geometry, Kernel, Platform, Runtime};
use fp8_core::abi::Stream;
use fp8_sdk::Result;

use crate::chip::Chip;
use crate::driver::{Check, Context, raw, returned};
use crate::nvrtc;

/// A kernel in the device's memory. It lives as long as its [`Modules`].
#[derive(Clone, Copy)]
pub(crate) struct Function {
    module: sys::CUmodule,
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

pub(crate) struct Modules {
    target: String,
    geometry: Geometry,
    starts_early: bool,
    by_source: Mutex<HashMap<String, Arc<Mutex<Option<Function>>>>>,
}

impl Modules {
    pub fn new(context: &Context, chip: &Chip) -> Self {
        let Context { multiprocessors, shared_bytes, .. } = *context;
        let geometry = Geometry { lanes: 32, multiprocessors, shared_bytes, mx: chip.applies_mx_scales() };
        Self { target: chip.target(), geometry, starts_early: chip.starts_kernels_early(), by_source: Mutex::default() }
    }

    /// The source has a global `shared_bytes`, which is the dynamic shared memory of a block, and its kernel calls
    /// `await_stream`.
    pub fn function(&self, name: &str, source: String, threads: u32) -> Result<Function> {
        // Threads that want different kernels do not wait for each other.
        let slot =
            self.by_source.lock().unwrap_or_else(PoisonError::into_inner).entry(source.clone()).or_default().clone();
        let mut loaded = slot.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(function) = *loaded {
            return Ok(function);
        }
        let (cubin, name) = (nvrtc::compile(&source, &self.target)?, CString::new(name).unwrap_or_default());
        // SAFETY: the cubin is NVRTC's, for this device, whose context is current.
        let function = unsafe {
            let module = returned("load a kernel", |module| sys::cuModuleLoadData(module, cubin.as_ptr().cast()))?;
            let handle = returned("find a kernel", |handle| sys::cuModuleGetFunction(handle, module, name.as_ptr()))?;
            let global = |at| sys::cuModuleGetGlobal_v2(at, ptr::null_mut(), module, c"shared_bytes".as_ptr());
            let global = returned("find a kernel's size", global)?;
            let shared_bytes =
                returned("read a kernel's size", |to: *mut u32| sys::cuMemcpyDtoH_v2(to.cast(), global, 4))?;
            let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            sys::cuFuncSetAttribute(handle, limit, shared_bytes as i32).check("give a kernel its shared memory")?;
            Function { module, handle, threads, shared_bytes, starts_early: self.starts_early }
        };
        Ok(*loaded.insert(function))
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

impl Drop for Modules {
    fn drop(&mut self) {
        let slots = self.by_source.get_mut().unwrap_or_else(PoisonError::into_inner).values();
        for function in slots.filter_map(|slot| *slot.lock().unwrap_or_else(PoisonError::into_inner)) {
            // SAFETY: each module was loaded once, and the device's plans are gone.
            unsafe { sys::cuModuleUnload(function.module) };
        }
    }
}
