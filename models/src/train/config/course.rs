//! The training plan: what a run does besides its steps.

use super::settings::not_negative;
use crate::error::{Result, refuse};
use crate::train::optim::Schedule;

const MAX_STEPS: u64 = 1 << 32;

/// The training plan: the schedule of a run, the order of its data, and when it validates and saves.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Course {
    /// The number of steps, and the learning rate of each.
    pub schedule: Schedule,
    /// Whether each epoch has a new random order, or that of the files.
    pub shuffle: bool,
    /// Validates after every so many steps, as well as after the last.
    pub eval_every: Option<u64>,
    /// Saves a checkpoint after every so many steps, or else every half hour. The last step always has one.
    pub save_every: Option<u64>,
    /// The number of checkpoints to keep.
    pub keep: usize,
    /// Saves a checkpoint after this step and stops, if the schedule is longer.
    pub stop_at: Option<u64>,
}

impl Course {
    /// A shuffled run that validates at its end.
    pub fn new(schedule: Schedule) -> Self {
        Self { schedule, shuffle: true, eval_every: None, save_every: None, keep: 2, stop_at: None }
    }

    /// Refuses values that mean nothing.
    pub fn check(&self) -> Result<()> {
        let Schedule { steps, lr, min_lr, .. } = self.schedule;
        if !(1..=MAX_STEPS).contains(&steps) {
            refuse!("a run must have from 1 to {MAX_STEPS} steps, not {steps}; change --steps or --epochs");
        }
        not_negative("--lr", lr)?;
        not_negative("--min-lr", min_lr)?;
        if min_lr > lr {
            refuse!("--min-lr ({min_lr}) must not be above --lr ({lr}); lower it too");
        }
        let counts = [
            ("--eval-every", self.eval_every),
            ("--save-every", self.save_every),
            ("--keep", Some(self.keep as u64)),
            ("--stop-at", self.stop_at),
        ];
        if let Some((flag, _)) = counts.iter().find(|(_, count)| *count == Some(0)) {
            refuse!("{flag} must be at least 1");
        }
        Ok(())
    }
}
