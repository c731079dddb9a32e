//! The rows of each expert in a matrix.

use std::iter::zip;
use std::ops::Range;

use fp8_core::Quantization;
use fp8_core::abi::GROUP_ALIGNMENT;
use fp8_host::Tensor;

use crate::rig::{Checked, Rig};

const ALIGNMENT: usize = GROUP_ALIGNMENT as usize;

#[derive(Clone, Copy, PartialEq)]
pub struct Groups {
    pub name: &'static str,
    pub lengths: &'static [usize],
}

impl Groups {
    /// Across two blocks, empty, nearly all padding, without any, and empty at the end.
    pub const UNEVEN: Self = Self { name: "uneven", lengths: &[130, 0, 3, 128, 0] };
    pub const ONE_HAS_ALL: Self = Self { name: "one_has_all", lengths: &[0, 0, 140, 0] };
    /// More tiles than a GPU has multiprocessors, at a few hundred columns.
    pub const LARGE: Self = Self { name: "large", lengths: &[700, 1, 0, 1500, 129, 384, 255, 900, 500] };

    /// Each group's own rows.
    pub fn ranges(self) -> impl Iterator<Item = Range<usize>> {
        self.lengths.iter().scan(0, |next, &length| {
            let start = *next;
            *next += length.next_multiple_of(ALIGNMENT);
            Some(start..start + length)
        })
    }

    /// Where the group of each row starts, up to the first spare row.
    pub fn starts(self) -> Vec<usize> {
        self.ranges().flat_map(|rows| vec![rows.start; rows.len().next_multiple_of(ALIGNMENT)]).collect()
    }

    /// The height of the matrix, which has one block of spare rows.
    pub const fn rows(self) -> usize {
        let (mut rows, mut group) = (ALIGNMENT, 0);
        while group < self.lengths.len() {
            (rows, group) = (rows + self.lengths[group].next_multiple_of(ALIGNMENT), group + 1);
        }
        rows
    }

    pub fn table(self) -> Vec<i32> {
        self.ranges().flat_map(|rows| [rows.start as i32, rows.len() as i32]).collect()
    }

    pub fn upload(self, rig: &mut Rig) -> Checked<Tensor> {
        rig.integers(&[self.lengths.len(), 2], &self.table())
    }

    /// Zeroes the padding of a matrix, and fills its spare rows with NaN.
    pub fn pad(self, values: &mut [f32]) {
        let width = values.len() / self.rows();
        for Range { end, .. } in self.ranges() {
            values[end * width..end.next_multiple_of(ALIGNMENT) * width].fill(0.0);
        }
        values[(self.rows() - ALIGNMENT) * width..].fill(f32::NAN);
    }

    /// A padded matrix whose groups differ in size, so that a scale from the wrong one shows.
    pub fn uneven(self, rig: &mut Rig, width: usize) -> Vec<f32> {
        let mut values = rig.uneven([self.rows(), width]);
        for (rows, size) in zip(self.ranges(), [1.0, 0.4, 2.5].into_iter().cycle()) {
            values[rows.start * width..rows.end * width].iter_mut().for_each(|value| *value *= size);
        }
        self.pad(&mut values);
        values
    }
}

/// The quantization of a matrix whose rows, or else whose columns, are in groups.
pub fn within_groups(mut quantization: Quantization, transposed: bool) -> Quantization {
    let unit = &mut quantization.scaling.unit;
    *unit = if transposed { unit.transposed().within_group().transposed() } else { unit.within_group() };
    quantization
}
