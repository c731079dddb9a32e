//! Cuts documents into pieces that threads can tokenize apart, with the ids that the whole document would have.
//!
//! A tokenizer takes a hundred times the size of its text in memory, so no long document may reach it whole. A cut is
//! made only where the tokenizer is seen to end a token. The piece after it begins with a little of the text before,
//! whose tokens are dropped, so that it is not taken for the start of a text.

use std::path::PathBuf;
use std::sync::mpsc::SyncSender;

use crate::chat::Chat;
use crate::error::{Error, Result};
use crate::tokenizer::Tokenizer;

/// The bytes of a piece, before the search for its end.
const PIECE: usize = 1 << 16;
/// The bytes in which a cut is looked for, and the most places of each kind that are tried.
const SEARCH: usize = 1 << 12;
const TRIES: usize = 8;
/// The bytes on each side of a cut that the tokenizer sees.
const MARGIN: usize = 128;
/// The pieces that each thread gets at once.
const PIECES_PER_THREAD: usize = 16;

#[derive(Default)]
pub(super) struct Piece {
    text: String,
    /// The tokens at the start of `text` that belong to the piece before.
    repeated: usize,
    pub continues: bool,
    pub ends: bool,
    /// A whole chat, in place of all the above.
    pub chat: Option<Box<ChatLine>>,
}

pub(super) struct ChatLine {
    pub chat: Chat,
    pub path: PathBuf,
    pub number: u64,
}

impl Piece {
    pub fn ids(&self, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        let mut ids = tokenizer.encode_bare(&self.text)?;
        ids.drain(..self.repeated.min(ids.len()));
        Ok(ids)
    }
}

pub(super) struct Cutter<'a> {
    tokenizer: &'a Tokenizer,
    piece: Piece,
    batch: Vec<Piece>,
    batch_bytes: usize,
    batches: SyncSender<Vec<Piece>>,
}

impl<'a> Cutter<'a> {
    pub fn new(tokenizer: &'a Tokenizer, batches: SyncSender<Vec<Piece>>) -> Self {
        Self { tokenizer, piece: Piece::default(), batch: Vec::new(), batch_bytes: 0, batches }
    }

    /// Takes more of the current document. The cuts do not depend on how its text arrives.
    pub fn push(&mut self, mut text: &str) -> Result<()> {
        while !text.is_empty() {
            let (head, rest) = text.split_at(text.floor_char_boundary(PIECE));
            self.piece.text += head;
            text = rest;
            while self.piece.text.len() > PIECE + SEARCH + 2 * MARGIN {
                let next = self.cut()?;
                self.queue(next)?;
            }
        }
        Ok(())
    }

    pub fn end_document(&mut self) -> Result<()> {
        self.piece.ends = true;
        self.queue(Piece::default())
    }

    /// Takes a chat, between documents, from a line of so many `bytes`.
    pub fn push_chat(&mut self, line: ChatLine, bytes: usize) -> Result<()> {
        // Parsed JSON is several times its text.
        self.batch_bytes += 4 * bytes;
        self.piece.chat = Some(line.into());
        self.end_document()
    }

    /// Hands on the pieces so far.
    pub fn flush(&mut self) -> Result<()> {
        self.batch_bytes = 0;
        self.batches.send(std::mem::take(&mut self.batch)).map_err(|_| Error::Run("tokenizing has ended".into()))
    }

    fn queue(&mut self, next: Piece) -> Result<()> {
        self.batch_bytes += self.piece.text.len() + size_of::<Piece>();
        self.batch.push(std::mem::replace(&mut self.piece, next));
        let full = self.batch_bytes >= rayon::current_num_threads() * PIECES_PER_THREAD * PIECE;
        if full { self.flush() } else { Ok(()) }
    }

    /// Shortens the current piece, and gives the next.
    fn cut(&mut self) -> Result<Piece> {
        let text = &self.piece.text;
        let first = text.floor_char_boundary(PIECE);
        // Where no token is seen to end, as in one letter repeated for pages, the next piece starts afresh.
        let (mut cut, mut from, mut repeated) = (first, first, 0);
        for place in places(text, first) {
            let (start, end) = (text.floor_char_boundary(place - MARGIN), text.floor_char_boundary(place + MARGIN));
            let before = self.tokenizer.encode_bare(&text[start..place])?;
            if self.tokenizer.encode_bare(&text[start..end])?.starts_with(&before) {
                (cut, from, repeated) = (place, start, before.len());
                break;
            }
        }
        let next = Piece { text: text[from..].to_owned(), repeated, continues: true, ..Piece::default() };
        self.piece.text.truncate(cut);
        self.piece.text.shrink_to_fit();
        Ok(next)
    }
}

/// Where tokens are likely to end, the likeliest first: before a space, at the edge of a word, or anywhere.
fn places(text: &str, first: usize) -> impl Iterator<Item = usize> {
    let kinds: [fn(char, char) -> bool; 3] = [
        |before, after| !before.is_whitespace() && after.is_whitespace(),
        |before, after| before.is_alphanumeric() != after.is_alphanumeric(),
        |_, _| true,
    ];
    let window = &text[first..text.floor_char_boundary(first + SEARCH)];
    kinds.into_iter().flat_map(move |suits| {
        let pairs = window.chars().zip(window.char_indices().skip(1));
        pairs.filter(move |&(before, (_, after))| suits(before, after)).map(move |(_, (at, _))| first + at).take(TRIES)
    })
}
