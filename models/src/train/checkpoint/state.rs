//! All the state of a run after one step, in a folder.
//!
//! Each kind of state has a subfolder of safetensors under Hugging Face's names, so nothing in it depends on the
//! backend, the flavor or the way in which weights are packed.

use std::collections::HashSet;
use std::fs::File;
use std::path::{Path, PathBuf};

use fp8_data::Edition;
use fp8_nn::params::Part;
use safetensors::Dtype;

use super::best::Best;
use super::manifest::{self, Manifest, RunIdentity};
use crate::error::{Error, Result};
use crate::files::joint::{JointWrite, write_jointly};
use crate::files::output::Output;
use crate::files::reader::Checkpoint;
use crate::files::writer::{SHARD_BYTES, write_checkpoint};
use crate::files::{ADAPTER_FOLDER, MODEL_FOLDER};
use crate::pretrained;
use crate::progress::Progress;
use crate::source::Source;
use crate::train::trainer::Trainer;
use crate::weights::Weights;

const AMAXES: &str = "amaxes";

/// A checkpoint that has been found whole.
pub(crate) struct TrainingState {
    pub folder: PathBuf,
    pub manifest: Manifest,
}

impl TrainingState {
    /// Writes the state after `step` to `folder`. The job puts `metrics` on the disk before the checkpoint appears.
    pub fn save(
        trainer: &mut Trainer,
        (run, best, step): (RunIdentity, Option<Best>, u64),
        (folder, backlog): (&Path, u64),
        metrics: File,
        progress: &mut dyn Progress,
    ) -> Result<JointWrite> {
        let (ranks, updates, aux_loss) =
            (trainer.model.ranks().clone(), trainer.optimizer.updates, trainer.settings.aux_loss);
        let updates_before_restart = trainer.optimizer.updates_before_restart;
        let fill = |output: &mut Output| {
            trainer.model.write(output.enter(trainer.model.folder_name()), progress)?;
            for (name, state) in trainer.optimizer.state(trainer.model.store()) {
                Weights::of_state(&trainer.model.replica, state).save(None, output.enter(name), progress)?;
            }
            save_histories(trainer, output.enter(AMAXES))
        };
        write_jointly(folder, backlog, &ranks, fill, move |folder, files| {
            // A lost log is no reason to lose the checkpoint too.
            let _ = metrics.sync_data();
            Manifest { version: manifest::VERSION, step, updates, updates_before_restart, run, aux_loss, best, files }
                .write(folder)
        })
    }

    /// A Hugging Face folder like any other, or one of PEFT's.
    pub fn model(&self) -> PathBuf {
        self.folder.join(if self.has_adapters() { ADAPTER_FOLDER } else { MODEL_FOLDER })
    }

    fn has_adapters(&self) -> bool {
        self.has_subfolder(ADAPTER_FOLDER)
    }

    fn has_subfolder(&self, subfolder: &str) -> bool {
        self.manifest.files.keys().any(|name| Path::new(name).starts_with(subfolder))
    }

    /// That model, for a run that reads its data by the rules of this `edition`.
    pub fn source(&self, edition: Edition) -> Result<Source> {
        let open = if self.has_adapters() { Source::of_adapted_run } else { Source::of_run };
        let mut source = open(&self.model(), edition)?;
        source.config.aux_loss = self.manifest.aux_loss;
        Ok(source)
    }

    /// Loads the rest of the state into a trainer that was made from [`TrainingState::model`].
    pub fn restore(&self, trainer: &mut Trainer, progress: &mut dyn Progress) -> Result<()> {
        let source = trainer.model.source;
        let trained = if source.lora().is_some() { &source.adapter } else { &source.checkpoint };
        if trained.as_ref().is_none_or(|weights| weights.folder() != self.model()) {
            return Err(Error::in_file(&self.folder, "resumes only in a trainer made from `RunFolder::source`"));
        }
        let Manifest { updates, updates_before_restart, .. } = self.manifest;
        let has_restarted = self.restore_moments(trainer, progress)?;
        trainer.optimizer.updates = updates;
        trainer.optimizer.updates_before_restart = if has_restarted { updates } else { updates_before_restart };
        // A run that changes its recipe to delayed scaling begins without a history.
        if self.has_subfolder(AMAXES) {
            let saved = Checkpoint::open(&self.folder.join(AMAXES))?;
            let names: HashSet<_> = saved.names().collect();
            // So does a layer that leaves BF16.
            for (name, history) in trainer.histories.named(&trainer.model.store().layout) {
                if names.contains(name.as_str()) {
                    *history = saved.vector(&name)?.into_iter().collect();
                }
            }
        }
        Ok(())
    }

    /// Says whether AdamW starts anew. It does if one of its weights lacks moments, as one does that was frozen or Muon's:
    /// all of them share one bias correction.
    fn restore_moments(&self, trainer: &Trainer, progress: &mut dyn Progress) -> Result<bool> {
        let open = |name: &str| -> Result<_> {
            // Under Muon, adapters have no second moments at all.
            let mut saved = self.has_subfolder(name).then(|| Checkpoint::open(&self.folder.join(name))).transpose()?;
            saved.iter_mut().try_for_each(|saved| pretrained::grow(saved, &trainer.model.source.config)).map(|()| saved)
        };
        let [(first_name, first), (second_name, second)] = trainer.optimizer.state(trainer.model.store());
        let (saved_first, saved_second) = (open(first_name)?, open(second_name)?);
        let of_adamw = |part: &Part| second.placement.includes(part.parameter);
        let is_new = |part: &Part| saved_second.as_ref().is_none_or(|saved| !saved.has(part.name));
        let restarts = trainer.model.store().layout.parts().iter().any(|part| of_adamw(part) && is_new(part));
        if restarts {
            progress.note("some weights have no moments of AdamW in the checkpoint, so AdamW starts anew for all");
        }
        for (moments, saved) in [(first, saved_first), (second, saved_second)] {
            let Some(saved) = saved else { continue };
            let goes_on_with = |part: &Part| saved.has(part.name) && !(restarts && of_adamw(part));
            Weights::of_state(&trainer.model.replica, moments).load_state(&saved, goes_on_with, progress)?;
        }
        Ok(restarts)
    }
}

/// Each history is a vector, oldest first. A recipe without any writes no file.
fn save_histories(trainer: &mut Trainer, output: &mut Output) -> Result<()> {
    let histories = trainer.histories.named(&trainer.model.store().layout);
    let histories: Vec<_> = histories.map(|(name, history)| (name, [history.iter().len()], &*history)).collect();
    let tensors: Vec<_> = histories.iter().map(|(name, shape, _)| (&name[..], &shape[..])).collect();
    write_checkpoint(
        output,
        |_| Dtype::F32,
        &tensors,
        SHARD_BYTES,
        |index, sink| sink(histories[index].2.iter().flat_map(f32::to_le_bytes).collect()),
    )
}
