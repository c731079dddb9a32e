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

/// What a kernel knows of its thread. `host.h` declares the first three fields.
#[repr(C)]
pub(crate) struct Lane {
    thread: u32,
    block: u32,
    meet: unsafe extern "C" fn(*const Lane, u32, u32) -> u32,
    yielder: *const Yielder<u32, (Stop, u32)>,
}

/// Where a lane has stopped.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Stop {
    Barrier,
    Shuffle(u32),
    End,
}

unsafe extern "C" fn meet(lane: *const Lane, mask: u32, value: u32) -> u32 {
    // SAFETY: the kernel passes the lane that its fiber made, and that fiber is running.
    unsafe { (*(*lane).yielder).suspend((if mask == 0 { Stop::Barrier } else { Stop::Shuffle(mask) }, value)) }
}

type Fiber = Coroutine<u32, (Stop, u32), (), DefaultStack>;

pub(crate) struct Scheduler {
    lanes: usize,
    stacks: Vec<DefaultStack>,
    random: Pcg32,
}

impl Scheduler {
    pub fn new(lanes: u32) -> Self {
        Self { lanes: lanes as usize, stacks: Vec::new(), random: Pcg32::seed_from_u64(0) }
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
        let (mut stops, mut sent, mut received) =
            (vec![Stop::End; wave.len()], vec![0; wave.len()], vec![0; wave.len()]);
        let order = self.order(wave.len());
        loop {
            for &lane in &order {
                (stops[lane], sent[lane]) = match wave[lane].resume(received[lane]) {
                    CoroutineResult::Yield(stop) => stop,
                    CoroutineResult::Return(()) => (Stop::End, 0),
                };
            }
            match agreed(&stops)? {
                Stop::Shuffle(mask) => (0..wave.len()).for_each(|lane| received[lane] = sent[lane ^ mask as usize]),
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
