//! Runs GPU kernels on the host, one fiber per lane: any of them as a [`Program`], and the portable ones as a backend.
//!
//! It finds faults of indexing, alignment and barriers without a GPU. It compiles the kernels' source with Clang and
//! imitates their instructions, so it says nothing about a GPU's own compiler.

mod lane;
mod program;
mod ptx;
mod runtime;
mod scheduler;

use std::alloc::{self, Layout};
use std::any::TypeId;
use std::ffi::CStr;
use std::ptr;
use std::sync::Mutex;

use fp8_backend_gpu::own::Launcher;
use fp8_backend_gpu::{GemmConfig, Kernel, Plan};
use fp8_core::abi::{Buffer, DeviceInfo, DeviceOptions, Event, Name, Op, Status, Stream, View};
use fp8_core::{Flavor, ScaleLayout};
use fp8_sdk::{Backend, Error, Result};
pub use program::{Program, Target, clang, run_clang};
pub use ptx::TensorMap;
use runtime::Fibers;

/// The GPU that an [`Emulator`] stands for.
pub trait Chip: Send + Sync + 'static {
    /// Its instructions.
    const TARGET: Target;
    /// The order of its scales.
    const SCALE_LAYOUT: ScaleLayout;

    /// That of all its GEMMs, since nothing is timed.
    fn gemm_config() -> GemmConfig {
        GemmConfig::DEFAULT
    }

    /// A vendor's own kernels. They get every op, and what they refuse goes to the portable ones.
    fn own_kernels() -> Option<Launcher> {
        None
    }

    /// Changes a kernel's source before it is compiled, to plant a fault.
    fn edit(source: String) -> String {
        source
    }
}

static LOADED: Mutex<Vec<(TypeId, Kernel)>> = Mutex::new(Vec::new());

/// Every kernel that emulators of this chip have loaded in this process.
pub fn loaded_kernels<C: Chip>() -> Vec<Kernel> {
    LOADED
        .lock()
        .unwrap()
        .iter()
        .filter(|loaded| loaded.0 == TypeId::of::<C>())
        .map(|loaded| loaded.1.clone())
        .collect()
}

/// The backend. Work is done by the time that a call returns, so streams and events hold nothing.
pub struct Emulator<C>(Fibers<C>);

fn layout(bytes: u64) -> Result<Layout> {
    Layout::from_size_align(bytes.max(1) as usize, 256).map_err(|error| Error::failed(error.to_string()))
}

impl<C: Chip> Backend for Emulator<C> {
    const NAME: &'static CStr = c"emulator";
    const PRIORITY: i64 = -1;
    const IMPLEMENTS: u32 = 3;
    type Plan = EmulatedPlan<C>;

    fn device_count() -> Result<u32> {
        Ok(1)
    }

    fn open(_: u32, _: &DeviceOptions) -> Result<Self> {
        Ok(Self(Fibers::default()))
    }

    /// It does not own up to host memory, or the CPU backend would run the ops that it lacks.
    fn info(&self) -> Result<DeviceInfo> {
        let mut info = DeviceInfo::default();
        info.name = Name::new(&format!("an emulated {:?}", C::TARGET));
        info.flavor = if C::TARGET == Target::Gfx942 { Flavor::FNUZ } else { Flavor::OCP };
        info.scale_layout = C::SCALE_LAYOUT;
        if C::TARGET == Target::Gfx950 {
            info.architecture = Name::new("gfx950");
        }
        (info.total_memory, info.free_memory) = (1 << 32, 1 << 32);
        Ok(info)
    }

    fn allocate(&self, bytes: u64) -> Result<Buffer> {
        // SAFETY: the layout is not empty.
        let memory = unsafe { alloc::alloc(layout(bytes)?) };
        if memory.is_null() { Err(Error::failed("out of memory")) } else { Ok(Buffer(memory as u64)) }
    }

    unsafe fn free(&self, buffer: Buffer, bytes: u64) -> Result<()> {
        // SAFETY: `allocate` made it with this layout.
        layout(bytes).map(|layout| unsafe { alloc::dealloc(buffer.0 as *mut u8, layout) })
    }

    unsafe fn upload(&self, _: Stream, to: Buffer, offset: u64, from: &[u8]) -> Result<()> {
        // SAFETY: the range is inside the buffer.
        unsafe { ptr::copy_nonoverlapping(from.as_ptr(), (to.0 + offset) as *mut u8, from.len()) };
        Ok(())
    }

    unsafe fn download(&self, _: Stream, from: Buffer, offset: u64, to: &mut [u8]) -> Result<()> {
        // SAFETY: the range is inside the buffer.
        unsafe { ptr::copy_nonoverlapping((from.0 + offset) as *const u8, to.as_mut_ptr(), to.len()) };
        Ok(())
    }

    fn create_stream(&self) -> Result<Stream> {
        Ok(Stream(1))
    }

    unsafe fn destroy_stream(&self, _: Stream) -> Result<()> {
        Ok(())
    }

    unsafe fn wait(&self, _: Stream) -> Result<()> {
        Ok(())
    }

    unsafe fn record_event(&self, _: Stream) -> Result<Event> {
        Ok(Event(1))
    }

    unsafe fn destroy_event(&self, _: Event) -> Result<()> {
        Ok(())
    }

    unsafe fn follow_event(&self, _: Stream, _: Event) -> Result<()> {
        Ok(())
    }

    unsafe fn elapsed(&self, _: Event, _: Event) -> Result<f64> {
        Err(Error::unsupported("the emulator's times would mean nothing"))
    }

    fn prepare(&self, op: &Op<View>) -> Result<(Self::Plan, u64)> {
        let own = C::own_kernels().map(|own| Plan::with_own(&self.0, op, own));
        let taken = own.filter(|plan| !matches!(plan, Err(error) if error.status() == Status::UNSUPPORTED));
        let (plan, bytes) = taken.unwrap_or_else(|| Plan::with_gemm_config(&self.0, op, C::gemm_config()))?;
        Ok((EmulatedPlan(plan), bytes))
    }

    unsafe fn launch(&self, stream: Stream, plan: &Self::Plan, op: &Op<View>, workspace: Option<&View>) -> Result<()> {
        // SAFETY: the caller makes the same promises.
        unsafe { plan.0.launch(&self.0, stream, op, workspace) }
    }
}

/// A prepared op.
pub struct EmulatedPlan<C: Chip>(Plan<Fibers<C>>);
