//! Tensors in pinned host memory, and the copies that offload to them and fetch from them beside a device's work.
//!
//! No op takes such a tensor. A copy is a job like those of the [side stream](crate::Side): it starts after all that was
//! queued before it, and its [`Pending`] holds both tensors until later work is bound to wait for it. So memory of either
//! kind that returns to its pool is free for anything that is queued later.

use std::num::NonZero;
use std::{slice, thread};

use fp8_core::DType;
use fp8_core::abi::Fill;

use crate::driver::{Place, Queue};
use crate::memory::Pool;
use crate::tensor::packed_view;
use crate::{Call, Device, Entry, Error, ErrorKind, MemoryUse, Pending, Result, Stream, Tensor};

/// The size of the copies that time a link, and their number.
const SAMPLE_BYTES: usize = 64 << 20;
const SAMPLES: usize = 3;

/// The bytes a second that the link to the host moves in its slower direction.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LinkRates {
    /// While the other is idle.
    pub one_way: f64,
    /// While both are busy, which some hosts cannot keep up with.
    pub duplex: f64,
}

#[doc(hidden)]
impl Device {
    /// A packed tensor in pinned host memory, which holds anything until it is written.
    pub fn pinned_tensor(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let view = packed_view(dtype, shape)?;
        Ok(Tensor::new(self.0.pinned.take(view.span())?, view))
    }

    /// Whether a tensor is one of those.
    pub fn has_pinned(&self, tensor: &Tensor) -> bool {
        tensor.is_in(&self.0.pinned)
    }

    /// [`reserve`](Self::reserve) for pinned memory. It comes after that call, which gives idle pinned memory back too.
    pub fn reserve_pinned(&self, bytes: u64) -> Result<()> {
        self.0.pinned.reserve(bytes)
    }

    /// How much memory its pinned tensors take.
    pub fn pinned_memory(&self) -> MemoryUse {
        self.0.pinned.usage()
    }

    /// Those of the real device, unless it cannot pin memory. They are timed once, in some hundredths of a second.
    pub fn link_rates(&self) -> Result<Option<LinkRates>> {
        let driver = &self.0.driver;
        if let Some(&rates) = driver.link_rates.get() {
            return Ok(rates);
        }
        let rates = match self.time_link() {
            Err(error) if matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::OutOfMemory) => None,
            rates => Some(rates?),
        };
        Ok(*driver.link_rates.get_or_init(|| rates))
    }

    fn time_link(&self) -> Result<LinkRates> {
        let (driver, view, stream) = (&self.0.driver, packed_view(DType::U8, &[SAMPLE_BYTES])?, self.stream());
        let sample = |place| -> Result<_> {
            Ok(Tensor::new(Pool::new(Some(driver.clone()), place, self.info()).take(view.span())?, view))
        };
        let leaving = (Queue::ToHost, sample(Place::Device)?, sample(Place::Pinned)?);
        let arriving = (Queue::FromHost, sample(Place::Pinned)?, sample(Place::Device)?);
        let start = |&(queue, ref from, ref to): &(Queue, Tensor, Tensor)| {
            let start = stream.event_on(queue)?;
            // SAFETY: the tensors are alike, and live until the ends of all copies have been waited for.
            unsafe { driver.copy(queue, from.view(), to.view()) }?;
            Ok([start, stream.event_on(queue)?])
        };
        // That of the slowest of the `copies` that run at once, in the best of several tries.
        let rate_of = |copies: &[&(Queue, Tensor, Tensor)]| {
            (0..SAMPLES).try_fold(0.0, |best: f64, _| -> Result<f64> {
                let mut longest = 0.0f64;
                for [start, end] in copies.iter().map(|&copy| start(copy)).collect::<Result<Vec<_>>>()? {
                    longest = longest.max(end.seconds_since(&start)?);
                }
                Ok(best.max(SAMPLE_BYTES as f64 / longest))
            })
        };
        let one_way = rate_of(&[&leaving])?.min(rate_of(&[&arriving])?);
        Ok(LinkRates { one_way, duplex: rate_of(&[&leaving, &arriving])?.min(one_way) })
    }
}

#[doc(hidden)]
impl Stream {
    /// Starts to copy the first tensor of each pair to the second: all to pinned memory, or all from it. They are packed, and
    /// equally long. The `label` says what they are.
    pub fn copy(&self, label: &'static str, pairs: &[[Tensor; 2]]) -> Result<Pending> {
        let device = self.device();
        let to_host = pairs.first().is_some_and(|[_, to]| device.has_pinned(to));
        for [from, to] in pairs {
            let (own, pinned) = if to_host { (from, to) } else { (to, from) };
            device.check_owns(own)?;
            if !device.has_pinned(pinned) {
                return Err(Error::invalid(format!("{from:?} cannot be copied to {to:?}, unless one is pinned")));
            }
            own.check_holds(pinned.view().span()).and(pinned.check_holds(own.view().span()))?;
        }
        let mut pending = Pending::new(self, label);
        pending.held = pairs.as_flattened().to_vec();
        let bytes = pairs.iter().map(|[from, _]| from.view().span()).sum();
        if device.records(|| Entry::Copy { job: pending.number, bytes, to_host }) {
            return Ok(pending);
        }
        let queue = if to_host { Queue::ToHost } else { Queue::FromHost };
        self.event()?.hold_back(queue)?;
        // SAFETY: they were checked above, and `pending` holds them until the copies are waited for.
        let queued =
            pairs.iter().try_for_each(|[from, to]| unsafe { device.0.driver.copy(queue, from.view(), to.view()) });
        pending.end = Some(self.event_on(queue)?);
        queued.map(|()| pending)
    }

    /// Zeroes a packed tensor, wherever it lies.
    pub fn zero(&self, tensor: &Tensor) -> Result<()> {
        if !self.device().has_pinned(tensor) {
            return self.run(Fill::new(tensor));
        }
        tensor.check_holds(tensor.view().span())?;
        let (length, cores) = (tensor.view().span() as usize, thread::available_parallelism().map_or(1, NonZero::get));
        self.on_the_host(tensor, |address| {
            // SAFETY: the address has so many bytes, and no queued work is left that could use them.
            let shares = unsafe { slice::from_raw_parts_mut(address, length) }.chunks_mut(length / cores + 1);
            thread::scope(|scope| shares.for_each(|own| drop(scope.spawn(|| own.fill(0)))));
        })
    }

    /// Waits for the queued work, and so for each copy that has been waited for. Then it lets `access` have the address of a
    /// tensor in host memory.
    pub(crate) fn on_the_host(&self, pinned: &Tensor, access: impl FnOnce(*mut u8)) -> Result<()> {
        if !self.records(Call::Wait) {
            self.wait()?;
            access((pinned.view().buffer.0 + pinned.view().offset) as *mut u8);
        }
        Ok(())
    }
}
