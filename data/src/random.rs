//! The keys of independent random streams from a run's one seed.

/// The purpose of the streams that shuffle the data. `fp8-models` numbers the others.
pub const SHUFFLE: u64 = 2;

/// The number that stands for the `index`th stream for `purpose`.
pub fn key(seed: u64, purpose: u64, index: u64) -> u64 {
    mix(mix(mix(seed) ^ purpose) ^ index)
}

/// SplitMix64's step, so that neighbouring inputs give unrelated outputs.
pub(crate) fn mix(x: u64) -> u64 {
    let x = x.wrapping_add(0x9E37_79B9_7F4A_7C15);
    let x = (x ^ x >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let x = (x ^ x >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    x ^ x >> 31
}
