//! Places blocks in a range of bytes.
//!
//! A block goes in the smallest hole that holds it, else on top. The capacity only ever refuses a block and never
//! moves one, so an arena as large as an unbounded one's high-water mark repeats its every choice.

use std::collections::{BTreeMap, BTreeSet};

/// Every block starts at a multiple of this, which suits each vendor library.
pub(crate) const ALIGNMENT: u64 = 256;

#[derive(Debug)]
pub(crate) struct Arena {
    capacity: u64,
    top: u64,
    high_water: u64,
    /// The gaps below `top`, from offset to size. No two touch, and none touches `top`.
    holes: BTreeMap<u64, u64>,
    /// The same gaps as `(size, offset)`.
    by_size: BTreeSet<(u64, u64)>,
}

impl Arena {
    pub fn new(capacity: u64) -> Self {
        Self { capacity, top: 0, high_water: 0, holes: BTreeMap::new(), by_size: BTreeSet::new() }
    }

    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    pub fn high_water(&self) -> u64 {
        self.high_water
    }

    pub fn is_empty(&self) -> bool {
        self.top == 0
    }

    /// The offset of a new block, if there is room. `size` is a positive multiple of [`ALIGNMENT`].
    pub fn take(&mut self, size: u64) -> Option<u64> {
        if let Some(&(hole, offset)) = self.by_size.range((size, 0)..).next() {
            self.remove_hole(offset, hole);
            if hole > size {
                self.add_hole(offset + size, hole - size);
            }
            return Some(offset);
        }
        let offset = self.top;
        self.top = offset.checked_add(size).filter(|&end| end <= self.capacity)?;
        self.high_water = self.high_water.max(self.top);
        Some(offset)
    }

    /// Takes back a block that [`take`](Self::take) gave.
    pub fn give_back(&mut self, offset: u64, size: u64) {
        let (mut start, mut end) = (offset, offset + size);
        if let Some((&before, &hole)) = self.holes.range(..start).next_back()
            && before + hole == start
        {
            self.remove_hole(before, hole);
            start = before;
        }
        if let Some(&hole) = self.holes.get(&end) {
            self.remove_hole(end, hole);
            end += hole;
        }
        if end == self.top { self.top = start } else { self.add_hole(start, end - start) }
    }

    fn add_hole(&mut self, offset: u64, size: u64) {
        self.holes.insert(offset, size);
        self.by_size.insert((size, offset));
    }

    fn remove_hole(&mut self, offset: u64, size: u64) {
        self.holes.remove(&offset);
        self.by_size.remove(&(size, offset));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Each entry takes so many units, then perhaps gives a live block back.
    fn scripts() -> impl Strategy<Value = Vec<(u64, Option<Index>)>> {
        prop::collection::vec((1..40u64, any::<Option<Index>>()), 1..80)
    }

    /// The offsets that the arena gave, or `None` if it ran out. Checks that no two live blocks overlap.
    fn play(arena: &mut Arena, script: &[(u64, Option<Index>)]) -> Option<Vec<u64>> {
        let (mut live, mut offsets) = (Vec::<(u64, u64)>::new(), Vec::new());
        for (units, freed) in script {
            let size = units * ALIGNMENT;
            let offset = arena.take(size)?;
            assert!(offset.is_multiple_of(ALIGNMENT) && offset + size <= arena.high_water());
            assert!(live.iter().all(|&(start, length)| offset + size <= start || start + length <= offset));
            live.push((offset, size));
            offsets.push(offset);
            if let Some(index) = freed {
                let (offset, size) = live.swap_remove(index.index(live.len()));
                arena.give_back(offset, size);
            }
        }
        live.into_iter().for_each(|(offset, size)| arena.give_back(offset, size));
        Some(offsets)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn blocks_never_overlap_and_all_space_comes_back(script in scripts()) {
            let mut arena = Arena::new(u64::MAX);
            prop_assert!(play(&mut arena, &script).is_some());
            prop_assert!(arena.is_empty() && arena.holes.is_empty() && arena.by_size.is_empty());
        }

        #[test]
        fn the_high_water_mark_is_exactly_enough(script in scripts()) {
            let mut unbounded = Arena::new(u64::MAX);
            let offsets = play(&mut unbounded, &script);
            prop_assert_eq!(play(&mut Arena::new(unbounded.high_water()), &script), offsets);
            prop_assert_eq!(play(&mut Arena::new(unbounded.high_water() - 1), &script), None);
        }
    }
}
