//! The checkpoints of one run, side by side.

use std::path::{Path, PathBuf};
use std::{fs, io};

use fp8_host::Ranks;

use super::manifest::Manifest;
use super::state::TrainingState;
use crate::error::{Error, Result};
use crate::files::{partial, unused};
use crate::progress::Progress;

/// A folder, perhaps not made yet, whose `step-N` subfolders are checkpoints. Anything else in it is left alone.
#[derive(Clone)]
pub(crate) struct CheckpointManager {
    pub folder: PathBuf,
    /// All read it, and the first alone renames and removes.
    pub ranks: Ranks,
}

impl CheckpointManager {
    /// Its name within a run's folder.
    pub const FOLDER: &str = "checkpoints";

    pub fn of_run(folder: &Path, ranks: &Ranks) -> Self {
        Self { folder: folder.join(Self::FOLDER), ranks: ranks.clone() }
    }

    pub fn place(&self, step: u64) -> PathBuf {
        self.folder.join(format!("step-{step:08}"))
    }

    /// The steps that have a checkpoint, the newest first.
    pub fn steps(&self) -> Result<Vec<u64>> {
        let list = || fs::read_dir(&self.folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>();
        let paths = if self.folder.exists() {
            list().map_err(|cause| Error::reading(&self.folder, cause))?
        } else {
            Vec::new()
        };
        let step = |path: &PathBuf| {
            let step = path.file_name()?.to_str()?.strip_prefix("step-")?.parse().ok()?;
            (*path == self.place(step)).then_some(step)
        };
        let mut steps: Vec<_> = paths.iter().filter_map(step).collect();
        steps.sort_by(|a, b| b.cmp(a));
        Ok(steps)
    }

    /// The newest checkpoint that is whole. If there are only damaged ones, starting afresh is not for us to decide.
    pub fn newest_whole(&self, progress: &mut dyn Progress) -> Result<Option<TrainingState>> {
        let steps = self.steps()?;
        for &step in &steps {
            let folder = self.place(step);
            let damage = match Manifest::verify(&folder, &self.ranks)? {
                Ok(manifest) if manifest.step == step => return Ok(Some(TrainingState { folder, manifest })),
                Ok(manifest) => format!("it holds step {}", manifest.step),
                Err(damage) => damage,
            };
            progress.note(&format!("passed over {}, which is damaged: {damage}", folder.display()));
        }
        if steps.is_empty() {
            return Ok(None);
        }
        Err(Error::in_file(
            &self.folder,
            "has no whole checkpoint; restore one, or move this folder away to start again",
        ))
    }

    /// Renames a checkpoint so that it is neither resumed from nor removed.
    pub fn set_aside(&self, step: u64, reason: &str) -> Result<()> {
        let mut place = self.ranks.is_first().then(|| self.place(step)).into_iter();
        place.try_for_each(|place| {
            fs::rename(&place, unused(&place.with_extension(reason))).map_err(|cause| Error::writing(&place, cause))
        })
    }

    /// Removes all but the newest `keep`.
    pub fn prune(&self, keep: usize) -> Result<()> {
        let mut old =
            self.steps()?.into_iter().skip(keep).filter(|_| self.ranks.is_first()).map(|step| self.place(step));
        old.try_for_each(|place| partial::remove(&place).map_err(|cause| Error::writing(&place, cause)))
    }
}
