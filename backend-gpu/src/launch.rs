//! Describes one launch: a kernel's variant, its grid, and the bytes of its arguments.

use fp8_core::abi::{Scales, View};
use fp8_core::{DType, ScaleLayout, Scaling};
use fp8_sdk::{Error, Result};

use crate::kernel::{File, Kernel};

/// The device address of a view's first element.
pub fn address(view: &View) -> u64 {
    view.buffer.0 + view.offset
}

/// The address of a view that may be absent, or null.
pub(crate) fn address_or_null(view: &Option<View>) -> u64 {
    view.as_ref().map_or(0, address)
}

pub(crate) fn scales_address(scales: &Scales) -> u64 {
    scales.buffer.0 + scales.offset
}

/// A kernel's `Matrix`: the address, and the stride of the rows.
pub fn matrix(view: &View) -> [u64; 2] {
    [address(view), view.strides[view.rank as usize - 2]]
}

/// A kernel's `Groups`.
pub(crate) fn groups(table: Option<&View>) -> [u64; 2] {
    table.map_or([0; 2], |table| [address(table), table.shape[0]])
}

/// A size as kernels take it, with room to round it up.
pub fn int(size: u64) -> Result<i32> {
    const LIMIT: u64 = (1 << 31) - (1 << 16);
    match size {
        ..=LIMIT => Ok(size as i32),
        _ => Err(Error::unsupported(format!("a size of {size} is above the GPU kernels' limit of {LIMIT}"))),
    }
}

/// A kernel's `Divisor`. Its quotients are exact below 2^31, as the multiplier is rounded up by less than one part in that.
pub(crate) fn divisor(size: u64) -> Result<[u32; 3]> {
    let value = int(size)? as u32;
    let shift = value.next_power_of_two().ilog2();
    Ok([value, (1u64 << (31 + shift)).div_ceil(size.max(1)) as u32, shift])
}

/// Refuses activations that are not BF16.
pub(crate) fn require_bf16(view: &View) -> Result<()> {
    match view.dtype {
        DType::BF16 => Ok(()),
        other => {
            Err(Error::unsupported(format!("GPU kernels keep activations in bf16, not {other}; the CPU has both")))
        }
    }
}

/// Whether a kernel can move each run of eight values along the last axis as whole 16-byte vectors.
pub fn vectors<'a>(views: impl IntoIterator<Item = &'a View>) -> bool {
    views.into_iter().all(|view| {
        let (Some(length), Some((&1, outer))) = (view.dims().last(), view.steps().split_last()) else { return false };
        let mut starts = outer.iter().map(|stride| stride * view.dtype.bytes()).chain([view.offset]);
        length.is_multiple_of(8) && starts.all(|bytes| bytes.is_multiple_of(16))
    })
}

/// A field of a kernel's `Arguments`. Addresses and 64-bit sizes are `u64`, and structs of them are arrays.
pub trait Argument {
    /// In bytes.
    const ALIGNMENT: usize;
    /// Appends its bytes.
    fn append_to(&self, bytes: &mut Vec<u8>);
}

macro_rules! plain_arguments {
    ($($type:ty)*) => {$(
        impl Argument for $type {
            const ALIGNMENT: usize = size_of::<Self>();
            fn append_to(&self, bytes: &mut Vec<u8>) {
                bytes.extend(self.to_le_bytes());
            }
        }
    )*};
}
plain_arguments!(u64 u32 i32 f32);

impl<T: Argument, const N: usize> Argument for [T; N] {
    const ALIGNMENT: usize = T::ALIGNMENT;
    fn append_to(&self, bytes: &mut Vec<u8>) {
        self.iter().for_each(|element| element.append_to(bytes));
    }
}

/// One launch of a kernel.
#[derive(Clone)]
pub struct Launch {
    pub(crate) kernel: Kernel,
    pub(crate) blocks: u64,
    pub(crate) arguments: Vec<u8>,
}

impl Launch {
    /// `vectors` is the kernel's `VECTORS`.
    pub fn new(name: &'static str, files: &'static [File], threads: u32, vectors: bool) -> Self {
        let kernel = Kernel { name, files, threads, constants: Vec::with_capacity(24), fields: Vec::with_capacity(20) };
        Self { kernel, blocks: 1, arguments: Vec::with_capacity(384) }.constant("VECTORS", vectors)
    }

    /// What it launches.
    pub fn kernel(&self) -> &Kernel {
        &self.kernel
    }

    /// The kernel's one parameter.
    pub fn arguments(&self) -> &[u8] {
        &self.arguments
    }

    /// Sets the size of the grid.
    pub fn blocks(self, blocks: u64) -> Self {
        Self { blocks, ..self }
    }

    /// Enough blocks for this many threads.
    pub fn threads_in_all(self, threads: u64) -> Self {
        let blocks = threads.div_ceil(self.kernel.threads.into());
        self.blocks(blocks)
    }

    /// Adds a constant to the source.
    pub fn constant(mut self, name: &'static str, value: impl Into<u32>) -> Self {
        self.kernel.constants.push(([name, ""], value.into()));
        self
    }

    /// Adds the number of a view's type as a constant.
    pub fn dtype(self, name: &'static str, view: &View) -> Self {
        self.constant(name, view.dtype.0)
    }

    /// The constants `name`, `name_DOWN`, `name_ACROSS`, `name_RULE` and `name_TILED`.
    pub fn scheme(mut self, name: &'static str, dtype: DType, scales: Scales) -> Self {
        let (Scaling { unit, rule }, tiled) = (scales.scaling, u32::from(scales.layout == ScaleLayout::TILED));
        let values =
            [("", dtype.0), ("_DOWN", unit.rows), ("_ACROSS", unit.columns), ("_RULE", rule.0), ("_TILED", tiled)];
        self.kernel.constants.extend(values.map(|(suffix, value)| ([name, suffix], value)));
        self
    }

    /// The next field of `Arguments`.
    pub fn argument<T: Argument>(mut self, field: &'static str, value: T) -> Self {
        let end = self.kernel.fields.last().map_or(0, |(_, offset, size)| offset + size);
        let offset = end.next_multiple_of(T::ALIGNMENT);
        self.arguments.resize(offset, 0);
        value.append_to(&mut self.arguments);
        self.kernel.fields.push((field, offset, self.arguments.len() - offset));
        self.arguments.resize(self.arguments.len().next_multiple_of(8), 0);
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_divisor_is_exact_on_both_sides_of_the_highest_multiple() {
        const LARGEST: u64 = (1 << 31) - 1;
        for size in (1..5000).chain((12..31).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1])) {
            let ([_, multiplier, shift], multiple) = (divisor(size).unwrap(), LARGEST / size * size);
            for number in [0, size - 1, size, multiple - 1, multiple, LARGEST] {
                assert_eq!((2 * number * u64::from(multiplier)) >> 32 >> shift, number / size, "{number} / {size}");
            }
        }
    }
}
