//! The folder that `fp8 tokenize` writes, which a run opens without reading it through.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Vocabulary;
use super::array::Array;
use super::encoder::{Documents, Encoded, IDS, LEARNED, STARTS, encode};
use super::inputs::{self, Kind};
use super::shard::{Contents, Shard};
use crate::error::{Error, Result, refuse};
use crate::files::partial::Partial;
use crate::files::read_json;
use crate::progress::Progress;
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
}

/// The size of a corpus that [`prepare`] has written.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Prepared {
    /// The number of documents.
    pub documents: u64,
    /// The number of tokens, those around each document included.
    pub tokens: u64,
}

/// Tokenizes the documents in `paths` into the new folder `out`, which appears whole or not at all.
///
/// `field` holds the text of a record. `tokenizer` is a `tokenizer.json`, a folder or a hub name; without one, each
/// byte is a token. `chat_template` is as in [`Tokenizer::set_chat_template`].
pub fn prepare(
    paths: &[PathBuf],
    field: &str,
    tokenizer: Option<&str>,
    chat_template: Option<&str>,
    out: &Path,
    progress: &mut dyn Progress,
) -> Result<Prepared> {
    Partial::check(out)?;
    let inputs = inputs::expand(paths, progress)?;
    if let Some(input) = inputs.iter().find(|input| input.kind != Kind::Documents) {
        return Err(Error::in_file(&input.path, "holds token ids already; give it to `fp8 train --data` as it is"));
    }
    let mut tokenizer = tokenizer.map(|name| Tokenizer::open(name, progress)).transpose()?.unwrap_or_default();
    chat_template.map_or(Ok(()), |name| tokenizer.set_chat_template(name, progress))?;
    let writing = |cause| Error::writing(out, cause);
    out.parent().map_or(Ok(()), fs::create_dir_all).map_err(writing)?;
    let partial = Partial::new(out).map_err(writing)?;
    let create = |name: &str| File::create_new(partial.path().join(name));
    let Encoded { contents, learned, .. } =
        encode(Documents::Files(&inputs, field), &tokenizer, &create, out, progress)?;
    if contents.tokens == 0 {
        refuse!("{} has no text; check the path", super::name(paths).display());
    }
    let chat_template = learned.and_then(|_| tokenizer.chat_template_hash());
    let description = Description { version: VERSION, tokenizer: tokenizer.hash().cloned(), chat_template, contents };
    let finish = || {
        fs::write(partial.path().join(DESCRIPTION), serde_json::to_string_pretty(&description)? + "\n")?;
        tokenizer.files().try_for_each(|(name, contents)| fs::write(partial.path().join(name), contents))?;
        partial.commit()
    };
    finish().map_err(writing)?;
    Ok(Prepared { documents: contents.documents, tokens: contents.tokens })
}

/// Whether [`prepare`] has written `folder`.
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
    let Description { tokenizer, chat_template, contents, .. } =
        serde_json::from_value(keys.into()).map_err(|cause| damaged(&cause))?;
    if tokenizer.as_ref() != vocabulary.tokenizer.hash() {
        let problem = match tokenizer {
            Some(_) => format!(
                "another tokenizer than the model's; prepare it again, or give --tokenizer {}",
                folder.display()
            ),
            None => "no tokenizer, and the model has one; prepare it again with --tokenizer".to_owned(),
        };
        return Err(Error::in_file(folder, format_args!("was prepared with {problem}")));
    }
    if chat_template.is_some() && chat_template != vocabulary.tokenizer.chat_template_hash() {
        let remedy = format!("prepare it again, or give --chat-template {}", folder.display());
        return Err(Error::in_file(folder, format_args!("has another chat template than the model's; {remedy}")));
    }
    let (ids, starts) = (Array::open(&folder.join(IDS))?, Array::open(&folder.join(STARTS))?);
    let learned = chat_template.map(|_| Array::open(&folder.join(LEARNED))).transpose()?;
    let lengths = [ids.len(), learned.as_ref().unwrap_or(&ids).len(), starts.len()];
    if lengths != [contents.tokens, contents.tokens, contents.documents] {
        return Err(damaged(&format_args!("its files do not have the lengths in {DESCRIPTION}")));
    }
    Shard { ids, starts: Some(starts), learned, contents }.fitting(vocabulary)
}
