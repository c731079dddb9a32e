//! A typed, strided window on device memory.

use core::fmt;

use super::{Buffer, DType, Growable, ScaleGrid, ScaleLayout, Scaling};

/// The most axes that a view can have.
pub const MAX_RANK: usize = 4;

/// Each row of a quantized view starts at a multiple of this many bytes, and is padded to one with zeros by whatever
/// writes it. So a GEMM may sum over the padding, as tensor cores do.
pub const ROW_ALIGNMENT: u64 = 16;

/// The scales of a quantized view. All zero in any other view.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct Scales {
    /// The allocation that holds them.
    pub buffer: Buffer,
    /// Bytes from its start; a multiple of 16.
    pub offset: u64,
    /// Their scale blocks, in this view's own rows and columns, and their rule.
    pub scaling: Scaling,
    /// Their order.
    pub layout: ScaleLayout,
}

impl Scales {
    /// The type in which they are stored.
    pub const fn dtype(&self) -> DType {
        if matches!(self.layout, ScaleLayout::TILED) { DType::E8M0 } else { self.scaling.rule.dtype() }
    }
}

/// A typed, strided window on device memory.
///
/// A view of an FP8 type is *quantized*: a matrix, or a stack of matrices that each have their own scales. An element
/// stands for its decoded byte times the stored scale of its scale block.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct View {
    size: u64,
    /// The allocation.
    pub buffer: Buffer,
    /// Bytes from its start to the first element.
    pub offset: u64,
    /// The type of the elements.
    pub dtype: DType,
    /// The number of axes.
    pub rank: u32,
    /// The length of each axis, outermost first; zero past `rank`.
    pub shape: [u64; MAX_RANK],
    /// Elements from one index to the next along each axis; zero past `rank`.
    pub strides: [u64; MAX_RANK],
    /// The scales, if the view is quantized.
    pub scales: Scales,
}

// SAFETY: `repr(C)`, starts with its size, holds only integers.
unsafe impl Growable for View {}

impl View {
    /// Row-major elements without gaps, but for the padding of quantized rows.
    ///
    /// # Panics
    /// If `shape` has more than [`MAX_RANK`] axes.
    pub fn packed(buffer: Buffer, offset: u64, dtype: DType, shape: &[u64]) -> Self {
        let (mut padded_shape, mut strides, mut stride) = ([0; MAX_RANK], [0; MAX_RANK], 1u64);
        padded_shape[..shape.len()].copy_from_slice(shape);
        for (axis, &length) in shape.iter().enumerate().rev() {
            strides[axis] = stride;
            let alignment = if dtype.is_fp8() && axis + 1 == shape.len() { ROW_ALIGNMENT } else { 1 };
            stride = stride.saturating_mul(length.div_ceil(alignment).saturating_mul(alignment));
        }
        let (size, rank) = (size_of::<Self>() as u64, shape.len() as u32);
        Self { size, buffer, offset, dtype, rank, shape: padded_shape, strides, scales: Scales::default() }
    }

    /// The length of each axis.
    pub fn dims(&self) -> &[u64] {
        &self.shape[..MAX_RANK.min(self.rank as usize)]
    }

    /// The stride of each axis, in elements.
    pub fn steps(&self) -> &[u64] {
        &self.strides[..self.dims().len()]
    }

    /// The number of elements.
    pub fn elements(&self) -> u64 {
        self.dims().iter().fold(1, |product, &length| product.saturating_mul(length))
    }

    /// Whether the elements are row-major without gaps.
    pub fn is_packed(&self) -> bool {
        let mut expected = 1u64;
        self.dims().iter().zip(self.steps()).rev().all(|(&length, &stride)| {
            let fits = length == 1 || stride == expected;
            expected = expected.saturating_mul(length);
            fits
        })
    }

    /// Whether neighbours along the last axis are neighbours in memory.
    pub fn has_packed_rows(&self) -> bool {
        self.dims().last().is_none_or(|&length| length == 1) || self.steps().last() == Some(&1)
    }

    /// Bytes from the first element to the end of the last, with the padding of a quantized row. Saturates.
    pub fn span(&self) -> u64 {
        if self.elements() == 0 {
            return 0;
        }
        let reach = |(&length, &stride): (&u64, &u64)| (length - 1).saturating_mul(stride);
        let elements = self.dims().iter().zip(self.steps()).map(reach).fold(1, u64::saturating_add);
        let alignment = if self.dtype.is_fp8() { ROW_ALIGNMENT } else { 1 };
        elements.saturating_mul(self.dtype.bytes()).div_ceil(alignment).saturating_mul(alignment)
    }

    /// The view as a stack of matrices: `[matrices, rows, columns]`.
    pub fn as_stack(&self) -> [u64; 3] {
        match *self.dims() {
            [] => [1, 1, 1],
            [columns] => [1, 1, columns],
            [ref outer @ .., rows, columns] => [outer.iter().product(), rows, columns],
        }
    }

    /// Where the scales of each matrix of a quantized view are.
    pub fn scale_grid(&self) -> ScaleGrid {
        let [_, rows, columns] = self.as_stack();
        ScaleGrid::new(rows, columns, self.scales.scaling.unit, self.scales.layout)
    }

    /// The bytes that the scales take; 0 if the view is not quantized.
    pub fn scale_span(&self) -> u64 {
        if !self.dtype.is_fp8() {
            return 0;
        }
        self.as_stack()[0] * self.scale_grid().len * self.scales.dtype().bytes()
    }

    /// What a plan may depend on: the view without its buffers, and with its offset modulo 16. Buffers themselves start
    /// at multiples of 16.
    pub fn signature(&self) -> Self {
        let scales = Scales { buffer: Buffer(0), offset: self.scales.offset % 16, ..self.scales };
        Self { buffer: Buffer(0), offset: self.offset % 16, scales, ..*self }
    }
}

impl fmt::Display for View {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.dims())?;
        if self.dtype.is_fp8() {
            let unit = self.scales.scaling.unit.stored();
            let [_, rows, columns] = self.as_stack();
            let or_whole = |size: u32, whole: u64| if size == 0 { whole } else { size.into() };
            write!(f, " in scale blocks of {}x{}", or_whole(unit.rows, rows), or_whole(unit.columns, columns))
        } else if self.is_packed() {
            Ok(())
        } else {
            write!(f, " with strides {:?}", self.steps())
        }
    }
}
