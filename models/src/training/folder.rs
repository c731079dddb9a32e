//! The folder in which a run leaves its results.

use std::fs::{self, TryLockError};
use std::path::{Path, PathBuf};

use fp8_host::Ranks;

use super::checkpoint::Checkpoint;
use super::course::Course;
use super::journal::Journal;
use super::logs::{EVENTS, HEALTH, Logs, METRICS, read_metrics};
use super::manifest::Identity;
use super::run::Summary;
use super::saver::Saver;
use super::settings::Settings;
use super::shelf::{Shelf, unused};
use crate::data::Corpus;
use crate::error::{Error, Result, refuse};
use crate::files::partial::{self, Partial};
use crate::progress::Progress;
use crate::source::Source;

const CONFIG: &str = "config.toml";
const CHECKPOINTS: &str = "checkpoints";
const MODEL: &str = "model";

/// A folder that belongs to one run, and while this value lives, to one job. All its ranks make the same calls, and
/// only the first writes anything but tensors.
pub struct RunFolder {
    path: PathBuf,
    /// Holds the lock, which the system lets go however the process ends.
    metrics: Journal,
    shelf: Shelf,
    /// Where the run goes on from.
    checkpoint: Option<Checkpoint>,
}

impl RunFolder {
    /// Refuses a place where a new run would overwrite something. Worth asking before a long preparation.
    #[doc(hidden)]
    pub fn check(path: &Path) -> Result<()> {
        if path.exists() && !path.is_dir() {
            refuse!("{} is a file; give --out a folder", path.display());
        }
        if let Some(name) =
            [METRICS, MODEL, CONFIG, CHECKPOINTS, HEALTH, EVENTS].into_iter().find(|name| has(path, name))
        {
            let remedy = if has(path, METRICS) { "add --resume, or choose" } else { "choose" };
            refuse!("{} already has `{name}`, which is never overwritten; {remedy} another --out", path.display());
        }
        Ok(())
    }

    /// Makes the folder of a new run, and writes `config`, the text that repeats it.
    pub fn create(path: &Path, config: &str, ranks: &Ranks, progress: &mut dyn Progress) -> Result<Self> {
        check_shared(path, ranks)?;
        if ranks.is_first() {
            Self::check(path)?;
            // Of two runs that start at once, only one can make this file.
            let claim = fs::create_dir_all(path).and_then(|()| fs::File::create_new(path.join(METRICS)));
            claim.map_err(|cause| unusable(path, cause))?;
        }
        ranks.any(false)?;
        let folder = Self::lock(path, ranks, progress)?;
        folder.set_config(config).map(|()| folder)
    }

    /// Takes up the run in `path`, if there is one, at its newest whole checkpoint. Nothing changes until it trains.
    pub fn resume(path: &Path, ranks: &Ranks, progress: &mut dyn Progress) -> Result<Option<Self>> {
        let barely_begun = fs::metadata(path.join(METRICS)).is_ok_and(|metrics| metrics.len() == 0);
        if !(has(path, CONFIG) || barely_begun) {
            if has(path, METRICS) || has(path, CHECKPOINTS) {
                refuse!("{} has no {CONFIG}, so its run cannot resume; restore that, or change --out", path.display());
            }
            return Ok(None);
        }
        let mut folder = Self::lock(path, ranks, progress)?;
        if !has(path, MODEL) {
            folder.checkpoint = folder.shelf.newest_whole(progress)?;
        }
        Ok(Some(folder))
    }

    fn lock(path: &Path, ranks: &Ranks, progress: &mut dyn Progress) -> Result<Self> {
        let metrics = Journal::open(&path.join(METRICS)).map_err(|cause| unusable(path, cause))?;
        match if ranks.is_first() { metrics.file.try_lock() } else { Ok(()) } {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                refuse!("{} is in use by a live run; stop that one, or choose another --out", path.display())
            }
            Err(TryLockError::Error(cause)) => {
                progress.note(&format!("{} cannot be locked ({cause}), so start no other run in it", path.display()));
            }
        }
        let shelf = Shelf { folder: path.join(CHECKPOINTS), ranks: ranks.clone() };
        Ok(Self { path: path.to_owned(), metrics, shelf, checkpoint: None })
    }

    /// Where a run in `path` keeps the text that repeats it.
    #[doc(hidden)]
    pub fn config(path: &Path) -> PathBuf {
        path.join(CONFIG)
    }

    /// Where the trained model is saved.
    pub fn model(&self) -> PathBuf {
        self.path.join(MODEL)
    }

    /// The step of the checkpoint that the run goes on from, or 0.
    pub fn step(&self) -> u64 {
        self.checkpoint.as_ref().map_or(0, |checkpoint| checkpoint.manifest.step)
    }

    /// The windows of each step up to that checkpoint, which later steps must have too.
    #[doc(hidden)]
    pub fn global_batch(&self) -> Option<usize> {
        self.checkpoint.as_ref().map(|checkpoint| checkpoint.manifest.run.global_batch)
    }

    /// Whether it has any checkpoint, whole or not.
    #[doc(hidden)]
    pub fn has_checkpoints(&self) -> Result<bool> {
        Ok(!self.shelf.steps()?.is_empty())
    }

    /// The model in that checkpoint, from which the trainer must be made.
    pub fn source(&self) -> Result<Option<Source>> {
        self.checkpoint.as_ref().map(|checkpoint| Source::in_folder(&checkpoint.model())).transpose()
    }

    /// How the run ended, if it has saved its model.
    #[doc(hidden)]
    pub fn outcome(&self) -> Result<Option<Summary>> {
        let mut summary = Summary { finished: true, ..Summary::default() };
        let read = || read_metrics(&self.path, |line| summary.recall(&line));
        Ok(has(&self.path, MODEL).then(read).transpose()?.map(|_| summary))
    }

    /// Refuses a run that cannot go on from here. Worth asking before a long preparation.
    #[doc(hidden)]
    pub fn admit(&self, settings: &Settings, data: &Corpus, course: &Course) -> Result<()> {
        if has(&self.path, MODEL) {
            refuse!("the run in {} has finished; choose another --out", self.path.display());
        }
        let Some(Checkpoint { folder, manifest }) = &self.checkpoint else { return Ok(()) };
        if manifest.step > course.schedule.steps {
            refuse!("{} is past the end of a run of {} steps; raise --steps", folder.display(), course.schedule.steps);
        }
        manifest.run.check(&Identity::of(settings, data, course)).map_err(|problem| Error::in_file(folder, problem))
    }

    /// Writes the text that repeats the run. A different one from before is kept, with the step at which it ended.
    #[doc(hidden)]
    pub fn set_config(&self, config: &str) -> Result<()> {
        let path = Self::config(&self.path);
        let kept = match fs::read(&path) {
            _ if !self.shelf.ranks.is_first() => return Ok(()),
            Ok(old) if old == config.as_bytes() => return Ok(()),
            Ok(old) => partial::replace(&unused(&self.path.join(format!("config-until-{}.toml", self.step()))), &old),
            Err(_) => Ok(()),
        };
        kept.and_then(|()| partial::replace(&path, config.as_bytes())).map_err(|cause| Error::writing(&path, cause))
    }

    pub(super) fn checkpoint(&self) -> Option<&Checkpoint> {
        self.checkpoint.as_ref()
    }

    /// Clears away all that came after the checkpoint, and sums up what came before. The first rank gets the logs.
    pub(super) fn rewind(&self) -> Result<(Summary, Option<Logs>)> {
        let (step, mut summary) = (self.step(), Summary::default());
        if !self.shelf.ranks.is_first() {
            return Ok((Summary { steps: step, ..summary }, None));
        }
        for folder in [&self.path, &self.shelf.folder].into_iter().filter(|folder| folder.exists()) {
            partial::sweep(folder).map_err(|cause| Error::writing(folder, cause))?;
        }
        let mut passed_over = self.shelf.steps()?.into_iter().filter(|&other| other > step);
        passed_over.try_for_each(|other| self.shelf.set_aside(other, "damaged"))?;
        let logs = Logs::open(&self.path, self.metrics.try_clone()?, step, |line| summary.recall(&line))?;
        Ok((Summary { steps: step, ..summary }, Some(logs)))
    }

    /// To be asked before [`rewind`](Self::rewind) removes the steps that may have proved the checkpoint good.
    pub(super) fn saver(&self, run: Identity, course: Course) -> Result<Saver> {
        let (resumed, mut skipped_in_a_row, mut proven) = (self.step(), 0, false);
        // Rewinding reports a damaged line, if it is one that stays.
        _ = read_metrics(&self.path, |line| match (line["step"].as_u64() > Some(resumed), line["skipped"] == true) {
            (false, skipped) => skipped_in_a_row = if skipped { skipped_in_a_row + 1 } else { 0 },
            (true, skipped) => proven |= !skipped,
        });
        let last_finite = if proven { resumed + 1 } else { resumed.saturating_sub(skipped_in_a_row) };
        Ok(Saver::new(self.shelf.clone(), self.metrics.try_clone()?.file, run, course, [resumed, last_finite]))
    }
}

/// Refuses a `folder` that is not the same one for all ranks, which would otherwise show only in the first save.
fn check_shared(folder: &Path, ranks: &Ranks) -> Result<()> {
    if ranks.count() == 1 {
        return Ok(());
    }
    // NFS remembers for a minute that a name was missing. So each rank makes the folder, and the mark has a new name.
    let mark = fs::create_dir_all(folder)
        .and_then(|()| ranks.is_first().then(|| Partial::new(&folder.join(MODEL))).transpose())
        .map_err(|cause| unusable(folder, cause))?;
    let names = ranks.exchange(&mark.as_ref().map(Partial::scratch_name).unwrap_or_default())?;
    match ranks.each(has(folder, &names[0]).into())?.iter().position(|&sees| sees == 0) {
        Some(rank) => {
            refuse!(
                "--out {} is not the same folder for ranks 0 and {rank}; choose one that all share",
                folder.display()
            )
        }
        None => Ok(()),
    }
}

fn has(folder: &Path, name: &str) -> bool {
    folder.join(name).symlink_metadata().is_ok()
}

fn unusable(folder: &Path, cause: std::io::Error) -> Error {
    Error::in_file(folder, format_args!("cannot be written: {cause}; choose another --out"))
}
