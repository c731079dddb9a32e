//! Runs one block of a kernel, one fiber per lane.
//!
//! A lane runs until it meets others. A wave runs until all its lanes are at a barrier, before the next wave starts at
//! all. Both orders are shuffled, so that code which misses a barrier reads what has not been written yet.

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};
use fp8_sdk::{Error, Result};
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_pcg::Pcg32;

/// A compiled kernel's `entry`.
pub(crate) type Entry = unsafe extern "C" fn(lane: *const Lane, arguments: *const u8, shared: *mut u8);

/// What a kernel knows of its thread. `fiber.h` declares the first three fields.
#[repr(C)]
pub(crate) struct Lane {
    thread: u32,
    block: u32,
    meet: unsafe extern "C" fn(*const Lane, bool),
    yielder: *const Yielder<(), Stop>,
}

/// Where a lane has stopped.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Stop {
    Barrier,
    /// At an instruction that the wave runs together.
    Exchange,
    End,
}

unsafe extern "C" fn meet(lane: *const Lane, whole_block: bool) {
    // SAFETY: the kernel passes the lane that its fiber made, and that fiber is running.
    unsafe { (*(*lane).yielder).suspend(if whole_block { Stop::Barrier } else { Stop::Exchange }) }
}

type Fiber = Coroutine<(), Stop, (), DefaultStack>;

pub(crate) struct Scheduler {
    lanes: usize,
    stacks: Vec<DefaultStack>,
    random: Pcg32,
}

impl Default for Scheduler {
    fn default() -> Self {
        Self { lanes: 1, stacks: Vec::new(), random: Pcg32::seed_from_u64(0) }
    }
}

impl Scheduler {
    /// Begins a launch. Its orders do not depend on what ran before.
    pub fn start(&mut self, lanes: usize) {
        (self.lanes, self.random) = (lanes, Pcg32::seed_from_u64(0));
    }

    /// The numbers below `count`, shuffled.
    pub fn order(&mut self, count: usize) -> Vec<usize> {
        let mut order: Vec<_> = (0..count).collect();
        order.shuffle(&mut self.random);
        order
    }

    /// # Safety
    /// `arguments` and `shared` are what `entry` expects.
    pub unsafe fn run(
        &mut self,
        entry: Entry,
        block: u32,
        threads: u32,
        arguments: *const u8,
        shared: *mut u8,
    ) -> Result<()> {
        let mut fibers: Vec<Fiber> = (0..threads)
            .map(|thread| {
                let stack =
                    self.stacks.pop().unwrap_or_else(|| DefaultStack::new(64 << 10).expect("no room for a stack"));
                // SAFETY: the caller's promise.
                Coroutine::with_stack(stack, move |yielder, _| unsafe {
                    entry(&Lane { thread, block, meet, yielder }, arguments, shared)
                })
            })
            .collect();
        let outcome = self.run_to_end(&mut fibers);
        for mut fiber in fibers {
            // SAFETY: a kernel has nothing on its stack that needs dropping.
            unsafe { fiber.force_reset() };
            self.stacks.push(fiber.into_stack());
        }
        outcome
    }

    fn run_to_end(&mut self, fibers: &mut [Fiber]) -> Result<()> {
        loop {
            let waves = self.order(fibers.len() / self.lanes).into_iter();
            let lanes = self.lanes;
            let stops =
                waves.map(|wave| self.run_wave(&mut fibers[wave * lanes..][..lanes])).collect::<Result<Vec<_>>>()?;
            if agreed(&stops)? == Stop::End {
                return Ok(());
            }
        }
    }

    /// Runs a wave to its next barrier, or to its end.
    fn run_wave(&mut self, wave: &mut [Fiber]) -> Result<Stop> {
        let mut stops = vec![Stop::End; wave.len()];
        let order = self.order(wave.len());
        loop {
            for &lane in &order {
                stops[lane] = match wave[lane].resume(()) {
                    CoroutineResult::Yield(stop) => stop,
                    CoroutineResult::Return(()) => Stop::End,
                };
            }
            match agreed(&stops)? {
                Stop::Exchange => {}
                stop => return Ok(stop),
            }
        }
    }
}

fn agreed(stops: &[Stop]) -> Result<Stop> {
    match stops.iter().find(|&&stop| stop != stops[0]) {
        None => Ok(stops[0]),
        Some(other) => {
            Err(Error::failed(format!("threads diverged: some are at {:?} and some at {other:?}", stops[0])))
        }
    }
}
