//! The folder that `fp8 tokenize` writes, which a run opens without reading it through.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Vocabulary;
use super::array::Array;
use super::encoder::{Arrays, CHECKSUMS, Documents, IDS, LEARNED, STARTS, encode};
use super::inputs::{self, Input, Inputs, Kind};
use super::shard::{Contents, Counts, Shard};
use super::{LeftOut, ReadOptions};
use crate::edition::Edition;
use crate::error::{Error, Result, refuse};
use crate::files::partial::Partial;
use crate::files::read_json;
use crate::progress::Progress;
use crate::setting::{CHAT_TEMPLATE, TOKENIZER};
use crate::tokenizer::{Tokenizer, TokenizerHash};

/// Every later release must read every earlier version.
const VERSION: u64 = 1;
const DESCRIPTION: &str = "fp8-corpus.json";

#[derive(Serialize, Deserialize)]
struct Description {
    version: u64,
    /// `None` for bytes.
    tokenizer: Option<TokenizerHash>,
    /// Of chats: the SHA-256 of the template that rendered them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    chat_template: Option<String>,
    #[serde(flatten)]
    contents: Contents,
    #[serde(flatten)]
    counts: Counts,
}

/// The size of a corpus that has been prepared.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Prepared {
    /// The number of documents.
    pub documents: u64,
    /// The number of tokens, those around each document included.
    pub tokens: u64,
    /// The special tokens that documents of text spell, which are read as those tokens.
    pub spelled_special_tokens: u64,
    /// What its files have, and it does not.
    pub left_out: LeftOut,
}

/// Documents and their tokenizer, ready to be written as a corpus.
pub struct Preparation {
    name: PathBuf,
    files: Vec<Input>,
    other_splits: u64,
    options: ReadOptions,
    tokenizer: Tokenizer,
    out: PathBuf,
}

impl Preparation {
    /// Finds the files and fetches the tokenizer. It leaves nothing behind, so a process may end at any time in it.
    ///
    /// `tokenizer` is as in [`Tokenizer::open`], and `chat_template` as in [`Tokenizer::set_chat_template`].
    pub fn new(
        paths: &[PathBuf],
        options: &ReadOptions,
        tokenizer: Option<&str>,
        chat_template: Option<&str>,
        out: &Path,
        progress: &mut dyn Progress,
    ) -> Result<Self> {
        Partial::check(out)?;
        let Inputs { files, other_splits } =
            inputs::expand(paths, options.for_validation, Edition::default(), progress)?;
        if let Some(input) = files.iter().find(|input| input.kind != Kind::Documents) {
            return Err(Error::in_file(&input.path, "holds token ids already; train on it as it is"));
        }
        let mut tokenizer = tokenizer.map(|name| Tokenizer::open(name, progress)).transpose()?.unwrap_or_default();
        chat_template.map_or(Ok(()), |name| tokenizer.set_chat_template(name, progress))?;
        Ok(Self { name: super::name(paths), files, other_splits, options: options.clone(), tokenizer, out: out.into() })
    }

    /// Tokenizes the documents into the new folder, which appears whole or not at all.
    pub fn write(self, progress: &mut dyn Progress) -> Result<Prepared> {
        let Self { name, files, other_splits, options, tokenizer, out } = self;
        let writing = |cause| Error::writing(&out, cause);
        out.parent().map_or(Ok(()), fs::create_dir_all).map_err(writing)?;
        let partial = Partial::new(&out).map_err(writing)?;
        let create = |name: &str| File::create_new(partial.path().join(name));
        let Arrays { contents, counts, learned, .. } =
            encode(Documents::Files(files, options), &tokenizer, &create, &out, progress)?;
        let left_out = LeftOut::of([counts].into_iter(), other_splits);
        if contents.tokens == 0 {
            left_out.check_any_chat_is_left(&name)?;
            refuse!("{} has no text; check the path", name.display());
        }
        let chat_template = learned.and_then(|_| tokenizer.chat_template_hash());
        let description =
            Description { version: VERSION, tokenizer: tokenizer.hash(), chat_template, contents, counts };
        let finish = || {
            fs::write(partial.path().join(DESCRIPTION), serde_json::to_string_pretty(&description)? + "\n")?;
            tokenizer.files().try_for_each(|(name, contents)| fs::write(partial.path().join(name), contents))?;
            partial.commit()
        };
        finish().map_err(writing)?;
        let Contents { documents, tokens, .. } = contents;
        Ok(Prepared { documents, tokens, spelled_special_tokens: counts.spelled_special_tokens, left_out })
    }
}

/// Whether `folder` is a prepared corpus.
pub fn is_in(folder: &Path) -> bool {
    folder.join(DESCRIPTION).exists()
}

/// Refuses a corpus whose ids mean something else to the model.
pub(super) fn open(folder: &Path, vocabulary: Vocabulary) -> Result<Shard> {
    let path = folder.join(DESCRIPTION);
    let keys = read_json(&path)?;
    if let Some(version) = keys.get("version").filter(|version| **version != VERSION) {
        return Err(Error::in_file(&path, format_args!("has format version {version}; use a newer fp8")));
    }
    let damaged =
        |why: &dyn std::fmt::Display| Error::in_file(folder, format_args!("is damaged ({why}); prepare it again"));
    let Description { tokenizer, chat_template, contents, counts, .. } =
        serde_json::from_value(keys.into()).map_err(|cause| damaged(&cause))?;
    let is_read = match (&tokenizer, vocabulary.tokenizer.hash()) {
        (Some(own), Some(models)) => own.is_read_by(&models),
        (own, models) => own.is_none() && models.is_none(),
    };
    if !is_read {
        let problem = match tokenizer {
            Some(_) => format!(
                "another tokenizer than the model's; prepare it again, or give {TOKENIZER} {}",
                folder.display()
            ),
            None => format!("no tokenizer, and the model has one; prepare it again with {TOKENIZER}"),
        };
        return Err(Error::in_file(folder, format_args!("was prepared with {problem}")));
    }
    if chat_template.is_some() && chat_template != vocabulary.tokenizer.chat_template_hash() {
        let remedy = format!("prepare it again, or give {CHAT_TEMPLATE} {}", folder.display());
        return Err(Error::in_file(folder, format_args!("has another chat template than the model's; {remedy}")));
    }
    let (ids, starts) = (Array::open(&folder.join(IDS))?, Array::open(&folder.join(STARTS))?);
    let learned = chat_template.map(|_| Array::open(&folder.join(LEARNED))).transpose()?;
    let checksums = folder.join(CHECKSUMS);
    let checksums = checksums.exists().then(|| Array::open(&checksums)).transpose()?;
    let lengths =
        [&ids, learned.as_ref().unwrap_or(&ids), &starts, checksums.as_ref().unwrap_or(&starts)].map(Array::len);
    if lengths != [contents.tokens, contents.tokens, contents.documents, contents.documents] {
        return Err(damaged(&format_args!("its files do not have the lengths in {DESCRIPTION}")));
    }
    let shard = Shard { ids, starts: Some(starts), checksums, learned, contents, counts }.fitting(vocabulary)?;
    if shard.has_its_ids()? { Ok(shard) } else { Err(damaged(&format_args!("{IDS} is not the one that was written"))) }
}
