//! A folder that all ranks write at once, and that still appears whole or not at all.

use std::path::Path;
use std::sync::mpsc;
use std::{fs, io};

use fp8_host::Ranks;

use super::output::{BackgroundTask, Checksums, Output};
use super::partial::Partial;
use crate::error::{Error, Result};

/// Each rank's `fill` writes its own files. Once all are on the disk, rank 0 moves them together, runs `seal`, and names
/// the folder, which is the job that this gives. A rank that is alone does not wait for the disk.
pub(crate) fn write_jointly(
    destination: &Path,
    backlog: u64,
    ranks: &Ranks,
    fill: impl FnOnce(&mut Output) -> Result<()>,
    seal: impl FnOnce(&Path, Checksums) -> io::Result<()> + Send + 'static,
) -> Result<BackgroundTask> {
    if ranks.count() == 1 {
        let mut output = Output::new(destination, backlog)?;
        return fill(&mut output).and_then(|()| output.commit_later(seal));
    }
    let partial = ranks.is_first().then(|| Partial::new(destination)).transpose();
    let partial = partial.map_err(|cause| Error::writing(destination, cause))?;
    let scratch = ranks.exchange(&partial.as_ref().map(Partial::scratch_name).unwrap_or_default())?;
    let scratch = destination.with_file_name(&scratch[0]);
    let place = move |rank: usize| scratch.join(format!("rank-{rank}"));

    let (mut output, (done, checksums)) = (Output::new(&place(ranks.rank()), backlog)?, mpsc::channel());
    output.writer = [ranks.rank(), ranks.count()];
    fill(&mut output)?;
    output.commit_later(move |_, files| done.send(serde_json::to_string(&files)?).map_err(io::Error::other))?.wait()?;
    let lists = ranks.exchange(&checksums.recv().unwrap_or_default())?;

    let (Some(partial), destination) = (partial, destination.to_owned()) else { return Ok(BackgroundTask::default()) };
    let commit = move || {
        let mut all = Checksums::new();
        for (rank, list) in lists.iter().enumerate() {
            for (name, checksum) in serde_json::from_str::<Checksums>(list)? {
                let path = partial.path().join(&name);
                path.parent().map_or(Ok(()), fs::create_dir_all)?;
                fs::rename(place(rank).join(&name), path)?;
                all.insert(name, checksum);
            }
        }
        seal(&partial.path(), all).and_then(|()| partial.commit())
    };
    Ok(BackgroundTask::spawn(move || commit().map_err(|cause| Error::writing(&destination, cause))))
}
