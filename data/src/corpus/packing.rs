//! Puts whole chats into sequences.

use std::collections::BTreeSet;
use std::ops::Range;

#[derive(Default)]
pub(super) struct Packing {
    /// The tokens of the chats in each sequence.
    pub sequences: Vec<Vec<Range<u64>>>,
    /// The chats that fit no sequence.
    pub overlong: u64,
    pub overlong_tokens: u64,
    /// The places that the longest chat takes.
    pub longest: u64,
    /// The places left in each sequence that has any, with its index.
    rooms: BTreeSet<(u64, usize)>,
}

impl Packing {
    /// Gives a chat to the fullest sequence that has room for it. Taking the longest first would leave even less room,
    /// but would sort the sequences by the length of their chats.
    pub fn add(&mut self, chat: Range<u64>, seq_len: u64) {
        // The last token is only a target.
        let places = (chat.end - chat.start).saturating_sub(1);
        self.longest = self.longest.max(places);
        if places > seq_len {
            self.overlong += 1;
            self.overlong_tokens += chat.end - chat.start;
        } else if places > 0 {
            let (room, sequence) =
                self.rooms.range((places, 0)..).next().copied().unwrap_or((seq_len, self.sequences.len()));
            self.sequences.resize(self.sequences.len().max(sequence + 1), Vec::new());
            self.sequences[sequence].push(chat);
            self.rooms.remove(&(room, sequence));
            self.rooms.extend((room > places).then_some((room - places, sequence)));
        }
    }

    /// The number of chats, and the places that they take.
    pub fn size(&self) -> (usize, u64) {
        let chats = self.sequences.iter().flatten();
        (chats.clone().count(), chats.map(|chat| chat.end - chat.start - 1).sum())
    }
}
