//! Describes one launch: a shader, its grid, and its arguments, which it takes from an op by their names.

use std::ffi::CStr;

use ash::vk::{self, Handle};
use fp8_core::abi::{Op, View};

use crate::memory::ALIGNMENT;

pub(crate) const THREADS: u64 = 256;
pub(crate) const MAX_VIEWS: u32 = 12;
pub(crate) const ARGUMENT_BYTES: u64 = 768;

/// An entry point, as `build.rs` has compiled it.
pub(crate) struct Shader {
    pub name: &'static CStr,
    views: &'static [&'static str],
    /// Each with whether it is an f32, and not a u32.
    numbers: &'static [(&'static str, bool)],
    pub code: &'static [u32],
}

pub(crate) mod shaders {
    use super::Shader;
    include!(concat!(env!("OUT_DIR"), "/shaders.rs"));
}

pub(crate) struct Launch {
    pub shader: &'static Shader,
    pub blocks: u64,
    /// Each with the logarithms of its scale block, if it holds scales.
    views: Vec<Option<(View, [u32; 2])>>,
    numbers: Vec<u32>,
}

impl Launch {
    /// Every view is absent, and every number zero.
    pub fn new(shader: &'static Shader) -> Self {
        Self { shader, blocks: 1, views: vec![None; shader.views.len()], numbers: vec![0; shader.numbers.len()] }
    }

    /// With those arguments of an op that the shader has a name for.
    pub fn of(shader: &'static Shader, op: &Op<View>) -> Self {
        let mut launch = Self::new(shader);
        op.map(|name, _, view| launch.bind(name, view));
        op.for_each_number(|name, bits| {
            if let Some(index) = shader.numbers.iter().position(|(own, _)| *own == name) {
                let is_real = shader.numbers[index].1;
                launch.numbers[index] = if is_real { (f64::from_bits(bits) as f32).to_bits() } else { bits as u32 };
            }
        });
        launch
    }

    pub fn blocks(self, blocks: u64) -> Self {
        Self { blocks, ..self }
    }

    /// Enough blocks for so many threads.
    pub fn threads(self, threads: u64) -> Self {
        self.blocks(threads.div_ceil(THREADS))
    }

    pub fn view<'a>(mut self, name: &str, view: impl Into<Option<&'a View>>) -> Self {
        assert!(self.shader.views.contains(&name), "{:?} has no view `{name}`", self.shader.name);
        view.into().into_iter().for_each(|view| self.bind(name, view));
        self
    }

    pub fn number(mut self, name: &str, bits: impl Into<u32>) -> Self {
        let index = self.shader.numbers.iter().position(|(own, _)| *own == name);
        self.numbers[index.expect("the shader has the number")] = bits.into();
        self
    }

    /// The scales of a quantized view `x` are the view `x_scales`.
    fn bind(&mut self, name: &str, view: &View) {
        for (own, slot) in self.shader.views.iter().zip(&mut self.views) {
            match own.strip_prefix(name) {
                Some("") => *slot = Some((*view, [0; 2])),
                Some("_scales") if view.dtype.is_fp8() => {
                    let unit = view.scales.scaling.unit.stored();
                    *slot =
                        Some((scales(view), [unit.rows, unit.columns].map(|size| size.checked_ilog2().unwrap_or(31))));
                }
                _ => {}
            }
        }
    }

    /// What is bound for each view: the whole vectors of 16 bytes that it lies in, from an aligned start.
    pub fn ranges(&self) -> impl Iterator<Item = Option<vk::DescriptorBufferInfo>> {
        self.views.iter().map(|slot| {
            slot.map(|(view, _)| vk::DescriptorBufferInfo {
                buffer: vk::Buffer::from_raw(view.buffer.0),
                offset: view.offset / ALIGNMENT * ALIGNMENT,
                range: (view.offset % ALIGNMENT + view.span()).next_multiple_of(16),
            })
        })
    }

    /// The shader's `p`.
    pub fn arguments(&self) -> Vec<u8> {
        let mut words = Vec::new();
        for slot in &self.views {
            let Some((view, unit)) = slot else {
                words.extend([0; 12]);
                continue;
            };
            let missing = 4 - view.dims().len();
            let strides =
                view.dims().iter().zip(view.steps()).map(|(&length, &stride)| if length > 1 { stride } else { 0 });
            words.extend([1; 4].into_iter().take(missing).chain(view.dims().iter().map(|&length| length as u32)));
            words.extend([0; 4].into_iter().take(missing).chain(strides.map(|stride| stride as u32)));
            words.extend([(view.offset % ALIGNMENT / view.dtype.bytes()) as u32, view.dtype.0, unit[0], unit[1]]);
        }
        words.iter().chain(&[self.blocks as u32]).chain(&self.numbers).flat_map(|word| word.to_ne_bytes()).collect()
    }
}

/// The scales of a quantized view, `[matrices, blocks down, blocks across]`.
pub(crate) fn scales(quantized: &View) -> View {
    let (own, grid) = (quantized.scales, quantized.scale_grid());
    let mut view = View::packed(
        own.buffer,
        own.offset,
        own.scaling.rule.dtype(),
        &[quantized.as_stack()[0], grid.rows, grid.columns],
    );
    view.strides = [grid.len, grid.row_stride, grid.column_stride, 0];
    view
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shader_with_the_most_views_fits_the_layout() {
        assert_eq!(shaders::ATTENTION.views.len(), MAX_VIEWS as usize);
        assert!(Launch::new(&shaders::ATTENTION).arguments().len() as u64 <= ARGUMENT_BYTES);
    }
}
