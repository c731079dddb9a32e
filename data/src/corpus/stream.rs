//! A stream of token ids that stays on the disk.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Vocabulary;
use super::encoder::Documents;
use super::inputs::{self, Kind};
use super::shard::{Contents, Shard};
use super::windows::Windows;
use super::{holdout, prepared};
use crate::error::{Result, refuse};
use crate::progress::Progress;

/// A stream of token ids, each within the vocabulary, cut into windows. Only with chats does its memory grow with its
/// length.
///
/// Of text, window `i` is the tokens `i * seq_len ..= i * seq_len + seq_len`: its inputs, and one more for the last
/// target. Chats are packed into windows whole.
#[derive(Clone)]
pub struct Corpus {
    shards: Arc<[Shard]>,
    spans: Arc<[Span]>,
    seq_len: usize,
    vocab: usize,
    fingerprint: Fingerprint,
    pub(super) windows: Windows,
}

/// Consecutive tokens of one shard.
struct Span {
    shard: usize,
    /// Of the first token, in the shard.
    offset: u64,
    /// In the corpus.
    positions: Range<u64>,
}

/// Tells one corpus from another, whatever files hold its tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    /// The number of its tokens.
    pub tokens: u64,
    /// Of all the ids, held out or not.
    pub crc32c: u32,
    /// The number of documents that are held out of it.
    pub held_out_documents: u64,
}

impl Corpus {
    /// The field of JSON Lines, or the column of Parquet, that holds the text unless another is named.
    pub const FIELD: &str = crate::chat::DEFAULT_FIELD;

    /// Joins files and folders in order: text, JSON Lines, Parquet, token ids, and what [`prepare`](super::prepare) wrote.
    /// The text of a record is in `field`.
    pub fn read(
        paths: &[PathBuf],
        field: &str,
        vocabulary: Vocabulary,
        seq_len: usize,
        progress: &mut dyn Progress,
    ) -> Result<Self> {
        let (inputs, name) = (inputs::expand(paths, progress)?, super::name(paths));
        let groups = inputs.chunk_by(|a, b| a.kind == Kind::Documents && b.kind == Kind::Documents);
        let shards = groups.map(|group| match group[0].kind {
            Kind::Documents => Shard::of_text(&name, Documents::Files(group, field), vocabulary, progress),
            Kind::Ids => Shard::of_ids(&group[0].path, vocabulary, progress),
            Kind::Prepared => prepared::open(&group[0].path, vocabulary),
        });
        let corpus = Self::whole(&name, shards.collect::<Result<_>>()?, vocabulary, seq_len)?;
        corpus.report(&name.display().to_string(), progress);
        Ok(corpus)
    }

    /// Joins documents that are already in memory. Errors call them `name`.
    pub fn from_documents(
        name: &str,
        documents: &[&str],
        vocabulary: Vocabulary,
        seq_len: usize,
        progress: &mut dyn Progress,
    ) -> Result<Self> {
        let shard = Shard::of_text(name.as_ref(), Documents::Texts(documents), vocabulary, progress)?;
        Self::whole(name.as_ref(), [shard].into(), vocabulary, seq_len)
    }

    fn whole(name: &Path, shards: Arc<[Shard]>, vocabulary: Vocabulary, seq_len: usize) -> Result<Self> {
        if seq_len == 0 {
            refuse!("--seq-len must be at least 1");
        }
        let Contents { tokens, crc32c, .. } =
            shards.iter().map(|shard| shard.contents).fold(Contents::default(), Contents::then);
        let parts: Vec<_> = shards.iter().map(|shard| 0..shard.contents.tokens).enumerate().collect();
        let fingerprint = Fingerprint { tokens, crc32c, held_out_documents: 0 };
        let has = |chats| shards.iter().any(|shard| shard.contents.tokens > 0 && shard.learned.is_some() == chats);
        let windows = match [has(false), has(true)] {
            [true, true] => return Err(super::mixed()),
            [_, true] => Windows::Chats(Arc::default()),
            _ => Windows::Text,
        };
        Self { shards, spans: [].into(), seq_len, vocab: vocabulary.size, fingerprint, windows }
            .with(&name.display().to_string(), parts)
    }

    /// The corpus of just these tokens of these shards.
    fn with(&self, name: &str, parts: Vec<(usize, Range<u64>)>) -> Result<Self> {
        let mut tokens = 0;
        let span = |(shard, range): (usize, Range<u64>)| {
            let start = tokens;
            tokens += range.end - range.start;
            Span { shard, offset: range.start, positions: start..tokens }
        };
        let spans = parts.into_iter().filter(|(_, range)| !range.is_empty()).map(span).collect();
        Self { spans, fingerprint: Fingerprint { tokens, ..self.fingerprint }, ..self.clone() }.cut(name)
    }

    /// Parts the documents into those to train on, and about `fraction` of them to validate on.
    pub fn hold_out(self, fraction: f64) -> Result<(Self, Self)> {
        if !(fraction > 0.0 && fraction < 1.0) || self.fingerprint.held_out_documents > 0 {
            refuse!("--val-fraction must be given once, and be above 0 and below 1, not {fraction}");
        }
        let documents: u64 = self.shards.iter().map(|shard| shard.contents.documents).sum();
        if documents < 2 {
            refuse!(
                "--val-fraction holds out whole documents, and the data is one, as a file of text or of ids is; give \
                 --val, several files, or JSON Lines"
            );
        }
        let held = ((fraction * documents as f64).round() as u64).clamp(1, documents - 1);
        let (mut training, mut validation) = (Vec::new(), Vec::new());
        for [kept, held] in holdout::stretches(documents, held) {
            training.extend(self.locate(kept)?);
            validation.extend(self.locate(held)?);
        }
        let all = Self { fingerprint: Fingerprint { held_out_documents: held, ..self.fingerprint }, ..self };
        Ok((all.with("what --val-fraction leaves", training)?, all.with("what --val-fraction holds out", validation)?))
    }

    /// The tokens of some consecutive documents, by shard.
    fn locate(&self, documents: Range<u64>) -> Result<Vec<(usize, Range<u64>)>> {
        let (mut parts, mut first) = (Vec::new(), 0);
        for (index, shard) in self.shards.iter().enumerate() {
            let Contents { tokens, documents: count, .. } = shard.contents;
            let [start, end] =
                [documents.start, documents.end].map(|document| document.saturating_sub(first).min(count));
            if start < end {
                parts.push((index, shard.start(start)?..if end == count { tokens } else { shard.start(end)? }));
            }
            first += count;
        }
        Ok(parts)
    }

    /// The number of tokens.
    pub fn tokens(&self) -> usize {
        self.fingerprint.tokens as usize
    }

    /// The inputs of a window.
    pub fn seq_len(&self) -> usize {
        self.seq_len
    }

    /// What tells it from other corpora.
    pub fn fingerprint(&self) -> Fingerprint {
        self.fingerprint
    }

    /// The shards that hold these tokens, each with its part of them, and the position of that part's first.
    fn parts(&self, tokens: Range<u64>) -> impl Iterator<Item = (&Shard, Range<u64>, u64)> {
        let spans = &self.spans[self.spans.partition_point(|span| span.positions.end <= tokens.start)..];
        spans.iter().take_while(move |span| span.positions.start < tokens.end).map(move |span| {
            let [start, end] = [tokens.start, tokens.end].map(|at| at.clamp(span.positions.start, span.positions.end));
            let within = |position: u64| span.offset + position - span.positions.start;
            (&self.shards[span.shard], within(start)..within(end), start)
        })
    }

    pub(super) fn ids(&self, tokens: Range<u64>) -> Result<Vec<u32>> {
        let parts = self.parts(tokens).map(|(shard, part, _)| shard.ids.ids(part, self.vocab));
        Ok(parts.collect::<Result<Vec<_>>>()?.concat())
    }

    /// Whether each of these tokens of chats is one to predict.
    pub(super) fn learned(&self, tokens: Range<u64>) -> Result<Vec<bool>> {
        let parts = self.parts(tokens).filter_map(|(shard, part, _)| Some(shard.learned.as_ref()?.numbers(part)));
        Ok(parts.collect::<Result<Vec<_>>>()?.into_iter().flatten().map(|flag| flag != 0).collect())
    }

    /// Visits, in order, the positions among these at which a document starts.
    pub(super) fn starts(&self, tokens: Range<u64>, mut visit: impl FnMut(u64)) -> Result<()> {
        self.parts(tokens).try_for_each(|(shard, part, first)| {
            shard.starts_within(part.clone(), |start| visit(first + start - part.start))
        })
    }
}
