//! From the paths that a user gives to the files that hold data.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::{header, prepared};
use crate::error::{Error, Result};
use crate::progress::Progress;

const COMPRESSED: [&str; 4] = ["gz", "gzip", "zst", "zstd"];
const JSON_LINES: [&str; 3] = ["jsonl", "ndjson", "json"];
const IDS: [&str; 2] = ["npy", "bin"];
const TABLES: [&str; 2] = ["csv", "tsv"];
/// Deeper than this, a link has most likely led back to its own folder.
const MAX_DEPTH: usize = 32;

pub(super) struct Input {
    pub path: PathBuf,
    pub kind: Kind,
    /// 0 for a pipe or a folder.
    pub bytes: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// Text in any of its containers.
    Documents,
    Ids,
    /// A folder that `fp8 tokenize` has written.
    Prepared,
}

/// The files in order. A folder stands for those below it, in the order of their names.
pub(super) fn expand(paths: &[PathBuf], progress: &mut dyn Progress) -> Result<Vec<Input>> {
    let mut inputs = Vec::new();
    for path in paths {
        if !path.exists() && path.to_string_lossy().contains('*') {
            return Err(Error::in_file(
                path,
                "no such file, and only a shell expands `*`; name the files or their folder",
            ));
        }
        let (mut found, mut left_out) = (Vec::new(), Vec::new());
        walk(path, 0, &mut found, &mut left_out)?;
        // A data set comes with a README and a licence, which are not its data.
        if found.iter().any(|path| is_data_set(path)) {
            left_out.extend(found.extract_if(.., |path| !is_data_set(path)));
        }
        if found.is_empty() {
            return Err(Error::in_file(path, "is a folder without data; check the path"));
        }
        if !left_out.is_empty() {
            let names =
                left_out.iter().take(3).map(|other| other.strip_prefix(path).unwrap_or(other).display().to_string());
            let more = if left_out.len() > 3 { format!(" and {} more", left_out.len() - 3) } else { String::new() };
            let (folder, names) = (path.display(), names.collect::<Vec<_>>().join(", "));
            progress.note(&format!("left out {names}{more} in {folder}, as hidden or not data; name a file to use it"));
        }
        if let Some(table) = found.iter().find(|path| TABLES.contains(&&format(path)[..])) {
            progress.note(&format!(
                "{} is read as plain text, with all its columns; to take one, save it as JSON Lines or Parquet",
                table.display()
            ));
        }
        for path in found {
            let (kind, bytes) = inspect(&path).map_err(|cause| Error::reading(&path, cause))?;
            inputs.push(Input { path, kind, bytes });
        }
    }
    Ok(inputs)
}

fn walk(path: &Path, depth: usize, found: &mut Vec<PathBuf>, left_out: &mut Vec<PathBuf>) -> Result<()> {
    if !path.is_dir() || prepared::is_in(path) {
        found.push(path.to_owned());
        return Ok(());
    }
    if depth == MAX_DEPTH {
        return Err(Error::in_file(path, format_args!("is more than {MAX_DEPTH} folders deep; is a link in a loop?")));
    }
    let list = || fs::read_dir(path)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>();
    let mut names = list().map_err(|cause| Error::reading(path, cause))?;
    names.sort();
    for name in names {
        // A run may lie in the folder of its own data, and must find the same when it resumes.
        match name.as_encoded_bytes().starts_with(b".") || is_run(&path.join(&name)) {
            true => left_out.push(path.join(name)),
            false => walk(&path.join(name), depth + 1, found, left_out)?,
        }
    }
    Ok(())
}

/// Whether `folder` is one that `fp8 train` has written.
fn is_run(folder: &Path) -> bool {
    ["config.toml", "metrics.jsonl"].iter().all(|name| folder.join(name).exists())
}

fn inspect(path: &Path) -> io::Result<(Kind, u64)> {
    let metadata = fs::metadata(path)?;
    // A pipe can be read only once, so it is not looked into here.
    if !metadata.is_file() {
        return Ok((if metadata.is_dir() { Kind::Prepared } else { Kind::Documents }, 0));
    }
    let mut start = Vec::new();
    File::open(path)?.take(8).read_to_end(&mut start)?;
    let is_ids = header::is_at(&start) || IDS.contains(&&extension(path)[..]);
    Ok((if is_ids { Kind::Ids } else { Kind::Documents }, metadata.len()))
}

fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// The extension under that of any compression, in lower case.
pub(super) fn format(path: &Path) -> String {
    let outer = extension(path);
    if COMPRESSED.contains(&&outer[..]) { extension(&path.with_extension("")) } else { outer }
}

pub(super) fn is_named_json_lines(path: &Path) -> bool {
    JSON_LINES.contains(&&format(path)[..])
}

fn is_data_set(path: &Path) -> bool {
    let format = format(path);
    is_named_json_lines(path) || IDS.contains(&&format[..]) || format == "parquet" || prepared::is_in(path)
}
