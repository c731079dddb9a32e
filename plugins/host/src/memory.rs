//! Hands out a device's memory from a few large allocations.
//!
//! A block returns the moment that its last tensor is dropped, even while queued work uses it: the next owner's work
//! goes on the same stream, and so runs later.

use std::sync::{Arc, Mutex};

use fp8_core::abi::Buffer;

use crate::arena::{ALIGNMENT, Arena};
use crate::driver::Driver;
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
    /// Absent in a dry run, whose one chunk is imaginary and endless.
    driver: Option<Arc<Driver>>,
    state: Mutex<State>,
}

impl Pool {
    pub fn new(driver: Arc<Driver>) -> Arc<Self> {
        Arc::new(Self { driver: Some(driver), state: Mutex::default() })
    }

    pub fn imaginary() -> Arc<Self> {
        let chunks = vec![Chunk { buffer: Buffer(0), arena: Arena::new(u64::MAX), reserved: true }];
        Arc::new(Self { driver: None, state: Mutex::new(State { chunks, ..State::default() }) })
    }

    pub fn usage(&self) -> MemoryUse {
        lock(&self.state).usage
    }

    pub fn take(self: &Arc<Self>, bytes: u64) -> Result<Block> {
        let size = aligned(bytes)?;
        let mut state = lock(&self.state);
        let (buffer, offset) = loop {
            match state.chunks.iter_mut().find_map(|chunk| Some((chunk.buffer, chunk.arena.take(size)?))) {
                Some(place) => break place,
                None => {
                    self.release(&mut state, |chunk| !chunk.reserved)?;
                    let chunk = self.allocate(&mut state, size.max(LEAST_GROWTH))?;
                    state.chunks.push(chunk);
                }
            }
        };
        state.usage.live += size;
        state.usage.peak = state.usage.peak.max(state.chunks.iter().map(|chunk| chunk.arena.high_water()).sum());
        Ok(Block { pool: self.clone(), buffer, offset, size })
    }

    /// Gives every empty chunk back, and takes one of `bytes` that is tried before the others.
    pub fn reserve(&self, bytes: u64) -> Result<()> {
        let mut state = lock(&self.state);
        self.release(&mut state, |_| true)?;
        if self.driver.is_some() {
            if bytes > 0 {
                let chunk = self.allocate(&mut state, aligned(bytes)?)?;
                state.chunks.insert(0, Chunk { reserved: true, ..chunk });
            }
            state.usage.peak = state.chunks.iter().map(|chunk| chunk.arena.high_water()).sum();
        }
        Ok(())
    }

    fn allocate(&self, state: &mut State, size: u64) -> Result<Chunk> {
        let driver = self.driver.as_ref().ok_or_else(|| too_large(size))?;
        let buffer = driver.allocate(size).map_err(|error| {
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
            unsafe { driver.free(chunk.buffer, chunk.arena.capacity()) }?;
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
    size: u64,
}

impl Drop for Block {
    fn drop(&mut self) {
        let mut state = lock(&self.pool.state);
        state.usage.live -= self.size;
        if let Some(chunk) = state.chunks.iter_mut().find(|chunk| chunk.buffer == self.buffer) {
            chunk.arena.give_back(self.offset, self.size);
        }
    }
}
