//! Files and folders that appear whole or not at all, even after a crash or a loss of power.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::error::{Result, refuse};
use crate::setting::OUT;

/// The start of the name of anything that is not whole, or no longer. [`sweep`] goes by it, so no user's folder may have it.
const PREFIX: &str = ".fp8-partial-";

/// A folder that is being filled out of sight. Dropping it removes it.
pub struct Partial {
    scratch: TempDir,
    destination: PathBuf,
}

impl Partial {
    /// Refuses an `out` that a new folder could not replace. Worth asking before the work.
    pub fn check(out: &Path) -> Result<()> {
        if out.exists() && !fs::read_dir(out).is_ok_and(|mut entries| entries.next().is_none()) {
            refuse!("{} exists, and is never overwritten; choose another {OUT}", out.display());
        }
        // An empty folder gives way, unless it is a link or a mount point.
        if out.symlink_metadata().is_ok() && fs::remove_dir(out).and_then(|()| fs::create_dir(out)).is_err() {
            refuse!("{} cannot be replaced; give {OUT} a new folder inside it", out.display());
        }
        Ok(())
    }

    /// An empty one, that will be `destination`.
    pub fn new(destination: &Path) -> io::Result<Self> {
        let partial = Self { scratch: scratch_beside(destination)?, destination: destination.to_owned() };
        fs::create_dir(partial.path()).map(|()| partial)
    }

    /// Within the temporary folder, which is private to its owner as the result should not be.
    pub fn path(&self) -> PathBuf {
        self.scratch.path().join("contents")
    }

    /// The name of the temporary folder, which lies beside the destination. It takes whatever else is put there along.
    pub fn scratch_name(&self) -> String {
        self.scratch.path().file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// Puts the contents on the disk, and then gives them their name.
    pub fn commit(self) -> io::Result<()> {
        sync_tree(&self.path())?;
        fs::rename(self.path(), &self.destination)?;
        sync_folder(parent(&self.destination))
    }
}

/// Writes a small file, in place of any that has its name.
pub fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    let scratch = scratch_beside(path)?;
    let mut file = File::create(scratch.path().join("contents"))?;
    file.write_all(contents).and_then(|()| file.sync_all())?;
    fs::rename(scratch.path().join("contents"), path)?;
    sync_folder(parent(path))
}

/// Removes a folder, which loses its name before it loses any file.
pub fn remove(folder: &Path) -> io::Result<()> {
    let scratch = scratch_beside(folder)?;
    fs::rename(folder, scratch.path().join("contents"))?;
    scratch.close()
}

/// Removes what a killed process left unfinished in `folder`, to which nobody else may be writing.
pub fn sweep(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_name().to_string_lossy().starts_with(PREFIX) && entry.file_type()?.is_dir() {
            fs::remove_dir_all(entry.path())?;
        }
    }
    Ok(())
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn scratch_beside(path: &Path) -> io::Result<TempDir> {
    tempfile::Builder::new().prefix(PREFIX).tempdir_in(parent(path))
}

fn sync_tree(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() { sync_tree(&path) } else { File::options().append(true).open(path)?.sync_all() }?;
    }
    sync_folder(folder)
}

/// Only Unix can open a folder, and some network file systems cannot sync one.
fn sync_folder(folder: &Path) -> io::Result<()> {
    match cfg!(unix).then(|| File::open(folder)?.sync_all()) {
        Some(Err(cause)) if !matches!(cause.kind(), io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported) => {
            Err(cause)
        }
        _ => Ok(()),
    }
}
