//! Writes a folder on a thread of its own, so that whoever has the bytes does not wait for the disk.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};

use serde_json::Value;

use super::checksum::Checksum;
use super::partial::Partial;
use crate::error::{Error, Result};

/// Of each file, by its path within the folder.
pub(crate) type Checksums = BTreeMap<String, Checksum>;
/// Runs when every file is written, and before the folder at the given path gets its name.
type Seal = Box<dyn FnOnce(&Path, Checksums) -> io::Result<()> + Send>;

/// After so many more bytes the disk is told to take what is written, so that little is left for the commit.
const FLUSH_BYTES: usize = 1 << 28;

enum Order {
    Create(String),
    Append(Vec<u8>),
    Commit(Seal),
}

/// A folder that appears when it is committed, and leaves nothing if it is dropped before.
pub(crate) struct Output {
    /// Declared before the job, so that dropping it ends the job.
    orders: Sender<Order>,
    /// The length of each piece that has been written.
    written: Receiver<u64>,
    queued: u64,
    backlog: u64,
    subfolder: String,
    /// Its number among the outputs that write one folder [jointly](super::joint), and their count.
    pub writer: [usize; 2],
    job: BackgroundTask,
}

impl Output {
    /// Enough to keep a disk busy, for a caller with nothing else to do.
    pub const SMALL_BACKLOG: u64 = 1 << 27;

    /// The caller waits for the disk only while more than `backlog` bytes are queued.
    pub fn new(destination: &Path, backlog: u64) -> Result<Self> {
        let partial = Partial::new(destination).map_err(|cause| Error::writing(destination, cause))?;
        let ((orders, taken), (done, written)) = (mpsc::channel(), mpsc::channel());
        let destination = destination.to_owned();
        let job = BackgroundTask::spawn(move || {
            obey(partial, &taken, &done).map_err(|cause| Error::writing(&destination, cause))
        });
        Ok(Self { orders, written, queued: 0, backlog, subfolder: String::new(), writer: [0, 1], job })
    }

    /// Puts the files from now on in this subfolder.
    pub fn enter(&mut self, subfolder: &str) -> &mut Self {
        self.subfolder = format!("{subfolder}/");
        self
    }

    /// Ends the current file, and begins another.
    pub fn create(&mut self, name: &str) -> Result<()> {
        self.send(Order::Create(format!("{}{name}", self.subfolder)))
    }

    pub fn append(&mut self, bytes: Vec<u8>) -> Result<()> {
        while self.queued > self.backlog
            && let Ok(bytes) = self.written.recv()
        {
            self.queued -= bytes;
        }
        self.queued += bytes.len() as u64;
        self.send(Order::Append(bytes))
    }

    pub fn file(&mut self, name: &str, contents: impl Into<Vec<u8>>) -> Result<()> {
        self.create(name)?;
        self.append(contents.into())
    }

    pub fn json(&mut self, name: &str, value: &Value) -> Result<()> {
        self.file(name, format!("{value:#}\n"))
    }

    /// Returns once the folder is on the disk.
    pub fn commit(self) -> Result<()> {
        self.commit_later(|_, _| Ok(()))?.wait()
    }

    /// Returns at once. `seal` may add files.
    pub fn commit_later(
        mut self,
        seal: impl FnOnce(&Path, Checksums) -> io::Result<()> + Send + 'static,
    ) -> Result<BackgroundTask> {
        self.send(Order::Commit(Box::new(seal)))?;
        Ok(self.job)
    }

    /// The job takes no more orders only if it has failed.
    fn send(&mut self, order: Order) -> Result<()> {
        self.orders.send(order).or_else(|_| self.job.wait())
    }
}

fn obey(partial: Partial, orders: &Receiver<Order>, done: &Sender<u64>) -> io::Result<()> {
    let (mut checksums, mut current) = (Checksums::new(), None);
    let mut flusher = Flusher::default();
    for order in orders {
        match order {
            Order::Create(name) => {
                let path = partial.path().join(&name);
                path.parent().map_or(Ok(()), fs::create_dir_all)?;
                current = Some((File::create_new(path)?, checksums.entry(name).or_default()));
            }
            Order::Append(bytes) => {
                let (file, checksum) = current.as_mut().ok_or(io::ErrorKind::NotFound)?;
                thread::scope(|scope| {
                    scope.spawn(|| checksum.add(&bytes));
                    file.write_all(&bytes)
                })?;
                flusher.wrote(file, bytes.len())?;
                // Nobody counts once the last order is given.
                let _ = done.send(bytes.len() as u64);
            }
            Order::Commit(seal) => {
                flusher.wait()?;
                return seal(&partial.path(), checksums).and_then(|()| partial.commit());
            }
        }
    }
    Ok(())
}

/// Keeps the disk busy while a file is written. Left alone, a host with much memory would start only at the end.
#[derive(Default)]
struct Flusher {
    unflushed: usize,
    job: BackgroundTask,
}

impl Flusher {
    fn wrote(&mut self, file: &File, bytes: usize) -> io::Result<()> {
        self.unflushed += bytes;
        if self.unflushed >= FLUSH_BYTES && !self.job.is_running() {
            self.wait()?;
            let file = file.try_clone()?;
            let flush = move || file.sync_data().map_err(|cause| Error::Run(cause.to_string()));
            *self = Self { unflushed: 0, job: BackgroundTask::spawn(flush) };
        }
        Ok(())
    }

    /// The system reports a failure to write only once, so the commit would not learn of it.
    fn wait(&mut self) -> io::Result<()> {
        self.job.wait().map_err(|error| io::Error::other(error.to_string()))
    }
}

/// Work on another thread, or by default none. Dropping it waits for its end.
#[derive(Default)]
pub(crate) struct BackgroundTask(Option<JoinHandle<Result<()>>>);

impl BackgroundTask {
    pub fn spawn(work: impl FnOnce() -> Result<()> + Send + 'static) -> Self {
        Self(Some(thread::spawn(work)))
    }

    /// Has `work` follow, unless this fails.
    pub fn then(mut self, work: impl FnOnce() -> Result<()> + Send + 'static) -> Self {
        Self::spawn(move || self.wait().and_then(|()| work()))
    }

    pub fn is_running(&self) -> bool {
        self.0.as_ref().is_some_and(|thread| !thread.is_finished())
    }

    /// Gives its outcome, once.
    pub fn wait(&mut self) -> Result<()> {
        let outcome = self.0.take().map_or(Ok(Ok(())), JoinHandle::join);
        outcome.unwrap_or_else(|_| Err(Error::Run("a thread that works on files has crashed".into())))
    }
}

impl Drop for BackgroundTask {
    fn drop(&mut self) {
        // Whoever drops a job has an error of their own to report.
        let _ = self.wait();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_caller_goes_on_while_the_disk_is_busy_and_the_folder_appears_last() {
        let place = tempfile::tempdir().unwrap();
        let (folder, (release, disk)) = (place.path().join("out"), mpsc::channel());
        let mut output = Output::new(&folder, 2).unwrap();
        output.enter("inner").create("digits").unwrap();
        ["1234", "5", "6789"].into_iter().for_each(|piece| output.append(piece.into()).unwrap());
        let seal = move |_: &Path, checksums: Checksums| {
            assert_eq!(checksums["inner/digits"], Checksum { bytes: 9, crc32c: 0xE306_9283 });
            disk.recv().map_err(io::Error::other)
        };
        let mut job = output.commit_later(seal).unwrap();
        assert!(job.is_running() && !folder.exists());
        release.send(()).unwrap();
        job.wait().unwrap();
        assert_eq!(fs::read(folder.join("inner/digits")).unwrap(), b"123456789");
        assert_eq!(place.path().read_dir().unwrap().count(), 1);
    }

    #[test]
    fn a_folder_that_is_dropped_or_fails_leaves_nothing() {
        let place = tempfile::tempdir().unwrap();
        let begin = || Output::new(&place.path().join("out"), 0).unwrap();
        begin().file("a", "text").unwrap();
        let mut output = begin();
        let twice = (0..2).try_for_each(|_| output.file("a", "text"));
        assert!(twice.and_then(|()| output.commit()).unwrap_err().to_string().contains("out: cannot be written"));
        assert_eq!(place.path().read_dir().unwrap().count(), 0);
    }
}
