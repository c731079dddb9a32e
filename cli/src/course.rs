//! From the flags to a run's training plan: its length, its learning rates, and when it validates.

use std::path::Path;

use fp8_models::{Corpus, Course, Origin, Schedule, Settings, Source, read_metrics};

use crate::args::{TrainArgs, keys};
use crate::failure::{Failure, Result};
use crate::run_config::RunConfig;

/// The default length of a run from random weights on the manual: about a minute for `tiny` on two cores.
const MANUAL_STEPS: u64 = 500;
/// A share of a number that counts for nothing: in binary, 1.1 times 100 is more than 110.
pub const ROUNDING_ERROR: f64 = 1e-12;
/// Of a run that goes by its validation loss, and does not say how often to measure it.
const VALIDATIONS: u64 = 10;

/// Where the schedule of a run stood at one of its checkpoints.
pub struct Reached {
    schedule: Schedule,
    step: u64,
    lr: f64,
}

/// What came before the steps that are about to be taken.
pub enum Past {
    Nothing,
    /// Those of another run, which this one is a phase of.
    Phase(Reached),
    /// Its own.
    Resumed(Reached),
}

impl Past {
    /// For a run in `out` that has `done` so many steps, or that starts from an `origin`.
    pub fn of(out: Option<&Path>, done: u64, origin: Option<&Origin>) -> Result<Self> {
        Ok(match (out.filter(|_| done > 0), origin) {
            (Some(out), _) => Reached::read(out, done)?.map_or(Self::Nothing, Self::Resumed),
            (None, Some(origin)) => {
                Reached::read(&Origin::run_of(origin.path()), origin.step())?.map_or(Self::Nothing, Self::Phase)
            }
            (None, None) => Self::Nothing,
        })
    }
}

impl Reached {
    fn read(run: &Path, step: u64) -> Result<Option<Self>> {
        let Some(schedule) = RunConfig::saved(run)?.and_then(|config| config.schedule()) else { return Ok(None) };
        // The config has only the last schedule, which may have come after that step. The log may lack the step.
        let mut lr = schedule.rate(step);
        _ = read_metrics(run, |line| lr = line["lr"].as_f64().filter(|_| line["step"] == step).unwrap_or(lr));
        // A warmup or a decay ends only within a rounding error of its goal.
        let goal = [schedule.lr, schedule.min_lr].into_iter().find(|goal| (lr - goal).abs() <= ROUNDING_ERROR * goal);
        Ok(Some(Self { schedule, step, lr: goal.unwrap_or(lr) }))
    }

    /// What is left of the schedule, for a phase that names no length and no other schedule.
    fn rest(&self, args: &TrainArgs) -> Option<Schedule> {
        let mut rest = self.schedule;
        let is_same = args.lr.is_none_or(|lr| lr == rest.lr)
            && args.min_lr.is_none_or(|lr| lr == rest.min_lr)
            && args.schedule.is_none_or(|decay| decay == rest.decay)
            && args.warmup.is_none_or(|warmup| warmup.steps(whole_length(&rest)) == rest.warmup);
        rest.steps = rest.steps.saturating_sub(self.step);
        rest.schedule_offset = Some(rest.schedule_offset.unwrap_or(0) + self.step);
        (is_same && rest.steps > 0 && args.steps.is_none() && args.epochs.is_none()).then_some(rest)
    }

    /// A phase of so many `steps` goes on from the current learning rate, unless it names one to warm up to.
    fn next_phase(&self, args: &TrainArgs, steps: u64) -> Result<Schedule> {
        if args.lr.is_none() && self.lr == 0.0 && self.schedule.lr > 0.0 {
            return Err(Failure::input("the learning rate of --init-from has decayed to 0; give --lr"));
        }
        let mut schedule = Schedule::new(steps, args.lr.unwrap_or(self.lr));
        schedule.decay = self.schedule.decay;
        if schedule.lr == self.lr {
            schedule.warmup = 0;
            schedule.min_lr = Some(self.schedule.min_lr).filter(|&lr| lr < self.lr).unwrap_or(schedule.min_lr);
        }
        Ok(schedule)
    }

    /// Makes another kind of decay start here, from the current learning rate unless that has been changed too.
    fn anchor(&self, new: &mut Schedule) {
        let (old, step) = (&self.schedule, self.step + new.schedule_offset.unwrap_or(0));
        if new.decay != old.decay && step > new.warmup && new.decay_start == old.decay_start {
            new.decay_start = Some(step);
            if (new.lr, new.decay_share) == (old.lr, old.decay_share) {
                new.decay_share = (self.lr < new.lr).then(|| self.lr / new.lr);
            }
        }
    }
}

pub fn course(args: &TrainArgs, source: &Source, settings: &Settings, data: &Corpus, past: &Past) -> Result<Course> {
    let validating = ["eval_every", "patience", "keep_best"].into_iter().find(|key| args.given.asks_for(key));
    if let Some(key) = validating.filter(|_| args.val.is_empty() && args.val_fraction.is_none()) {
        let flag = keys::flag_of(key);
        return Err(Failure::input(format!("{flag} has nothing to validate on; give --val or --val-fraction")));
    }
    if args.epochs.is_some_and(|epochs| !(epochs > 0.0 && epochs.is_finite())) {
        return Err(Failure::input("--epochs must be a number above 0"));
    }
    let steps = match (args.steps, args.epochs) {
        (Some(steps), _) => steps,
        (None, None) if args.data.is_empty() && !source.is_pretrained() => MANUAL_STEPS,
        (None, epochs) => {
            let steps = epochs.unwrap_or(1.0) * data.windows() as f64 / settings.windows() as f64;
            (steps * (1.0 - ROUNDING_ERROR / 2.0)).ceil() as u64
        }
    };
    let schedule = match past {
        Past::Phase(reached) => reached.rest(args).map_or_else(|| reached.next_phase(args, steps), Ok)?,
        _ => Schedule::new(steps, args.lr.unwrap_or_else(|| source.default_lr())),
    };
    let mut course = keys::overlay(Course::new(schedule), args)?;
    let schedule = &mut course.schedule;
    schedule.warmup = args.warmup.map_or(schedule.warmup, |warmup| warmup.steps(whole_length(schedule)));
    if let Past::Resumed(reached) = past {
        reached.anchor(schedule);
    }
    if course.keep_best || course.patience.is_some() {
        course.eval_every.get_or_insert(course.schedule.steps.div_ceil(VALIDATIONS));
    }
    course.check()?;
    Ok(course)
}

/// With the steps that earlier phases have taken of it.
fn whole_length(schedule: &Schedule) -> u64 {
    schedule.steps.saturating_add(schedule.schedule_offset.unwrap_or(0))
}
