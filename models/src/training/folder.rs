//! The folder in which a run leaves its results.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use super::run::StepMetrics;
use crate::error::{Error, Result, refuse};

const CONFIG: &str = "config.toml";
const METRICS: &str = "metrics.jsonl";
const MODEL: &str = "model";

/// A folder that belongs to one run: its `config.toml`, its `metrics.jsonl`, and at the end its `model`.
pub struct RunFolder {
    path: PathBuf,
    metrics: File,
}

impl RunFolder {
    /// Refuses a place where a run would overwrite something. Worth asking before a long preparation.
    pub fn check(path: &Path) -> Result<()> {
        if path.exists() && !path.is_dir() {
            refuse!("{} is a file; give --out a folder", path.display());
        }
        if let Some(name) = [METRICS, MODEL, CONFIG].into_iter().find(|name| path.join(name).symlink_metadata().is_ok())
        {
            refuse!("{} already has a {name}, which is never overwritten; choose another --out", path.display());
        }
        Ok(())
    }

    /// Makes the folder, and writes `config`, the text that repeats the run.
    pub fn create(path: &Path, config: &str) -> Result<Self> {
        Self::check(path)?;
        let create = || {
            fs::create_dir_all(path)?;
            File::create_new(path.join(CONFIG))?.write_all(config.as_bytes())?;
            File::create_new(path.join(METRICS))
        };
        let unusable = |cause| Error::in_file(path, format_args!("cannot be written: {cause}; choose another --out"));
        Ok(Self { metrics: create().map_err(unusable)?, path: path.to_owned() })
    }

    /// Where the trained model is saved.
    pub fn model(&self) -> PathBuf {
        self.path.join(MODEL)
    }

    pub(super) fn record(&mut self, metrics: &StepMetrics) -> Result<()> {
        // One write for a line, so that a reader never sees half of one.
        let mut write = || self.metrics.write_all((serde_json::to_string(metrics)? + "\n").as_bytes());
        write().map_err(|cause| Error::writing(&self.path.join(METRICS), cause))
    }
}
