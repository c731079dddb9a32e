//! When checkpoints are written, and when old ones go.
//!
//! A step with a finite gradient can still ruin the weights, which shows only in the next. So a checkpoint counts as
//! good once a later step has had a finite gradient, and no older one is removed before that.

use std::fs::{self, File};
use std::time::{Duration, Instant};

use fp8_host::Backend;

use super::checkpoint::Checkpoint;
use super::course::Course;
use super::manifest::Identity;
use super::run::StepMetrics;
use super::shelf::Shelf;
use super::trainer::Trainer;
use crate::error::{Error, Result};
use crate::files::output::{Job, Output};
use crate::progress::Progress;

/// Between the checkpoints of a run that names no number of steps.
const INTERVAL: Duration = Duration::from_secs(30 * 60);

pub(super) struct Saver {
    shelf: Shelf,
    metrics: File,
    run: Identity,
    course: Course,
    last_save: Instant,
    /// The step after which this sitting began.
    resumed: u64,
    /// The last step whose gradient was finite, in any sitting. Checkpoints from it on are not yet known to be good.
    last_finite: u64,
    /// Whether the shelf may hold too many, as it may when a run resumes.
    crowded: bool,
    /// The disk's work, which goes on while the device trains.
    job: Job,
}

impl Saver {
    pub fn new(shelf: Shelf, metrics: File, run: Identity, course: Course, [resumed, last_finite]: [u64; 2]) -> Self {
        Self {
            shelf,
            metrics,
            run,
            course,
            last_save: Instant::now(),
            resumed,
            last_finite,
            crowded: true,
            job: Job::default(),
        }
    }

    /// Saves a checkpoint if one is due or the run `stops`. An earlier save that has failed fails here.
    pub fn stepped(
        &mut self,
        trainer: &mut Trainer,
        &StepMetrics { step, skipped, .. }: &StepMetrics,
        stops: bool,
        progress: &mut dyn Progress,
    ) -> Result<()> {
        if !skipped {
            self.last_finite = step;
        }
        if !skipped && std::mem::take(&mut self.crowded) {
            let (mut saving, shelf, keep) = (std::mem::take(&mut self.job), self.shelf.clone(), self.course.keep);
            self.job = Job::spawn(move || saving.wait().and_then(|()| shelf.prune(keep)));
        }
        let due = match self.course.save_every {
            Some(every) => step.is_multiple_of(every) || step == self.course.schedule.steps,
            None => self.shelf.ranks.any(self.last_save.elapsed() >= INTERVAL)?,
        };
        let saves = stops || due && !skipped;
        if saves || !self.job.is_running() {
            self.job.wait().map_err(|error| self.with_remedy(error))?;
        }
        if saves {
            self.job = self.save(trainer, step, progress).map_err(|error| self.with_remedy(error))?;
            (self.crowded, self.last_save) = (true, Instant::now());
        }
        Ok(())
    }

    fn save(&self, trainer: &mut Trainer, step: u64, progress: &mut dyn Progress) -> Result<Job> {
        let prepare = || fs::create_dir_all(&self.shelf.folder).and_then(|()| self.metrics.try_clone());
        let metrics = prepare().map_err(|cause| Error::writing(&self.shelf.folder, cause))?;
        Checkpoint::save(trainer, (self.run, step), (&self.shelf.place(step), backlog()), metrics, progress)
    }

    /// Waits for the disk. The checkpoint of a run that has not `finished` will prove itself when the run resumes.
    pub fn finish(mut self, finished: bool) -> Result<()> {
        self.job.wait().map_err(|error| self.with_remedy(error))?;
        let ended_well = finished && self.last_finite >= self.course.schedule.steps;
        let with_a_good_one = if ended_well { 0 } else { self.unproven()?.len() + 1 };
        self.shelf.prune(self.course.keep.max(with_a_good_one))
    }

    /// For a run that has diverged: sets aside what holds the ruined weights, and gives the step of the last good one.
    pub fn retreat(mut self) -> Result<Option<u64>> {
        self.job.wait()?;
        // The fault may be this sitting's own, as a broken card is, so it never takes the last of what it was given.
        let spared = self.shelf.steps()?.pop().filter(|&oldest| oldest <= self.resumed);
        let mut ruined = self.unproven()?.into_iter().filter(|&step| Some(step) != spared);
        ruined.try_for_each(|step| self.shelf.set_aside(step, "diverged"))?;
        Ok(self.shelf.steps()?.first().copied())
    }

    fn unproven(&self) -> Result<Vec<u64>> {
        Ok(self.shelf.steps()?.into_iter().filter(|&step| step >= self.last_finite).collect())
    }

    fn with_remedy(&self, error: Error) -> Error {
        match (error, self.shelf.steps().as_deref()) {
            (Error::Run(problem), Ok([step, ..])) => {
                Error::Run(format!("{problem}; once that is mended, --resume goes on from step {step}"))
            }
            (error, _) => error,
        }
    }
}

/// How much of a checkpoint may wait in the host's memory: half of what is free.
fn backlog() -> u64 {
    let free = Backend::named("cpu").and_then(|cpu| cpu.open(0, &Default::default())?.free_memory());
    (free.unwrap_or(0) / 2).max(Output::SMALL_BACKLOG)
}
