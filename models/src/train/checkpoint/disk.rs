//! Whether the disk has room for what a run will save.

use std::path::Path;

use super::manager::CheckpointManager;
use crate::device_memory::gib;
use crate::error::{Result, refuse};
use crate::ranks::on_all_ranks;
use crate::setting::{KEEP, OUT, SAVE_EVERY};
use crate::train::config::Course;
use crate::train::trainer::Trainer;

impl Trainer<'_> {
    /// Refuses a run in the folder `out`, which need not exist yet, if its checkpoints after step `done` and its model
    /// would not fit. Checkpoints that go by the clock are counted later, once the run's speed is known.
    #[doc(hidden)]
    pub fn check_disk_space(&self, out: &Path, course: &Course, done: u64) -> Result<()> {
        let steps = course.schedule.steps;
        let scheduled = course.save_every.map_or(0, |every| ((steps - 1) / every).saturating_sub(done / every));
        let stops_early = course.stop_at.is_some_and(|stop| (done + 1..steps).contains(&stop));
        let checkpoints = CheckpointManager::of_run(out, self.model.ranks());
        check_space(self, &checkpoints, scheduled + u64::from(stops_early) + u64::from(done < steps), course)
    }
}

/// Refuses a run that has no room for so many more `saves`, of which its `course` keeps some, and for its model.
pub(crate) fn check_space(
    trainer: &Trainer,
    checkpoints: &CheckpointManager,
    saves: u64,
    course: &Course,
) -> Result<()> {
    // Any validation may find a new best, which is saved as the others are, and outlives them.
    let validations = course.eval_every.filter(|_| course.keep_best).map_or(0, |every| course.schedule.steps / every);
    let (saves, keep) = (saves.saturating_add(validations), course.keep.saturating_add(course.keep_best.into()));
    let check = || {
        let Some(free) = free_bytes(&checkpoints.folder).filter(|_| checkpoints.ranks.is_first()) else {
            return Ok(());
        };
        let ([model, state], existing) = (trainer.model.saved_bytes(), checkpoints.steps()?.len() as u64);
        let config = &trainer.model.source.config;
        let moments_per_weight =
            trainer.settings.optimizer.moments(config) as f64 / config.trainable_parameters() as f64;
        let checkpoint = model + (moments_per_weight * state as f64) as u64;
        let needed = needed_bytes([checkpoint, model], existing, saves, keep as u64);
        if needed > free {
            let fewer = needed_bytes([checkpoint, model], existing, saves.min(1), 1) <= free;
            let or_fewer = if fewer { format!(", or lower {KEEP} and raise {SAVE_EVERY}") } else { String::new() };
            let [needed, checkpoint, model, free] = [needed, checkpoint, model, free].map(gib);
            refuse!(
                "the run needs {needed} more of disk, for checkpoints of {checkpoint} and a model of {model}, and {} has \
                 {free} free; make room, or choose another {OUT}{or_fewer}",
                checkpoints.folder.parent().unwrap_or(&checkpoints.folder).display()
            );
        }
        Ok(())
    };
    on_all_ranks(&checkpoints.ranks, check())
}

/// The most that the run's folder grows by. An old checkpoint goes only once a new one is there, and the model comes last.
fn needed_bytes([checkpoint, model]: [u64; 2], existing: u64, saves: u64, keep: u64) -> u64 {
    let all = existing.saturating_add(saves);
    let while_training = all.min(keep.max(existing).saturating_add(1)).saturating_mul(checkpoint);
    let at_the_end = all.min(keep).saturating_mul(checkpoint).saturating_add(model);
    while_training.max(at_the_end).saturating_sub(existing * checkpoint)
}

/// Of the file system that holds `path` or will. Some, such as mounted object stores, do not tell.
#[cfg(unix)]
fn free_bytes(path: &Path) -> Option<u64> {
    let path = std::path::absolute(path).ok()?;
    let disk = path.ancestors().find_map(|folder| rustix::fs::statvfs(folder).ok())?;
    (disk.f_blocks > 0).then(|| disk.f_bavail.saturating_mul(disk.f_frsize))
}

#[cfg(not(unix))]
fn free_bytes(_: &Path) -> Option<u64> {
    None
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_run_needs_room_for_one_checkpoint_more_than_it_keeps_or_for_those_and_its_model() {
        for (existing, saves, keep, expected) in
            [(0, 1, 2, 40), (0, 2, 2, 70), (0, 9, 2, 90), (2, 9, 2, 30), (2, 0, 2, 10), (5, 9, 1, 30)]
        {
            assert_eq!(super::needed_bytes([30, 10], existing, saves, keep), expected, "{existing}, {saves}, {keep}");
        }
    }
}
