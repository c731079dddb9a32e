//! What a report knows of one run.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use fp8_models::{Health, Loss, Reading, Router, read_health, read_metrics};

use crate::failure::{Failure, Result};
use crate::run_config::RunConfig;

/// The keys of the curves that come from `health.jsonl`.
pub const SNR: &str = "min_snr_db";
pub const LOST: &str = "max_lost";
pub const LOGIT: &str = "max_logit";

pub struct RunLog {
    pub name: String,
    pub config: RunConfig,
    pub steps: u64,
    pub skipped: u64,
    /// Each number of the metrics, as pairs of a step and a finite value.
    curves: BTreeMap<String, Vec<(f64, f64)>>,
    /// Each quantized operand with the worst of each figure over the run, in the order of a step.
    pub operands: Vec<(Reading, Loss)>,
    /// The last measured step that had any, and its routers.
    pub routers: Option<(u64, Vec<Router>)>,
}

impl RunLog {
    pub fn read(folder: &Path, name: String) -> Result<Self> {
        let Some(config) = RunConfig::saved(folder)? else {
            return Err(Failure::input(format!("{} holds no run; name the --out of `fp8 train`", folder.display())));
        };
        let mut run =
            Self { name, config, steps: 0, skipped: 0, curves: BTreeMap::new(), operands: Vec::new(), routers: None };
        read_metrics(folder, |line| {
            run.steps = line["step"].as_u64().unwrap_or(run.steps);
            run.skipped += u64::from(line["skipped"] == true);
            for (key, value) in line.as_object().into_iter().flatten() {
                value.as_f64().into_iter().for_each(|value| run.plot(key, run.steps, value));
            }
        })?;
        let mut places = HashMap::new();
        read_health(folder, |health| run.add_health(health, &mut places))?;
        Ok(run)
    }

    fn add_health(&mut self, health: Health, places: &mut HashMap<(String, String), usize>) {
        if let Some(worst) = health.worst() {
            self.plot(SNR, health.step, worst.snr_db.into());
            self.plot(LOST, health.step, lost_percent(&worst));
        }
        if let Some(logit) = health.max_logit() {
            self.plot(LOGIT, health.step, logit.into());
        }
        if !health.routers.is_empty() {
            self.routers = Some((health.step, health.routers));
        }
        for (loss, reading) in health.operands.into_iter().filter_map(|reading| Some((reading.loss?, reading))) {
            let place = *places.entry((reading.layer.clone(), reading.operand.clone())).or_insert_with(|| {
                self.operands.push((reading.clone(), loss));
                self.operands.len() - 1
            });
            let (highest, worst) = &mut self.operands[place];
            (highest.amax, *worst) = (highest.amax.zip(reading.amax).map(|(a, b)| a.max(b)), worst.worst(loss));
        }
    }

    fn plot(&mut self, key: &str, step: u64, value: f64) {
        self.curves.entry(key.to_owned()).or_default().push((step as f64, value));
    }

    pub fn curve(&self, key: &str) -> &[(f64, f64)] {
        self.curves.get(key).map_or(&[], Vec::as_slice)
    }

    pub fn last(&self, key: &str) -> Option<f64> {
        self.curve(key).last().map(|&(_, value)| value)
    }

    /// In tokens per second: that of the median step, which neither a start nor a measured step moves.
    pub fn speed(&self) -> f64 {
        let mut speeds: Vec<_> = self.curve("tokens_per_s").iter().map(|&(_, speed)| speed).collect();
        speeds.sort_by(f64::total_cmp);
        speeds.get(speeds.len() / 2).copied().unwrap_or(0.0)
    }

    /// The number of operands that have earned a warning.
    pub fn harmed(&self) -> usize {
        self.operands.iter().filter(|(_, loss)| loss.problem().is_some()).count()
    }
}

/// The share of values that are flushed, or that of those that are saturated if it is larger.
pub fn lost_percent(loss: &Loss) -> f64 {
    100.0 * f64::from(loss.flushed.max(loss.saturated))
}
