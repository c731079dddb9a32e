//! An open device: what it is, and its memory.

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};

use fp8_core::abi::{DeviceInfo, DeviceOptions};
use fp8_core::{DType, Format, Scaling};

use crate::driver::Driver;
use crate::memory::Pool;
use crate::stream::Journal;
use crate::tensor::{packed_view, quantized_view};
use crate::{Backend, Error, MemoryUse, Result, Stream, Tensor, lock};

/// What a dry run was asked to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Call {
    /// Launch the op of this name.
    Launch(&'static str),
    /// Copy to the device, which does not wait.
    Upload,
    /// Copy from the device, which waits.
    Download,
    /// Wait for the stream.
    Wait,
}

/// An open device. Clones are handles to the same one, which closes when they and its tensors are gone.
#[derive(Clone)]
pub struct Device(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub driver: Arc<Driver>,
    pub pool: Arc<Pool>,
    pub journal: Mutex<Journal>,
    pub dry: bool,
    ordinal: u32,
    options: DeviceOptions,
    info: DeviceInfo,
    cpu: OnceLock<Option<Driver>>,
}

impl Device {
    pub(crate) fn open(backend: Backend, ordinal: u32, options: &DeviceOptions) -> Result<Self> {
        let driver = Arc::new(Driver::open(backend, ordinal, options)?);
        let (info, pool, journal, cpu) = (driver.info()?, Pool::new(driver.clone()), Mutex::default(), OnceLock::new());
        Ok(Self(Arc::new(Shared { driver, pool, journal, dry: false, ordinal, options: *options, info, cpu })))
    }

    /// A stand-in for this device that has endless memory, and only prepares and records what it is asked to run.
    ///
    /// It refuses and lowers what this device would, and its reads give zeros. After the same calls, a device that has
    /// [reserved](Self::reserve) the stand-in's [peak](MemoryUse::peak) has taken nothing more. Plans are shared, so
    /// nothing is compiled twice.
    pub fn dry_run(&self) -> Self {
        let Shared { ref driver, ordinal, options, info, .. } = *self.0;
        let (driver, pool, journal, cpu) = (driver.clone(), Pool::imaginary(), Mutex::default(), OnceLock::new());
        Self(Arc::new(Shared { driver, pool, journal, dry: true, ordinal, options, info, cpu }))
    }

    /// Whether this is a [dry run](Self::dry_run).
    pub fn is_dry_run(&self) -> bool {
        self.0.dry
    }

    /// What a dry run has been asked to do since this was last called. A real device records nothing.
    pub fn take_calls(&self) -> Vec<Call> {
        std::mem::take(&mut lock(&self.0.journal).calls)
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
        Ok(self.0.driver.info()?.free_memory)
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
        self.0.pool.reserve(bytes)
    }

    /// How much memory its tensors take.
    pub fn memory(&self) -> MemoryUse {
        self.0.pool.usage()
    }

    pub(crate) fn check_owns(&self, tensor: &Tensor) -> Result<()> {
        if tensor.is_in(&self.0.pool) {
            return Ok(());
        }
        Err(Error::invalid(format!("{tensor:?} belongs to another device than this {self}")))
    }

    /// The CPU backend, if it is built in and can reach this device's memory.
    pub(crate) fn cpu(&self) -> Option<&Driver> {
        let open = || {
            let mut options = self.0.options;
            options.flavor = self.info().flavor;
            Driver::open(Backend::named("cpu").ok()?, 0, &options).ok()
        };
        self.info().host_memory.is_set().then(|| self.0.cpu.get_or_init(open).as_ref())?
    }
}

/// As in `cuda:0`.
impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}:{}", self.backend().name(), self.0.ordinal))
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self}, {})", self.info().name)
    }
}
