//! From the paths that a user gives to the files that hold data.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::splits::Split;
use super::{encoder, header, prepared};
use crate::edition::Edition;
use crate::error::{Error, Result};
use crate::progress::Progress;

const COMPRESSED: [&str; 4] = ["gz", "gzip", "zst", "zstd"];
const JSON_LINES: [&str; 3] = ["jsonl", "ndjson", "json"];
const IDS: [&str; 2] = ["npy", "bin"];
const TABLES: [&str; 2] = ["csv", "tsv"];
pub(super) const TEXTS: [&str; 2] = ["txt", "md"];
/// How the names of the files begin that describe a dataset.
const NOTES: [&str; 6] = ["readme", "licen", "notice", "copying", "changelog", "citation"];
/// Other texts beside a dataset are taken for notes while it is more than this many times their size.
const NOTES_SHARE: u64 = 10;
/// Deeper than this, a link has most likely led back to its own folder.
const MAX_DEPTH: usize = 32;

#[derive(Clone)]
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

/// The files that some paths stand for.
pub(super) struct Inputs {
    /// In order. A folder stands for those below it, in the order of their names.
    pub files: Vec<Input>,
    /// The number of those that were left out for their split.
    pub other_splits: u64,
}

/// A file, and the split that its name gives it.
type Found = (PathBuf, Option<Split>);

pub(super) fn expand(
    paths: &[PathBuf],
    for_validation: bool,
    edition: Edition,
    progress: &mut dyn Progress,
) -> Result<Inputs> {
    // A shell's `*` names all the files of a dataset. Without a train split beside it, a file is meant whatever its name.
    let shared = shared_folder(paths);
    let named_split = |path: &Path| Split::of(path.strip_prefix(shared).unwrap_or(path));
    let names_splits = paths.iter().any(|path| named_split(path) == Some(Split::Train));
    let mut groups = Vec::new();
    for path in paths {
        let mut found = files_in(path, edition, progress)?;
        if names_splits {
            found.iter_mut().for_each(|(_, split)| *split = split.or(named_split(path)));
        }
        groups.push(found);
    }
    let has = |split| groups.iter().flatten().any(|(_, own)| *own == Some(split));
    let held_out = [Split::Validation, Split::Test].into_iter().find(|&split| has(split));
    let is_wanted = |(_, split): &Found| match split {
        _ if edition.is_first() => true,
        Some(_) if for_validation => held_out.is_none() || *split == held_out,
        Some(split) => *split == Split::Train,
        None => !for_validation || held_out.is_none(),
    };
    let (mut files, mut others) = (Vec::new(), Vec::new());
    for found in &groups {
        // What has no splits is meant as it is.
        let has_splits = found.iter().any(|(_, split)| split.is_some());
        for file in found {
            if has_splits && !is_wanted(file) {
                others.push(file.0.clone());
                continue;
            }
            let (kind, bytes) = inspect(&file.0).map_err(|cause| Error::reading(&file.0, cause))?;
            files.push(Input { path: file.0.clone(), kind, bytes });
        }
    }
    if files.is_empty() && !others.is_empty() {
        let problem = "has only a test or validation split; name a file of it to train on that";
        return Err(Error::in_file(&super::name(paths), problem));
    }
    if !others.is_empty() {
        let wanted = if for_validation { "the split to validate on" } else { "the train split" };
        progress.note(&format!("left out {}, as not of {wanted}", listed(&others, Path::new(""))));
    }
    Ok(Inputs { files, other_splits: others.len() as u64 })
}

/// The innermost folder that all of `paths` lie below, as they are spelled. Its name tells none of them from another.
fn shared_folder(paths: &[PathBuf]) -> &Path {
    let mut folders = paths.iter().take(1).flat_map(|first| first.ancestors().skip(1));
    folders.find(|folder| paths.iter().all(|path| path.starts_with(folder) && path != folder)).unwrap_or(Path::new(""))
}

fn files_in(path: &Path, edition: Edition, progress: &mut dyn Progress) -> Result<Vec<Found>> {
    if !path.exists() && path.to_string_lossy().contains('*') {
        return Err(Error::in_file(path, "no such file, and only a shell expands `*`; name the files or their folder"));
    }
    let (mut found, mut left_out) = (Vec::new(), Vec::new());
    walk(path, 0, &mut found, &mut left_out)?;
    // A dataset comes with a README and a licence, which are not its data.
    let has_dataset = found.iter().any(|path| is_dataset(path));
    let is_table = |path: &Path| TABLES.contains(&&format(path)[..]) && !edition.is_first();
    let others: Vec<_> = found.extract_if(.., |path| has_dataset && !is_dataset(path) || is_table(path)).collect();
    if !edition.is_first() {
        check_little_is_left_out(&others, &found)?;
    }
    if found.is_empty() {
        return Err(Error::in_file(path, "is a folder without data; check the path"));
    }
    left_out.extend(others);
    if !left_out.is_empty() {
        progress.note(&format!("left out {} in {}, as hidden or not data", listed(&left_out, path), path.display()));
    }
    let split = |file: &Path| Split::of(file.strip_prefix(path).ok()?);
    // Texts may have any names, such as `test/` in source code, so only a train split makes them a dataset.
    let has_splits = has_dataset || found.iter().any(|file| split(file) == Some(Split::Train));
    Ok(found.iter().map(|file| (file.clone(), split(file).filter(|_| has_splits))).collect())
}

/// Refuses to leave out texts or tables that are too large, beside the files that are `taken`, to be only notes on them.
fn check_little_is_left_out(others: &[PathBuf], taken: &[PathBuf]) -> Result<()> {
    let bytes = |path: &&PathBuf| match prepared::is_in(path) {
        true => fs::metadata(path.join(encoder::IDS)).map_or(0, |metadata| metadata.len()),
        false => fs::metadata(path).map_or(0, |metadata| metadata.len()),
    };
    let is_data = |path: &&PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        !NOTES.iter().any(|note| name.starts_with(note))
    };
    let is_text = |path: &&PathBuf| TEXTS.iter().chain(&TABLES).any(|kind| format(path) == *kind);
    let texts = || others.iter().filter(is_text).filter(is_data);
    let left_out: u64 = texts().map(|path| bytes(&path)).sum();
    let kept: u64 = taken.iter().filter(is_data).map(|path| bytes(&path)).sum();
    let Some(largest) = texts().max_by_key(bytes).filter(|_| left_out >= kept / NOTES_SHARE) else { return Ok(()) };
    let problem = match TABLES.contains(&&format(largest)[..]) {
        true => "is a table, of which no column can be taken; save it as JSON Lines or Parquet, or name it .txt",
        false => "is text in the folder of a dataset, and may be data or not; name the files or folders to read",
    };
    Err(Error::in_file(largest, problem))
}

/// The first of some files, by their paths within `folder`.
fn listed(files: &[PathBuf], folder: &Path) -> String {
    let names = files.iter().take(3).map(|file| file.strip_prefix(folder).unwrap_or(file).display().to_string());
    let more = if files.len() > 3 { format!(" and {} more", files.len() - 3) } else { String::new() };
    names.collect::<Vec<_>>().join(", ") + &more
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

fn is_dataset(path: &Path) -> bool {
    let format = format(path);
    is_named_json_lines(path) || IDS.contains(&&format[..]) || format == "parquet" || prepared::is_in(path)
}
