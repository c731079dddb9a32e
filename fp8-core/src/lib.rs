//! FP8 formats, scaling, recipes and the plugin ABI, without `std` or allocation.

#![cfg_attr(not(any(test, feature = "layout")), no_std)]

pub mod abi;
mod architecture;
mod format;
mod history;
mod recipe;
mod rounding;
mod scale;

pub use abi::{DType, Flavor, ScaleGrid, ScaleLayout, ScaleRule, Scaling, Unit};
pub use architecture::{Architecture, Capacity, Card, Peaks};
pub use format::{E8M0, Format, Role};
pub use history::AmaxHistory;
pub use recipe::{Product, Products, Quantization, Recipe, UnknownRecipe};
pub use rounding::{RoundingNoise, round_stochastically, round_to_bf16, widen_bf16};
pub use scale::{Scale, amax, dequantize, larger_magnitude, quantize};
