//! The gradient's norm, AdamW, and the ops of Muon and QK-clip.

use fp8_core::abi::{AdamW, HeadMaxima, Nesterov, Normalize, Sgd, SumSquares, View};
use fp8_sdk::Result;

use super::Sequence;
use crate::kernel::kernel_file;
use crate::launch::{Launch, address, int, matrix, vectors};

impl Sequence {
    pub(super) fn sum_squares(&mut self, op: &SumSquares<View>) -> Result<()> {
        let partials = self.partial_sums_of_squares(&op.x);
        self.add_partials(
            &View::packed(partials.buffer, partials.offset, partials.dtype, &[partials.shape[1], 1]),
            &op.sum,
        )
    }

    /// Those of a vector or of each row of a matrix, as `[rows, blocks]`.
    fn partial_sums_of_squares(&mut self, x: &View) -> View {
        let (length, stride) = (x.shape[x.rank as usize - 1], x.strides[0]);
        // A row's blocks depend on its length alone, so the order of the sum is the same on every device.
        let (rows, blocks) = (x.elements() / length, length.div_ceil(256 * 8 * 4).min(2048));
        let partials = self.scratch(&[rows, blocks]);
        self.push(
            Launch::new("sum_squares", &[kernel_file!("sum_squares.cu")], 256, vectors([x]))
                .dtype("X", x)
                .blocks(rows * blocks)
                .argument("x", [address(x), stride])
                .argument("partials", address(&partials))
                .argument("length", length)
                .argument("blocks", blocks),
        );
        partials
    }

    pub(super) fn normalize(&mut self, op: &Normalize<View>) {
        let partials = self.partial_sums_of_squares(&op.x);
        self.push(
            Launch::new("normalize", &[kernel_file!("normalize.cu")], 256, vectors([&op.x, &op.out]))
                .dtype("X", &op.x)
                .dtype("OUT", &op.out)
                .blocks(partials.elements())
                .argument("x", matrix(&op.x))
                .argument("out", matrix(&op.out))
                .argument("partials", matrix(&partials))
                .argument("length", op.x.shape[1])
                .argument("blocks", partials.shape[1])
                .argument("factor", op.factor as f32)
                .argument("epsilon", op.epsilon as f32),
        );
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
            Launch::new("adamw", &[kernel_file!("update.h"), kernel_file!("adamw.cu")], 256, vectors)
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

    pub(super) fn nesterov(&mut self, op: &Nesterov<View>) {
        let vectors = vectors([&op.gradient, &op.momentum]);
        self.push(
            Launch::new("nesterov", &[kernel_file!("update.h"), kernel_file!("nesterov.cu")], 256, vectors)
                .dtype("STATE", &op.gradient)
                .threads_in_all(op.gradient.elements().div_ceil(8))
                .argument("gradient", address(&op.gradient))
                .argument("momentum", address(&op.momentum))
                .argument("step", address(&op.step))
                .argument("sum_squares", address(&op.sum_squares))
                .argument("length", op.gradient.elements())
                .argument("first_index", op.first_index)
                .argument("beta", op.beta as f32)
                .argument("one_less_beta", (1.0 - op.beta) as f32)
                .argument("clip", op.clip as f32),
        );
    }

    pub(super) fn sgd(&mut self, op: &Sgd<View>) {
        let vectors = vectors([&op.weight, &op.direction]);
        self.push(
            Launch::new("sgd", &[kernel_file!("update.h"), kernel_file!("sgd.cu")], 256, vectors)
                .dtype("STATE", &op.weight)
                .threads_in_all(op.weight.elements().div_ceil(8))
                .argument("weight", address(&op.weight))
                .argument("direction", address(&op.direction))
                .argument("step", address(&op.step))
                .argument("sum_squares", address(&op.sum_squares))
                .argument("length", op.weight.elements())
                .argument("first_index", op.first_index)
                .argument("decay", op.decay as f32),
        );
    }

    pub(super) fn head_maxima(&mut self, op: &HeadMaxima<View>) {
        let [batch, heads, queries] = op.log_sum_exp.as_stack();
        self.push(
            Launch::new("head_maxima", &[kernel_file!("head_maxima.cu")], 1024, false)
                .blocks(heads)
                .argument("log_sum_exp", address(&op.log_sum_exp))
                .argument("maxima", address(&op.maxima))
                .argument("batch", batch)
                .argument("heads", heads)
                .argument("queries", queries)
                .argument("factor", op.factor as f32),
        );
    }
}
