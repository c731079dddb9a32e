//! A file of the hub's cache while it is downloaded. It outlives a failed run, so that the next can go on with it.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

/// Not `incomplete`, since Hugging Face's clients write those files under a lock of their own.
const EXTENSION: &str = "fp8-partial";

pub(super) struct Download {
    file: File,
    path: PathBuf,
    blob: PathBuf,
    size: Option<u64>,
    /// The bytes that have come and can be kept.
    len: u64,
    is_pieced: bool,
}

impl Download {
    /// Waits until no other process downloads `blob`, and gives `None` if that one has brought it.
    pub fn open(blob: &Path, size: Option<u64>, waiting: impl FnOnce()) -> io::Result<Option<Self>> {
        fs::create_dir_all(blob.parent().ok_or(io::ErrorKind::InvalidInput)?)?;
        let path = blob.with_added_extension(EXTENSION);
        let file = File::options().read(true).write(true).create(true).truncate(false).open(&path)?;
        // Where a file system has no locks, all write the same bytes to the same places.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            waiting();
            file.lock()?;
        }
        if blob.exists() {
            let _ = fs::remove_file(path);
            return Ok(None);
        }
        let found = file.metadata()?.len();
        let mut download = Self { file, path, blob: blob.to_owned(), size, len: 0, is_pieced: false };
        download.keep(found);
        download.is_pieced = download.len > 0;
        Ok(Some(download))
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn is_whole(&self) -> bool {
        self.size == Some(self.len)
    }

    /// Writes `body` from `start` on, and fails unless that completes the file. `report` gets the bytes done and due.
    pub fn receive(&mut self, start: u64, mut body: impl Read, mut report: impl FnMut(u64, u64)) -> io::Result<()> {
        self.is_pieced = start > 0;
        let (mut buffer, mut done) = (vec![0; 1 << 20], self.file.seek(SeekFrom::Start(start))?);
        while let count @ 1.. = body.read(&mut buffer)? {
            self.file.write_all(&buffer[..count])?;
            done += count as u64;
            self.keep(done);
            self.size.into_iter().for_each(|size| report(done, size));
        }
        match self.size {
            Some(size) if size != done => Err(io::Error::other(format!("{done} of {size} bytes came"))),
            _ => self.file.set_len(done),
        }
    }

    /// Gives the file its name, or empties it if its pieces do not make the file that the hub has.
    pub fn finish(mut self) -> io::Result<()> {
        if self.is_pieced {
            let mut hasher = Sha256::new();
            self.file.rewind()?;
            io::copy(&mut io::BufReader::with_capacity(1 << 20, &self.file), &mut hasher)?;
            if self.sha256() != Some(&format!("{:x}", hasher.finalize())) {
                self.file.set_len(0)?;
                return Err(io::Error::other("the part that came earlier was damaged, and is now dropped"));
            }
        }
        self.file.sync_all()?;
        fs::rename(&self.path, &self.blob).or_else(|cause| if self.blob.exists() { Ok(()) } else { Err(cause) })
    }

    /// Only a file that can be checked is ever pieced together.
    fn keep(&mut self, len: u64) {
        self.len = if self.sha256().is_some() && self.size.is_some_and(|size| len <= size) { len } else { 0 };
    }

    /// The hub names a large file by its checksum.
    fn sha256(&self) -> Option<&str> {
        let name = self.blob.file_name()?.to_str()?;
        (name.len() == 64 && name.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some(name)
    }
}
