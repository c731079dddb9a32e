//! A stream of token ids that stays on the disk.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::encoder::Documents;
use super::inputs::{self, Inputs, Kind};
use super::sequences::{SeqLen, Sequences};
use super::shard::{Contents, Counts, Shard};
use super::{ReadOptions, Vocabulary, prepared};
use crate::edition::Edition;
use crate::error::{Result, refuse};
use crate::progress::Progress;

/// A stream of token ids, each within the vocabulary, cut into sequences. Only with chats does its memory grow with its
/// length.
///
/// Of text, sequence `i` is the tokens `i * seq_len ..= i * seq_len + seq_len`: its inputs, and one more for the last
/// target. Chats are packed into sequences whole.
#[derive(Clone)]
pub struct Corpus {
    /// What messages call it.
    pub(super) name: String,
    pub(super) shards: Arc<[Shard]>,
    spans: Arc<[Span]>,
    pub(super) seq_len: usize,
    vocab: usize,
    pub(super) fingerprint: Fingerprint,
    pub(super) sequences: Sequences,
    /// All but the chats that are too long, which its `sequences` count.
    pub(super) left_out: LeftOut,
}

/// The index of a shard, and some of its tokens.
pub(super) type Part = (usize, Range<u64>);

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
    /// The number of its tokens, with those of chats that are too long.
    pub tokens: u64,
    /// Of all the ids, held out or not.
    pub crc32c: u32,
    /// The number of documents that are held out of it.
    pub held_out_documents: u64,
    /// The rules by which it was read.
    #[serde(default = "Edition::first", skip_serializing_if = "Edition::is_first")]
    pub edition: Edition,
}

/// What a corpus holds, and what of its files it does not.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct CorpusSummary {
    /// The number of its tokens.
    pub tokens: u64,
    /// The number of sequences that they make.
    pub sequences: u64,
    /// The special tokens that documents of text spell, which are read as those tokens.
    pub spelled_special_tokens: u64,
    /// What its files have, and it does not.
    pub left_out: LeftOut,
}

/// Counts of what is in the files of a corpus, and not in the corpus.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct LeftOut {
    /// Chats that are longer than a sequence.
    pub long_chats: u64,
    /// The tokens of those.
    pub long_chat_tokens: u64,
    /// Chats whose lines are too large to be rendered.
    pub oversize_chats: u64,
    /// Chats in which every answer is marked not to be learned.
    pub marked_chats: u64,
    /// Documents that the validation data has too.
    pub copies_of_validation: u64,
    /// Files of a dataset's other splits.
    pub files_of_other_splits: u64,
}

impl LeftOut {
    pub(super) fn of(counts: impl Iterator<Item = Counts>, files_of_other_splits: u64) -> Self {
        counts.fold(Self { files_of_other_splits, ..Self::default() }, |sum, counts| Self {
            oversize_chats: sum.oversize_chats + counts.oversize_chats,
            marked_chats: sum.marked_chats + counts.marked_chats,
            ..sum
        })
    }

    /// For data without tokens: names the cause, if that is chats which were left out.
    pub(super) fn check_any_chat_is_left(&self, name: &Path) -> Result<()> {
        let Self { marked_chats, oversize_chats, .. } = self;
        if marked_chats + oversize_chats > 0 {
            refuse!(
                "{} has nothing to learn: {marked_chats} chats are marked not to be learned, and {oversize_chats} are \
                 too large",
                name.display()
            );
        }
        Ok(())
    }
}

impl Corpus {
    /// The field of JSON Lines, or the column of Parquet, that holds the text unless another is named.
    pub const FIELD: &str = crate::chat::DEFAULT_FIELD;

    /// Joins files and folders in order: text, JSON Lines, Parquet, token ids, and prepared corpora.
    pub fn read(
        paths: &[PathBuf],
        options: &ReadOptions,
        vocabulary: Vocabulary,
        seq_len: SeqLen,
        progress: &mut dyn Progress,
    ) -> Result<Self> {
        let (edition, name) = (vocabulary.tokenizer.edition(), super::name(paths));
        let Inputs { files, other_splits } = inputs::expand(paths, options.for_validation, edition, progress)?;
        let groups = files.chunk_by(|a, b| a.kind == Kind::Documents && b.kind == Kind::Documents);
        let shards = groups.map(|group| match group[0].kind {
            Kind::Documents => {
                Shard::of_text(&name, Documents::Files(group.into(), options.clone()), vocabulary, progress)
            }
            Kind::Ids => Shard::of_ids(&group[0].path, vocabulary, progress),
            Kind::Prepared => prepared::open(&group[0].path, vocabulary),
        });
        Self::whole(&name, shards.collect::<Result<_>>()?, other_splits, vocabulary)?.with_seq_len(seq_len)
    }

    /// Joins documents that are already in memory. Errors call them `name`.
    pub fn from_documents(
        name: &str,
        documents: &[&str],
        vocabulary: Vocabulary,
        seq_len: usize,
        progress: &mut dyn Progress,
    ) -> Result<Self> {
        let texts = Documents::Texts(documents.iter().map(|&text| text.to_owned()).collect());
        let shard = Shard::of_text(name.as_ref(), texts, vocabulary, progress)?;
        Self::whole(name.as_ref(), [shard].into(), 0, vocabulary)?.with_seq_len(SeqLen::Exactly(seq_len))
    }

    /// All the tokens of these shards, which are yet to be cut into sequences.
    fn whole(name: &Path, shards: Arc<[Shard]>, other_splits: u64, vocabulary: Vocabulary) -> Result<Self> {
        let Contents { tokens, crc32c, .. } =
            shards.iter().map(|shard| shard.contents).fold(Contents::default(), Contents::then);
        let left_out = LeftOut::of(shards.iter().map(|shard| shard.counts), other_splits);
        if tokens == 0 {
            left_out.check_any_chat_is_left(name)?;
        }
        let has = |chats| shards.iter().any(|shard| shard.contents.tokens > 0 && shard.learned.is_some() == chats);
        let sequences = match [has(false), has(true)] {
            [true, true] => return Err(super::mixed()),
            [_, true] => Sequences::Chats(Arc::default()),
            _ => Sequences::Text,
        };
        Ok(Self {
            name: name.display().to_string(),
            spans: spans(shards.iter().map(|shard| 0..shard.contents.tokens).enumerate()),
            shards,
            seq_len: 0,
            vocab: vocabulary.size,
            fingerprint: Fingerprint { tokens, crc32c, held_out_documents: 0, edition: vocabulary.tokenizer.edition() },
            sequences,
            left_out,
        })
    }

    /// The corpus of just these parts. Errors call it `name`.
    pub(super) fn with(mut self, name: &str, parts: Vec<Part>) -> Result<Self> {
        self.spans = spans(parts.into_iter());
        self.fingerprint.tokens = self.spans.last().map_or(0, |span| span.positions.end);
        self.cut(name)
    }

    /// The number of tokens, without those of chats that are too long.
    pub fn tokens(&self) -> usize {
        self.summary().tokens as usize
    }

    /// What it holds, and what it has left out.
    pub fn summary(&self) -> CorpusSummary {
        let mut left_out = self.left_out;
        if let Sequences::Chats(packing) = &self.sequences {
            (left_out.long_chats, left_out.long_chat_tokens) = (packing.overlong, packing.overlong_tokens);
        }
        CorpusSummary {
            tokens: self.fingerprint.tokens - left_out.long_chat_tokens,
            sequences: self.sequences() as u64,
            spelled_special_tokens: self.shards.iter().map(|shard| shard.counts.spelled_special_tokens).sum(),
            left_out,
        }
    }

    /// The inputs of a sequence.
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

    /// Visits, in order, each document that has tokens, with its checksum.
    pub(super) fn documents(&self, mut visit: impl FnMut(Part, u32)) -> Result<()> {
        self.spans.iter().try_for_each(|&Span { shard, offset, ref positions }| {
            let tokens = offset..offset + positions.end - positions.start;
            self.shards[shard].documents(tokens, |tokens, checksum| visit((shard, tokens), checksum))
        })
    }

    /// Visits, in order, the positions among these at which a document starts.
    pub(super) fn starts(&self, tokens: Range<u64>, mut visit: impl FnMut(u64)) -> Result<()> {
        self.parts(tokens).try_for_each(|(shard, part, first)| {
            shard.starts_within(part.clone(), |start| visit(first + start - part.start))
        })
    }
}

fn spans(parts: impl Iterator<Item = Part>) -> Arc<[Span]> {
    let mut tokens = 0;
    let span = |(shard, range): Part| {
        let start = tokens;
        tokens += range.end - range.start;
        Span { shard, offset: range.start, positions: start..tokens }
    };
    parts.filter(|(_, range)| !range.is_empty()).map(span).collect()
}
