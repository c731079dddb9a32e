//! Hands out a device's memory from a few large allocations.
//!
//! A block returns the moment that its last tensor is dropped, even while queued work uses it: the next owner's work
//! goes on the same stream, and so runs later.

use std::sync::{Arc, Mutex};

use fp8_core::abi::{Buffer, DeviceInfo};

use crate::arena::{ALIGNMENT, Arena};
use crate::driver::{Driver, Place};
use crate::foreign::{Allocator, Loan};
use crate::{Error, ErrorKind, Result, lock};

/// The least that is asked of the backend when nothing reserved has room.
const LEAST_GROWTH: u64 = 16 << 20;

/// How much of a device's memory its tensors take, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUse {
    /// In tensors now.
    pub live: u64,
    /// The most that was needed at once, gaps included. Of a dry run, this is what to [`reserve`](crate::Device::reserve).
    pub peak: u64,
    /// Taken from the backend now.
    pub held: u64,
    /// The number of times that memory was taken from the backend.
    pub allocations: u64,
}

struct Chunk {
    buffer: Buffer,
    arena: Arena,
    reserved: bool,
}

#[derive(Default)]
struct State {
    /// In the order in which they are tried.
    chunks: Vec<Chunk>,
    usage: MemoryUse,
}

pub(crate) struct Pool {
    /// Absent in a dry run, whose chunks are imaginary, and each as large as can be.
    driver: Option<Arc<Driver>>,
    place: Place,
    /// The bytes of the largest chunk.
    limit: u64,
    /// Another framework's, which then makes every block, so that there are no chunks.
    allocator: Option<Allocator>,
    state: Mutex<State>,
}

impl Pool {
    pub fn new(driver: Option<Arc<Driver>>, place: Place, info: &DeviceInfo) -> Arc<Self> {
        let has_limit = place == Place::Device && info.max_allocation >= ALIGNMENT;
        let limit = if has_limit { info.max_allocation / ALIGNMENT * ALIGNMENT } else { u64::MAX };
        Arc::new(Self { driver, place, limit, allocator: None, state: Mutex::default() })
    }

    pub fn from_allocator(allocator: Allocator) -> Arc<Self> {
        let (allocator, state) = (Some(allocator), Mutex::default());
        Arc::new(Self { driver: None, place: Place::Device, limit: u64::MAX, allocator, state })
    }

    pub fn usage(&self) -> MemoryUse {
        lock(&self.state).usage
    }

    pub fn take(self: &Arc<Self>, bytes: u64) -> Result<Block> {
        let size = aligned(bytes)?;
        if let Some(allocate) = &self.allocator {
            let (buffer, loan) = allocate(size).ok_or_else(|| {
                Error::new(ErrorKind::OutOfMemory, format!("the framework has no room for {}", in_gib(size)))
            })?;
            return Ok(Block { pool: self.clone(), buffer, offset: 0, size: 0, _loan: Some(loan) });
        }
        if size > self.limit {
            let problem = format!(
                "a tensor takes {}, and the device allocates at most {} at once",
                in_gib(size),
                in_gib(self.limit)
            );
            return Err(Error::new(ErrorKind::OutOfMemory, problem));
        }
        let mut state = lock(&self.state);
        let (buffer, offset) = loop {
            match state.chunks.iter_mut().find_map(|chunk| Some((chunk.buffer, chunk.arena.take(size)?))) {
                Some(place) => break place,
                None => {
                    self.release(&mut state, |chunk| !chunk.reserved)?;
                    let chunk = self.allocate(&mut state, size.max(LEAST_GROWTH).min(self.limit))?;
                    state.chunks.push(chunk);
                }
            }
        };
        state.usage.live += size;
        state.usage.peak = state.usage.peak.max(self.height(&state.chunks));
        Ok(Block { pool: self.clone(), buffer, offset, size, _loan: None })
    }

    /// A block that stands for memory of somebody else's.
    pub fn borrow(self: &Arc<Self>, buffer: Buffer, offset: u64) -> Block {
        Block { pool: self.clone(), buffer, offset, size: 0, _loan: None }
    }

    /// A dry run counts all its chunks but the last in full, so that reserving its peak gives the same ones.
    fn height(&self, chunks: &[Chunk]) -> u64 {
        match (&self.driver, chunks.split_last()) {
            (None, Some((last, others))) => others.len() as u64 * self.limit + last.arena.high_water(),
            _ => chunks.iter().map(|chunk| chunk.arena.high_water()).sum(),
        }
    }

    /// Gives every empty chunk back, and takes `bytes` in as few as can be, which are tried before the others.
    pub fn reserve(&self, bytes: u64) -> Result<()> {
        let mut state = lock(&self.state);
        self.release(&mut state, |_| true)?;
        if self.driver.is_some() {
            for index in 0..bytes.div_ceil(self.limit) {
                let chunk = self.allocate(&mut state, aligned(self.limit.min(bytes - index * self.limit))?)?;
                state.chunks.insert(index as usize, Chunk { reserved: true, ..chunk });
            }
            state.usage.peak = self.height(&state.chunks);
        }
        Ok(())
    }

    fn allocate(&self, state: &mut State, size: u64) -> Result<Chunk> {
        let Some(driver) = &self.driver else {
            return Ok(Chunk {
                buffer: Buffer(state.chunks.len() as u64),
                arena: Arena::new(self.limit),
                reserved: true,
            });
        };
        let buffer = driver.allocate(self.place, size).map_err(|error| {
            error.context(format_args!("cannot take {} on top of {}", in_gib(size), in_gib(state.usage.held)))
        })?;
        state.usage.held += size;
        state.usage.allocations += 1;
        Ok(Chunk { buffer, arena: Arena::new(size), reserved: false })
    }

    /// Gives the empty ones among the `chosen` chunks back to the backend.
    fn release(&self, state: &mut State, chosen: impl Fn(&Chunk) -> bool) -> Result<()> {
        let Some(driver) = &self.driver else { return Ok(()) };
        for chunk in state.chunks.extract_if(.., |chunk| chunk.arena.is_empty() && chosen(chunk)) {
            state.usage.held -= chunk.arena.capacity();
            // SAFETY: it was allocated with this size, and no block lies in it.
            unsafe { driver.free(self.place, chunk.buffer, chunk.arena.capacity()) }?;
        }
        Ok(())
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // A backend that cannot free has already failed in a call that could report it.
        let _ = self.release(&mut lock(&self.state), |_| true);
    }
}

fn aligned(bytes: u64) -> Result<u64> {
    if bytes >= 1 << 48 { Err(too_large(bytes)) } else { Ok(bytes.max(1).next_multiple_of(ALIGNMENT)) }
}

fn too_large(bytes: u64) -> Error {
    Error::new(ErrorKind::OutOfMemory, format!("no device has room for {}", in_gib(bytes)))
}

fn in_gib(bytes: u64) -> String {
    format!("{:.2} GiB", bytes as f64 / f64::from(1 << 30))
}

/// A range of device memory, which returns to its pool when it is dropped.
pub(crate) struct Block {
    pub pool: Arc<Pool>,
    pub buffer: Buffer,
    pub offset: u64,
    /// Zero if it is borrowed.
    size: u64,
    _loan: Option<Loan>,
}

impl Drop for Block {
    fn drop(&mut self) {
        if self.size == 0 {
            return;
        }
        let mut state = lock(&self.pool.state);
        state.usage.live -= self.size;
        if let Some(chunk) = state.chunks.iter_mut().find(|chunk| chunk.buffer == self.buffer) {
            chunk.arena.give_back(self.offset, self.size);
        }
    }
}
