//! FP8 formats, scaling, recipes and the plugin ABI, without `std` or allocation.

#![cfg_attr(not(any(test, feature = "layout")), no_std)]

pub mod abi;

pub use abi::{DType, Flavor, ScaleGrid, ScaleLayout, ScaleRule, Scaling, Unit};
