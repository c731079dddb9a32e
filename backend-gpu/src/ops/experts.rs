//! The ops that pick a token's experts and bring their results back. `dispatch` is among the producers.

use fp8_core::abi::{Assign, Combine, CombineBackward, Gather, Route, RouteBackward, View};
use fp8_sdk::{Error, Result};

use super::Sequence;
use crate::kernel::kernel_file;
use crate::launch::{Launch, address, address_or_null, int, matrix, vectors};

/// A token's scores must fit in shared memory.
const MOST_EXPERTS: u64 = 2048;
/// Tokens share a wave as far as a lane then has no more experts to score. A wave for each would mostly wait for its loads.
const EXPERTS_PER_LANE: u64 = 8;

impl Sequence {
    /// The forward pass, or with `backward` that pass, for which `op.weights` is their gradient.
    fn routing(&mut self, op: &Route<View>, backward: Option<&RouteBackward<View>>) -> Result<()> {
        let [_, tokens, experts] = op.logits.as_stack();
        if experts > MOST_EXPERTS {
            return Err(Error::unsupported(format!("a GPU routes to at most {MOST_EXPERTS} experts, not {experts}")));
        }
        let grad_logits = backward.map_or(&op.logits, |op| &op.grad_logits);
        let (lanes, room) = (u64::from(self.geometry.lanes), experts.next_power_of_two().max(4 * EXPERTS_PER_LANE));
        let team = (room / EXPERTS_PER_LANE).min(lanes);
        self.push(
            Launch::new("route", &[kernel_file!("route.cu")], self.geometry.lanes, false)
                .constant("BACKWARD", backward.is_some())
                .constant("MOST_EXPERTS", room as u32)
                .constant("TEAM", team as u32)
                .dtype("GRAD", grad_logits)
                .blocks(tokens.div_ceil(lanes / team))
                .argument("logits", matrix(&op.logits))
                .argument("grad_logits", matrix(grad_logits))
                .argument("topk_indices", address(&op.picks))
                .argument("weights", address(&op.weights))
                .argument("bias", address_or_null(&op.bias))
                .argument("groups", backward.map_or(0, |op| address_or_null(&op.groups)))
                .argument("tokens", int(tokens)?)
                .argument("experts", int(experts)?)
                .argument("top_k", int(op.picks.shape[1])?)
                .argument("clusters", int(op.clusters)?)
                .argument("kept_clusters", int(op.kept_clusters)?)
                .argument("softmax", i32::from(op.softmax.is_set()))
                .argument("normalize", i32::from(op.normalize.is_set()))
                .argument("scale", if op.scale == 0.0 { 1.0 } else { op.scale as f32 })
                .argument("balance", backward.map_or(0.0, |op| op.balance as f32)),
        );
        Ok(())
    }

    pub(super) fn route(&mut self, op: &Route<View>) -> Result<()> {
        self.routing(op, None)
    }

    pub(super) fn route_backward(&mut self, op: &RouteBackward<View>) -> Result<()> {
        let mut forward = Route::new(op.logits, op.picks, op.grad_weights);
        (forward.softmax, forward.normalize, forward.scale) = (op.softmax, op.normalize, op.scale);
        self.routing(&forward, Some(op))
    }

    pub(super) fn assign(&mut self, op: &Assign<View>) -> Result<()> {
        const CHUNK: u64 = 256;
        let (count, experts) = (op.picks.elements(), op.groups.shape[0]);
        let chunks = count.div_ceil(CHUNK);
        let counts = self.scratch(&[experts, chunks]);
        int(op.sources.elements())?;
        self.fill(&op.sources, -1.0);
        for (phase, blocks) in [chunks, experts, chunks.max(experts.div_ceil(CHUNK))].into_iter().enumerate() {
            self.push(
                Launch::new("assign", &[kernel_file!("assign.cu")], CHUNK as u32, false)
                    .constant("PHASE", phase as u32)
                    .blocks(blocks)
                    .argument("topk_indices", address(&op.picks))
                    .argument("destinations", address_or_null(&op.destinations))
                    .argument("groups", address(&op.groups))
                    .argument("slots", address(&op.slots))
                    .argument("sources", address(&op.sources))
                    .argument("counts", address(&counts))
                    .argument("count", int(count)?)
                    .argument("experts", int(experts)?)
                    .argument("chunks", int(chunks)?)
                    .argument("top_k", int(op.picks.shape[1])?)
                    .argument("destination_count", int(op.destinations.map_or(0, |table| table.elements()))?),
            );
        }
        Ok(())
    }

    pub(super) fn gather(&mut self, op: &Gather<View>) -> Result<()> {
        const THREADS: u64 = 256;
        let ([_, tokens, width], rows, bytes) = (op.x.as_stack(), op.sources.elements(), op.x.dtype.bytes());
        let sizes = [width * bytes, op.x.offset, op.out.offset, op.x.strides[0] * bytes, op.out.strides[0] * bytes];
        let word = [16, 4].into_iter().find(|&word| sizes.iter().all(|size| size.is_multiple_of(word))).unwrap_or(1);
        let (words, in_words) = (width * bytes / word, |view: &View| [address(view), view.strides[0] * bytes / word]);
        let team = words.next_power_of_two().min(32);
        self.push(
            Launch::new("gather", &[kernel_file!("gather.cu")], THREADS as u32, false)
                .constant("WORD", word as u32)
                .threads_in_all(rows * team)
                .argument("x", in_words(&op.x))
                .argument("out", in_words(&op.out))
                .argument("sources", address(&op.sources))
                .argument("rows", int(rows)?)
                .argument("words", int(words)?)
                .argument("team", team as i32)
                .argument("assignments", int(tokens.saturating_mul(op.top_k))?)
                .argument("top_k", int(op.top_k)?),
        );
        Ok(())
    }

    /// Gives each assignment the sum of its row's `partials`, `[tiles, rows]`.
    pub(super) fn grad_weights(&mut self, partials: &View, sources: &View, grad_weights: &View) -> Result<()> {
        self.fill(grad_weights, 0.0);
        self.push(
            Launch::new("grad_weights", &[kernel_file!("grad_weights.cu")], 256, false)
                .threads_in_all(sources.elements())
                .argument("partials", address(partials))
                .argument("sources", address(sources))
                .argument("grad_weights", address(grad_weights))
                .argument("rows", int(sources.elements())?)
                .argument("tiles", int(partials.shape[0])?)
                .argument("assignments", int(grad_weights.elements())?),
        );
        Ok(())
    }

    fn combining(&mut self, op: &Combine<View>, backward: bool) -> Result<()> {
        let ([_, tokens, width], assignments) = (op.out.as_stack(), int(op.slots.elements())? as u64);
        // A partial sum has few terms, so a thread needs more of each to keep as many loads in flight.
        let runs: u32 = if op.partial.is_set() { 4 } else { 1 };
        let threads = if backward {
            assignments * u64::from(self.geometry.lanes)
        } else {
            int(tokens * width.div_ceil(8 * u64::from(runs)))? as u64
        };
        let vectors = vectors([&op.rows, &op.out].into_iter().chain(&op.addend));
        self.push(
            Launch::new("combine", &[kernel_file!("combine.cu")], 256, vectors)
                .constant("BACKWARD", backward)
                .constant("PARTIAL", op.partial.is_set())
                .constant("RUNS", runs)
                .dtype("VALUES", &op.out)
                .threads_in_all(threads)
                .argument("rows", matrix(&op.rows))
                .argument("out", matrix(&op.out))
                .argument("addend", op.addend.as_ref().map_or([0; 2], matrix))
                .argument("slots", address(&op.slots))
                .argument("weights", address_or_null(&op.weights))
                .argument("tokens", int(tokens)?)
                .argument("top_k", int(op.slots.shape[1])?)
                .argument("row_count", int(op.rows.shape[0])?)
                .argument("width", int(width)?),
        );
        Ok(())
    }

    pub(super) fn combine(&mut self, op: &Combine<View>) -> Result<()> {
        self.combining(op, false)
    }

    pub(super) fn combine_backward(&mut self, op: &CombineBackward<View>) -> Result<()> {
        self.combining(&Combine::new(op.rows, op.slots, op.grad_out).weights(Some(op.grad_weights)), true)
    }
}
