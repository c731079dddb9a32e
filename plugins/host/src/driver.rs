//! An open device and its stream, as thin calls into the table.

use std::sync::{Arc, Mutex, OnceLock};
use std::{ptr, thread};

use fp8_core::abi::{self, Buffer, DeviceInfo, DeviceOptions, Op, View};

use crate::backend::call;
use crate::calls::Calls;
use crate::error::describe;
use crate::plans::{Plans, Prepared};
use crate::{Backend, Error, ErrorKind, Result, lock};

/// What a workspace may take beyond four times the bytes of its op's views.
const SPARE_WORKSPACE: u64 = 1 << 38;

/// A device's streams.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Queue {
    Main,
    /// For [jobs](crate::Side) that run beside its work.
    Side,
    /// Copies to and from pinned memory have one each, so that they wait neither for each other nor for collectives.
    ToHost,
    FromHost,
}

/// Where a buffer lies.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Place {
    Device,
    Pinned,
}

pub(crate) struct Driver {
    pub backend: Backend,
    pub device: abi::Device,
    /// A stream serves one thread at a time. Absent only if it could not be made.
    stream: Mutex<Option<abi::Stream>>,
    /// Each is made at its first use, and used under the lock of the main one.
    others: Mutex<Vec<(Queue, abi::Stream)>>,
    /// See [`Device::link_rates`](crate::Device::link_rates).
    pub link_rates: OnceLock<Option<crate::LinkRates>>,
    /// The stream belongs to another framework.
    lent: bool,
    /// The calls that may wait for the device. On a GPU, even allocating and preparing may.
    pub calls: Calls,
    plans: Arc<Mutex<Plans>>,
    /// The driver that opened the device, and will close it, if this one only has a stream of its own.
    owner: Option<Arc<Self>>,
    /// The stream is being captured in a graph, so nothing can be prepared.
    capturing: bool,
}

impl Driver {
    /// Works on the `lent` stream, which the caller of [`Backend::open_on`] has vouched for, or else on a new one.
    pub fn open(backend: Backend, ordinal: u32, options: &DeviceOptions, lent: Option<abi::Stream>) -> Result<Self> {
        let (mut device, mut stream) = (abi::Device::default(), lent.unwrap_or_default());
        // SAFETY: `options` is a whole struct, and `device` a place for the result.
        unsafe { call!(backend, open(ordinal, options, &mut device)) }?;
        let (lent, calls) = (lent.is_some(), Calls::default());
        let driver = Self {
            backend,
            device,
            stream: Mutex::new(None),
            others: Mutex::default(),
            link_rates: OnceLock::new(),
            lent,
            calls,
            plans: Arc::default(),
            owner: None,
            capturing: false,
        };
        if !lent {
            // SAFETY: the device is open.
            unsafe { call!(backend, create_stream(device, &mut stream)) }?;
        }
        *lock(&driver.stream) = Some(stream);
        Ok(driver)
    }

    /// The same device and plans, on a stream that the caller of [`Device::hosted`](crate::Device::hosted) has vouched for.
    pub fn beside(self: &Arc<Self>, stream: abi::Stream, capturing: bool) -> Self {
        Self {
            backend: self.backend,
            device: self.device,
            stream: Mutex::new(Some(stream)),
            others: Mutex::default(),
            link_rates: OnceLock::new(),
            lent: true,
            calls: Calls::default(),
            plans: self.plans.clone(),
            owner: Some(self.clone()),
            capturing,
        }
    }

    pub fn on_stream<T>(&self, call: impl FnOnce(abi::Stream) -> T) -> T {
        let stream = lock(&self.stream);
        self.calls.count(|| call(stream.expect("an open driver has a stream")))
    }

    pub fn on<T>(&self, queue: Queue, call: impl FnOnce(abi::Stream) -> Result<T>) -> Result<T> {
        self.on_stream(|main| call(if queue == Queue::Main { main } else { self.other_stream(queue)? }))
    }

    fn other_stream(&self, queue: Queue) -> Result<abi::Stream> {
        let (mut others, table) = (lock(&self.others), &self.backend.table);
        if let Some(&(_, stream)) = others.iter().find(|(other, _)| *other == queue) {
            return Ok(stream);
        }
        let create = table.create_urgent_stream.filter(|_| queue == Queue::Side).or(table.create_stream);
        let mut stream = abi::Stream::default();
        // SAFETY: the device is open.
        self.backend.outcome(unsafe { create.expect("checked when the table was read")(self.device, &mut stream) })?;
        others.push((queue, stream));
        Ok(stream)
    }

    pub fn leave_room(&self, multiprocessors: u32) -> Result<()> {
        // SAFETY: the device is open.
        self.backend
            .table
            .leave_room
            .map_or(Ok(()), |ask| self.backend.outcome(unsafe { ask(self.device, multiprocessors) }))
    }

    /// # Safety
    /// The views are packed vectors of bytes in live memory of this device, or empty.
    pub unsafe fn simulate_transfer(
        &self,
        queue: Queue,
        [from, to]: [View; 2],
        multiprocessors: u32,
        seconds: f64,
    ) -> Result<()> {
        let Some(simulate) = self.backend.table.simulate_transfer else {
            return Err(Error::new(
                ErrorKind::Unsupported,
                format!("{} cannot simulate collectives", self.backend.name()),
            ));
        };
        self.on(queue, |stream| {
            // SAFETY: the caller's promise.
            self.backend.outcome(unsafe { simulate(self.device, stream, &from, &to, multiprocessors, seconds) })
        })
    }

    pub fn info(&self) -> Result<DeviceInfo> {
        let mut info = DeviceInfo::default();
        // SAFETY: the device is open, and `info` knows its size.
        unsafe { call!(self.backend, info(self.device, &mut info)) }.map(|()| info)
    }

    pub fn allocate(&self, place: Place, bytes: u64) -> Result<Buffer> {
        let (table, mut buffer) = (&self.backend.table, Buffer::default());
        let copies = table.free_pinned.and(table.upload_pinned).and(table.download_pinned);
        let Some(allocate) = (if place == Place::Device { table.allocate } else { copies.and(table.allocate_pinned) })
        else {
            return Err(Error::new(ErrorKind::Unsupported, format!("{} has no pinned memory", self.backend.name())));
        };
        // SAFETY: the device is open.
        self.calls.count(|| self.backend.outcome(unsafe { allocate(self.device, bytes, &mut buffer) })).map(|()| buffer)
    }

    /// Waits for the work that may still use `buffer`, and frees it.
    ///
    /// # Safety
    /// `buffer` came from `allocate(place, bytes)`, and is not used again.
    pub unsafe fn free(&self, place: Place, buffer: Buffer, bytes: u64) -> Result<()> {
        self.wait()?;
        // SAFETY: the caller's promise.
        self.calls.count(|| unsafe {
            match place {
                Place::Device => call!(self.backend, free(self.device, buffer, bytes)),
                Place::Pinned => call!(self.backend, free_pinned(self.device, buffer, bytes)),
            }
        })
    }

    /// Queues a copy to the device, unless the `queue` is that to the host.
    ///
    /// # Safety
    /// Both views are packed and equally long. One lies in pinned memory and the other on this device, as the queue has
    /// it, and both stay live until the copy is done.
    pub unsafe fn copy(&self, queue: Queue, from: &View, to: &View) -> Result<()> {
        let (device, bytes, address) =
            (self.device, from.span(), |view: &View| (view.buffer.0 + view.offset) as *mut u8);
        // SAFETY: the caller's promise.
        self.on(queue, |stream| unsafe {
            match queue {
                Queue::ToHost => {
                    call!(self.backend, download_pinned(device, stream, from.buffer, from.offset, address(to), bytes))
                }
                _ => call!(self.backend, upload_pinned(device, stream, to.buffer, to.offset, address(from), bytes)),
            }
        })
    }

    /// # Safety
    /// `bytes` readable bytes start at `from`, and as many of this device's at `to`.
    pub unsafe fn upload(&self, to: &View, from: *const u8, bytes: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        self.on_stream(|stream| unsafe {
            call!(self.backend, upload(self.device, stream, to.buffer, to.offset, from, bytes))
        })
    }

    /// # Safety
    /// `bytes` writable bytes start at `to`, and as many of this device's at `from`.
    pub unsafe fn download(&self, queue: Queue, from: &View, to: *mut u8, bytes: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        self.on(queue, |stream| unsafe {
            call!(self.backend, download(self.device, stream, from.buffer, from.offset, to, bytes))
        })
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the device and its stream are live.
        self.on_stream(|stream| unsafe { call!(self.backend, wait(self.device, stream)) })
    }

    pub fn record_event(&self, queue: Queue) -> Result<abi::Event> {
        let mut event = abi::Event::default();
        // SAFETY: the device and its stream are live.
        self.on(queue, |stream| unsafe { call!(self.backend, record_event(self.device, stream, &mut event)) })?;
        Ok(event)
    }

    /// # Safety
    /// The event is live and this driver's.
    pub unsafe fn follow_event(&self, queue: Queue, event: abi::Event) -> Result<()> {
        // SAFETY: the caller's promise.
        self.on(queue, |stream| unsafe { call!(self.backend, follow_event(self.device, stream, event)) })
    }

    /// # Safety
    /// Both events are live and this driver's.
    pub unsafe fn elapsed(&self, start: abi::Event, end: abi::Event) -> Result<f64> {
        let mut seconds = 0.0;
        // SAFETY: the caller's promise.
        self.calls
            .count(|| unsafe { call!(self.backend, elapsed(self.device, start, end, &mut seconds)) })
            .map(|()| seconds)
    }

    /// # Safety
    /// The event is this driver's, and is not used again.
    pub unsafe fn destroy_event(&self, event: abi::Event) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.backend, destroy_event(self.device, event)) }
    }

    /// The plan for ops with the signature of `op`, which is validated and prepared when it is first seen.
    pub fn plan(&self, op: &Op<View>) -> Result<Prepared> {
        lock(&self.plans).get_or_prepare(op, || self.prepare(op))
    }

    /// Notes an op for [`prepare_expected`](Self::prepare_expected), unless it has a plan.
    pub fn expect(&self, op: &Op<View>) {
        lock(&self.plans).expect(op);
    }

    /// Prepares them side by side. An error, or an op that got no thread, is left for whoever asks for that plan.
    pub fn prepare_expected(&self) {
        let mut ops = lock(&self.plans).take_expected();
        // GEMMs are taken last, since a backend that times them may keep their threads until the rest are done.
        ops.sort_by_key(|op| !matches!(op, Op::Gemm(_)));
        let ops = Mutex::new(ops);
        let next = || lock(&ops).pop();
        let work = || {
            while let Some(op) = next() {
                let mut answer = Some(self.prepare(&op));
                let _ = lock(&self.plans).get_or_prepare(&op, || answer.take().expect("it is asked once"));
                if let Some(Ok(Prepared { plan, .. })) = answer {
                    // SAFETY: another thread was first, so nothing has seen this plan.
                    let _ = unsafe { call!(self.backend, release(self.device, plan)) };
                }
            }
        };
        // Most threads soon wait, for a kernel that another compiles or for their turn to time one.
        let threads = (4 * thread::available_parallelism().map_or(1, usize::from)).min(lock(&ops).len());
        thread::scope(|scope| (0..threads).for_each(|_| drop(thread::Builder::new().spawn_scoped(scope, work))));
    }

    fn prepare(&self, op: &Op<View>) -> Result<Prepared> {
        op.validate().map_err(|invalid| Error::invalid(invalid.to_string()).context(describe(op)))?;
        if u64::from(op.minor()) > self.backend.implements() {
            let (backend, has, needed) = (self.backend.name(), self.backend.implements(), op.minor());
            let message = format!("{backend} implements version 1.{has} of the ABI, and this needs 1.{needed}");
            return Err(Error::new(ErrorKind::Unsupported, message).context(describe(op)));
        }
        if self.capturing {
            let message = "a graph can capture only what has run before; warm up with the same shapes first";
            return Err(Error::new(ErrorKind::Failed, message).context(describe(op)));
        }
        let mut prepared = Prepared::default();
        let Prepared { plan, workspace } = &mut prepared;
        op.map(|_, _, view| view.signature())
            .encode(|code, arguments| {
                // SAFETY: the op is valid, and `prepare` touches no buffer.
                self.calls
                    .count(|| unsafe { call!(self.backend, prepare(self.device, code, arguments, plan, workspace)) })
            })
            .map_err(|error| {
                let (backend, name) = (self.backend.name(), op.name());
                Error::new(error.kind(), format!("{backend} cannot run {name}: {error}; in {}", describe(op)))
            })?;
        let mut limit = SPARE_WORKSPACE;
        op.map(|_, _, view| limit += 4 * view.span());
        if prepared.workspace > limit {
            let (name, bytes) = (self.backend.name(), prepared.workspace);
            let message = format!("{name} asks for a workspace of {bytes} bytes, and the limit is {limit}");
            return Err(Error::new(ErrorKind::BadPlugin, message).context(describe(op)));
        }
        Ok(prepared)
    }

    /// # Safety
    /// `plan` is what [`plan`](Self::plan) gave for `op`. The views, and a workspace as large as the plan needs, lie in
    /// live memory that this device can reach, and no written one overlaps another.
    pub unsafe fn launch(&self, queue: Queue, plan: abi::Plan, op: &Op<View>, workspace: Option<&View>) -> Result<()> {
        let workspace = workspace.map_or(ptr::null(), ptr::from_ref);
        // SAFETY: the caller's promise.
        let launch = |stream, code, arguments| unsafe {
            call!(self.backend, launch(self.device, stream, plan, code, arguments, workspace))
        };
        self.on(queue, |stream| op.encode(|code, arguments| launch(stream, code, arguments)))
            .map_err(|error| error.context(format_args!("{} failed in {}", self.backend.name(), describe(op))))
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        // SAFETY: every buffer and event holds the driver, so all are gone; plans go once the stream is done with them.
        // A failure here has nobody to be told to, and costs only what the backend then keeps.
        unsafe {
            for &(_, other) in lock(&self.others).iter() {
                let _ = call!(self.backend, wait(self.device, other));
                let _ = call!(self.backend, destroy_stream(self.device, other));
            }
            if let Some(stream) = lock(&self.stream).filter(|_| !self.capturing) {
                let _ = call!(self.backend, wait(self.device, stream));
                if !self.lent {
                    let _ = call!(self.backend, destroy_stream(self.device, stream));
                }
            }
            if self.owner.is_some() {
                return;
            }
            for plan in lock(&self.plans).handles() {
                let _ = call!(self.backend, release(self.device, plan));
            }
            let _ = call!(self.backend, close(self.device));
        }
    }
}
