//! The rules by which files become the tokens of a run.

use serde::{Deserialize, Serialize};

/// A run keeps the edition that it began with, since it must resume on the same tokens, split and order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Edition {
    /// That of checkpoints which name none. It reads every split of a dataset, takes chats as they are written, knows
    /// only the tokens of `tokenizer.json`, and holds out documents by their number.
    #[serde(rename = "1")]
    First,
    /// That of every new run.
    #[default]
    #[serde(rename = "2")]
    Second,
}

impl Edition {
    pub(crate) fn first() -> Self {
        Self::First
    }

    pub(crate) fn is_first(&self) -> bool {
        *self == Self::First
    }
}
