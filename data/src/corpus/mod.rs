//! Token ids from files, and the sequences that a model sees of them.
//!
//! Text takes one way, whether a run reads it or a [`Preparation`] does: `inputs` finds the files, `documents` reads them,
//! `chunks` cuts what is long, and `encoder` tokenizes into an `array`. A [`Corpus`] is a list of such arrays, and
//! `sequences` makes batches of it. Chats go the same way, and are packed whole.

mod array;
mod batch;
mod chunks;
mod documents;
mod encoder;
mod header;
mod holdout;
mod inputs;
mod json_lines;
mod order;
mod packing;
mod prepared;
mod sequences;
mod shard;
mod splits;
mod stream;
mod table;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

pub use self::batch::Batch;
pub use self::order::Order;
pub use self::prepared::{Preparation, Prepared, is_in as is_prepared};
pub use self::sequences::SeqLen;
pub use self::stream::{Corpus, CorpusSummary, Fingerprint, LeftOut};
use crate::error::{Error, Result};
use crate::tokenizer::Tokenizer;

/// What a corpus must know of the model that is to read it.
#[derive(Clone, Copy)]
pub struct Vocabulary<'a> {
    /// The model's tokenizer.
    pub tokenizer: &'a Tokenizer,
    /// The rows of its embedding, which may be more than the tokenizer has tokens.
    pub size: usize,
}

/// How files are read.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ReadOptions {
    /// The field of JSON Lines, or the column of Parquet, that holds the text or the messages. By default it is a
    /// record's chat if it has one, and else its `text`.
    pub field: Option<String>,
    /// Keys of chats and their messages to leave out, which would otherwise have to reach the model.
    pub drop_keys: Vec<String>,
    /// Whether a dataset stands for its validation split, or else its test split, and not for its train split.
    pub for_validation: bool,
}

impl ReadOptions {
    fn text_field(&self) -> &str {
        self.field.as_deref().unwrap_or(Corpus::FIELD)
    }
}

/// What errors call the data in `paths`.
fn name(paths: &[PathBuf]) -> PathBuf {
    match paths {
        [only] => only.clone(),
        _ => format!("the data of {} paths", paths.len()).into(),
    }
}

fn mixed() -> Error {
    Error::Input("the data has both chats and text, which a run cannot mix; give one kind".into())
}

/// Refuses an id that a model with `vocab` tokens lacks.
pub fn within_vocabulary(ids: impl Iterator<Item = i128>, vocab: usize) -> Result<Vec<u32>> {
    let check = |(id, position)| match u32::try_from(id) {
        Ok(id) if (id as usize) < vocab => Ok(id),
        _ => Err(outside_vocabulary(id, Some(position), vocab)),
    };
    ids.zip(0..).map(check).collect()
}

fn outside_vocabulary(id: i128, position: Option<u64>, vocab: usize) -> Error {
    let place = position.map(|position| format!(" at position {position}")).unwrap_or_default();
    Error::Input(format!(
        "token id {id}{place} is outside the model's vocabulary of {vocab}; use the model's own tokenizer, or a model \
         with a larger `vocab_size`"
    ))
}
