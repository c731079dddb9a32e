//! Fill, cast, add and multiply.

use fp8_core::DType;
use fp8_core::abi::{MAX_RANK, Multiply, View};

use super::Sequence;
use crate::kernel::kernel_file;
use crate::launch::{Launch, address, vectors};

impl Sequence {
    pub(super) fn fill(&mut self, out: &View, value: f64) {
        let value =
            if out.dtype == DType::I32 { f32::from_bits(value.round_ties_even() as i32 as u32) } else { value as f32 };
        self.elementwise(out, &[], Some(value), 0.0);
    }

    pub(super) fn multiply(&mut self, op: &Multiply<View>) {
        self.elementwise(&op.out, &[op.x], Some(op.factor as f32), op.diagonal as f32);
    }

    /// `out` becomes `value`, the one input times any `value` plus the `diagonal`, or the sum of the two.
    pub(super) fn elementwise(&mut self, out: &View, inputs: &[View], value: Option<f32>, diagonal: f32) {
        let input = |index: usize| *inputs.get(index).unwrap_or(out);
        let views = [*out, input(0), input(1)];
        let views = if diagonal == 0.0 { merge_axes(views) } else { views };
        let [out, a, b] = &views;
        // Integers are only moved, so their bits can travel as f32.
        let dtype = |view: &View| if view.dtype == DType::I32 { DType::F32.0 } else { view.dtype.0 };
        let strided = |view: &View| [address(view), view.strides[0], view.strides[1], view.strides[2], view.strides[3]];
        let length = out.shape[out.rank as usize - 1];
        self.push(
            Launch::new("elementwise", &[kernel_file!("elementwise.cu")], 256, vectors(&views))
                .constant("INPUTS", inputs.len() as u32)
                .constant("MULTIPLE", !inputs.is_empty() && value.is_some())
                .constant("DIAGONAL", diagonal != 0.0)
                .constant("RANK", out.rank)
                .constant("OUT", dtype(out))
                .constant("A", dtype(a))
                .constant("B", dtype(b))
                .threads_in_all(out.elements() / length * length.div_ceil(8))
                .argument("out", strided(out))
                .argument("a", strided(a))
                .argument("b", strided(b))
                .argument("shape", out.shape)
                .argument("value", value.unwrap_or(0.0))
                .argument("diagonal", diagonal),
        );
    }
}

/// The same elements with as few axes as all the views allow, and at least one. Each axis costs a 64-bit division.
fn merge_axes<const N: usize>(views: [View; N]) -> [View; N] {
    let mut merged = views;
    for view in &mut merged {
        (view.rank, view.shape, view.strides) = (0, [0; MAX_RANK], [0; MAX_RANK]);
    }
    for (axis, &length) in views[0].dims().iter().enumerate().filter(|&(_, &length)| length > 1) {
        let continues = merged
            .iter()
            .zip(&views)
            .all(|(so_far, view)| so_far.steps().last() == Some(&(view.strides[axis] * length)));
        for (so_far, view) in merged.iter_mut().zip(&views) {
            so_far.rank += u32::from(!continues);
            let last = so_far.rank as usize - 1;
            (so_far.shape[last], so_far.strides[last]) = (so_far.shape[last].max(1) * length, view.strides[axis]);
        }
    }
    for single in merged.iter_mut().filter(|view| view.rank == 0) {
        (single.rank, single.shape[0], single.strides[0]) = (1, 1, 1);
    }
    merged
}
