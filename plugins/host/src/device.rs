//! An open device: what it is, and its memory.

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};

use fp8_core::abi::{self, DeviceInfo, DeviceOptions, Op, View};
use fp8_core::{Architecture, DType, Format, Scaling};

use crate::driver::{Driver, Place};
use crate::error::describe;
use crate::memory::Pool;
use crate::plans::Prepared;
use crate::stream::Log;
use crate::tensor::{packed_view, quantized_view};
use crate::{Backend, Error, ErrorKind, MemoryUse, Result, Stream, Tensor};

/// An open device. Clones are handles to the same one, which closes when they and its tensors are gone.
#[derive(Clone)]
pub struct Device(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    /// That of the side stream's ops. It comes first, since its memory goes back to the pool.
    pub side_workspace: Mutex<Option<Tensor>>,
    pub driver: Arc<Driver>,
    pub pool: Arc<Pool>,
    pub pinned: Arc<Pool>,
    pub log: Mutex<Log>,
    pub dry: bool,
    /// It stands for a device that is not there, and `info` is all that is known of it.
    pub absent: bool,
    ordinal: u32,
    options: DeviceOptions,
    info: DeviceInfo,
    cpu: OnceLock<Option<Driver>>,
}

impl Shared {
    fn new(driver: Arc<Driver>, ordinal: u32, options: DeviceOptions, info: DeviceInfo) -> Self {
        let [pool, pinned] = [Place::Device, Place::Pinned].map(|place| Pool::new(Some(driver.clone()), place, &info));
        let (side_workspace, log, cpu) = Default::default();
        Self { side_workspace, driver, pool, pinned, log, dry: false, absent: false, ordinal, options, info, cpu }
    }
}

impl Device {
    pub(crate) fn open(
        backend: Backend,
        ordinal: u32,
        options: &DeviceOptions,
        lent: Option<abi::Stream>,
    ) -> Result<Self> {
        let driver = Arc::new(Driver::open(backend, ordinal, options, lent)?);
        let info = driver.info()?;
        Ok(Self(Arc::new(Shared::new(driver, ordinal, *options, info))))
    }

    /// The same device and plans, with another driver's stream and another pool.
    pub(crate) fn beside(&self, driver: Driver, pool: Arc<Pool>) -> Self {
        let Shared { ordinal, options, info, .. } = *self.0;
        Self(Arc::new(Shared { pool, ..Shared::new(Arc::new(driver), ordinal, options, info) }))
    }

    /// A stand-in for this device that has endless memory, and only prepares and records what it is asked to run.
    ///
    /// It refuses and lowers what this device would, and its reads give zeros. After the same calls, a device that has
    /// [reserved](Self::reserve) the stand-in's [peak](MemoryUse::peak) has taken nothing more. Plans are shared, so
    /// nothing is compiled twice.
    pub fn dry_run(&self) -> Self {
        self.stand_in(self.0.info, self.0.absent)
    }

    /// A [dry run](Self::dry_run) of a GPU that is not there, and that `info` describes. It takes every valid op, but for
    /// GEMMs with MX scales where the architecture lacks them, and its workspaces are estimates.
    #[doc(hidden)]
    pub fn dry_run_as(&self, info: DeviceInfo) -> Self {
        self.stand_in(info, true)
    }

    fn stand_in(&self, info: DeviceInfo, absent: bool) -> Self {
        let Shared { ref driver, ordinal, options, .. } = *self.0;
        let [pool, pinned] = [Place::Device, Place::Pinned].map(|place| Pool::new(None, place, &info));
        let real = Shared::new(driver.clone(), ordinal, options, info);
        Self(Arc::new(Shared { pool, pinned, dry: true, absent, ..real }))
    }

    /// Whether this is a [dry run](Self::dry_run).
    pub fn is_dry_run(&self) -> bool {
        self.0.dry
    }

    /// Whether it [stands for](Self::dry_run_as) a GPU that need not be there.
    #[doc(hidden)]
    pub fn is_absent(&self) -> bool {
        self.0.absent
    }

    /// The backend that it belongs to.
    pub fn backend(&self) -> Backend {
        self.0.driver.backend
    }

    /// What it was opened with.
    pub fn options(&self) -> &DeviceOptions {
        &self.0.options
    }

    /// What it said of itself when it was opened.
    pub fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    /// The bytes that the backend could allocate now.
    pub fn free_memory(&self) -> Result<u64> {
        Ok(if self.0.absent { self.0.info } else { self.0.driver.info()? }.free_memory)
    }

    /// A handle to the device's queue of work.
    pub fn stream(&self) -> Stream {
        Stream::new(self.clone())
    }

    /// A packed tensor that holds anything until it is written.
    pub fn tensor(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let view = packed_view(dtype, shape)?;
        Ok(Tensor::new(self.0.pool.take(view.span())?, view))
    }

    /// A quantized matrix, or a stack of them, with its scales in the layout that the device wants.
    pub fn quantized(&self, format: Format, shape: &[usize], scaling: Scaling) -> Result<Tensor> {
        let [codes, scales] = self.quantized_sizes(format, shape, scaling)?;
        let (codes, scales) = (self.tensor(DType::U8, &[codes])?, self.tensor(DType::U8, &[scales])?);
        self.quantized_in(&codes, &scales, format, shape, scaling)
    }

    /// The bytes that the codes and the scales of such a quantized tensor take, padding included.
    pub fn quantized_sizes(&self, format: Format, shape: &[usize], scaling: Scaling) -> Result<[usize; 2]> {
        let view = quantized_view(format, shape, scaling, self.info().scale_layout)?;
        Ok([view.span() as usize, view.scale_span() as usize])
    }

    /// A quantized tensor in given memory: two packed tensors of the [sizes](Self::quantized_sizes) that it needs.
    pub fn quantized_in(
        &self,
        codes: &Tensor,
        scales: &Tensor,
        format: Format,
        shape: &[usize],
        scaling: Scaling,
    ) -> Result<Tensor> {
        let flavor = self.info().flavor;
        if format.flavor() != flavor {
            return Err(Error::invalid(format!("{self} computes in {flavor}, and so not in {format}")));
        }
        self.check_owns(codes).and(self.check_owns(scales))?;
        Tensor::with_scales(codes, scales, quantized_view(format, shape, scaling, self.info().scale_layout)?)
    }

    /// Takes `bytes` from the backend in one piece for the tensors to come, gives back the pieces that hold no tensor,
    /// and restarts the count of the peak.
    pub fn reserve(&self, bytes: u64) -> Result<()> {
        self.0.pinned.reserve(0)?;
        self.0.pool.reserve(bytes)
    }

    /// How much memory its tensors take.
    pub fn memory(&self) -> MemoryUse {
        self.0.pool.usage()
    }

    /// While a call waits for the backend, the number of those that have returned. A number that stays for long means
    /// that the device hangs, as it does when another rank has died.
    #[doc(hidden)]
    pub fn call_in_progress(&self) -> Option<u64> {
        self.0.driver.calls.in_progress()
    }

    /// What the device answers to `prepare`.
    pub(crate) fn plan(&self, op: &Op<View>) -> Result<Prepared> {
        if !self.0.absent {
            return self.0.driver.plan(op);
        }
        op.validate().map_err(|invalid| Error::invalid(invalid.to_string()).context(describe(op)))?;
        self.0.driver.expect(op);
        // Whether a GEMM takes its SwiGLU with it is not known yet.
        if let Op::Gemm(op) = op
            && let Some((_, swiglu)) = op.split()
        {
            self.0.driver.expect(&swiglu.into());
        }
        let architecture = Architecture::find(self.info().architecture.as_str());
        let has_mx = architecture.is_some_and(|architecture| architecture.mx);
        let workspace = match op {
            Op::Gemm(op) if op.a.scales.scaling.rule.dtype() == DType::E8M0 && !has_mx => {
                return Err(Error::new(ErrorKind::Unsupported, format!("{self} does not apply MX scales")));
            }
            // The joined keys, and their gradient, take memory.
            _ if op.has_key_tail() && architecture.is_none_or(|architecture| architecture.family != "Hopper") => {
                return Err(Error::new(ErrorKind::Unsupported, format!("{self} reads each key as one run")));
            }
            // Fused kernels sum the queries' gradient in f32.
            Op::AttentionBackward(op) => op.q.elements() * DType::F32.bytes(),
            _ => 0,
        };
        Ok(Prepared { workspace, ..Prepared::default() })
    }

    pub(crate) fn check_owns(&self, tensor: &Tensor) -> Result<()> {
        if tensor.is_in(&self.0.pool) {
            return Ok(());
        }
        if tensor.is_in(&self.0.pinned) {
            return Err(Error::invalid(format!("{tensor:?} is offloaded to the host, and {self} must fetch it first")));
        }
        Err(Error::invalid(format!("{tensor:?} belongs to another device than this {self}")))
    }

    /// The CPU backend, if it is built in and can reach this device's memory.
    pub(crate) fn cpu(&self) -> Option<&Driver> {
        let open = || {
            let mut options = self.0.options;
            options.flavor = self.info().flavor;
            Driver::open(Backend::named("cpu").ok()?, 0, &options, None).ok()
        };
        self.info().host_memory.is_set().then(|| self.0.cpu.get_or_init(open).as_ref())?
    }
}

/// As in `cuda:0`, or the name of a device that is not there.
impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.absent {
            return f.pad(self.info().name.as_str());
        }
        f.pad(&format!("{}:{}", self.backend().name(), self.0.ordinal))
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self}, {})", self.info().name)
    }
}
