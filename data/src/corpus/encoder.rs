//! Tokenizes documents on all threads, in order, in a fixed amount of memory.

use std::io::{self, Seek, Write};
use std::iter::zip;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{LazyLock, mpsc};
use std::thread;

use rayon::prelude::*;

use super::array::ArrayWriter;
use super::documents;
use super::header::Header;
use super::inputs::Input;
use super::pieces::{ChatLine, Cutter, Piece};
use super::shard::{Contents, crc32c_of};
use crate::chat::{ChatFormat, Rendered};
use crate::error::{Error, Result, refuse};
use crate::progress::Progress;
use crate::tokenizer::Tokenizer;

pub(super) const IDS: &str = "tokens.npy";
pub(super) const STARTS: &str = "documents.npy";
pub(super) const LEARNED: &str = "learned.npy";

/// Makes the file of one of those names.
type Create<'a, F> = &'a dyn Fn(&str) -> io::Result<F>;

/// Where documents come from.
#[derive(Clone, Copy)]
pub(super) enum Documents<'a> {
    /// With the field that holds the text of a record.
    Files(&'a [Input], &'a str),
    Texts(&'a [&'a str]),
}

/// The arrays of a [`Shard`](super::shard::Shard), as `.npy` files.
pub(super) struct Encoded<F> {
    pub ids: (F, Header),
    pub starts: (F, Header),
    pub learned: Option<(F, Header)>,
    pub contents: Contents,
}

/// Errors call the files `destination`.
pub(super) fn encode<F: Write + Seek>(
    documents: Documents,
    tokenizer: &Tokenizer,
    create: Create<F>,
    destination: &Path,
    progress: &mut dyn Progress,
) -> Result<Encoded<F>> {
    let writing = |cause| Error::writing(destination, cause);
    let (frame, highest) = (tokenizer.frame()?, tokenizer.vocab_size().saturating_sub(1) as u32);
    let mut output = Output::new(create, frame.iter().flatten().fold(highest, |a, &b| a.max(b))).map_err(writing)?;
    let (done, total) = (&AtomicU64::new(0), documents.bytes());
    let format = LazyLock::new(|| ChatFormat::new(tokenizer));
    let (mut lacking_tools, mut first_lacking) = (0, None);
    thread::scope(|scope| {
        // One batch is read while another is tokenized.
        let (sender, batches) = mpsc::sync_channel(0);
        let reader = scope.spawn(move || documents.read(Cutter::new(tokenizer, sender), done));
        for batch in batches {
            if progress.should_stop() {
                return Err(Error::Run("tokenizing was stopped, and has left nothing".into()));
            }
            let tokens = batch.par_iter().map(|piece| match &piece.chat {
                Some(line) => Tokens::of_chat(line, format.as_ref().map_err(|error| Error::Input(error.to_string()))?),
                None => Tokens::of(piece, tokenizer, &frame),
            });
            for (piece, tokens) in zip(&batch, tokens.collect::<Vec<_>>()) {
                let tokens = tokens?;
                if output.starts.len() > 0 && tokens.learned.is_some() != output.learned.is_some() {
                    return Err(super::mixed());
                }
                if let Some(ChatLine { path, number, .. }) = piece.chat.as_deref().filter(|_| tokens.lacks_tools) {
                    first_lacking.get_or_insert_with(|| format!("{}:{number}", path.display()));
                    lacking_tools += 1;
                }
                output.add(&tokens).map_err(writing)?;
            }
            progress.transfer("tokenizing", done.load(Ordering::Relaxed).min(total.saturating_sub(1)), total);
        }
        progress.transfer("tokenizing", total, total);
        reader.join().unwrap_or_else(|_| refuse!("a file of the data is so damaged that its reader has crashed"))
    })?;
    if let Some(first) = first_lacking {
        progress.warn(&format!(
            "the chat template leaves out the `tools` or `tool_calls` of {lacking_tools} of {} chats, first at {first}, \
             so they are not learned; give a --chat-template that renders them",
            output.starts.len()
        ));
    }
    output.finish().map_err(writing)
}

impl Documents<'_> {
    fn bytes(self) -> u64 {
        match self {
            Self::Files(inputs, _) => inputs.iter().map(|input| input.bytes).sum(),
            Self::Texts(_) => 0,
        }
    }

    fn read(self, mut cutter: Cutter, done: &AtomicU64) -> Result<()> {
        match self {
            Self::Files(inputs, field) => {
                inputs.iter().try_for_each(|input| documents::read(&input.path, field, &mut cutter, done))
            }
            Self::Texts(texts) => {
                texts.iter().try_for_each(|text| cutter.push(text).and_then(|()| cutter.end_document()))
            }
        }?;
        cutter.flush()
    }
}

/// The ids of a piece, with those that go around a document.
struct Tokens {
    ids: Vec<u32>,
    starts_document: bool,
    highest: u32,
    learned: Option<Vec<bool>>,
    lacks_tools: bool,
}

impl Tokens {
    fn of(piece: &Piece, tokenizer: &Tokenizer, [before, after]: &[Vec<u32>; 2]) -> Result<Self> {
        let before = if piece.continues { &[] } else { &before[..] };
        let ids = [before, &piece.ids(tokenizer)?, if piece.ends { after } else { &[] }].concat();
        Ok(Self::new(ids, !piece.continues))
    }

    fn of_chat(ChatLine { chat, path, number }: &ChatLine, format: &ChatFormat) -> Result<Self> {
        let Rendered { ids, learned, lacks_tools } =
            format.render(chat).map_err(|problem| Error::at_line(path, *number, problem))?;
        Ok(Self { learned: Some(learned), lacks_tools, ..Self::new(ids, true) })
    }

    fn new(ids: Vec<u32>, starts_document: bool) -> Self {
        Self { highest: ids.iter().fold(0, |a, &b| a.max(b)), ids, starts_document, learned: None, lacks_tools: false }
    }
}

struct Output<'a, F: Write> {
    create: Create<'a, F>,
    ids: ArrayWriter<F>,
    starts: ArrayWriter<F>,
    learned: Option<ArrayWriter<F>>,
    contents: Contents,
}

impl<'a, F: Write + Seek> Output<'a, F> {
    fn new(create: Create<'a, F>, highest: u32) -> io::Result<Self> {
        let (ids, starts) =
            (ArrayWriter::new(create(IDS)?, highest.into())?, ArrayWriter::new(create(STARTS)?, u64::MAX)?);
        Ok(Self { create, ids, starts, learned: None, contents: Contents::default() })
    }

    fn add(&mut self, tokens: &Tokens) -> io::Result<()> {
        if tokens.starts_document {
            self.starts.extend(&[self.ids.len()])?;
        }
        match (&tokens.learned, &mut self.learned) {
            (Some(flags), Some(learned)) => learned.extend(flags)?,
            (Some(flags), none) => none.insert(ArrayWriter::new((self.create)(LEARNED)?, 1)?).extend(flags)?,
            (None, _) => {}
        }
        self.contents.highest_id = self.contents.highest_id.max(tokens.highest);
        self.contents.crc32c = crc32c_of(self.contents.crc32c, &tokens.ids);
        self.ids.extend(&tokens.ids)
    }

    fn finish(self) -> io::Result<Encoded<F>> {
        let contents = Contents { tokens: self.ids.len(), documents: self.starts.len(), ..self.contents };
        let learned = self.learned.map(ArrayWriter::finish).transpose()?;
        Ok(Encoded { ids: self.ids.finish()?, starts: self.starts.finish()?, learned, contents })
    }
}
