//! A GPU as the SDK sees it: its properties, memory, streams and events.

use std::ffi::CStr;

use cudarc::driver::sys;
use fp8_backend_gpu::{Vendor, check_links};
use fp8_core::abi::{Buffer, DeviceInfo, DeviceOptions, Event, Name, Op, Stream, View};
use fp8_core::{Flavor, Peaks};
use fp8_sdk::{Backend, Error, Result};

use crate::chip::Chip;
use crate::dispatch::{Dispatcher, Plan};
use crate::driver::{self, Check, Context, raw, returned};
use crate::libraries::NCCL;
use crate::pinned::Pinned;

/// An open NVIDIA GPU.
pub struct Cuda {
    pub(crate) dispatcher: Dispatcher,
    pinned: Pinned,
    /// Last, so that it outlives what was made in it.
    context: Context,
}

impl Cuda {
    /// Makes one call of the driver on this device.
    fn call(&self, what: &str, call: impl FnOnce() -> sys::CUresult) -> Result<()> {
        self.context.enter()?;
        call().check(what)
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        let _ = self.context.enter();
    }
}

fn event(event: Event) -> sys::CUevent {
    event.0 as sys::CUevent
}

impl Backend for Cuda {
    const NAME: &'static CStr = c"cuda";
    const PRIORITY: i64 = 100;
    const IMPLEMENTS: u32 = 3;
    type Plan = Plan;

    fn device_count() -> Result<u32> {
        driver::device_count()
    }

    fn open(ordinal: u32, options: &DeviceOptions) -> Result<Self> {
        let context = Context::new(ordinal)?;
        let chip = Chip::of(&context.name()?, context.capability)?;
        context.enter()?;
        Ok(Self { dispatcher: Dispatcher::new(&context, chip, options)?, pinned: Pinned::default(), context })
    }

    fn info(&self) -> Result<DeviceInfo> {
        let (name, mut free, mut total) = (self.context.name()?, 0, 0);
        // SAFETY: both pointers are to locals.
        self.call("measure its memory", || unsafe { sys::cuMemGetInfo_v2(&mut free, &mut total) })?;
        let mut info = DeviceInfo::default();
        (info.name, info.architecture) = (Name::new(&name), Name::new(&format!("sm_{}", self.context.capability)));
        (info.flavor, info.native_fp8) = (Flavor::OCP, true.into());
        info.f16_gemm = self.dispatcher.has_f16_gemm().into();
        info.scale_layout = self.dispatcher.chip.scale_layout();
        (info.total_memory, info.free_memory) = (total as u64, free as u64);
        if let Some(peaks) = Peaks::of_card(&name) {
            (info.peak_bf16, info.peak_fp8) = (peaks.bf16 * 1e12, peaks.fp8.unwrap_or(0.0) * 1e12);
        }
        Ok(info)
    }

    fn allocate(&self, bytes: u64) -> Result<Buffer> {
        self.context.enter()?;
        // SAFETY: the call writes its result.
        unsafe { returned("allocate", |made| sys::cuMemAlloc_v2(made, bytes.max(1) as usize)) }.map(Buffer)
    }

    unsafe fn free(&self, buffer: Buffer, _: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call("free memory", || unsafe { sys::cuMemFree_v2(buffer.0) })
    }

    unsafe fn upload(&self, stream: Stream, to: Buffer, offset: u64, from: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise. The driver has read pageable memory by the time that it returns.
        self.call("upload", || unsafe {
            sys::cuMemcpyHtoDAsync_v2(to.0 + offset, from.as_ptr().cast(), from.len(), raw(stream))
        })
    }

    unsafe fn download(&self, stream: Stream, from: Buffer, offset: u64, to: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise, and the copy is over before `to` is given back.
        unsafe {
            self.call("download", || {
                sys::cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from.0 + offset, to.len(), raw(stream))
            })?;
            self.wait(stream)
        }
    }

    fn create_stream(&self) -> Result<Stream> {
        self.context.enter()?;
        let independent = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the call writes its result.
        unsafe { returned("make a stream", |made| sys::cuStreamCreate(made, independent)) }
            .map(|made| Stream(made as u64))
    }

    unsafe fn destroy_stream(&self, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call("destroy a stream", || unsafe { sys::cuStreamDestroy_v2(raw(stream)) })
    }

    unsafe fn wait(&self, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call("finish its work", || unsafe { sys::cuStreamSynchronize(raw(stream)) })?;
        check_links()
    }

    unsafe fn record_event(&self, stream: Stream) -> Result<Event> {
        self.context.enter()?;
        // SAFETY: the first call writes its result, and the stream is live.
        unsafe {
            let made = returned("make an event", |made| sys::cuEventCreate(made, 0))?;
            sys::cuEventRecord(made, raw(stream)).check("record an event").map(|()| Event(made as u64))
        }
    }

    unsafe fn destroy_event(&self, done: Event) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call("destroy an event", || unsafe { sys::cuEventDestroy_v2(event(done)) })
    }

    unsafe fn follow_event(&self, stream: Stream, first: Event) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call("order two streams", || unsafe { sys::cuStreamWaitEvent(raw(stream), event(first), 0) })
    }

    unsafe fn elapsed(&self, start: Event, end: Event) -> Result<f64> {
        // SAFETY: the caller's promise, and the second call writes its result.
        let milliseconds = unsafe {
            self.call("finish its work", || sys::cuEventSynchronize(event(end)))?;
            returned("time two events", |time| sys::cuEventElapsedTime_v2(time, event(start), event(end)))?
        };
        Ok(f64::from(milliseconds) / 1e3)
    }

    fn prepare(&self, op: &Op<View>) -> Result<(Plan, u64)> {
        self.context.enter()?;
        self.dispatcher.prepare(self, op)
    }

    unsafe fn launch(&self, stream: Stream, plan: &Plan, op: &Op<View>, workspace: Option<&View>) -> Result<()> {
        self.context.enter()?;
        // SAFETY: the caller makes the same promise.
        unsafe { self.dispatcher.launch(stream, plan, op, workspace) }
    }

    fn create_urgent_stream(&self) -> Result<Stream> {
        self.context.enter()?;
        // The driver clamps a priority to its range, in which the lowest number goes first.
        let (independent, highest) = (sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32, -100);
        // SAFETY: the call writes its result.
        unsafe { returned("make a stream", |made| sys::cuStreamCreateWithPriority(made, independent, highest)) }
            .map(|made| Stream(made as u64))
    }

    fn leave_room(&self, multiprocessors: u32) {
        self.dispatcher.counters.leave_room(multiprocessors);
    }

    unsafe fn simulate_transfer(&self, stream: Stream, views: [&View; 2], blocks: u32, seconds: f64) -> Result<()> {
        self.context.enter()?;
        // SAFETY: the caller makes the same promise.
        unsafe { self.dispatcher.simulated_transfer()?.launch(stream, views, blocks, seconds) }
    }

    fn allocate_pinned(&self, bytes: u64) -> Result<Buffer> {
        if self.context.is_integrated {
            return Err(Error::unsupported("the device shares the host's memory"));
        }
        self.context.enter()?;
        self.pinned.allocate(bytes as usize)
    }

    unsafe fn free_pinned(&self, buffer: Buffer, _: u64) -> Result<()> {
        self.context.enter()?;
        // SAFETY: the caller's promise.
        unsafe { self.pinned.free(buffer) }
    }

    unsafe fn upload_pinned(&self, stream: Stream, to: Buffer, offset: u64, from: *const [u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call("upload", || unsafe {
            sys::cuMemcpyHtoDAsync_v2(to.0 + offset, from.cast(), from.len(), raw(stream))
        })
    }

    unsafe fn download_pinned(&self, stream: Stream, from: Buffer, offset: u64, to: *mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call("download", || unsafe {
            sys::cuMemcpyDtoHAsync_v2(to.cast(), from.0 + offset, to.len(), raw(stream))
        })
    }
}

impl Vendor for Cuda {
    const ENGINE: &'static str = "NCCL";

    fn engine(&self) -> Result<&'static libloading::Library> {
        self.context.enter().and_then(|()| NCCL.open())
    }
}
