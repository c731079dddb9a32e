//! Small files that are read whole, and files and folders that appear whole.

pub mod partial;

use std::fs;
use std::path::Path;

use serde_json::{Map, Value};

use crate::error::{Error, Result};

/// The limit on a JSON file, and on the JSON header of a safetensors file.
pub const MAX_JSON_BYTES: u64 = 100_000_000;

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

/// The object in a JSON file.
pub fn read_json(path: &Path) -> Result<Map<String, Value>> {
    serde_json::from_slice(&read_json_bytes(path)?)
        .map_err(|cause| Error::in_file(path, format_args!("is not a JSON object: {cause}")))
}

/// Small files that go with a model wherever it is saved. They are held in memory, as their folder may not last.
#[derive(Clone, Default)]
pub struct Companions(Vec<(&'static str, Vec<u8>)>);

impl Companions {
    /// Takes the file at `path`, if there is one, to be saved as `name`.
    pub fn take(&mut self, name: &'static str, path: &Path) -> Result<()> {
        if path.exists() {
            self.0.push((name, read_json_bytes(path)?));
        }
        Ok(())
    }

    /// The contents of one.
    pub fn get(&self, name: &str) -> Option<&[u8]> {
        self.iter().find(|(own, _)| *own == name).map(|(_, contents)| contents)
    }

    /// Adds or replaces one.
    pub fn set(&mut self, name: &'static str, contents: Vec<u8>) {
        self.0.retain(|(own, _)| *own != name);
        self.0.push((name, contents));
    }

    /// Their names and contents.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, &[u8])> {
        self.0.iter().map(|(name, contents)| (*name, &contents[..]))
    }
}

/// Whether joining `name` to a folder gives a file directly inside that folder, on any system.
pub fn is_plain_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && !name.contains(['/', '\\', ':', '\0'])
}
