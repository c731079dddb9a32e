//! What a checkpoint says of itself, and the proof that it is whole.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use fp8_host::Ranks;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::best::Best;
use crate::data::{Blend, Corpus, Fingerprint};
use crate::error::{Error, Result, refuse};
use crate::files::checksum::Checksum;
use crate::files::output::Checksums;
use crate::files::{is_plain_name, read_json};
use crate::progress::Progress;
use crate::setting::{
    BATCH, DATA, DATA_WEIGHTS, GLOBAL_BATCH, GRAD_ACCUM, INIT_FROM, NO_SHUFFLE, OUT, SEED, SEQ_LEN, VAL, VAL_FRACTION,
};
use crate::train::config::{Course, Settings};

/// Every later release must read every earlier version.
pub(crate) const VERSION: u64 = 1;
const MANIFEST: &str = "manifest.json";
/// The manifest's own checksum. Every version has it, so that a newer manifest is never taken for a damaged one.
const SEAL: &str = "manifest.crc32c";
const MAX_BYTES: u64 = 1 << 24;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub version: u64,
    /// The steps taken, which fix the place in the schedule and in the data.
    pub step: u64,
    /// Those of them and of earlier phases that were not skipped, which fix AdamW's correction and the rounding.
    pub updates: u64,
    /// Those that AdamW's correction does not count, since its moments started from zero after them.
    #[serde(default)]
    pub updates_before_restart: u64,
    pub run: RunIdentity,
    /// The run's factor on the auxiliary loss, which stays its default. The saved model alone would have another.
    #[serde(default)]
    pub aux_loss: f64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub best: Option<Best>,
    pub files: Checksums,
}

/// What decides the sequences of each step, and so cannot change when a run resumes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RunIdentity {
    seq_len: usize,
    /// The sequences of one step, over all micro-batches and ranks.
    pub global_batch: usize,
    seed: u64,
    shuffle: bool,
    pub data: Fingerprint,
    /// Absent from older checkpoints, which have one source, and begin at its start.
    #[serde(default)]
    blend: Option<Blend>,
    /// The updates of the phases before it.
    #[serde(default)]
    pub earlier_updates: u64,
}

impl RunIdentity {
    pub fn of(settings: &Settings, data: &Corpus, course: &Course) -> Self {
        let &Settings { seq_len, seed, .. } = settings;
        let (global_batch, shuffle, blend) = (settings.windows(), course.shuffle, Some(data.0.blend()));
        Self { seq_len, global_batch, seed, shuffle, data: data.fingerprint(), blend, earlier_updates: 0 }
    }

    /// The same for a phase that starts from the checkpoint `origin`. Data that both have goes on in its order.
    pub fn after(self, origin: &Manifest, progress: &mut dyn Progress) -> Self {
        let (earlier, taken) = (&origin.run, origin.step * origin.run.global_batch as u64);
        let mut blend = self.blend().after(&earlier.blend(), taken);
        if blend.is_some() && (self.seq_len, self.order_seed()) != (earlier.seq_len, earlier.order_seed()) {
            progress
                .note(&format!("with another {SEQ_LEN} or {SEED}, data that the earlier phase had starts a new epoch"));
            blend = None;
        }
        Self { blend: blend.or(self.blend), earlier_updates: origin.updates, ..self }
    }

    pub fn blend(&self) -> Blend {
        self.blend.clone().unwrap_or_else(|| Blend::new(&[(self.data, 1.0)]))
    }

    /// What shuffles each source, if anything does.
    pub fn order_seed(&self) -> Option<u64> {
        self.shuffle.then_some(self.seed)
    }

    /// Refuses to go on as the run `new`, if that is another.
    pub fn check(&self, new: &Self) -> Result<()> {
        let global_batch = format!("{GLOBAL_BATCH}, or {BATCH} times {GRAD_ACCUM}");
        let changes: [(&dyn Display, _); 4] = [
            (&SEQ_LEN, [self, new].map(|run| run.seq_len.to_string())),
            (&global_batch, [self, new].map(|run| run.global_batch.to_string())),
            (&SEED, [self, new].map(|run| run.seed.to_string())),
            (&NO_SHUFFLE, [self, new].map(|run| (!run.shuffle).to_string())),
        ];
        if let Some((setting, [old, new])) = changes.iter().find(|(_, [old, new])| old != new) {
            refuse!("was saved with {setting} at {old}, not {new}; keep that, or start a run with another {OUT}");
        }
        if self.data != new.data {
            let [old, new] =
                [self.data, new.data].map(|data| format!("{} tokens, sum {:08x}", data.tokens, data.crc32c));
            refuse!(
                "was trained on other data ({old}) than this ({new}); give the same {DATA}, {VAL} and {VAL_FRACTION}"
            );
        }
        if !self.blend().is_like(&new.blend()) {
            refuse!("was trained with other {DATA_WEIGHTS}; keep those, or give {INIT_FROM} and another {OUT}");
        }
        Ok(())
    }
}

impl Manifest {
    pub fn is_in(folder: &Path) -> bool {
        folder.join(MANIFEST).exists()
    }

    /// What the checkpoint in `folder` says, if it can be read. Nothing shows that the checkpoint is whole.
    pub fn read(folder: &Path) -> Option<Self> {
        serde_json::from_value(read_json(&folder.join(MANIFEST)).ok()?.into()).ok()
    }

    pub fn write(&self, folder: &Path) -> io::Result<()> {
        let text = serde_json::to_string_pretty(self)? + "\n";
        fs::write(folder.join(SEAL), seal(text.as_bytes()))?;
        fs::write(folder.join(MANIFEST), text)
    }

    /// Reads every byte of the checkpoint in `folder`, each rank some. The inner error says how it is damaged. The outer
    /// one is for a checkpoint that may be whole and cannot be read, which must not be passed over.
    pub fn verify(folder: &Path, ranks: &Ranks) -> Result<Result<Self, String>> {
        let small = |path: &Path| {
            let mut bytes = Vec::new();
            File::open(path)?.take(MAX_BYTES).read_to_end(&mut bytes).map(|_| bytes)
        };
        let (Some(text), Some(sealed)) = (if_there(folder, MANIFEST, small)?, if_there(folder, SEAL, small)?) else {
            return Ok(Err(format!("it lacks its {MANIFEST} or {SEAL}")));
        };
        if sealed != seal(&text).as_bytes() {
            return Ok(Err(format!("{MANIFEST} does not have the checksum in {SEAL}")));
        }
        let manifest = Self::parse(&text).map_err(|problem| Error::in_file(&folder.join(MANIFEST), problem))?;
        let own: Vec<_> = manifest.files.iter().skip(ranks.rank()).step_by(ranks.count()).collect();
        let damage = own.into_par_iter().map(|(name, saved)| {
            Ok(match if_there(folder, name, Checksum::of_file)? {
                None => Some(format!("{name} is missing")),
                Some(found) if found.bytes != saved.bytes => {
                    Some(format!("{name} has {} bytes, and was saved with {}", found.bytes, saved.bytes))
                }
                Some(found) => (found != *saved).then(|| format!("{name} has changed since it was saved")),
            })
        });
        let damage = damage.collect::<Result<Vec<_>>>()?.into_iter().flatten().next().unwrap_or_default();
        Ok(ranks.exchange(&damage)?.into_iter().find(|damage| !damage.is_empty()).map_or(Ok(manifest), Err))
    }

    fn parse(text: &[u8]) -> Result<Self> {
        let invalid = |cause| Error::Input(format!("is not the manifest of a checkpoint: {cause}"));
        let keys: Value = serde_json::from_slice(text).map_err(invalid)?;
        if keys["version"] != VERSION {
            refuse!("has format version {}, and this fp8 reads up to {VERSION}; use a newer fp8", keys["version"]);
        }
        let manifest: Self = serde_json::from_value(keys).map_err(invalid)?;
        if let Some(name) = manifest.files.keys().find(|name| !name.split('/').all(is_plain_name)) {
            refuse!("names {name:?}, which is not a file within its folder");
        }
        if manifest.updates > manifest.step.saturating_add(manifest.run.earlier_updates) {
            refuse!("has more updates than steps");
        }
        Ok(manifest)
    }
}

fn seal(manifest: &[u8]) -> String {
    format!("{:08x}\n", crc32c::crc32c(manifest))
}

fn if_there<T>(folder: &Path, name: &str, read: impl Fn(&Path) -> io::Result<T>) -> Result<Option<T>> {
    match read(&folder.join(name)) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some).map_err(|cause| Error::reading(&folder.join(name), cause)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verify(folder: &Path) -> Result<Result<Manifest, String>> {
        Manifest::verify(folder, &Ranks::default())
    }

    /// A sealed checkpoint that lists one file, of which `weights` exists.
    fn folder(version: u64, listed: &str) -> tempfile::TempDir {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("weights"), "some bytes").unwrap();
        let files = [(listed.to_owned(), Checksum::of_file(&folder.path().join("weights")).unwrap())].into();
        let data = Fingerprint { tokens: 9, crc32c: 1, held_out_documents: 0, edition: Default::default() };
        let run =
            RunIdentity { seq_len: 4, global_batch: 1, seed: 0, shuffle: true, data, blend: None, earlier_updates: 0 };
        Manifest { version, step: 3, updates: 3, updates_before_restart: 0, run, aux_loss: 0.0, best: None, files }
            .write(folder.path())
            .unwrap();
        folder
    }

    #[test]
    fn a_cut_or_a_flipped_bit_anywhere_is_damage() {
        let folder = folder(VERSION, "weights");
        for path in [MANIFEST, SEAL, "weights"].map(|name| folder.path().join(name)) {
            let whole = fs::read(&path).unwrap();
            for at in 0..whole.len() {
                let mut flipped = whole.clone();
                flipped[at] ^= 1 << (at % 8);
                for damaged in [&flipped, &whole[..at]] {
                    fs::write(&path, damaged).unwrap();
                    assert!(verify(folder.path()).unwrap().is_err(), "{path:?} at {at}");
                }
            }
            fs::write(&path, whole).unwrap();
        }
        assert_eq!(verify(folder.path()).unwrap().unwrap().step, 3);
    }

    #[test]
    fn a_newer_version_or_a_file_elsewhere_is_an_error_and_not_damage() {
        for (version, file, words) in [(2, "weights", "newer fp8"), (1, "../a", "within"), (1, "/a", "within")] {
            assert!(verify(folder(version, file).path()).unwrap_err().to_string().contains(words));
        }
    }
}
