//! Cuts a long text into chunks that can be tokenized apart, with the ids that the whole would have.
//!
//! A tokenizer takes a hundred times the size of its text in memory, so no long text may reach it whole. A cut is made
//! only where the tokenizer is seen to end a token. The chunk after it begins with a little of the text before, whose
//! tokens are dropped, so that it is not taken for the start of a text.

use std::ops::Range;

use crate::error::Result;

/// The bytes of a chunk, before the search for its end.
pub(crate) const CHUNK_BYTES: usize = 1 << 16;
/// The bytes in which a cut is looked for, and the most places of each kind that are tried.
const SEARCH: usize = 1 << 12;
const TRIES: usize = 8;
/// The bytes on each side of a cut that the tokenizer sees.
const MARGIN: usize = 128;

pub(crate) struct Cut {
    /// Where the first chunk ends.
    pub end: usize,
    /// Where the next begins, which is earlier.
    pub next: usize,
    /// The tokens at the start of the next that belong to the first.
    pub repeated: usize,
}

impl Cut {
    /// The first cut of `text`, unless it is short enough. `encode` gives the ids of some of its bytes.
    pub fn find(text: &str, encode: impl Fn(Range<usize>) -> Result<Vec<u32>>) -> Result<Option<Self>> {
        if text.len() <= CHUNK_BYTES + SEARCH + 2 * MARGIN {
            return Ok(None);
        }
        let first = text.floor_char_boundary(CHUNK_BYTES);
        for place in places(text, first) {
            let (start, end) = (text.floor_char_boundary(place - MARGIN), text.floor_char_boundary(place + MARGIN));
            let before = encode(start..place)?;
            if encode(start..end)?.starts_with(&before) {
                return Ok(Some(Self { end: place, next: start, repeated: before.len() }));
            }
        }
        // Where no token is seen to end, as in one letter repeated for pages, the next chunk starts afresh.
        Ok(Some(Self { end: first, next: first, repeated: 0 }))
    }
}

/// Where tokens are likely to end, the likeliest first: before a space, at the edge of a word, or anywhere.
fn places(text: &str, first: usize) -> impl Iterator<Item = usize> {
    let kinds: [fn(char, char) -> bool; 3] = [
        |before, after| !before.is_whitespace() && after.is_whitespace(),
        |before, after| before.is_alphanumeric() != after.is_alphanumeric(),
        |_, _| true,
    ];
    let searched = &text[first..text.floor_char_boundary(first + SEARCH)];
    kinds.into_iter().flat_map(move |suits| {
        let pairs = searched.chars().zip(searched.char_indices().skip(1));
        pairs.filter(move |&(before, (_, after))| suits(before, after)).map(move |(_, (at, _))| first + at).take(TRIES)
    })
}
