//! hipBLASLt's numbers, as the headers of ROCm 7 have them, for the code that drives it in `fp8-backend-gpu`, and
//! a handle for each stream.

use std::ffi::c_void;
use std::sync::{Mutex, PoisonError};

use fp8_backend_gpu::{BlasLt, Dialect, Matmul, Plan, Runtime, ScaleMode, address};
use fp8_core::abi::{Gemm, Op, Stream, View};
use fp8_core::{DType, ScaleLayout};
use fp8_sdk::Result;
use libloading::Library;

use crate::modules::Modules;
use crate::{dense_scales, libraries};

const DIALECT: Dialect = Dialect {
    title: "hipBLASLt",
    prefix: "hipblasLt",
    sums_in_f32: 2,
    operations: [111, 112],
    operation_attributes: [0, 1],
    scale_attributes: [5, 6],
    fast_attribute: None,
    preferences: &[],
    alignment_preferences: None,
    formats: &[(DType::E4M3FN, 28), (DType::E5M2, 29), (DType::E4M3FNUZ, 1000), (DType::E5M2FNUZ, 1001)],
    // Its header calls the modes for blocks of 128 unsupported.
    scale_modes: &[ScaleMode::Scalar, ScaleMode::Rows, ScaleMode::Mx],
    choice_words: [7, 3],
};

/// Some of its algorithms for E4M3 by E5M2 need 72 MiB.
const MAX_WORKSPACE: u64 = 128 << 20;

/// The library on one device.
pub(crate) struct Hipblaslt {
    library: &'static Library,
    pub version: i32,
    /// A handle has the counters of Stream-K, so two streams that shared one could deadlock.
    handles: Mutex<Vec<Handle>>,
}

/// A GEMM with one of its algorithms.
pub(crate) struct Choice {
    matmul: Matmul<Modules>,
    copy_scales: Option<Plan<Modules>>,
}

struct Handle {
    started: BlasLt,
    /// The one that it serves, until that is destroyed.
    stream: Option<Stream>,
}

impl Hipblaslt {
    /// Starts the library on the current device, if it is installed.
    pub fn start() -> Result<Option<Self>> {
        type GetVersion = unsafe extern "C" fn(*mut c_void, &mut i32) -> i32;
        let Some(library) = libraries::open_if_installed(DIALECT.title, &["libhipblaslt.so.1"])? else {
            return Ok(None);
        };
        let (first, mut version) = (Handle::new(library)?, 0);
        // SAFETY: the function has that type in the version that has this file name.
        unsafe {
            if let Ok(get_version) = library.get::<GetVersion>("hipblasLtGetVersion") {
                get_version(first.started.handle(), &mut version);
            }
        }
        Ok(Some(Self { library, version, handles: Mutex::new(vec![first]) }))
    }

    /// Its choices for a GEMM, each with the bytes of its workspace. They are found with a free handle, which is then
    /// ready for the next stream.
    pub fn prepare(&self, modules: &Modules, op: &Gemm<View>) -> Result<Vec<(Choice, u64)>> {
        let copies_scales = modules.geometry().mx && dense_scales::is_needed(op);
        let (taken, copied_bytes) = if copies_scales { dense_scales::reading_copies(op, 0) } else { (*op, 0) };
        let with_copies = |(matmul, bytes)| {
            let copy = copies_scales.then(|| Plan::with_own(modules, &Op::Gemm(*op), dense_scales::launch));
            Ok((Choice { matmul, copy_scales: copy.transpose()?.map(|(plan, _)| plan) }, copied_bytes + bytes))
        };
        self.with_handle(None, |handle| handle.prepare(modules, &taken))?.into_iter().map(with_copies).collect()
    }

    /// # Safety
    /// `choice` was prepared for this op, whose views and workspace are live device memory.
    pub unsafe fn launch(
        &self,
        modules: &Modules,
        stream: Stream,
        choice: &Choice,
        op: &Gemm<View>,
        workspace: Option<&View>,
    ) -> Result<()> {
        let (mut op, mut workspace) = (*op, workspace.copied());
        if let (Some(copy), Some(workspace)) = (&choice.copy_scales, &mut workspace) {
            // SAFETY: the caller's promise.
            unsafe { copy.launch(modules, stream, &op.into(), Some(workspace)) }?;
            let (taken, copied_bytes) = dense_scales::reading_copies(&op, address(workspace));
            op = taken;
            workspace.offset += copied_bytes;
        }
        // SAFETY: the caller's promise, and the library's share of the workspace follows the copies.
        self.with_handle(Some(stream), |handle| unsafe {
            handle.launch(modules, stream, &choice.matmul, &op, workspace.as_ref())
        })
    }

    /// Calls the library with the handle of a stream, or with a free one.
    fn with_handle<T>(&self, stream: Option<Stream>, call: impl FnOnce(&BlasLt) -> Result<T>) -> Result<T> {
        let mut handles = self.handles.lock().unwrap_or_else(PoisonError::into_inner);
        let serving = |stream| handles.iter().position(|handle| handle.stream == stream);
        let index = serving(stream).or_else(|| serving(None)).unwrap_or(handles.len());
        if index == handles.len() {
            handles.push(Handle::new(self.library)?);
        }
        handles[index].stream = stream;
        call(&handles[index].started)
    }

    /// Frees the stream's handle, if it has one, once `finish` has waited for its work.
    pub fn release(&self, stream: Stream, finish: impl FnOnce() -> Result<()>) {
        let mut handles = self.handles.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(handle) = handles.iter_mut().find(|handle| handle.stream == Some(stream))
            && finish().is_ok()
        {
            handle.stream = None;
        }
    }
}

impl Handle {
    fn new(library: &'static Library) -> Result<Self> {
        // SAFETY: the numbers are those of the version that has this file name.
        let started = unsafe { BlasLt::new(library, DIALECT) }?;
        Ok(Self { started: started.with_max_workspace(MAX_WORKSPACE).with_mx_layout(ScaleLayout::DENSE), stream: None })
    }
}
