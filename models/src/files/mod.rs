//! Hugging Face's files: where they come from, and how they are read and written.

pub(crate) mod blocks;
pub(crate) mod checksum;
pub(crate) mod hub;
pub(crate) mod joint;
pub(crate) mod output;
pub(crate) mod partial;
pub(crate) mod reader;
#[cfg(test)]
mod tests;
pub(crate) mod writer;

use std::fs;
use std::path::Path;

use serde_json::{Map, Value};

use crate::error::{Error, Result};

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const GENERATION_CONFIG: &str = "generation_config.json";
const WEIGHTS: &str = "model.safetensors";
const WEIGHTS_INDEX: &str = "model.safetensors.index.json";

/// The limit on a JSON file, and on the JSON header of a safetensors file.
const MAX_JSON_BYTES: u64 = 100_000_000;

pub(crate) const BYTE_ORDER_MARK: &[u8] = b"\xEF\xBB\xBF";

/// The name of the encoding, if a text that starts so is UTF-16 or UTF-32, with a byte-order mark or without.
pub(crate) fn wide_encoding(start: &[u8]) -> Option<&'static str> {
    match start {
        [0xFF, 0xFE, 0, 0, ..] | [0, 0, 0xFE, 0xFF, ..] | [(1..), 0, 0, 0, (1..), 0, 0, 0, ..] => Some("UTF-32"),
        [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..] | [(1..), 0, (1..), 0, ..] | [0, (1..), 0, (1..), ..] => Some("UTF-16"),
        _ => None,
    }
}

/// The bytes of a JSON file, without a byte-order mark.
pub(crate) fn read_json_bytes(path: &Path) -> Result<Vec<u8>> {
    let reading = |cause| Error::reading(path, cause);
    if fs::metadata(path).map_err(reading)?.len() > MAX_JSON_BYTES {
        return Err(Error::in_file(path, format_args!("is larger than the limit of {MAX_JSON_BYTES} bytes for JSON")));
    }
    let bytes = fs::read(path).map_err(reading)?;
    if let Some(name) = wide_encoding(&bytes) {
        return Err(Error::in_file(path, format_args!("is {name}; save it as UTF-8")));
    }
    Ok(bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&bytes).to_vec())
}

pub(crate) fn read_json(path: &Path) -> Result<Map<String, Value>> {
    serde_json::from_slice(&read_json_bytes(path)?)
        .map_err(|cause| Error::in_file(path, format_args!("is not a JSON object: {cause}")))
}

/// Small files that go with a model wherever it is saved. They are held in memory, as their folder may not last.
#[derive(Default)]
pub(crate) struct Companions(Vec<(&'static str, Vec<u8>)>);

impl Companions {
    /// Takes the file at `path`, if there is one, to be saved as `name`.
    pub fn take(&mut self, name: &'static str, path: &Path) -> Result<()> {
        if path.exists() {
            self.0.push((name, read_json_bytes(path)?));
        }
        Ok(())
    }

    pub fn get(&self, name: &str) -> Option<&[u8]> {
        self.iter().find(|(own, _)| *own == name).map(|(_, contents)| contents)
    }

    pub fn set(&mut self, name: &'static str, contents: Vec<u8>) {
        self.0.retain(|(own, _)| *own != name);
        self.0.push((name, contents));
    }

    pub fn iter(&self) -> impl Iterator<Item = (&'static str, &[u8])> {
        self.0.iter().map(|(name, contents)| (*name, &contents[..]))
    }
}

/// Whether joining `name` to a folder gives a file directly inside that folder, on any system.
pub(crate) fn is_plain_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && !name.contains(['/', '\\', ':', '\0'])
}

/// For property tests that try the same cases in every run.
#[cfg(test)]
pub(crate) fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
