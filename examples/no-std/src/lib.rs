//! Keeps values as MXFP8 with `fp8-core` alone: no `std`, no allocation and no device.
//!
//! ```
//! use fp8_example_no_std::Block;
//!
//! let values = core::array::from_fn(|i| i as f32 - 16.0);
//! assert_eq!(Block::new(&values).values(), values);
//! assert_eq!(size_of::<Block>(), 33);
//! ```

#![no_std]

use fp8_core::{E8M0, Format, ScaleRule, dequantize, quantize};

/// 32 values that share a power of two.
pub struct Block {
    codes: [u8; 32],
    scale: E8M0,
}

impl Block {
    /// Rounds `values` to E4M3, under the least scale at which none saturates.
    pub fn new(values: &[f32; 32]) -> Self {
        let mut codes = [0; 32];
        let scale = quantize(values, Format::E4M3FN, ScaleRule::MX_CEIL, &mut codes);
        Self { codes, scale: E8M0::encode(scale.stored) }
    }

    /// What the bytes stand for.
    pub fn values(&self) -> [f32; 32] {
        let mut values = [0.0; 32];
        dequantize(&self.codes, Format::E4M3FN, self.scale.decode(), &mut values);
        values
    }
}
