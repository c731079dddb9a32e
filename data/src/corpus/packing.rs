//! Puts whole chats into windows.

use std::collections::BTreeSet;
use std::ops::Range;

#[derive(Default)]
pub(super) struct Packing {
    /// The tokens of the chats in each window.
    pub windows: Vec<Vec<Range<u64>>>,
    /// The chats that fit no window.
    pub overlong: u64,
    /// The places that the longest chat takes.
    pub longest: u64,
    /// The places left in each window that has any, with its index.
    rooms: BTreeSet<(u64, usize)>,
}

impl Packing {
    /// Gives a chat to the fullest window that has room for it. Taking the longest first would leave even less room,
    /// but would sort the windows by the length of their chats.
    pub fn add(&mut self, chat: Range<u64>, seq_len: u64) {
        // The last token is only a target.
        let places = (chat.end - chat.start).saturating_sub(1);
        self.longest = self.longest.max(places);
        if places > seq_len {
            self.overlong += 1;
        } else if places > 0 {
            let (room, window) =
                self.rooms.range((places, 0)..).next().copied().unwrap_or((seq_len, self.windows.len()));
            self.windows.resize(self.windows.len().max(window + 1), Vec::new());
            self.windows[window].push(chat);
            self.rooms.remove(&(room, window));
            self.rooms.extend((room > places).then_some((room - places, window)));
        }
    }

    /// The number of chats, and the places that they take.
    pub fn size(&self) -> (usize, u64) {
        let chats = self.windows.iter().flatten();
        (chats.clone().count(), chats.map(|chat| chat.end - chat.start - 1).sum())
    }
}
