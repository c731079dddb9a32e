//! Prepares and launches any op on the portable kernels.

use fp8_core::abi::{Op, Stream, View};
use fp8_sdk::{Error, Result};

use crate::launch::{Launch, address, int};
use crate::ops::{Options, Sequence};
use crate::own::Launcher;
use crate::{GemmConfig, Kernel};

/// What launches are fitted to.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    /// The lanes in a wave.
    pub lanes: u32,
    /// The multiprocessors, which AMD calls compute units.
    pub multiprocessors: u32,
    /// The most shared memory that a block can have. The kernels need 64 KiB.
    pub shared_bytes: u32,
    /// Whether the GEMM is to apply MX scales. Otherwise it refuses them.
    pub mx: bool,
}

/// What the portable kernels need of a vendor. It exists so that CUDA, ROCm and the test emulator share all launch code.
pub trait Runtime {
    /// A kernel that is ready to launch.
    type Loaded;

    /// The most threads that a grid can have.
    const MAX_THREADS: u64 = u64::MAX;

    /// The shape of its GPU.
    fn geometry(&self) -> Geometry;

    /// Compiles and loads a kernel, or finds it loaded.
    fn load(&self, kernel: &Kernel) -> Result<Self::Loaded>;

    /// Queues a grid of blocks. `arguments` is the kernel's one parameter.
    ///
    /// # Safety
    /// The addresses in `arguments` lead to as much device memory as its sizes say.
    unsafe fn launch(&self, stream: Stream, kernel: &Self::Loaded, blocks: u32, arguments: &[u8]) -> Result<()>;
}

/// The loaded kernels of one op, in the order in which they run.
pub struct Plan<R: Runtime> {
    kernels: Vec<R::Loaded>,
    options: Options,
}

impl<R: Runtime> Plan<R> {
    /// Compiles what a valid op needs. Also returns the bytes of its workspace.
    pub fn new(runtime: &R, op: &Op<View>) -> Result<(Self, u64)> {
        Self::with(runtime, op, Options::DEFAULT)
    }

    /// The same, but attention keeps off the matrix instructions, and is many times slower.
    pub fn without_flash(runtime: &R, op: &Op<View>) -> Result<(Self, u64)> {
        Self::with(runtime, op, Options { flash: false, ..Options::DEFAULT })
    }

    /// The same, but a quantizer whose scale blocks span tiles takes two passes, so that no block waits for another.
    pub fn in_two_passes(runtime: &R, op: &Op<View>) -> Result<(Self, u64)> {
        Self::with(runtime, op, Options { meeting: false, ..Options::DEFAULT })
    }

    /// The same, but a GEMM takes this config, which is legal on the runtime's chip.
    pub fn with_gemm_config(runtime: &R, op: &Op<View>, gemm: GemmConfig) -> Result<(Self, u64)> {
        Self::with(runtime, op, Options { gemm, ..Options::DEFAULT })
    }

    /// The same with a vendor's own kernels.
    pub fn with_own(runtime: &R, op: &Op<View>, own: Launcher) -> Result<(Self, u64)> {
        Self::with(runtime, op, Options { own: Some(own), ..Options::DEFAULT })
    }

    fn with(runtime: &R, op: &Op<View>, options: Options) -> Result<(Self, u64)> {
        let sequence = Sequence::of(op, runtime.geometry(), options, 0)?;
        sequence.launches.iter().try_for_each(Self::require_legal_grid)?;
        let kernels = sequence.launches.iter().map(|launch| runtime.load(&launch.kernel));
        Ok((Self { kernels: kernels.collect::<Result<_>>()?, options }, sequence.workspace_bytes))
    }

    fn require_legal_grid(launch: &Launch) -> Result<()> {
        let threads = int(launch.blocks)? as u64 * u64::from(launch.kernel.threads);
        if threads > R::MAX_THREADS {
            let (name, limit) = (launch.kernel.name, R::MAX_THREADS);
            return Err(Error::unsupported(format!("{name} needs {threads} threads, and a grid can have {limit}")));
        }
        Ok(())
    }

    /// Queues the op.
    ///
    /// # Safety
    /// `op` has the signature that the plan was made for, and its views and the workspace are live device memory.
    pub unsafe fn launch(&self, runtime: &R, stream: Stream, op: &Op<View>, workspace: Option<&View>) -> Result<()> {
        let sequence = Sequence::of(op, runtime.geometry(), self.options, workspace.map_or(0, address))?;
        self.kernels.iter().zip(&sequence.launches).try_for_each(|(kernel, launch)| {
            // SAFETY: the arguments describe the caller's views and workspace.
            unsafe { runtime.launch(stream, kernel, launch.blocks as u32, &launch.arguments) }
        })
    }
}
