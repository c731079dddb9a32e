//! Which documents `--val-fraction` holds out.

use std::ops::Range;

/// The most stretches that are held out. They sample a corpus that is sorted by source, and their list stays short.
const STRETCHES: u64 = 1024;

/// Pairs of a stretch to train on and the one after it to hold out, `held` documents in all, evenly spread.
///
/// It depends on no seed, so runs that differ in theirs validate on the same text.
pub(super) fn stretches(documents: u64, held: u64) -> impl Iterator<Item = [Range<u64>; 2]> {
    let (kept, count) = (documents - held, held.min(STRETCHES));
    let share = move |total: u64, parts: u64| (u128::from(total) * u128::from(parts) / u128::from(count)) as u64;
    (0..count).map(move |index| {
        let start = share(kept, index) + share(held, index);
        let middle = share(kept, index + 1) + share(held, index);
        [start..middle, middle..share(kept, index + 1) + share(held, index + 1)]
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_document_is_on_one_side() {
        assert!(stretches(10, 2).eq([[0..4, 4..5], [5..9, 9..10]]));
        for (documents, held) in [(2, 1), (7, 6), (5000, 2500), (100_000, 1025), (u64::MAX, u64::MAX - 1)] {
            let all: Vec<_> = stretches(documents, held).collect();
            let ends = all.as_flattened().iter().try_fold(0, |end, next| (next.start == end).then_some(next.end));
            assert_eq!((ends, all.iter().map(|[_, held]| held.end - held.start).sum()), (Some(documents), held));
        }
    }
}
