//! Tokenizes documents on all threads, in order, in a fixed amount of memory.
//!
//! One thread reads, another has batches tokenized, and the caller's writes. The caller never waits for the other two
//! without asking whether to stop, so neither a pipe that stalls nor a slow template can hold it.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Seek, Write};
use std::path::Path;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::Duration;

use rayon::prelude::*;

use super::array::ArrayWriter;
use super::chunks::{Batcher, ChatLine, Chunk, TextChunk};
use super::header::Header;
use super::inputs::Input;
use super::json_lines::Omissions;
use super::shard::{Contents, Counts, bytes_of};
use super::{ReadOptions, documents};
use crate::chat::ChatFormat;
use crate::error::{Error, Result, refuse};
use crate::progress::Progress;
use crate::tokenizer::Tokenizer;

pub(super) const IDS: &str = "tokens.npy";
pub(super) const STARTS: &str = "documents.npy";
pub(super) const CHECKSUMS: &str = "checksums.npy";
pub(super) const LEARNED: &str = "learned.npy";
const POLL: Duration = Duration::from_millis(100);

/// Makes the file of one of those names.
type Create<'a, F> = &'a dyn Fn(&str) -> io::Result<F>;

/// Where documents come from.
pub(super) enum Documents {
    Files(Vec<Input>, ReadOptions),
    Texts(Vec<String>),
}

/// The arrays of a [`Shard`](super::shard::Shard), as `.npy` files.
pub(super) struct Arrays<F> {
    pub ids: (F, Header),
    pub starts: (F, Header),
    pub checksums: (F, Header),
    pub learned: Option<(F, Header)>,
    pub contents: Contents,
    pub counts: Counts,
}

/// Errors call the files `destination`.
pub(super) fn encode<F: Write + Seek>(
    documents: Documents,
    tokenizer: &Tokenizer,
    create: Create<F>,
    destination: &Path,
    progress: &mut dyn Progress,
) -> Result<Arrays<F>> {
    let writing = |cause| Error::writing(destination, cause);
    let (frame, highest) = (tokenizer.frame()?, tokenizer.vocab_size().saturating_sub(1) as u32);
    let mut output = Output::new(create, frame.iter().flatten().fold(highest, |a, &b| a.max(b))).map_err(writing)?;
    let (done, total) = (Arc::new(AtomicU64::new(0)), documents.bytes());
    let ((chunk_sender, chunks), (token_sender, tokens)) = (mpsc::sync_channel(0), mpsc::sync_channel(0));
    let (batcher, bytes_read, tokenizer) =
        (Batcher::new(tokenizer.clone(), chunk_sender), done.clone(), tokenizer.clone());
    let reader = thread::spawn(move || documents.read(batcher, &bytes_read));
    let worker = thread::spawn(move || tokenize(&tokenizer, &frame, chunks, &token_sender));
    loop {
        if progress.should_stop() {
            return Err(Error::Run("tokenizing was stopped, and has left nothing".into()));
        }
        let batch = match tokens.recv_timeout(POLL) {
            Ok(batch) => batch?,
            Err(RecvTimeoutError::Timeout) => continue,
            Err(RecvTimeoutError::Disconnected) => break,
        };
        for tokens in batch {
            if output.starts.len() > 0 && tokens.learned.is_some() != output.learned.is_some() {
                return Err(super::mixed());
            }
            output.add(&tokens).map_err(writing)?;
        }
        progress.transfer("tokenizing", done.load(Ordering::Relaxed).min(total.saturating_sub(1)), total);
    }
    progress.transfer("tokenizing", total, total);
    worker.join().map_err(|_| Error::Run("the tokenizer has crashed".into()))?;
    let omissions =
        reader.join().unwrap_or_else(|_| refuse!("a file of the data is so damaged that its reader has crashed"))?;
    omissions.report(progress);
    if let count @ 1.. = output.spelled {
        progress.note(&format!("the documents spell {count} special tokens, which are read as those tokens"));
    }
    output.finish(&omissions).map_err(writing)
}

/// Turns each batch of chunks into tokens, or into the error of its first bad one.
fn tokenize(
    tokenizer: &Tokenizer,
    frame: &[Vec<u32>; 2],
    batches: Receiver<Vec<Chunk>>,
    results: &SyncSender<Result<Vec<Tokens>>>,
) {
    let format = LazyLock::new(|| ChatFormat::new(tokenizer));
    let special = SpecialTokens::of(tokenizer);
    let encode = |chunk: &Chunk| match chunk {
        Chunk::Text(chunk) => Tokens::of_text(chunk, tokenizer, frame, &special),
        Chunk::Chat(line) => Tokens::of_chat(line, format.as_ref().map_err(|error| Error::Input(error.to_string()))?),
    };
    for batch in batches {
        // A chunk may be slow to fail, so none is tried after one that has.
        let first_bad = AtomicUsize::new(usize::MAX);
        let tokens = batch.par_iter().enumerate().filter(|&(index, _)| index < first_bad.load(Ordering::Relaxed));
        let tokens = tokens
            .map(|(index, chunk)| encode(chunk).inspect_err(|_| _ = first_bad.fetch_min(index, Ordering::Relaxed)));
        if results.send(tokens.collect::<Vec<_>>().into_iter().collect()).is_err() {
            return;
        }
    }
}

impl Documents {
    fn bytes(&self) -> u64 {
        match self {
            Self::Files(inputs, _) => inputs.iter().map(|input| input.bytes).sum(),
            Self::Texts(_) => 0,
        }
    }

    fn read(self, mut batcher: Batcher, done: &AtomicU64) -> Result<Omissions> {
        let mut omissions = Omissions::default();
        match self {
            Self::Files(inputs, options) => inputs
                .iter()
                .try_for_each(|input| documents::read(&input.path, &options, &mut batcher, &mut omissions, done)),
            Self::Texts(texts) => {
                texts.iter().try_for_each(|text| batcher.push(text).and_then(|()| batcher.end_document()))
            }
        }?;
        batcher.flush().map(|()| omissions)
    }
}

/// The texts of a tokenizer's special tokens.
struct SpecialTokens<'a> {
    texts: HashMap<u32, &'a str>,
    /// The range of their ids, which spares most tokens the look-up.
    ids: std::ops::RangeInclusive<u32>,
}

impl<'a> SpecialTokens<'a> {
    fn of(tokenizer: &'a Tokenizer) -> Self {
        let special = tokenizer.added_tokens().filter(|(_, token)| token.special);
        let texts: HashMap<_, _> = special.map(|(id, token)| (id, &token.content[..])).collect();
        Self { ids: texts.keys().min().map_or(1, |&id| id)..=texts.keys().max().map_or(0, |&id| id), texts }
    }

    /// How many of the `ids` of `text` are special tokens that it spells. One for an unknown word is not spelled.
    fn spelled(&self, ids: &[u32], text: &str) -> u64 {
        let mut counts = BTreeMap::new();
        for token in ids.iter().filter(|id| self.ids.contains(id)).filter_map(|id| self.texts.get(id)) {
            *counts.entry(token).or_insert(0) += 1;
        }
        counts.into_iter().map(|(token, count)| text.matches(token).take(count).count() as u64).sum()
    }
}

/// The ids of a chunk, with those that go around a document.
struct Tokens {
    ids: Vec<u32>,
    starts_document: bool,
    highest: u32,
    learned: Option<Vec<bool>>,
    spelled: u64,
}

impl Tokens {
    fn of_text(
        chunk: &TextChunk,
        tokenizer: &Tokenizer,
        [before, after]: &[Vec<u32>; 2],
        special: &SpecialTokens,
    ) -> Result<Self> {
        let ids = tokenizer.encode_bare(&chunk.text)?;
        let own = &ids[chunk.repeated.min(ids.len())..];
        let framed = [if chunk.continues { &[] } else { &before[..] }, own, if chunk.ends { after } else { &[] }];
        Ok(Self { spelled: special.spelled(own, &chunk.text), ..Self::new(framed.concat(), !chunk.continues) })
    }

    fn of_chat(ChatLine { chat, path, number }: &ChatLine, format: &ChatFormat) -> Result<Self> {
        let encoded = format.encode(chat).map_err(|problem| Error::at_line(path, *number, problem))?;
        Ok(Self { learned: Some(encoded.mask), ..Self::new(encoded.ids, true) })
    }

    fn new(ids: Vec<u32>, starts_document: bool) -> Self {
        Self { highest: ids.iter().fold(0, |a, &b| a.max(b)), ids, starts_document, learned: None, spelled: 0 }
    }
}

struct Output<'a, F: Write> {
    create: Create<'a, F>,
    ids: ArrayWriter<F>,
    starts: ArrayWriter<F>,
    checksums: ArrayWriter<F>,
    learned: Option<ArrayWriter<F>>,
    contents: Contents,
    /// Of the document that has begun.
    checksum: Option<u32>,
    spelled: u64,
}

impl<'a, F: Write + Seek> Output<'a, F> {
    fn new(create: Create<'a, F>, highest: u32) -> io::Result<Self> {
        let writer = |name, highest| ArrayWriter::new(create(name)?, highest);
        Ok(Self {
            create,
            ids: writer(IDS, highest.into())?,
            starts: writer(STARTS, u64::MAX)?,
            checksums: writer(CHECKSUMS, u32::MAX.into())?,
            learned: None,
            contents: Contents::default(),
            checksum: None,
            spelled: 0,
        })
    }

    fn add(&mut self, tokens: &Tokens) -> io::Result<()> {
        if tokens.starts_document {
            self.checksums.extend(self.checksum.take().as_slice())?;
            self.starts.extend(&[self.ids.len()])?;
        }
        match (&tokens.learned, &mut self.learned) {
            (Some(flags), Some(learned)) => learned.extend(flags)?,
            (Some(flags), none) => none.insert(ArrayWriter::new((self.create)(LEARNED)?, 1)?).extend(flags)?,
            (None, _) => {}
        }
        let bytes = bytes_of(&tokens.ids);
        self.contents.highest_id = self.contents.highest_id.max(tokens.highest);
        self.contents.crc32c = crc32c::crc32c_append(self.contents.crc32c, &bytes);
        self.checksum = Some(crc32c::crc32c_append(self.checksum.unwrap_or(0), &bytes));
        self.spelled += tokens.spelled;
        self.ids.extend(&tokens.ids)
    }

    fn finish(mut self, omissions: &Omissions) -> io::Result<Arrays<F>> {
        self.checksums.extend(self.checksum.as_slice())?;
        let &Omissions { marked_chats, oversize_chats, .. } = omissions;
        Ok(Arrays {
            contents: Contents { tokens: self.ids.len(), documents: self.starts.len(), ..self.contents },
            counts: Counts { marked_chats, oversize_chats, spelled_special_tokens: self.spelled },
            ids: self.ids.finish()?,
            starts: self.starts.finish()?,
            checksums: self.checksums.finish()?,
            learned: self.learned.map(ArrayWriter::finish).transpose()?,
        })
    }
}
