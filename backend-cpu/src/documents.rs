//! Attention over documents is attention over each in turn.

use std::ops::Range;

use crate::array::Array;

/// The tokens of each document of the sequence `b`, which is one without a table. Whatever the table holds, they cover
/// the sequence once.
pub fn of(table: Option<Array>, b: usize, tokens: usize) -> Vec<Range<usize>> {
    let entries =
        table.iter().flat_map(|table| (0..table.dims::<1>()[0]).map(move |index| table.read::<i32, 1>([index])));
    let mut ends = vec![0];
    for end in entries.filter_map(|entry| usize::try_from(entry).ok()?.checked_sub(b * tokens)).chain([tokens]) {
        ends.extend((ends[ends.len() - 1] < end && end <= tokens).then_some(end));
    }
    ends.windows(2).map(|pair| pair[0]..pair[1]).collect()
}
