//! A file of JSON lines, each of which has a `step`, in rising order.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::Value;

use crate::error::{Error, Result};

pub(crate) struct JsonLog {
    path: PathBuf,
    pub file: File,
}

impl JsonLog {
    /// Opens or makes it, to append to.
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self { file: File::options().create(true).read(true).append(true).open(path)?, path: path.to_owned() })
    }

    /// Another handle, which shares any lock.
    pub fn try_clone(&self) -> Result<Self> {
        Ok(Self {
            file: self.file.try_clone().map_err(|cause| Error::writing(&self.path, cause))?,
            path: self.path.clone(),
        })
    }

    pub fn append(&mut self, line: &impl Serialize) -> Result<()> {
        let mut write = || {
            let (line, length) = (serde_json::to_string(line)? + "\n", self.file.metadata()?.len());
            // One write for a line, so that a reader never sees half of one. Nor does half of one stay before the next.
            self.file.write_all(line.as_bytes()).inspect_err(|_| _ = self.file.set_len(length))
        };
        write().map_err(|cause| Error::writing(&self.path, cause))
    }

    /// Shows `visit` the lines up to that of `step`, and removes the rest.
    pub fn trim(&mut self, step: u64, visit: impl FnMut(Value)) -> Result<()> {
        let length = read(&self.path, step, visit)?;
        self.file.set_len(length).map_err(|cause| Error::writing(&self.path, cause))
    }
}

/// Shows `visit` the lines up to that of `last_step`, and gives their length. A last line without its end, as a kill or
/// a full disk leaves it, does not count.
pub(crate) fn read(path: &Path, last_step: u64, mut visit: impl FnMut(Value)) -> Result<u64> {
    let reading = |cause| Error::reading(path, cause);
    let (mut file, mut line) = (BufReader::new(File::open(path).map_err(reading)?), Vec::new());
    let (mut length, mut reached) = (0, 0);
    for number in 1u64.. {
        line.clear();
        if reached == last_step || file.read_until(b'\n', &mut line).map_err(reading)? == 0 || !line.ends_with(b"\n") {
            break;
        }
        if !line.trim_ascii().is_empty() {
            let keys: Value = serde_json::from_slice(&line).unwrap_or_default();
            let damaged = || Error::at_line(path, number, "is not a line of JSON with a `step`; remove it");
            reached = keys["step"].as_u64().ok_or_else(damaged)?;
            if reached > last_step {
                break;
            }
            visit(keys);
        }
        length += line.len() as u64;
    }
    Ok(length)
}
