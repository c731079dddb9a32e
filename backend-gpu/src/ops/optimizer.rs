//! The gradient's norm and the update.

use fp8_core::abi::{AdamW, SumSquares, View};
use fp8_sdk::Result;

use super::Sequence;
use crate::kernel::kernel_file;
use crate::launch::{Launch, address, int, vectors};

impl Sequence {
    pub(super) fn sum_squares(&mut self, op: &SumSquares<View>) -> Result<()> {
        // The grid depends on the length alone, so the order of the sum is the same on every device.
        let blocks = op.x.elements().div_ceil(256 * 8 * 4).min(2048);
        let partials = self.scratch(&[blocks, 1]);
        self.push(
            Launch::new("sum_squares", &[kernel_file!("sum_squares.cu")], 256, vectors([&op.x]))
                .dtype("X", &op.x)
                .blocks(blocks)
                .argument("x", address(&op.x))
                .argument("partials", address(&partials))
                .argument("length", op.x.elements())
                .argument("blocks", blocks),
        );
        self.add_partials(&partials, &op.sum)
    }

    /// Adds the sum of each column of `partials` to `out`.
    pub(super) fn add_partials(&mut self, partials: &View, out: &View) -> Result<()> {
        self.push(
            Launch::new("add_partials", &[kernel_file!("add_partials.cu")], 512, false)
                .dtype("OUT", out)
                .blocks(partials.shape[1].div_ceil(32))
                .argument("partials", address(partials))
                .argument("out", address(out))
                .argument("rows", int(partials.shape[0])?)
                .argument("columns", int(partials.shape[1])?),
        );
        Ok(())
    }

    pub(super) fn adamw(&mut self, op: &AdamW<View>) {
        let vectors = vectors([&op.weight, &op.gradient, &op.first_moment, &op.second_moment]);
        self.push(
            Launch::new("adamw", &[kernel_file!("adamw.cu")], 256, vectors)
                .dtype("STATE", &op.weight)
                .threads_in_all(op.weight.elements().div_ceil(8))
                .argument("weight", address(&op.weight))
                .argument("gradient", address(&op.gradient))
                .argument("first_moment", address(&op.first_moment))
                .argument("second_moment", address(&op.second_moment))
                .argument("step", address(&op.step))
                .argument("sum_squares", address(&op.sum_squares))
                .argument("length", op.weight.elements())
                .argument("first_index", op.first_index)
                .argument("beta1", op.beta1 as f32)
                .argument("beta2", op.beta2 as f32)
                .argument("one_less_beta1", (1.0 - op.beta1) as f32)
                .argument("one_less_beta2", (1.0 - op.beta2) as f32)
                .argument("epsilon", op.epsilon as f32)
                .argument("decay", op.decay as f32)
                .argument("clip", op.clip as f32),
        );
    }
}
