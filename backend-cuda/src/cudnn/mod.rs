//! Attention through cuDNN's backend API.

mod attention;
mod descriptor;
mod graph;
mod ragged;
mod support;

use std::sync::{Mutex, OnceLock, PoisonError};
use std::{fmt, ptr};

use cudarc::cudnn::sys::cudnnBackendAttributeName_t::*;
use cudarc::cudnn::sys::{self, cudnnBackendDescriptorType_t::CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR};
use descriptor::{Descriptor, Pointer};
use fp8_backend_gpu::address;
use fp8_core::DType;
use fp8_core::abi::{Op, Stream, View};
use fp8_sdk::{Error, Result};
pub(crate) use graph::Fused;
use graph::Source;
pub(crate) use ragged::SOURCE;
use ragged::Translator;

use crate::chip::Chip;
use crate::driver::{Check, raw, returned};
use crate::functions;
use crate::libraries::CUDNN;
use crate::modules::Modules;

/// As `cudnnGetVersion` numbers it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) struct Version(usize);

impl Version {
    const fn new(major: usize, minor: usize, patch: usize) -> Self {
        Self(major * 10_000 + minor * 100 + patch)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.0 / 10_000, self.0 / 100 % 100, self.0 % 100)
    }
}

pub(crate) struct Cudnn {
    handle: Mutex<sys::cudnnHandle_t>,
}

// SAFETY: a handle may move between threads, and the lock keeps it to one at a time.
unsafe impl Send for Cudnn {}
// SAFETY: as above.
unsafe impl Sync for Cudnn {}

impl Cudnn {
    /// Opens the library without starting it, which would take much longer.
    pub fn version() -> Result<Version> {
        static VERSION: OnceLock<Result<Version>> = OnceLock::new();
        let open = || {
            CUDNN.open()?;
            // SAFETY: the library is loaded.
            let version = Version(unsafe { functions::cudnnGetVersion() });
            // Attention has known faults in 9.10.0 and 9.10.1.
            if version < Version::new(9, 10, 2) {
                return Err(CUDNN.unfit(version, "9.10.2 or later"));
            }
            // SAFETY: as above.
            CUDNN.check_build(unsafe { functions::cudnnGetCudartVersion() }).map(|()| version)
        };
        VERSION.get_or_init(open).clone()
    }

    pub fn new() -> Result<Self> {
        Self::version()?;
        // SAFETY: the library is loaded, and a context is current.
        Ok(Self { handle: Mutex::new(unsafe { returned("start", |handle| functions::cudnnCreate(handle)) }?) })
    }

    /// The fused kernel for an attention op, and the bytes of workspace that it needs.
    pub fn prepare(&self, modules: &Modules, chip: &Chip, op: &Op<View>, deterministic: bool) -> Result<(Fused, u64)> {
        for major in chip.major_capabilities() {
            support::check(op, major, Self::version()?, deterministic)?;
        }
        op.try_map(|field, _, view| {
            let sizes = view.steps().iter().take(3).chain([&view.shape[3]]);
            let vectors =
                view.rank < 4 || view.dtype == DType::BF16 && sizes.copied().all(|size| size.is_multiple_of(8));
            match vectors && view.offset.is_multiple_of(16) || field == "documents" {
                true => Ok(()),
                false => {
                    Err(Error::unsupported(format!("cuDNN needs the heads of `{field}` in bf16, in runs of 16 bytes")))
                }
            }
        })?;
        let refusal = |error: Error| Error::unsupported(error.to_string());
        let graph = match op {
            Op::Attention(op) if op.positions.is_none() && op.q.shape[1] > 1 => attention::forward(op),
            Op::AttentionBackward(op) if op.q.shape[1] > 1 => attention::backward(op, deterministic),
            _ => return Err(Error::unsupported("cuDNN serves only attention over whole sequences")),
        };
        let graph = graph.map_err(refusal)?;
        let translator = graph.ragged().map(|ragged| Translator::new(modules, ragged)).transpose()?;
        graph.compile(*self.handle.lock().unwrap_or_else(PoisonError::into_inner), translator).map_err(refusal)
    }

    /// # Safety
    /// `fused` was prepared for this op, whose views and workspace are live device memory.
    pub unsafe fn launch(&self, stream: Stream, fused: &Fused, op: &Op<View>, workspace: u64) -> Result<()> {
        let locate = |source: &Source| match source {
            Source::Scratch(offset) => workspace + offset,
            Source::Constant(value) => ptr::from_ref(value) as u64,
            Source::Field(wanted) => {
                let mut found = 0;
                op.map(|field, _, view| found = if field == *wanted { address(view) } else { found });
                found
            }
        };
        let (ids, pointers): (Vec<_>, Vec<_>) =
            fused.sources.iter().map(|(id, source)| (*id, Pointer(locate(source)))).unzip();
        let pack = Descriptor::new(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)?
            .set_all(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, &ids)?
            .set_all(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, &pointers)?
            .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, Pointer(workspace + fused.scratch_bytes))?
            .finish()?;
        let handle = self.handle.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the caller's promise; the constants live in `fused`.
        unsafe {
            let translate =
                |after| fused.translator.iter().try_for_each(|own| own.launch(stream, op, workspace, after));
            translate(false)?;
            functions::cudnnSetStream(*handle, raw(stream)).check("select a stream")?;
            functions::cudnnBackendExecute(*handle, fused.plan.link().0, pack.link().0).check("run attention")?;
            translate(true)
        }
    }
}

impl Drop for Cudnn {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once, after its plans.
        unsafe { functions::cudnnDestroy(*self.handle.get_mut().unwrap_or_else(PoisonError::into_inner)) };
    }
}
