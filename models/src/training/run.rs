//! The loop of a training run.

use std::time::Instant;

use serde::Serialize;

use super::folder::RunFolder;
use super::schedule::Schedule;
use super::settings::not_negative;
use super::trainer::Trainer;
use crate::data::{Batch, Corpus, Order};
use crate::error::{Error, Result, refuse};
use crate::progress::Progress;

/// So many skipped steps in a row end a run: its weights no longer change, so it will not recover.
const MAX_SKIPPED_IN_A_ROW: u64 = 10;
const MAX_STEPS: u64 = 1 << 32;

/// How a run goes through its data.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Course {
    /// The number of steps, and the rate of each.
    pub schedule: Schedule,
    /// Whether each epoch has a new random order, or that of the files.
    pub shuffle: bool,
    /// Validates after every so many steps, as well as after the last.
    pub eval_every: Option<u64>,
}

impl Course {
    /// A shuffled run that validates at its end.
    pub fn new(schedule: Schedule) -> Self {
        Self { schedule, shuffle: true, eval_every: None }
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
            refuse!("--min-lr ({min_lr}) must not be above --lr ({lr})");
        }
        if self.eval_every == Some(0) {
            refuse!("--eval-every must be at least 1");
        }
        Ok(())
    }
}

/// One line of `metrics.jsonl`, where a number that is not finite is null.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct StepMetrics {
    /// Counted from 1.
    pub step: u64,
    /// The mean over the step's targets, before its update.
    pub loss: f64,
    /// Before clipping.
    pub grad_norm: f64,
    /// The step's learning rate.
    pub lr: f64,
    /// The step's speed, without validation.
    pub tokens_per_s: f64,
    /// The tokens trained on so far.
    pub tokens: u64,
    /// The passes over the data so far.
    pub epoch: f64,
    /// The gradient was not finite, so nothing changed.
    pub skipped: bool,
    /// The share of the device's dense peak that the speed amounts to, if the peak is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peak_share: Option<f64>,
    /// The validation loss after the update, if it was measured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub val_loss: Option<f64>,
}

/// How a run ended.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// The number of steps.
    pub steps: u64,
    /// Those of them whose gradient was not finite.
    pub skipped_steps: u64,
    /// The tokens trained on.
    pub tokens: u64,
    /// The loss of the last step.
    pub loss: f64,
    /// The final validation loss, if there is data for it.
    pub val_loss: Option<f64>,
    /// The speed of the steps, without validation.
    pub tokens_per_s: f64,
    /// The share of the device's dense peak that the speed amounts to, if the peak is known.
    pub peak_share: Option<f64>,
    /// From the first step to the end of the last validation.
    pub seconds: f64,
}

impl Trainer<'_> {
    /// Trains on `data`. With a `folder`, it writes each step's metrics there, and at the end the model.
    pub fn train(
        &mut self,
        data: &Corpus,
        course: Course,
        mut folder: Option<&mut RunFolder>,
        progress: &mut dyn Progress,
    ) -> Result<Summary> {
        course.check()?;
        if data.seq_len() != self.settings.seq_len {
            refuse!("the data has windows of {} tokens, and the trainer of {}", data.seq_len(), self.settings.seq_len);
        }
        let (steps, windows, tokens) =
            (course.schedule.steps, self.settings.windows() as u64, self.settings.tokens() as u64);
        let mut order = Order::new(data.windows(), course.shuffle.then_some(self.settings.seed));
        let (start, mut stepping_seconds, mut skipped_in_a_row) = (Instant::now(), 0.0, 0);
        let mut summary = Summary { steps, tokens: steps * tokens, ..Summary::default() };
        for step in 1..=steps {
            let batch =
                Batch::of(((step - 1) * windows..step * windows).map(|position| data.window(order.window(position))));
            let lr = course.schedule.rate(step);
            let outcome = self.step(&batch, lr)?;
            let validates = step == steps || course.eval_every.is_some_and(|every| step.is_multiple_of(every));
            let validation = self.validation.filter(|_| validates);
            let validation =
                validation.map(|corpus| self.model.evaluate(corpus, self.settings.batch, progress)).transpose()?;
            let tokens_per_s = tokens as f64 / outcome.seconds;
            let metrics = StepMetrics {
                step,
                loss: outcome.loss,
                grad_norm: outcome.grad_norm,
                lr,
                tokens_per_s,
                tokens: step * tokens,
                epoch: (step * windows) as f64 / data.windows() as f64,
                skipped: outcome.was_skipped(),
                peak_share: self.peak_share(tokens_per_s),
                val_loss: validation.map(|evaluation| evaluation.loss),
            };
            folder.as_deref_mut().map_or(Ok(()), |folder| folder.record(&metrics))?;
            progress.stepped(&metrics);

            stepping_seconds += outcome.seconds;
            (summary.loss, summary.val_loss) = (metrics.loss, metrics.val_loss);
            summary.skipped_steps += u64::from(metrics.skipped);
            skipped_in_a_row = if metrics.skipped { skipped_in_a_row + 1 } else { 0 };
            if skipped_in_a_row == MAX_SKIPPED_IN_A_ROW.min(steps) {
                return Err(Error::Run(format!(
                    "the gradient was not finite in every step from {} to {step}; lower --lr, or check the weights",
                    step + 1 - skipped_in_a_row
                )));
            }
        }
        summary.seconds = start.elapsed().as_secs_f64();
        summary.tokens_per_s = summary.tokens as f64 / stepping_seconds;
        summary.peak_share = self.peak_share(summary.tokens_per_s);
        folder.map_or(Ok(()), |folder| self.model.save(&folder.model(), progress))?;
        Ok(summary)
    }
}
