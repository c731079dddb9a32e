//! Draws the same normal values as `rand_distr`, at nearly twice its speed. That is most of the start of a large run.
//!
//! Its ziggurat takes 99 of 100 values from one random word: the low byte picks a layer, and the high bits a point across
//! it, which is kept if it lies under the layer above. That case is a tight loop here, and all others are left to it.

use std::array;
use std::sync::LazyLock;

use rand::{Rng, RngCore};
use rand_distr::StandardNormal;
use rand_pcg::Pcg64Mcg;

const LAYERS: usize = 256;
const FRACTION_BITS: u32 = 52;

/// The half width of each layer, and 0 above the top. The library tells them by what it makes of a known point.
static WIDTHS: LazyLock<[f64; LAYERS + 1]> = LazyLock::new(|| {
    let near_the_middle = 1 << 63 | 1 << 40;
    let width = |layer| Constant(near_the_middle | layer).sample::<f64, _>(StandardNormal) / point(near_the_middle);
    array::from_fn(|layer| if layer < LAYERS { width(layer as u64) } else { 0.0 })
});

/// Fills `values` with the next draws of `random`, with this standard `deviation`.
pub(crate) fn fill(values: &mut [f32], deviation: f32, mut random: Pcg64Mcg) {
    let widths = &*WIDTHS;
    for value in values {
        let before = random.clone();
        let word = random.next_u64();
        let layer = word as usize % LAYERS;
        let mut drawn = point(word) * widths[layer];
        if drawn.abs() >= widths[layer + 1] {
            (drawn, random) = draw_slowly(before);
        }
        *value = deviation * drawn as f32;
    }
}

/// It takes the generator by value, so that the loop can keep its own in registers.
#[cold]
#[inline(never)]
fn draw_slowly(mut random: Pcg64Mcg) -> (f64, Pcg64Mcg) {
    (random.sample(StandardNormal), random)
}

/// In `-1..1`.
fn point(word: u64) -> f64 {
    f64::from_bits(2f64.to_bits() | word >> (u64::BITS - FRACTION_BITS)) - 3.0
}

/// Gives one word for ever.
struct Constant(u64);

impl RngCore for Constant {
    fn next_u32(&mut self) -> u32 {
        self.0 as u32
    }

    fn next_u64(&mut self) -> u64 {
        self.0
    }

    fn fill_bytes(&mut self, bytes: &mut [u8]) {
        rand::rand_core::impls::fill_bytes_via_next(self, bytes);
    }
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;

    use super::*;

    #[test]
    fn the_values_are_the_librarys() {
        let (mut values, mut random) = (vec![0.0; 1 << 20], Pcg64Mcg::seed_from_u64(1));
        fill(&mut values, 0.02, random.clone());
        assert!(values.iter().all(|&value| value == 0.02 * random.sample::<f32, _>(StandardNormal)));
        assert!(values.iter().any(|value| value.abs() > 0.02 * 4.0), "some come from the tail");
    }
}
