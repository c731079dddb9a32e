//! The order in which training takes windows.

use rand::seq::SliceRandom;

use crate::random::{Purpose, generator};

/// Every window once in each epoch. The order depends on the seed and the position alone, not on the batch size.
pub(crate) struct Order {
    /// `None` keeps the order of the files.
    seed: Option<u64>,
    epoch: Option<u64>,
    windows: Vec<usize>,
}

impl Order {
    pub fn new(windows: usize, seed: Option<u64>) -> Self {
        Self { seed, epoch: None, windows: (0..windows).collect() }
    }

    /// The window that comes after `position` others.
    pub fn window(&mut self, position: u64) -> usize {
        let count = self.windows.len() as u64;
        let epoch = position / count;
        if let Some(seed) = self.seed
            && self.epoch.replace(epoch) != Some(epoch)
        {
            self.windows.sort_unstable();
            self.windows.shuffle(&mut generator(seed, Purpose::Shuffle, epoch));
        }
        self.windows[(position % count) as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn epoch(order: &mut Order, number: u64) -> Vec<usize> {
        (number * 20..number * 20 + 20).map(|position| order.window(position)).collect()
    }

    #[test]
    fn each_epoch_is_a_new_permutation_that_depends_on_the_seed_alone() {
        let mut order = Order::new(20, Some(1));
        let (first, mut second) = (epoch(&mut order, 0), epoch(&mut order, 1));
        assert_ne!(first, second);
        assert_ne!(first, epoch(&mut Order::new(20, Some(2)), 0));
        assert_eq!(second, epoch(&mut Order::new(20, Some(1)), 1));
        second.sort_unstable();
        assert_eq!(second, epoch(&mut Order::new(20, None), 3));
    }
}
