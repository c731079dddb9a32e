//! From a scale block's values to its scale and its bytes.

use crate::{E8M0, Format, ScaleRule};

/// The least amax that f32 scales are computed from, so that a scale block of zeros has a finite scale.
const LEAST_AMAX: f32 = 1e-12;

const MANTISSA: u32 = (1 << 23) - 1;

/// The largest magnitude among `values`, or zero if there are none. NaN if any of them is NaN.
#[inline(always)]
pub fn amax(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |so_far, &value| larger_magnitude(so_far, value))
}

/// The larger of `|a|` and `|b|`. Unlike `f32::max` it keeps a NaN, by comparing the bits.
#[inline(always)]
pub fn larger_magnitude(a: f32, b: f32) -> f32 {
    f32::from_bits(a.abs().to_bits().max(b.abs().to_bits()))
}

/// The scale of one block, in both directions. Both are NaN if the block holds a NaN or an infinity.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scale {
    /// What a value is multiplied by before it is cast to FP8.
    pub multiplier: f32,
    /// What is kept beside the bytes, and multiplies a decoded value. Under an MX rule, [`E8M0`] holds it exactly.
    pub stored: f32,
}

impl Scale {
    /// The scale under which a block whose largest magnitude is `amax` fills `format`.
    #[inline(always)]
    pub fn new(amax: f32, format: Format, rule: ScaleRule) -> Self {
        if !amax.is_finite() {
            return Self { multiplier: f32::NAN, stored: f32::NAN };
        }
        if rule == ScaleRule::MX_CEIL || rule == ScaleRule::MX_FLOOR {
            let (amax, largest) = (amax.abs().to_bits(), format.largest().to_bits());
            let round_up = rule == ScaleRule::MX_CEIL && amax & MANTISSA > largest & MANTISSA;
            let byte = (127 + (amax >> 23) + u32::from(round_up)).saturating_sub(largest >> 23) as u8;
            return Self { multiplier: E8M0(254 - byte).decode(), stored: E8M0(byte).decode() };
        }
        let exact = format.largest() / amax.abs().max(LEAST_AMAX);
        let multiplier =
            if rule == ScaleRule::POWER_OF_TWO { f32::from_bits(exact.to_bits() & !MANTISSA) } else { exact };
        Self { multiplier, stored: 1.0 / multiplier }
    }
}

/// Quantizes `values` as one scale block into `codes`, and returns its scale.
///
/// ```
/// use fp8_core::{Format, ScaleRule, dequantize, quantize};
///
/// let (mut codes, mut restored) = ([0; 3], [0.0; 3]);
/// let scale = quantize(&[1.0, 0.5, -0.25], Format::E4M3FN, ScaleRule::POWER_OF_TWO, &mut codes);
/// dequantize(&codes, Format::E4M3FN, scale.stored, &mut restored);
/// assert_eq!((scale.multiplier, restored), (256.0, [1.0, 0.5, -0.25]));
/// ```
///
/// # Panics
/// If the slices differ in length.
pub fn quantize(values: &[f32], format: Format, rule: ScaleRule, codes: &mut [u8]) -> Scale {
    assert_eq!(values.len(), codes.len(), "one code per value");
    let scale = Scale::new(amax(values), format, rule);
    for (code, value) in codes.iter_mut().zip(values) {
        *code = format.encode(value * scale.multiplier);
    }
    scale
}

/// Writes the values of one scale block, given its `codes` and its `stored` scale.
///
/// # Panics
/// If the slices differ in length.
pub fn dequantize(codes: &[u8], format: Format, stored: f32, values: &mut [f32]) {
    assert_eq!(values.len(), codes.len(), "one value per code");
    for (value, &code) in values.iter_mut().zip(codes) {
        *value = format.decode(code) * stored;
    }
}
