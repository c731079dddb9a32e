//! Independent random streams from a run's one seed.

use rand::SeedableRng;
use rand_pcg::Pcg64Mcg;

/// What a stream is for. The numbers are part of what a seed means.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Weights = 1,
    Shuffle = 2,
    Rounding = 3,
    Sampling = 4,
    BenchmarkTokens = 5,
}

/// The `index`th stream for `purpose`.
pub(crate) fn generator(seed: u64, purpose: Purpose, index: u64) -> Pcg64Mcg {
    Pcg64Mcg::seed_from_u64(key(seed, purpose, index))
}

/// The number that stands for that stream.
pub(crate) fn key(seed: u64, purpose: Purpose, index: u64) -> u64 {
    mix(mix(mix(seed) ^ purpose as u64) ^ index)
}

/// SplitMix64's step, so that neighbouring inputs give unrelated outputs.
pub(crate) fn mix(x: u64) -> u64 {
    let x = x.wrapping_add(0x9E37_79B9_7F4A_7C15);
    let x = (x ^ x >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let x = (x ^ x >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    x ^ x >> 31
}
