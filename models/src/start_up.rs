//! What only the first rank of a job does before it trains: asking the hub, and tokenizing.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};
use std::{panic, thread};

use fp8_data::corpus::Inputs;
use fp8_data::hub::pins;
use fp8_data::tokenizer::Tokenizer;
use fp8_host::Ranks;

use crate::data::{Corpus, ReadOptions};
use crate::error::{Error, Result};
use crate::files::partial::Partial;
use crate::progress::{Progress, Relay};
use crate::ranks::on_all_ranks;
use crate::source::Source;
use crate::train::check_shared;

/// The longest time between two meetings of ranks that wait for each other's work.
const MAX_INTERVAL: Duration = Duration::from_millis(200);

/// Has the first rank `open` a model, and then the others, which take the commits that it has found on the hub.
#[doc(hidden)]
pub fn downloading_once<T: Send>(
    ranks: &Ranks,
    progress: &mut dyn Progress,
    open: impl Fn(&mut dyn Progress) -> Result<T> + Sync,
) -> Result<T> {
    let is_first = ranks.is_first();
    let first = patiently(ranks, progress, |progress| is_first.then(|| open(progress)).transpose());
    let first = on_all_ranks(ranks, first)?;
    let exported = ranks.exchange(&if is_first { pins::export() } else { String::new() })?;
    if !is_first {
        pins::adopt(&exported[0]);
    }
    patiently(ranks, progress, |progress| first.map_or_else(|| open(progress), Ok))
}

/// What a run will read when it starts.
#[doc(hidden)]
#[derive(Default)]
pub struct Needs {
    pub data: Vec<(Vec<PathBuf>, ReadOptions)>,
    pub tokenizer: Option<String>,
    pub chat_template: Option<String>,
}

impl Needs {
    /// Refuses now what that run would not find. Its notes are left for then.
    pub fn check(&self, ranks: &Ranks) -> Result<()> {
        let find = |progress: &mut dyn Progress| {
            let progress = &mut Relay(progress);
            self.data.iter().try_for_each(|(paths, options)| Inputs::check(paths, options, progress))?;
            self.tokenizer.iter().try_for_each(|name| Tokenizer::open(name, progress).map(drop))?;
            Ok(self
                .chat_template
                .iter()
                .try_for_each(|name| Tokenizer::find_chat_template(name, progress).map(drop))?)
        };
        let is_first = ranks.is_first();
        on_all_ranks(ranks, patiently(ranks, &mut (), |progress| if is_first { find(progress) } else { Ok(()) }))
    }
}

/// Reads data for all ranks, which make the same calls. The first finds the files, downloads and tokenizes them, and the
/// others open the result. That lies in a hidden folder until this value is dropped, so it must outlive the corpora.
#[doc(hidden)]
pub struct SharedReader {
    ranks: Ranks,
    /// A folder that all ranks share, or will once it is made.
    place: PathBuf,
    scratch: Vec<Partial>,
}

impl SharedReader {
    pub fn new(place: &Path, ranks: &Ranks) -> Self {
        Self { ranks: ranks.clone(), place: place.into(), scratch: Vec::new() }
    }

    /// As [`Corpus::read_with`].
    pub fn read(
        &mut self,
        paths: &[PathBuf],
        options: &ReadOptions,
        source: &Source,
        seq_len: Option<usize>,
        progress: &mut dyn Progress,
    ) -> Result<Corpus> {
        if self.ranks.count() == 1 {
            return Corpus::read_with(paths, options, source, seq_len, progress);
        }
        let mut inputs = self.on_first(progress, |progress| {
            Ok(Inputs::find(paths, options, &source.tokenizer, &mut Relay(progress))?)
        })?;
        if inputs.has_documents() {
            check_shared(&self.place, &self.ranks)?;
            let make = || Partial::new(&self.place.join("tokens"));
            let scratch =
                self.ranks.is_first().then(make).transpose().map_err(|cause| Error::writing(&self.place, cause));
            let scratch = on_all_ranks(&self.ranks, scratch)?;
            // The others know the place only as it was given.
            let name = scratch.as_ref().map(Partial::scratch_name).unwrap_or_default();
            let folder = self.place.join(name).join("tokens");
            self.scratch.extend(scratch);
            inputs = self.on_first(progress, |progress| {
                Ok(inputs.prepare_in(&folder, options, source.vocabulary(), &mut Relay(progress))?)
            })?;
        }
        patiently(&self.ranks, progress, |progress| Corpus::of_inputs(&inputs, options, source, seq_len, progress))
    }

    /// Gives all ranks the result of the first one's `work`.
    fn on_first(
        &self,
        progress: &mut dyn Progress,
        work: impl FnOnce(&mut dyn Progress) -> Result<Inputs> + Send,
    ) -> Result<Inputs> {
        let (is_first, unfit) =
            (self.ranks.is_first(), |cause| Error::Input(format!("ranks cannot share the data: {cause}")));
        let text = patiently(&self.ranks, progress, |progress| match is_first {
            true => serde_json::to_string(&work(progress)?).map_err(unfit),
            false => Ok(String::new()),
        });
        serde_json::from_str(&self.ranks.exchange(&on_all_ranks(&self.ranks, text)?)?[0]).map_err(unfit)
    }
}

/// Does this rank's `work`, and returns once all have done theirs, however long that takes. Meanwhile they keep meeting in
/// short collectives, since one that lasts is taken for a hang, and spins on a core.
fn patiently<T: Send>(
    ranks: &Ranks,
    progress: &mut dyn Progress,
    work: impl FnOnce(&mut dyn Progress) -> Result<T> + Send,
) -> Result<T> {
    if ranks.count() == 1 {
        return work(progress);
    }
    let ((sender, news), is_abandoned) = (mpsc::channel(), &AtomicBool::new(false));
    thread::scope(|scope| {
        let worker = scope.spawn(move || work(&mut Forwarder { sender, is_abandoned }));
        let (mut interval, mut is_working) = (Duration::from_millis(1), true);
        loop {
            let meeting = Instant::now() + interval;
            while let Some(left) = meeting.checked_duration_since(Instant::now()) {
                match news.recv_timeout(left) {
                    Ok(tell) => tell(progress),
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => {
                        is_working = false;
                        thread::sleep(left);
                    }
                }
            }
            // The scope waits for the worker, which must not tokenize on for a job that has lost a rank.
            if !ranks.any(is_working).inspect_err(|_| is_abandoned.store(true, Ordering::Relaxed))? {
                return worker.join().unwrap_or_else(|cause| panic::resume_unwind(cause));
            }
            interval = MAX_INTERVAL.min(2 * interval);
        }
    })
}

type News = Box<dyn FnOnce(&mut dyn Progress) + Send>;

/// Passes news on to the thread that has the real [`Progress`].
struct Forwarder<'a> {
    sender: Sender<News>,
    is_abandoned: &'a AtomicBool,
}

impl Forwarder<'_> {
    fn send(&self, text: &str, tell: impl FnOnce(&mut dyn Progress, &str) + Send + 'static) {
        let text = text.to_owned();
        let _ = self.sender.send(Box::new(move |progress| tell(progress, &text)));
    }
}

impl Progress for Forwarder<'_> {
    fn should_stop(&mut self) -> bool {
        self.is_abandoned.load(Ordering::Relaxed)
    }

    fn note(&mut self, message: &str) {
        self.send(message, |progress, message| progress.note(message));
    }

    fn warn(&mut self, message: &str) {
        self.send(message, |progress, message| progress.warn(message));
    }

    fn transfer(&mut self, what: &str, done: u64, total: u64) {
        self.send(what, move |progress, what| progress.transfer(what, done, total));
    }
}
