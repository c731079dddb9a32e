//! The ops that read token ids: the embedding and the loss.

use fp8_core::abi::{CrossEntropy, Embedding, EmbeddingBackward, View};
use fp8_sdk::Result;

use super::Sequence;
use super::producers::producer;
use crate::kernel::kernel_file;
use crate::launch::{Launch, address, address_or_null, int, matrix, vectors};

impl Sequence {
    pub(super) fn embedding(&mut self, op: &Embedding<View>) -> Result<()> {
        self.push(
            Launch::new("embedding", &[kernel_file!("embedding.cu")], 128, vectors([&op.table, &op.out]))
                .dtype("TABLE", &op.table)
                .dtype("OUT", &op.out)
                .blocks(op.tokens.elements())
                .argument("tokens", address(&op.tokens))
                .argument("table", matrix(&op.table))
                .argument("out", matrix(&op.out))
                .argument("vocabulary", int(op.table.shape[0])?)
                .argument("width", int(op.table.shape[1])?),
        );
        Ok(())
    }

    pub(super) fn embedding_backward(&mut self, op: &EmbeddingBackward<View>) -> Result<()> {
        let (positions, width) = (op.grad_out.shape[0], op.grad_out.shape[1]);
        let vectors = vectors([&op.grad_out, &op.grad_table]);
        let lists = self.scratch(&[(2 * (op.grad_table.shape[0] + 1)).next_multiple_of(8)]);
        let [arrivals, unsorted, sorted] = [(); 3].map(|()| self.scratch(&[positions]));
        self.fill(&lists, 0.0);
        let (by_thread, by_wave) = (positions.div_ceil(128), positions.div_ceil(u64::from(128 / self.geometry.lanes)));
        let phases = [by_thread, by_thread, by_thread, by_wave, positions * width.div_ceil(128 * 8)];
        for (phase, blocks) in phases.into_iter().enumerate() {
            self.push(
                Launch::new("embedding_backward", &[kernel_file!("embedding_backward.cu")], 128, vectors)
                    .dtype("GRAD", &op.grad_out)
                    .dtype("TABLE", &op.grad_table)
                    .constant("PHASE", phase as u32)
                    .blocks(blocks)
                    .argument("tokens", address(&op.tokens))
                    .argument("lists", address(&lists))
                    .argument("arrivals", address(&arrivals))
                    .argument("unsorted", address(&unsorted))
                    .argument("sorted", address(&sorted))
                    .argument("grad_out", matrix(&op.grad_out))
                    .argument("grad_table", matrix(&op.grad_table))
                    .argument("positions", int(positions)?)
                    .argument("vocabulary", int(op.grad_table.shape[0])?)
                    .argument("width", int(width)?),
            );
        }
        Ok(())
    }

    pub(super) fn cross_entropy(&mut self, op: &CrossEntropy<View>) -> Result<()> {
        let (tokens, classes) = (op.logits.shape[0], op.logits.shape[1]);
        // With few and large blocks, the rows in flight still fit the cache when they are read again.
        let threads = if classes > 16384 { 1024 } else { 128 };
        let softmaxes = op.outputs.has_images().then(|| self.scratch(&[tokens, 4]));
        self.push(
            Launch::new(
                "cross_entropy",
                &[kernel_file!("softmax.h"), kernel_file!("cross_entropy.cu")],
                threads,
                vectors([&op.logits]),
            )
            .dtype("LOGITS", &op.logits)
            .constant("IN_PLACE", op.gradient_scale.is_some() && softmaxes.is_none())
            .blocks(tokens)
            .argument("logits", matrix(&op.logits))
            .argument("targets", address(&op.targets))
            .argument("losses", address(&op.losses))
            .argument("gradient_scale", address_or_null(&op.gradient_scale))
            .argument("softmaxes", address_or_null(&softmaxes))
            .argument("classes", int(classes)?),
        );
        let Some(softmaxes) = softmaxes else { return Ok(()) };
        let gradient =
            producer!("cross_entropy_backward", ["softmax.h", "producers/cross_entropy.h"], vectors([&op.logits]))
                .dtype("LOGITS", &op.logits)
                .argument("inputs.logits", matrix(&op.logits))
                .argument("inputs.softmaxes", address(&softmaxes));
        self.produce(gradient, op.logits.as_stack().into(), &op.outputs)
    }
}
