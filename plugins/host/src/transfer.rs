//! Copies between the host and a device.

use fp8_core::DType;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::driver::Queue;
use crate::{Call, Entry, Error, Result, Stream, Tensor, Work};

/// A Rust type that a tensor can hold.
pub trait Element: Copy + Default + sealed::Sealed {
    /// The type of such a tensor.
    const DTYPE: DType;
}

mod sealed {
    /// Only types without padding, for which any bytes are a value.
    pub trait Sealed {}
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(f32 => F32, bf16 => BF16, f16 => F16, i32 => I32, u8 => U8);

impl Stream {
    /// Queues a copy of `values` into a packed tensor of their type and number. For raw bytes, see [`Tensor::bytes`].
    pub fn upload<T: Element>(&self, to: &Tensor, values: &[T]) -> Result<()> {
        let bytes = self.check_transfer::<T>(to, values.len())?;
        if self.device().has_pinned(to) {
            // SAFETY: both sides are `bytes` long.
            return self.on_the_host(to, |to| unsafe { to.copy_from(values.as_ptr().cast(), bytes as usize) });
        }
        if self.records(Call::Upload) {
            return Ok(());
        }
        // SAFETY: both sides are `bytes` long.
        unsafe { self.device().0.driver.upload(to.view(), values.as_ptr().cast(), bytes) }
    }

    /// Waits for the queued work, and reads a packed tensor.
    pub fn download<T: Element>(&self, from: &Tensor) -> Result<Vec<T>> {
        self.download_on(Queue::Main, from)
    }

    pub(crate) fn download_on<T: Element>(&self, queue: Queue, from: &Tensor) -> Result<Vec<T>> {
        let entry = if queue == Queue::Main { Entry::Main } else { Entry::Side };
        let bytes = self.check_transfer::<T>(from, from.elements())?;
        let mut values = vec![T::default(); from.elements()];
        if self.device().has_pinned(from) {
            // SAFETY: both sides are `bytes` long, and any bytes are a `T`.
            self.on_the_host(from, |from| unsafe { from.copy_to(values.as_mut_ptr().cast(), bytes as usize) })?;
        } else if !self.device().records(|| entry(Call::Download, Work::default())) {
            // SAFETY: both sides are `bytes` long, and any bytes are a `T`.
            unsafe { self.device().0.driver.download(queue, from.view(), values.as_mut_ptr().cast(), bytes) }?;
        }
        Ok(values)
    }

    /// [`upload`](Self::upload) to a tensor of any float type, rounding to nearest even.
    pub fn upload_f32(&self, to: &Tensor, values: &[f32]) -> Result<()> {
        match to.dtype() {
            DType::BF16 => self.upload(to, &values.iter().copied().map(bf16::from_f32).collect::<Vec<_>>()),
            DType::F16 => self.upload(to, &values.iter().copied().map(f16::from_f32).collect::<Vec<_>>()),
            _ => self.upload(to, values),
        }
    }

    /// [`download`](Self::download) from a tensor of any float type.
    pub fn download_f32(&self, from: &Tensor) -> Result<Vec<f32>> {
        match from.dtype() {
            DType::BF16 => Ok(self.download::<bf16>(from)?.to_f32_vec()),
            DType::F16 => Ok(self.download::<f16>(from)?.to_f32_vec()),
            _ => self.download(from),
        }
    }

    /// Returns the number of bytes.
    pub(crate) fn check_transfer<T: Element>(&self, tensor: &Tensor, count: usize) -> Result<u64> {
        if !self.device().has_pinned(tensor) {
            self.device().check_owns(tensor)?;
        }
        if tensor.dtype() != T::DTYPE || tensor.elements() != count || !tensor.view().is_packed() {
            return Err(Error::invalid(format!(
                "{tensor:?} cannot be copied as {count} packed values of {}",
                T::DTYPE
            )));
        }
        Ok(tensor.view().span())
    }
}
