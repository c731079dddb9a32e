//! The CPU backend, altered by hooks that a test sets for its own thread.

use std::cell::Cell;
use std::ffi::CStr;

use fp8_backend_cpu::Cpu;
use fp8_core::ScaleLayout;
use fp8_core::abi::{Buffer, DeviceInfo, DeviceOptions, Event, Op, Stream, View};
use fp8_host::Device;
use fp8_sdk::{Backend, Error, Result};

#[derive(Clone, Copy)]
pub struct Hooks {
    /// Changes what the device says of itself.
    pub info: fn(&mut DeviceInfo),
    /// Whether `prepare` refuses the op.
    pub refuses: fn(&Op<View>) -> bool,
    /// Changes the op before it runs.
    pub before: fn(&mut Op<View>),
    /// Runs after it, with its workspace.
    pub after: fn(&Op<View>, Option<&View>),
}

pub const FAITHFUL: Hooks = Hooks { info: |_| (), refuses: |_| false, before: |_| (), after: |_, _| () };

thread_local!(static HOOKS: Cell<Hooks> = const { Cell::new(FAITHFUL) });

/// A device with these hooks. It also wants its scales as a GPU does, so that they have padding.
pub fn altered(hooks: Hooks) -> Device {
    HOOKS.set(hooks);
    // SAFETY: the SDK made the table, and the hooks write no further than the guards of a case's buffers.
    unsafe { fp8_host::Backend::from_table(&fp8_sdk::table::<Altered>()) }
        .unwrap()
        .open(0, &Default::default())
        .unwrap()
}

struct Altered(Cpu);

macro_rules! delegate {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        unsafe fn $name(&self, $($argument: $type),*) -> Result<$result> {
            // SAFETY: the caller's promise.
            unsafe { self.0.$name($($argument),*) }
        }
    )*};
}

impl Backend for Altered {
    const NAME: &'static CStr = c"altered";
    const PRIORITY: i64 = 0;
    const IMPLEMENTS: u32 = 3;

    type Plan = ();

    fn device_count() -> Result<u32> {
        Ok(1)
    }

    fn open(ordinal: u32, options: &DeviceOptions) -> Result<Self> {
        Cpu::open(ordinal, options).map(Self)
    }

    fn info(&self) -> Result<DeviceInfo> {
        let mut info = self.0.info()?;
        info.scale_layout = ScaleLayout::ALIGNED;
        (HOOKS.get().info)(&mut info);
        Ok(info)
    }

    fn allocate(&self, bytes: u64) -> Result<Buffer> {
        self.0.allocate(bytes)
    }

    fn create_stream(&self) -> Result<Stream> {
        self.0.create_stream()
    }

    delegate! {
        free(buffer: Buffer, bytes: u64) -> ();
        upload(stream: Stream, to: Buffer, offset: u64, from: &[u8]) -> ();
        download(stream: Stream, from: Buffer, offset: u64, to: &mut [u8]) -> ();
        destroy_stream(stream: Stream) -> ();
        wait(stream: Stream) -> ();
        record_event(stream: Stream) -> Event;
        destroy_event(event: Event) -> ();
        follow_event(stream: Stream, event: Event) -> ();
        elapsed(start: Event, end: Event) -> f64;
    }

    fn prepare(&self, op: &Op<View>) -> Result<((), u64)> {
        if (HOOKS.get().refuses)(op) { Err(Error::unsupported("not written yet")) } else { self.0.prepare(op) }
    }

    unsafe fn launch(&self, stream: Stream, plan: &(), op: &Op<View>, workspace: Option<&View>) -> Result<()> {
        let (hooks, mut changed) = (HOOKS.get(), *op);
        (hooks.before)(&mut changed);
        // SAFETY: the caller's promise; no hook makes a view larger.
        unsafe { self.0.launch(stream, plan, &changed, workspace) }?;
        (hooks.after)(op, workspace);
        Ok(())
    }
}
