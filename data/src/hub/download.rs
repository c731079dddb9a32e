//! Brings one file into the cache. What has come of it outlives a failed run, so that the next can go on from there.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::PathBuf;

use super::cache::{Cache, has_hash, is_hash};
use super::client::{Backoff, Client, RemoteFile, Setback};
use crate::error::{Error, Result};
use crate::progress::Progress;

/// Not `incomplete`, since Hugging Face's clients write those files under a lock of their own.
const EXTENSION: &str = "fp8-partial";
/// The times that a file may come with another hash than the hub has stated.
const MAX_DAMAGED: u32 = 3;

struct Download<'a> {
    name: &'a str,
    remote: &'a RemoteFile,
    path: PathBuf,
    file: File,
    /// The bytes that have come and can be kept.
    kept: u64,
}

/// Makes the cache have the blob of `remote`, with the hash that the hub states. Of several processes, one downloads it.
pub(super) fn download(
    client: &Client,
    cache: &Cache,
    name: &str,
    remote: &RemoteFile,
    progress: &mut dyn Progress,
) -> Result<()> {
    let (blob, etag) = (cache.blob(&remote.etag), &remote.etag);
    let writing = |cause| Error::writing(&blob, cause);
    if cache.has_whole(etag, progress).map_err(writing)? {
        return Ok(());
    }
    let mut download = Download::lock(name, remote, blob.with_added_extension(EXTENSION), progress).map_err(writing)?;
    if cache.has_whole(etag, progress).map_err(writing)? {
        let _ = fs::remove_file(download.path);
        return Ok(());
    }
    for _ in 0..MAX_DAMAGED {
        download.complete(client, progress)?;
        if has_hash(&download.path, etag, progress).map_err(writing)? {
            download.file.sync_all().and_then(|()| fs::rename(&download.path, &blob)).map_err(writing)?;
            cache.set_whole(etag);
            return Ok(());
        }
        download.kept = 0;
        download.file.set_len(0).map_err(writing)?;
    }
    Err(Error::Run(format!(
        "{name} of {} came {MAX_DAMAGED} times with another hash than the hub states; check any proxy, and try again",
        client.repository
    )))
}

impl<'a> Download<'a> {
    fn lock(name: &'a str, remote: &'a RemoteFile, path: PathBuf, progress: &mut dyn Progress) -> io::Result<Self> {
        fs::create_dir_all(path.parent().ok_or(io::ErrorKind::InvalidInput)?)?;
        let file = File::options().write(true).create(true).truncate(false).open(&path)?;
        // Where a file system has no locks, all write the same bytes to the same places.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            progress.note(&format!("another process is downloading {name}, and this one waits for it"));
            file.lock()?;
        }
        let found = file.metadata()?.len();
        let mut download = Self { name, remote, path, file, kept: 0 };
        download.keep(found);
        Ok(download)
    }

    /// Asks for the rest until all has come. Only attempts that bring nothing count against it.
    fn complete(&mut self, client: &Client, progress: &mut dyn Progress) -> Result<()> {
        let (mut backoff, mut most) = (Backoff { retries: 0 }, self.kept);
        while self.remote.size != Some(self.kept) {
            let Err(setback) = self.attempt(client, progress) else { break };
            match setback {
                Setback::Passing(..) if self.kept > most => (backoff.retries, most) = (0, self.kept),
                setback => backoff.wait(setback, progress)?,
            }
        }
        Ok(())
    }

    fn attempt(&mut self, client: &Client, progress: &mut dyn Progress) -> Result<(), Setback> {
        let (name, path, size) = (self.name, self.path.clone(), self.remote.size);
        let writing = |cause| Setback::Lasting(Error::writing(&path, cause));
        let broken = |cause: String| {
            Setback::Passing(format!("downloading {name} of {} failed: {cause}", client.repository), None)
        };
        let (start, body) = client.get(&self.remote.commit, name, self.kept)?;
        // One byte too many shows that it is not the file, and more could fill the disk.
        let mut body = body.into_reader().take(size.map_or(u64::MAX, |size| size + 1 - start));
        let (mut buffer, mut done) = (vec![0; 1 << 20], self.file.seek(SeekFrom::Start(start)).map_err(writing)?);
        while let count @ 1.. = body.read(&mut buffer).map_err(|cause| broken(cause.to_string()))? {
            self.file.write_all(&buffer[..count]).map_err(writing)?;
            done += count as u64;
            self.keep(done);
            size.into_iter().for_each(|size| progress.transfer(&format!("downloading {name}"), done.min(size), size));
        }
        self.file.set_len(done).map_err(writing)?;
        match size {
            Some(size) if size != done => Err(broken(format!("{done} of {size} bytes came"))),
            _ => Ok(()),
        }
    }

    /// Only a file that can be checked is ever pieced together.
    fn keep(&mut self, bytes: u64) {
        let can_keep = is_hash(&self.remote.etag) && self.remote.size.is_some_and(|size| bytes <= size);
        self.kept = if can_keep { bytes } else { 0 };
    }
}
