//! What a run measures of its steps, and the logs that it writes them to.

mod health;
mod json_log;
mod logs;
mod mlflow;
mod tensorboard;

use serde::Serialize;
use serde_json::Value;

pub use self::health::Health;
pub(crate) use self::health::{Sampler, Watch};
pub(crate) use self::json_log::JsonLog;
pub(crate) use self::logs::{EVENTS, HEALTH, Logs, METRICS};
pub use self::logs::{read_health, read_metrics};
pub(crate) use self::mlflow::Ending;
pub use self::mlflow::Mlflow;

/// One line of `metrics.jsonl`, where a number that is not finite is null.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct StepMetrics {
    /// Counted from 1.
    pub step: u64,
    /// The mean over the step's targets, before its update.
    pub loss: f64,
    /// That of multi-token prediction before its factor, if it trains. It is no part of `loss`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mtp_loss: Option<f64>,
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
    /// The MFU (model FLOPs utilization) against the device's dense peak, if that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peak_share: Option<f64>,
    /// The fewest tokens that an expert of any layer had, over the mean, if the model has experts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_expert_load: Option<f64>,
    /// The most.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_expert_load: Option<f64>,
    /// The validation loss after the update, if it was measured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub val_loss: Option<f64>,
}

/// How a run ended.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// The number of steps, those before a resumption included.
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
    /// The MFU (model FLOPs utilization) against the device's dense peak, if that is known.
    pub peak_share: Option<f64>,
    /// From the first step of this attempt to the end of its last validation.
    pub seconds: f64,
    /// Whether the run has come to its end: that of the schedule, or of its patience.
    pub finished: bool,
    /// Whether it was the patience.
    pub stopped_early: bool,
    /// The step with the lowest validation loss.
    pub best_step: Option<u64>,
    /// That loss.
    pub best_val_loss: Option<f64>,
}

impl Summary {
    pub(super) fn set_best(&mut self, best: Option<(u64, f64)>) {
        (self.best_step, self.best_val_loss) = best.unzip();
    }

    /// Takes account of a line of `metrics.jsonl` from an earlier attempt.
    pub(super) fn recall(&mut self, line: &Value) {
        let (count, number) = (|key| line[key].as_u64().unwrap_or(0), |key| line[key].as_f64());
        (self.steps, self.tokens) = (count("step"), count("tokens"));
        self.skipped_steps += u64::from(line["skipped"] == true);
        (self.loss, self.val_loss) = (number("loss").unwrap_or(f64::NAN), number("val_loss"));
        (self.tokens_per_s, self.peak_share) = (number("tokens_per_s").unwrap_or(0.0), number("peak_share"));
    }
}
