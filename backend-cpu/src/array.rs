//! A view in host memory, with checked access to its elements. The kernels of both paths are safe code on top of this.

use std::ops::Range;
use std::slice;

use fp8_core::abi::{MAX_RANK, ROW_ALIGNMENT, View};
use fp8_core::{DType, E8M0, Format, ScaleGrid, Scaling, Unit, round_to_bf16, widen_bf16};
use half::f16;

/// The rows by which a [prefetch](Array::prefetch) should lead.
pub const AHEAD: usize = 8;

/// A view that may be read and written for the length of one launch.
///
/// Threads share it on the understanding that each element is written by one task, and read by no other meanwhile.
#[derive(Clone, Copy)]
pub struct Array {
    view: View,
    /// In a part of a quantized matrix, the scales of the whole.
    whole: Option<ScaleGrid>,
}

impl Array {
    /// # Safety
    /// The view is well formed, and lies in live host memory for as long as the array and its copies are used.
    pub unsafe fn new(view: &View) -> Self {
        Self { view: *view, whole: None }
    }

    pub fn dtype(&self) -> DType {
        self.view.dtype
    }

    pub fn rank(&self) -> usize {
        self.view.rank as usize
    }

    pub fn dims<const N: usize>(&self) -> [usize; N] {
        assert_eq!(self.view.rank as usize, N);
        std::array::from_fn(|axis| self.view.shape[axis] as usize)
    }

    pub fn is_packed(&self) -> bool {
        self.view.is_packed()
    }

    pub fn has_packed_rows(&self) -> bool {
        self.view.has_packed_rows()
    }

    /// The part with this index along `axis`, which it then lacks. Of a quantized array, only a matrix of a stack.
    pub fn at(&self, axis: usize, index: usize) -> Self {
        let (mut view, index) = (self.view, index as u64);
        assert!(index < view.dims()[axis]);
        if view.dtype.is_fp8() {
            assert_eq!((view.rank, axis), (3, 0));
            view.scales.offset += index * view.scale_span() / view.shape[0];
        }
        view.offset += index * view.strides[axis] * view.dtype.bytes();
        view.shape.copy_within(axis + 1.., axis);
        view.strides.copy_within(axis + 1.., axis);
        view.rank -= 1;
        Self { view, ..*self }
    }

    /// The indices in `range` along `axis`. Of a quantized matrix, it starts where a scale, or a tile of them, does.
    pub fn part(&self, axis: usize, range: Range<usize>) -> Self {
        let (mut view, start) = (self.view, range.start as u64);
        assert!(!range.is_empty() && range.end as u64 <= view.dims()[axis] && self.whole.is_none());
        let whole = view.dtype.is_fp8().then(|| view.scale_grid());
        if let Some(grid) = whole {
            let first = if axis == 0 { grid.index_of_value(start, 0) } else { grid.index_of_value(0, start) };
            view.scales.offset += first * view.scales.dtype().bytes();
        }
        view.offset += start * view.strides[axis] * view.dtype.bytes();
        view.shape[axis] = range.len() as u64;
        Self { view, whole }
    }

    /// The transpose of a matrix that is not quantized.
    pub fn transposed(&self) -> Self {
        let mut view = self.view;
        assert!(view.rank == 2 && !view.dtype.is_fp8());
        view.shape.swap(0, 1);
        view.strides.swap(0, 1);
        Self { view, ..*self }
    }

    /// A packed array as a matrix of one row.
    pub fn flattened(&self) -> Self {
        let View { buffer, offset, dtype, .. } = self.view;
        assert!(self.is_packed() && !dtype.is_fp8());
        Self { view: View::packed(buffer, offset, dtype, &[1, self.view.elements()]), whole: None }
    }

    /// The matrices that the last two axes span. A vector is one row.
    pub fn matrices(&self) -> Vec<Self> {
        let mut view = self.view;
        match view.rank {
            0 => vec![self.flattened()],
            1 => {
                (view.rank, view.shape, view.strides) = (2, [1, view.shape[0], 0, 0], [0, view.strides[0], 0, 0]);
                vec![Self { view, ..*self }]
            }
            2 => vec![*self],
            3..=4 => (0..view.shape[0] as usize).flat_map(|index| self.at(0, index).matrices()).collect(),
            _ => unreachable!("a view has at most {MAX_RANK} axes"),
        }
    }

    #[inline(always)]
    fn pointer<T, const N: usize>(&self, index: [usize; N]) -> *mut T {
        let view = &self.view;
        assert!(view.rank as usize == N && view.dtype.bytes() == size_of::<T>() as u64);
        let elements = (0..N).fold(0, |sum, axis| {
            assert!((index[axis] as u64) < view.shape[axis]);
            sum + index[axis] as u64 * view.strides[axis]
        });
        (view.buffer.0 + view.offset + elements * size_of::<T>() as u64) as *mut T
    }

    /// An element's bits, as a number of the same size.
    #[inline(always)]
    pub fn read<T: Number, const N: usize>(&self, index: [usize; N]) -> T {
        // SAFETY: `pointer` checked the index and the size.
        unsafe { self.pointer::<T, N>(index).read() }
    }

    #[inline(always)]
    pub fn write<T: Number, const N: usize>(&self, index: [usize; N], value: T) {
        // SAFETY: `pointer` checked the index and the size.
        unsafe { self.pointer::<T, N>(index).write(value) }
    }

    /// An element of a float array.
    #[inline]
    pub fn get<const N: usize>(&self, index: [usize; N]) -> f32 {
        match self.dtype() {
            DType::BF16 => widen_bf16(self.read(index)),
            DType::F16 => f16::from_bits(self.read(index)).to_f32(),
            _ => self.read(index),
        }
    }

    /// Sets an element of a float array, rounding to nearest even.
    #[inline]
    pub fn set<const N: usize>(&self, index: [usize; N], value: f32) {
        match self.dtype() {
            DType::BF16 => self.write(index, round_to_bf16(value)),
            DType::F16 => self.write(index, f16::from_f32(value).to_bits()),
            _ => self.write(index, value),
        }
    }

    /// An i32 element, if it lies in `0..limit`.
    pub fn index_below<const N: usize>(&self, index: [usize; N], limit: usize) -> Option<usize> {
        usize::try_from(self.read::<i32, N>(index)).ok().filter(|&value| value < limit)
    }

    /// The value of an array of one element.
    pub fn scalar(&self) -> f32 {
        self.flattened().get([0, 0])
    }

    pub fn set_scalar(&self, value: f32) {
        self.flattened().set([0, 0], value);
    }

    /// `len` neighbours along the last axis, from `start` on.
    #[inline(always)]
    pub fn run<T: Number, const N: usize>(&self, start: [usize; N], len: usize) -> &[T] {
        // SAFETY: `run_pointer` checked the range, and no other task writes what this one reads.
        unsafe { slice::from_raw_parts(self.run_pointer(start, len), len) }
    }

    /// Asks the cache for `len` neighbours of a matrix from `start` on, which may lie outside it.
    #[inline(always)]
    pub fn prefetch(&self, [row, column]: [usize; 2], len: usize) {
        let size = self.view.dtype.bytes() as usize;
        let start =
            (self.view.buffer.0 + self.view.offset) as usize + (row * self.view.strides[0] as usize + column) * size;
        for _line in (start..start + len * size).step_by(64) {
            // SAFETY: a prefetch reads nothing, and cannot fault.
            #[cfg(target_arch = "x86_64")]
            unsafe {
                std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_line as *const i8)
            };
        }
    }

    /// Lends out `len` neighbours along the last axis, from `start` on.
    #[inline(always)]
    pub fn update_run<T: Number, const N: usize>(&self, start: [usize; N], len: usize, update: impl FnOnce(&mut [T])) {
        // SAFETY: `run_pointer` checked the range, and no other task touches what this one writes.
        update(unsafe { slice::from_raw_parts_mut(self.run_pointer(start, len), len) });
    }

    #[inline(always)]
    fn run_pointer<T, const N: usize>(&self, start: [usize; N], len: usize) -> *mut T {
        assert!((start[N - 1] + len) as u64 <= self.view.shape[N - 1] && (len <= 1 || self.view.strides[N - 1] == 1));
        self.pointer(start)
    }

    /// The same matrix with access to its scales, if it is quantized.
    pub fn quantized(&self) -> Option<Quantized> {
        let (format, mut grid) = (Format::from_dtype(self.dtype())?, self.view.scale_grid());
        if let Some(whole) = self.whole {
            (grid.row_stride, grid.column_stride) = (whole.row_stride, whole.column_stride);
        }
        Some(Quantized { codes: *self, format, scaling: self.view.scales.scaling, grid })
    }

    /// The matrices of an array that an op's contract says is quantized.
    pub fn quantized_matrices(&self) -> impl Iterator<Item = Quantized> {
        self.matrices().into_iter().map(|matrix| matrix.quantized().expect("a valid op has a quantized view here"))
    }
}

/// A type for which any bits are a value.
pub trait Number: Copy {}
impl Number for u8 {}
impl Number for u16 {}
impl Number for i32 {}
impl Number for f32 {}

/// A quantized matrix.
#[derive(Clone, Copy)]
pub struct Quantized {
    pub codes: Array,
    pub format: Format,
    pub scaling: Scaling,
    grid: ScaleGrid,
}

impl Quantized {
    /// The height and width of what each stored scale stands for.
    pub fn unit_size(&self) -> [usize; 2] {
        self.size_of(self.grid.unit)
    }

    /// The height and width of the values that share an amax. A quantizer sees one group at a time.
    pub fn written_unit_size(&self) -> [usize; 2] {
        self.size_of(self.scaling.unit)
    }

    fn size_of(&self, unit: Unit) -> [usize; 2] {
        let [rows, columns] = self.codes.dims();
        let along = |size, whole| if matches!(size, 0 | Unit::GROUP) { whole } else { size as usize };
        [along(unit.rows, rows), along(unit.columns, columns)]
    }

    /// The stored scale of the block in this row and column of the grid.
    #[inline]
    pub fn scale(&self, block: [usize; 2]) -> f32 {
        let (scales, index) = self.scale_place(block);
        // SAFETY: `scale_place` checked the scale block.
        unsafe {
            match self.codes.view.scales.dtype() {
                DType::E8M0 => E8M0(scales.add(index).read()).decode(),
                _ => scales.cast::<f32>().add(index).read(),
            }
        }
    }

    /// Sets the scale of a block of [`Self::written_unit_size`], wherever it is stored.
    #[inline]
    pub fn set_scale(&self, [row, column]: [usize; 2], stored: f32) {
        if self.scaling.unit == self.grid.unit {
            return self.store([row, column], stored);
        }
        let (size, step, end) = (self.written_unit_size(), self.unit_size(), self.codes.dims::<2>());
        let covered = |axis: usize, index: usize| {
            index * size[axis] / step[axis]..((index + 1) * size[axis]).min(end[axis]).div_ceil(step[axis])
        };
        covered(0, row).for_each(|row| covered(1, column).for_each(|column| self.store([row, column], stored)));
    }

    #[inline]
    fn store(&self, block: [usize; 2], stored: f32) {
        let (scales, index) = self.scale_place(block);
        // SAFETY: `scale_place` checked the scale block.
        unsafe {
            match self.codes.view.scales.dtype() {
                DType::E8M0 => scales.add(index).write(E8M0::encode(stored).0),
                _ => scales.cast::<f32>().add(index).write(stored),
            }
        }
    }

    #[inline]
    fn scale_place(&self, [row, column]: [usize; 2]) -> (*mut u8, usize) {
        let (scales, row, column) = (&self.codes.view.scales, row as u64, column as u64);
        assert!(row < self.grid.rows && column < self.grid.columns);
        ((scales.buffer.0 + scales.offset) as *mut u8, self.grid.index(row, column) as usize)
    }

    /// Zeroes the padding of the rows and, unless this is a part of a matrix, all the scales with theirs.
    pub fn clear_padding(&self) {
        let [rows, columns] = self.codes.dims();
        let padding = columns.next_multiple_of(ROW_ALIGNMENT as usize) - columns;
        // SAFETY: a quantized view owns the padding of its rows, and the span of its scales.
        unsafe {
            if self.codes.whole.is_none() {
                self.scale_place([0, 0]).0.write_bytes(0, self.codes.view.scale_span() as usize);
            }
            for row in (0..rows).filter(|_| padding > 0) {
                self.codes.pointer::<u8, 2>([row, 0]).add(columns).write_bytes(0, padding);
            }
        }
    }
}
