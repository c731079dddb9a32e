//! What a run writes of its steps, and how it is read back.

use std::collections::HashSet;
use std::path::Path;

use fp8_nn::quant::Loss;
use serde_json::Value;

use super::StepMetrics;
use super::health::Health;
use super::json_log::{self, JsonLog};
use super::mlflow::{Ending, Tracker};
use super::tensorboard::Events;
use crate::error::{Error, Result};
use crate::progress::Progress;

pub(crate) const METRICS: &str = "metrics.jsonl";
pub(crate) const HEALTH: &str = "health.jsonl";
pub(crate) const EVENTS: &str = "tensorboard";

/// The logs of a run that is training. One that cannot be written ends nothing.
pub(crate) struct Logs {
    metrics: JsonLog,
    health: JsonLog,
    /// Absent once it has failed, since TensorBoard reads nothing after a damaged record.
    events: Option<Events>,
    pub tracker: Option<Tracker>,
    /// The failures that have been warned of.
    failures: HashSet<String>,
}

impl Logs {
    /// Cuts the logs in `folder` back to `step`, and shows `visit` the metrics that stay.
    pub fn open(
        folder: &Path,
        mut metrics: JsonLog,
        step: u64,
        visit: impl FnMut(Value),
        progress: &mut dyn Progress,
    ) -> Result<Self> {
        let mut health = JsonLog::open(&folder.join(HEALTH)).map_err(|cause| Error::writing(folder, cause))?;
        metrics.trim(step, visit)?;
        health.trim(step, drop)?;
        let mut logs = Self { metrics, health, events: None, tracker: None, failures: HashSet::new() };
        match Events::create(&folder.join(EVENTS), step + 1) {
            Ok(events) => logs.events = Some(events),
            Err(failure) => logs.warn(&failure, progress),
        }
        Ok(logs)
    }

    /// `val_losses` has that of each source, if the step has validated on several.
    pub fn record(
        &mut self,
        metrics: &StepMetrics,
        val_losses: &[(String, f64)],
        health: Option<&Health>,
        progress: &mut dyn Progress,
    ) {
        let (mut line, scalars) = (serde_json::json!(metrics), scalars(metrics, val_losses, health));
        if !val_losses.is_empty() {
            line["val_losses"] = val_losses.iter().cloned().collect();
        }
        let events = self.events.as_mut().map_or(Ok(()), |events| events.scalars(metrics.step, scalars.clone()));
        let outcomes = [
            self.metrics.append(&line),
            health.map_or(Ok(()), |health| self.health.append(health)),
            events.inspect_err(|_| self.events = None),
        ];
        outcomes.iter().filter_map(|outcome| outcome.as_ref().err()).for_each(|failure| self.warn(failure, progress));
        if let Some(tracker) = &mut self.tracker {
            tracker.log(metrics.step, scalars, progress);
        }
    }

    pub fn close(self, ending: Ending, progress: &mut dyn Progress) {
        self.tracker.into_iter().for_each(|tracker| tracker.finish(ending, progress));
    }

    fn warn(&mut self, failure: &Error, progress: &mut dyn Progress) {
        if self.failures.insert(failure.to_string()) {
            progress.warn(&format!("{failure}; the run goes on, and that log will lack steps"));
        }
    }
}

/// The figures of a step under the tags that TensorBoard and trackers show.
fn scalars(metrics: &StepMetrics, val_losses: &[(String, f64)], health: Option<&Health>) -> Vec<(String, f64)> {
    let line = serde_json::json!(metrics);
    let of_step = line.as_object().into_iter().flatten().filter(|(key, _)| *key != "step").map(|(key, value)| {
        let number = value.as_f64().or(value.as_bool().map(f64::from)).unwrap_or(f64::NAN);
        (key.strip_prefix("val_").map_or_else(|| format!("train/{key}"), |key| format!("val/{key}")), number)
    });
    let of_sources = val_losses.iter().map(|(name, loss)| (format!("val_losses/{name}"), *loss));
    let of_health =
        health.and_then(Health::worst).into_iter().flat_map(|Loss { saturated, flushed, snr_db, .. }| {
            [("max_saturated", saturated), ("max_flushed", flushed), ("min_snr_db", snr_db)]
                .map(|(name, value)| (format!("fp8/{name}"), value.into()))
        });
    let max_logit = health.and_then(Health::max_logit).map(|logit| ("train/max_logit".into(), logit.into()));
    of_step.chain(of_sources).chain(of_health).chain(max_logit).collect()
}

/// Shows `visit` each line of the `metrics.jsonl` of the run in `folder`, which may be live.
#[doc(hidden)]
pub fn read_metrics(folder: &Path, visit: impl FnMut(Value)) -> Result<()> {
    json_log::read(&folder.join(METRICS), u64::MAX, visit).map(drop)
}

/// The same for its `health.jsonl`, if it has one.
#[doc(hidden)]
pub fn read_health(folder: &Path, mut visit: impl FnMut(Health)) -> Result<()> {
    let (path, mut damage) = (folder.join(HEALTH), None);
    let mut parse = |line: Value| {
        let step = line["step"].clone();
        match serde_json::from_value(line) {
            Ok(health) => visit(health),
            Err(cause) => _ = damage.get_or_insert(format!("the line of step {step} is damaged: {cause}")),
        }
    };
    path.exists().then(|| json_log::read(&path, u64::MAX, &mut parse)).transpose()?;
    damage.map_or(Ok(()), |problem| Err(Error::in_file(&path, problem)))
}
