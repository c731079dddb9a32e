//! The loop of a training run.

use std::time::Instant;

use super::checkpoint::{Best, RunIdentity, Saver, without_way_back};
use super::config::Course;
use super::folder::RunFolder;
use super::metrics::{Ending, Health, Logs, Sampler, StepMetrics, Summary, Watch};
use super::trainer::{Outcome, Trainer};
use crate::data::Corpus;
use crate::error::{Error, Result, refuse};
use crate::progress::Progress;
use crate::ranks::{agree, on_all_ranks};
use crate::setting::{KEEP_BEST, LR, PATIENCE, VAL, VAL_FRACTION};

/// So many skipped steps in a row end a run: its weights no longer change, so it will not recover.
const MAX_SKIPPED_IN_A_ROW: u64 = 10;

/// A run while it trains.
struct ActiveRun<'r> {
    data: &'r Corpus,
    course: Course,
    identity: RunIdentity,
    best: Option<Best>,
    summary: Summary,
    /// Only rank 0 of a run with a folder has them.
    logs: Option<Logs>,
    saver: Option<Saver>,
    skipped_in_a_row: u64,
}

/// The loss on the validation data.
struct Validation {
    /// The mean over all its targets.
    loss: f64,
    /// That of each source by its name, if it has several.
    of_sources: Vec<(String, f64)>,
}

impl Trainer<'_> {
    /// Trains on `data`. With a `folder`, it goes on from that folder's checkpoint, and writes there each step's
    /// metrics, further checkpoints, and at the end the model. An error that leaves the weights whole saves a checkpoint.
    pub fn train(
        &mut self,
        data: &Corpus,
        course: Course,
        folder: Option<&mut RunFolder>,
        progress: &mut dyn Progress,
    ) -> Result<Summary> {
        let mut run = self.start(data, course, folder.as_deref(), progress)?;
        let ended = self.take_steps(&mut run, progress);
        let logs = run.logs.take();
        let outcome = self.conclude(run, ended, progress);
        let ending = match &outcome {
            Ok(summary) if summary.finished => Ending::Finished,
            Ok(_) => Ending::Stopped,
            Err(_) => Ending::Failed,
        };
        logs.into_iter().for_each(|logs| logs.close(ending, progress));
        outcome
    }

    /// Saves what there is to save, however the steps have `ended`.
    fn conclude(&mut self, run: ActiveRun, ended: Result<()>, progress: &mut dyn Progress) -> Result<Summary> {
        let ActiveRun { data, course, identity, best, mut summary, saver, skipped_in_a_row, .. } = run;
        summary.stopped_early = summary.steps < course.schedule.steps && Best::has_run_out(best, course.patience);
        summary.finished = summary.steps == course.schedule.steps || summary.stopped_early;
        summary.set_best(best.map(|best| (best.step, best.val_loss)));
        match (ended, saver) {
            (Err(error @ Error::Diverged(_)), Some(saver)) => return Err(saver.retreat(error)?),
            (Err(error), Some(saver)) => return Err(saver.rescue(self, summary.steps, error, progress)),
            (Err(error @ Error::Diverged(_)), None) => return Err(without_way_back(&error)),
            (Err(error), None) => return Err(error),
            (Ok(()), Some(saver)) => saver.finish(self, &summary, progress)?,
            (Ok(()), None) => {}
        }
        // One skipped step may be bad luck.
        if summary.finished && (skipped_in_a_row > 1 || !summary.loss.is_finite()) {
            let skipped = format!("every step from {} on was skipped", summary.steps + 1 - skipped_in_a_row);
            return Err(Error::Diverged(format!("{skipped}, so the run has ended with ruined weights; lower {LR}")));
        }
        if data.sources().count() > 1 {
            let taken = summary.steps * identity.global_batch as u64;
            let tokens = data.0.source_tokens(&identity.blend(), identity.order_seed(), taken);
            progress.mixed(&data.sources().map(|(name, _)| name.to_owned()).zip(tokens).collect::<Vec<_>>());
        }
        Ok(summary)
    }

    /// Checks that the run can begin, and restores its checkpoint.
    fn start<'r>(
        &mut self,
        data: &'r Corpus,
        course: Course,
        folder: Option<&RunFolder>,
        progress: &mut dyn Progress,
    ) -> Result<ActiveRun<'r>> {
        course.check().and(self.model.source.check_base())?;
        if data.seq_len() != self.settings.seq_len {
            refuse!(
                "the data has sequences of {} tokens, and the trainer of {}",
                data.seq_len(),
                self.settings.seq_len
            );
        }
        if data.documents_per_window() != self.settings.documents {
            let (own, planned) = (data.documents_per_window(), self.settings.documents);
            refuse!("the data masks up to {own} documents in a sequence, and the trainer's settings say {planned}");
        }
        if self.validation.is_none() && (course.keep_best || course.patience.is_some()) {
            refuse!("{KEEP_BEST} and {PATIENCE} go by the validation loss; give {VAL} or {VAL_FRACTION}");
        }
        let (identity, resumed) = (RunIdentity::of(&self.settings, data, &course), folder.map(RunFolder::step));
        let state = folder.and_then(RunFolder::state).map(|state| state.manifest.step);
        agree(
            self.model.ranks(),
            &format!("{course:#?}\n{identity:#?}\nresumed after: {resumed:?}\nstate of step: {state:?}"),
        )?;
        let summary = Summary::default();
        let mut run =
            ActiveRun { data, course, identity, best: None, summary, logs: None, saver: None, skipped_in_a_row: 0 };
        if let Some(folder) = folder {
            folder.admit(&self.settings, data, &course)?;
            self.check_disk_space(folder.path(), &course, folder.step())?;
            folder.state().map_or(Ok(()), |state| state.restore(self, progress))?;
            run.identity = folder.identity(run.identity, progress);
            run.best = on_all_ranks(self.model.ranks(), folder.best(self.validation, &course))?;
            run.saver.insert(folder.saver(run.identity.clone(), course)?).best = run.best;
            (run.summary, run.logs) = folder.rewind(progress)?;
        }
        self.sampler = Sampler::after(run.summary.steps, self.settings.health_every);
        Ok(run)
    }

    /// Trains until the schedule ends or the run is to stop. The `run`'s summary is always that of the last whole step.
    fn take_steps(&mut self, run: &mut ActiveRun, progress: &mut dyn Progress) -> Result<()> {
        let (ranks, data, course) = (self.model.ranks().clone(), run.data, run.course);
        let steps = course.schedule.steps;
        let (first, last) = (run.summary.steps + 1, course.stop_at.unwrap_or(steps).min(steps));
        if Best::has_run_out(run.best, course.patience) {
            return Ok(());
        }
        let order = (run.identity.blend(), run.identity.order_seed());
        let mut next_batch = data.batches(order, self.part(), self.settings.windows(), run.summary.steps);
        let (mut watch, start, mut stepping_seconds) = (Watch::default(), Instant::now(), 0.0);
        for step in first..=last {
            let batch = on_all_ranks(&ranks, next_batch())?;
            let mut outcome = self.step(&batch, course.schedule.rate(step))?;
            // The step counts, and is logged, even if these fail.
            let (health, validation) = (self.health(step, &mut outcome), self.validate(step, &course, progress));
            let measured = health.as_ref().ok().and_then(Option::as_ref);
            let validated = validation.as_ref().ok().and_then(Option::as_ref);
            let val_loss = validated.map(|validated| validated.loss);
            let metrics = StepMetrics { val_loss, ..self.metrics(step, &outcome, data, &course) };
            let val_losses = validated.map_or(&[][..], |validated| &validated.of_sources);
            if let Some(logs) = &mut run.logs {
                logs.record(&metrics, val_losses, measured, progress);
            }
            if let Some((loss, corpus)) = val_loss.zip(self.validation) {
                run.best = Best::after(run.best, step, loss, corpus.fingerprint());
                run.saver.iter_mut().for_each(|saver| saver.best = run.best);
            }
            if !val_losses.is_empty() {
                progress.validated(val_losses);
            }
            progress.stepped(&metrics);
            let origin = measured.map(|health| format!(", {}", health.origin())).unwrap_or_default();
            if metrics.skipped {
                progress.warn(&format!("step {step} was skipped: its gradient was not finite{origin}"));
            } else if let Some(health) = measured {
                watch.warn(health, self.settings.recipe, progress);
            }

            stepping_seconds += outcome.seconds;
            let tokens_per_s = (step + 1 - first) as f64 * self.settings.tokens() as f64 / stepping_seconds;
            run.summary = Summary {
                steps: step,
                skipped_steps: step + run.identity.earlier_updates - self.optimizer.updates,
                tokens: metrics.tokens,
                loss: metrics.loss,
                val_loss: metrics.val_loss,
                tokens_per_s,
                peak_share: self.mfu(tokens_per_s),
                seconds: start.elapsed().as_secs_f64(),
                ..Summary::default()
            };
            health.and(validation)?;
            run.skipped_in_a_row = if metrics.skipped { run.skipped_in_a_row + 1 } else { 0 };
            if run.skipped_in_a_row == MAX_SKIPPED_IN_A_ROW.min(steps) {
                let first = step + 1 - run.skipped_in_a_row;
                let problem = format!("the gradient was not finite in every step from {first} to {step}{origin}");
                return Err(Error::Diverged(problem));
            }
            let stops =
                step == last || Best::has_run_out(run.best, course.patience) || ranks.any(progress.should_stop())?;
            if let Some(saver) = &mut run.saver {
                saver.stepped(self, &metrics, stops, progress)?;
            }
            if stops {
                break;
            }
        }
        Ok(())
    }

    /// The validation loss after `step`, if one is due.
    fn validate(&self, step: u64, course: &Course, progress: &mut dyn Progress) -> Result<Option<Validation>> {
        // Whoever asks for a stop may not wait long, so no validation begins then.
        let due = course.eval_every.is_some_and(|every| step.is_multiple_of(every))
            && !self.model.ranks().any(progress.should_stop())?;
        let Some(corpus) = self.validation.filter(|_| due || step == course.schedule.steps) else { return Ok(None) };
        let (mut of_sources, mut sum, mut targets) = (Vec::new(), 0.0, 0.0);
        for (name, source) in corpus.sources() {
            let own = self.model.evaluate(&source, self.settings.batch, progress)?;
            (sum, targets) = (sum + own.loss * own.tokens as f64, targets + own.tokens as f64);
            of_sources.push((name.to_owned(), own.loss));
        }
        Ok(Some(match of_sources[..] {
            [(_, loss)] => Validation { loss, of_sources: Vec::new() },
            _ => Validation { loss: sum / targets, of_sources },
        }))
    }

    /// What the step has measured. One that was skipped is measured now, to find where it went wrong.
    pub(super) fn health(&self, step: u64, outcome: &mut Outcome) -> Result<Option<Health>> {
        if outcome.was_skipped() && outcome.readings.is_none() && self.settings.health_every > 0 {
            self.replay(outcome)?;
        }
        let operands = outcome.readings.take();
        Ok(operands.map(|operands| Health {
            step,
            operands,
            routers: outcome.routers.clone(),
            max_logits: outcome.max_logits.clone(),
        }))
    }

    fn metrics(&self, step: u64, outcome: &Outcome, data: &Corpus, course: &Course) -> StepMetrics {
        let tokens_per_s = self.settings.tokens() as f64 / outcome.seconds;
        StepMetrics {
            step,
            loss: outcome.loss,
            mtp_loss: outcome.mtp_loss,
            grad_norm: outcome.grad_norm,
            lr: course.schedule.rate(step),
            tokens_per_s,
            tokens: step * self.settings.tokens() as u64,
            epoch: (step * self.settings.windows() as u64) as f64 / data.windows() as f64,
            skipped: outcome.was_skipped(),
            peak_share: self.mfu(tokens_per_s),
            min_expert_load: outcome.expert_loads.map(|[least, _]| least),
            max_expert_load: outcome.expert_loads.map(|[_, most]| most),
            val_loss: None,
        }
    }
}
