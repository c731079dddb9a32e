//! The backward pass of a GEMM's thin term.

use fp8_core::abi::{ThinBackward, View};
use fp8_sdk::{Error, Result};

use super::Sequence;
use crate::kernel::kernel_file;
use crate::launch::{Launch, address, int, matrix, require_bf16, vectors};

/// The kernel's `RANK` and `ROWS`.
const RANK: u64 = 16;
const ROWS: u64 = 32;
/// The waves of a block, and the columns that they take together.
const WAVES: u32 = 8;
const STRIP: u64 = 64 * WAVES as u64;
/// About so many blocks fill a large GPU once. The number is the same on every device, and so is the order of the sums.
const BLOCKS: u64 = 256;
/// Fewer rows in a stretch would write more partial sums than they save.
const LEAST_STRETCH: u64 = 128;

impl Sequence {
    pub(super) fn thin_backward(&mut self, op: &ThinBackward<View>) -> Result<()> {
        require_bf16(&op.grad_out)?;
        let ([_, m, n], rank) = (op.grad_out.as_stack(), op.a.shape[1]);
        if rank > RANK || !vectors([&op.grad_out, &op.a]) {
            return Err(Error::unsupported(format!(
                "one pass takes a rank of up to {RANK}, and rows of whole vectors"
            )));
        }
        let strips = n.div_ceil(STRIP);
        let stretch = m.div_ceil((BLOCKS / strips).max(1)).max(LEAST_STRETCH).next_multiple_of(ROWS);
        let stretches = m.div_ceil(stretch);
        let (partial_a, partial_b) = (self.scratch(&[strips, m, RANK]), self.scratch(&[stretches, n, RANK]));
        let (files, threads) =
            (&[kernel_file!("tiles.h"), kernel_file!("thin_backward.cu")], WAVES * self.geometry.lanes);
        self.push(
            Launch::new("thin_backward", files, threads, true)
                .blocks(strips * stretches)
                .argument("grad_out", matrix(&op.grad_out))
                .argument("a", matrix(&op.a))
                .argument("b", matrix(&op.b))
                .argument("partial_a", address(&partial_a))
                .argument("partial_b", address(&partial_b))
                .argument("m", int(m)?)
                .argument("n", int(n)?)
                .argument("rank", int(rank)?)
                .argument("stretch", int(stretch)?),
        );
        self.push(
            Launch::new("thin_sums", &[kernel_file!("thin_sums.cu")], 256, false)
                .dtype("GRAD_B", &op.grad_b)
                .threads_in_all((m + n) * RANK)
                .argument("partial_a", address(&partial_a))
                .argument("partial_b", address(&partial_b))
                .argument("grad_a", matrix(&op.grad_a))
                .argument("grad_b", matrix(&op.grad_b))
                .argument("m", int(m)?)
                .argument("n", int(n)?)
                .argument("rank", int(rank)?)
                .argument("strips", int(strips)?)
                .argument("stretches", int(stretches)?),
        );
        Ok(())
    }
}
