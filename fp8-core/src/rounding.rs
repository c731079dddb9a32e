//! Rounding f32 to BF16: to nearest, and stochastically for optimizer state.

/// The bits of the BF16 nearest to `value`, ties to even. A NaN stays one.
#[inline(always)]
pub const fn round_to_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    let nearest = bits.wrapping_add(0x7FFF + ((bits >> 16) & 1));
    ((if value.is_nan() { bits | QUIET } else { nearest }) >> 16) as u16
}

/// The bits of one of the two BF16s around `value`. Over uniform `noise`, their mean is `value`.
///
/// Non-finite values pass unchanged.
#[inline(always)]
pub const fn round_stochastically(value: f32, noise: u16) -> u16 {
    let bits = value.to_bits();
    let unchanged = if value.is_nan() { bits | QUIET } else { bits };
    ((if value.is_finite() { bits.wrapping_add(noise as u32) } else { unchanged }) >> 16) as u16
}

/// The value of a BF16's bits.
#[inline(always)]
pub const fn widen_bf16(bits: u16) -> f32 {
    f32::from_bits((bits as u32) << 16)
}

const QUIET: u32 = 1 << 22;

/// The noise for one element's optimizer update. Every backend draws the same, so runs can move between them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RoundingNoise {
    /// For the weight.
    pub weight: u16,
    /// For the first moment.
    pub first_moment: u16,
    /// For the second moment.
    pub second_moment: u16,
}

impl RoundingNoise {
    /// The noise of the element with the logical `index`, in the step with `seed`.
    #[inline(always)]
    pub const fn new(seed: u32, index: u64) -> Self {
        const GOLDEN: u32 = 0x9E37_79B9;
        let a = mix(index as u32 ^ mix(seed.wrapping_add(((index >> 32) as u32).wrapping_mul(GOLDEN))));
        let b = mix(a.wrapping_add(GOLDEN));
        Self { weight: a as u16, first_moment: (a >> 16) as u16, second_moment: b as u16 }
    }
}

#[inline(always)]
const fn mix(mut x: u32) -> u32 {
    x = (x ^ (x >> 16)).wrapping_mul(0x7FEB_352D);
    x = (x ^ (x >> 15)).wrapping_mul(0x846C_A68B);
    x ^ (x >> 16)
}
