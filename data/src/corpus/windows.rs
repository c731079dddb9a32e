//! How a corpus falls into windows, and the batches that they make.

use std::ops::Range;
use std::sync::{Arc, mpsc};
use std::thread;

use super::Vocabulary;
use super::packing::Packing;
use super::{Batch, Corpus, Order};
use crate::error::{Error, Result, refuse};
use crate::progress::Progress;

#[derive(Clone)]
pub(super) enum Windows {
    /// They run across documents, and so does attention.
    Text,
    /// They run across documents, at most so many, which do not see each other.
    Masked(usize),
    Chats(Arc<Packing>),
}

impl Corpus {
    /// Cuts its tokens into windows of the kind that it has. Errors call it `name`.
    pub(super) fn cut(self, name: &str) -> Result<Self> {
        let (tokens, seq_len) = (self.tokens() as u64, self.seq_len() as u64);
        match self.windows {
            Windows::Chats(_) => self.pack(name),
            _ if tokens <= seq_len => refuse!(
                "{name} is too short: it has {tokens} tokens, and one window of --seq-len {seq_len} takes {}; give \
                 more data or a smaller --seq-len",
                seq_len + 1
            ),
            Windows::Masked(_) => self.mask_documents(),
            Windows::Text => Ok(self),
        }
    }

    fn pack(mut self, name: &str) -> Result<Self> {
        let (tokens, seq_len) = (self.tokens() as u64, self.seq_len() as u64);
        let (mut packing, mut first) = (Packing::default(), 0);
        let mut chat_ends = |end| packing.add(std::mem::replace(&mut first, end)..end, seq_len);
        self.starts(0..tokens, &mut chat_ends)?;
        chat_ends(tokens);
        if packing.windows.is_empty() {
            refuse!("no chat of {name} fits --seq-len {seq_len}; the longest needs {}", packing.longest);
        }
        self.windows = Windows::Chats(packing.into());
        Ok(self)
    }

    /// Stops attention at the end of each document, and starts positions anew. For chats that is always so.
    pub fn mask_documents(mut self) -> Result<Self> {
        if self.has_chats() {
            return Ok(self);
        }
        let (seq_len, mut most, mut current) = (self.seq_len() as u64, 1, (0, 1));
        self.starts(0..self.windows() as u64 * seq_len, |start| {
            let before = if start / seq_len == current.0 { current.1 } else { 1 };
            current = (start / seq_len, before + usize::from(start % seq_len > 0));
            most = most.max(current.1);
        })?;
        self.windows = Windows::Masked(most.min(self.seq_len()));
        Ok(self)
    }

    /// Whether it holds chats, and not text.
    pub fn has_chats(&self) -> bool {
        matches!(self.windows, Windows::Chats(_))
    }

    /// The number of whole windows, which is at least 1.
    pub fn windows(&self) -> usize {
        match &self.windows {
            Windows::Chats(packing) => packing.windows.len(),
            _ => (self.tokens() - 1) / self.seq_len(),
        }
    }

    /// The most documents in a window, or 0 if they see each other.
    pub fn documents_per_window(&self) -> usize {
        match &self.windows {
            Windows::Text => 0,
            Windows::Masked(most) => *most,
            // Padding is a document too.
            Windows::Chats(packing) => 1 + packing.windows.iter().map(Vec::len).fold(0, usize::max),
        }
    }

    /// Says how its chats were packed, and how many were left out.
    pub(super) fn report(&self, name: &str, progress: &mut dyn Progress) {
        let Windows::Chats(packing) = &self.windows else { return };
        let ((chats, places), windows, seq_len) = (packing.size(), self.windows(), self.seq_len());
        let (full, Packing { overlong, longest, .. }) = (100 * places / (windows * seq_len) as u64, &**packing);
        progress.note(&format!("{name}: {chats} chats fill {windows} windows of {seq_len} tokens to {full}%"));
        if *overlong > 0 {
            progress.warn(&format!(
                "{name}: {overlong} of {} chats are longer than --seq-len {seq_len}, and are left out; --seq-len \
                 {longest} takes them all",
                chats as u64 + overlong
            ));
        }
    }

    /// Its first chat as the model reads it, in stretches, each with whether the loss is on it. Text has none.
    pub fn example(&self, vocabulary: Vocabulary) -> Result<Vec<(String, bool)>> {
        let Windows::Chats(packing) = &self.windows else { return Ok(Vec::new()) };
        let chat = &packing.windows[0][0];
        let (ids, mut start, mut shown) = (self.ids(chat.clone())?, 0, 0);
        let stretch = |learned: &[bool]| {
            // A token's text can depend on those before it.
            start += learned.len();
            let text = vocabulary.tokenizer.decode_all(&ids[..start])?;
            Ok((text[text.floor_char_boundary(std::mem::replace(&mut shown, text.len()))..].to_owned(), learned[0]))
        };
        self.learned(chat.clone())?.chunk_by(|a, b| a == b).map(stretch).collect()
    }

    /// The tokens of a window of text.
    fn span(&self, window: usize) -> Range<u64> {
        let start = window as u64 * self.seq_len() as u64;
        start..start + self.seq_len() as u64 + 1
    }

    /// The ids of a window of text.
    pub fn window(&self, index: usize) -> Result<Vec<u32>> {
        self.ids(self.span(index))
    }

    /// These windows, in order.
    pub fn batch(&self, windows: impl Iterator<Item = usize>) -> Result<Batch> {
        let mut batch = Batch::default();
        for index in windows {
            match &self.windows {
                Windows::Text => batch.push(&self.window(index)?),
                Windows::Masked(_) => {
                    let (span, mut starts) = (self.span(index), Vec::new());
                    self.starts(span.clone(), |start| starts.push((start - span.start) as usize))?;
                    batch.push_documents(&self.window(index)?, starts);
                }
                Windows::Chats(packing) => {
                    for chat in &packing.windows[index] {
                        batch.push_partly(&self.ids(chat.clone())?, self.learned(chat.clone())?.into_iter());
                    }
                    batch.pad(self.seq_len());
                }
            }
        }
        Ok(batch)
    }

    /// One rank's `part` of the `size` windows that `window` numbers. Past their end it repeats them, without targets.
    pub fn part(&self, part: Range<usize>, size: usize, window: impl Fn(usize) -> usize) -> Result<Batch> {
        let mut batch = self.batch(part.clone().map(|at| window(at % size)))?;
        batch.ignore_from(size.saturating_sub(part.start) * self.seq_len());
        Ok(batch)
    }

    /// A function that gives that `part` of one batch of `size` windows after another, from the one that follows `taken`
    /// others. A thread reads each while the one before is trained on.
    pub fn batches(
        &self,
        order: Order,
        part: Range<usize>,
        size: usize,
        taken: u64,
    ) -> impl FnMut() -> Result<Batch> + use<> {
        let (corpus, (sender, batches)) = (self.clone(), mpsc::sync_channel(1));
        let batch =
            move |number: u64| corpus.part(part.clone(), size, |at| order.window(number * size as u64 + at as u64));
        thread::spawn(move || (taken..).try_for_each(|number| sender.send(batch(number))).is_ok());
        move || batches.recv().unwrap_or_else(|_| Err(Error::Run("the thread that reads the data has crashed".into())))
    }
}
