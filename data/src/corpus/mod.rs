//! Token ids from files, and the windows that a model sees of them.
//!
//! Text takes one way, whether a run reads it or [`prepare`] does: `inputs` finds the files, `documents` reads them,
//! `pieces` cuts what is long, and `encoder` tokenizes into an `array`. A [`Corpus`] is a list of such arrays, and
//! `windows` makes batches of it. Chats go the same way, but are never cut.

mod array;
mod batch;
mod documents;
mod encoder;
mod header;
mod holdout;
mod inputs;
mod order;
mod packing;
mod pieces;
mod prepared;
mod shard;
mod stream;
mod table;
#[cfg(test)]
mod tests;
mod windows;

use std::path::PathBuf;

pub use self::batch::Batch;
pub use self::order::Order;
pub use self::prepared::{Prepared, is_in as is_prepared, prepare};
pub use self::stream::{Corpus, Fingerprint};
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
