//! Views that keep their memory alive. No function here can make one that reaches outside it.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use fp8_core::abi::{Buffer, MAX_RANK, Scales, View};
use fp8_core::{DType, Format, ScaleLayout, Scaling};

use crate::memory::{Block, Pool};
use crate::{Error, Result};

/// A typed, strided window on device memory. Clones and views share the memory, which lives as long as any of them.
#[derive(Clone)]
pub struct Tensor {
    view: View,
    data: Arc<Block>,
    scales: Option<Arc<Block>>,
}

impl Tensor {
    pub(crate) fn new(block: Block, mut view: View) -> Self {
        (view.buffer, view.offset) = (block.buffer, block.offset);
        Self { view, data: Arc::new(block), scales: None }
    }

    pub(crate) fn with_scales(codes: &Self, scales: &Self, mut view: View) -> Result<Self> {
        codes.check_holds(view.span()).and(scales.check_holds(view.scale_span()))?;
        let (first, second) = if codes.view.offset <= scales.view.offset { (codes, scales) } else { (scales, codes) };
        if first.view.buffer == second.view.buffer && second.view.offset - first.view.offset < first.view.span() {
            return Err(Error::invalid("the codes and the scales of a tensor overlap; give each its own memory"));
        }
        (view.buffer, view.offset) = (codes.view.buffer, codes.view.offset);
        (view.scales.buffer, view.scales.offset) = (scales.view.buffer, scales.view.offset);
        Ok(Self { view, data: codes.data.clone(), scales: Some(scales.data.clone()) })
    }

    /// The view, in memory that `pool` does not own.
    pub(crate) fn borrowed(pool: &Arc<Pool>, view: View) -> Self {
        let scales = view.dtype.is_fp8().then(|| Arc::new(pool.borrow(view.scales.buffer, view.scales.offset)));
        Self { view, data: Arc::new(pool.borrow(view.buffer, view.offset)), scales }
    }

    pub(crate) fn is_in(&self, pool: &Arc<Pool>) -> bool {
        Arc::ptr_eq(&self.data.pool, pool)
    }

    /// The tensor as a backend sees it.
    pub fn view(&self) -> &View {
        &self.view
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.view.dtype
    }

    /// The length of each axis, outermost first.
    pub fn shape(&self) -> Vec<usize> {
        self.view.dims().iter().map(|&length| length as usize).collect()
    }

    /// The lengths of a tensor of rank `N`, as in `let [tokens, width] = x.dims()?`.
    pub fn dims<const N: usize>(&self) -> Result<[usize; N]> {
        let dims = <[u64; N]>::try_from(self.view.dims());
        dims.map(|dims| dims.map(|length| length as usize)).map_err(|_| self.cannot(format_args!("have {N} axes")))
    }

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.view.elements() as usize
    }

    /// The format and scaling of a quantized tensor.
    pub fn quantization(&self) -> Option<(Format, Scaling)> {
        Format::from_dtype(self.view.dtype).map(|format| (format, self.view.scales.scaling))
    }

    /// The part in which the index along `axis` lies in `range`, which is not empty.
    pub fn slice(&self, axis: usize, range: Range<usize>) -> Result<Self> {
        let mut view = self.plain_view()?;
        if range.is_empty() || view.dims().get(axis).is_none_or(|&length| range.end as u64 > length) {
            return Err(self.cannot(format_args!("be sliced to {range:?} along axis {axis}")));
        }
        view.offset += range.start as u64 * view.strides[axis] * view.dtype.bytes();
        view.shape[axis] = range.len() as u64;
        Ok(self.viewed(view))
    }

    /// The tensor with two axes swapped.
    pub fn transpose(&self, first: usize, second: usize) -> Result<Self> {
        let mut view = self.plain_view()?;
        if first.max(second) >= view.dims().len() {
            return Err(self.cannot(format_args!("swap axes {first} and {second}")));
        }
        view.shape.swap(first, second);
        view.strides.swap(first, second);
        Ok(self.viewed(view))
    }

    /// The tensor with an axis of length 1 repeated `length` times, without a copy. It can only be read.
    pub fn broadcast(&self, axis: usize, length: usize) -> Result<Self> {
        let mut view = self.plain_view()?;
        if length == 0 || view.dims().get(axis) != Some(&1) {
            return Err(self.cannot(format_args!("be repeated {length} times along axis {axis}")));
        }
        (view.shape[axis], view.strides[axis]) = (length as u64, 0);
        Ok(self.viewed(view))
    }

    /// A vector's runs of `length` elements that start `step` apart, as the rows of a matrix. They do not overlap.
    pub fn unfold(&self, length: usize, step: usize) -> Result<Self> {
        let ([elements], mut view) = (self.dims()?, self.plain_view()?);
        if !(1..=elements.min(step)).contains(&length) {
            return Err(self.cannot(format_args!("be unfolded into runs of {length} that are {step} apart")));
        }
        view.rank = 2;
        view.shape[..2].copy_from_slice(&[((elements - length) / step + 1) as u64, length as u64]);
        (view.strides[0], view.strides[1]) = (view.strides[0] * step as u64, view.strides[0]);
        Ok(self.viewed(view))
    }

    /// The same elements in another shape. A strided tensor can split any axis, and join those without gaps between.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        let (old, mut view) = (self.plain_view()?, packed_view(self.dtype(), shape)?);
        let refusal = || self.cannot(format_args!("be reshaped to {shape:?}"));
        if view.elements() != old.elements() {
            return Err(refusal());
        }
        // From the inside out, each new axis is cut from a run of old elements that are evenly spaced.
        let mut old_axes = old.dims().iter().zip(old.steps()).rev().filter(|(length, _)| **length > 1);
        let (mut run, mut stride) = (1, 1);
        for axis in (0..shape.len()).rev() {
            while run % view.shape[axis] != 0 {
                match old_axes.next() {
                    Some((&length, &step)) if run == 1 => (run, stride) = (length, step),
                    Some((&length, &step)) if step == run * stride => run *= length,
                    _ => return Err(refusal()),
                }
            }
            view.strides[axis] = stride;
            (run, stride) = (run / view.shape[axis], stride * view.shape[axis]);
        }
        (view.buffer, view.offset) = (old.buffer, old.offset);
        Ok(self.viewed(view))
    }

    /// The elements as a vector.
    pub fn flatten(&self) -> Result<Self> {
        self.reshape(&[self.elements()])
    }

    /// The bytes of a packed tensor, as a packed tensor of another type and shape.
    pub fn reinterpret(&self, dtype: DType, shape: &[usize]) -> Result<Self> {
        let mut view = packed_view(dtype, shape)?;
        self.check_holds(view.span())?;
        (view.buffer, view.offset) = (self.view.buffer, self.view.offset);
        Ok(self.viewed(view))
    }

    /// These packed bytes as the codes of a quantized tensor whose `scales` lie row by row, whatever its device prefers.
    #[doc(hidden)]
    pub fn with_dense_scales(&self, scales: &Self, format: Format, shape: &[usize], scaling: Scaling) -> Result<Self> {
        if !scales.is_in(&self.data.pool) {
            return Err(self.cannot("take scales from another device"));
        }
        Self::with_scales(self, scales, quantized_view(format, shape, scaling, ScaleLayout::DENSE)?)
    }

    /// The bytes from its first element to its last, with any gaps and padding, as a vector of `U8`.
    pub fn bytes(&self) -> Self {
        self.viewed(View::packed(self.view.buffer, self.view.offset, DType::U8, &[self.view.span()]))
    }

    /// The scales of a quantized tensor, padding included, as a vector. [`View::scale_grid`] says which is which.
    pub fn scales(&self) -> Option<Self> {
        let (data, Scales { buffer, offset, .. }) = (self.scales.clone()?, self.view.scales);
        let dtype = self.view.scales.dtype();
        let view = View::packed(buffer, offset, dtype, &[self.view.scale_span() / dtype.bytes()]);
        Some(Self { view, data, scales: None })
    }

    fn viewed(&self, view: View) -> Self {
        Self { view, data: self.data.clone(), scales: None }
    }

    fn plain_view(&self) -> Result<View> {
        if self.scales.is_some() {
            Err(self.cannot("be viewed in another way, as it is quantized"))
        } else {
            Ok(self.view)
        }
    }

    /// Checks that this is exactly `bytes` of memory without gaps.
    pub(crate) fn check_holds(&self, bytes: u64) -> Result<()> {
        let fits = self.plain_view()?.is_packed() && self.view.span() == bytes;
        if fits { Ok(()) } else { Err(self.cannot(format_args!("hold exactly {bytes} bytes without gaps"))) }
    }

    fn cannot(&self, what: impl fmt::Display) -> Error {
        Error::invalid(format!("{} cannot {what}", self.view))
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.view, f)
    }
}

/// A packed view that is not quantized, and not yet in any buffer.
pub(crate) fn packed_view(dtype: DType, shape: &[usize]) -> Result<View> {
    if dtype.is_fp8() || dtype.bytes() == 0 {
        return Err(Error::invalid(format!("a tensor without scales cannot be of {dtype}")));
    }
    unplaced(dtype, shape)
}

/// A quantized view that is not yet in any buffer.
pub(crate) fn quantized_view(format: Format, shape: &[usize], scaling: Scaling, layout: ScaleLayout) -> Result<View> {
    if !matches!(shape.len(), 2 | 3) {
        return Err(Error::invalid(format!("only a matrix or a stack of matrices can be quantized, not {shape:?}")));
    }
    let mut view = unplaced(format.dtype(), shape)?;
    view.scales = Scales { scaling, layout: layout.of(scaling), ..Scales::default() };
    Ok(view)
}

pub(crate) fn unplaced(dtype: DType, shape: &[usize]) -> Result<View> {
    let elements = shape.iter().fold(1u64, |product, &length| product.saturating_mul(length as u64));
    if shape.len() > MAX_RANK || !(1..1 << 48).contains(&elements) {
        let limits = format!("at most {MAX_RANK} axes, and from 1 to 2^48 elements");
        return Err(Error::invalid(format!("no tensor has the shape {shape:?}: it has {limits}")));
    }
    let dims: [u64; MAX_RANK] = std::array::from_fn(|axis| shape.get(axis).map_or(0, |&length| length as u64));
    Ok(View::packed(Buffer(0), 0, dtype, &dims[..shape.len()]))
}
