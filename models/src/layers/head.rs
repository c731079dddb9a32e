//! The output projection with its loss. It is never in FP8, and its logits exist one chunk of tokens at a time.

use fp8_core::DType;
use fp8_core::abi::{CrossEntropy, Gemm};
use fp8_host::Tensor;

use crate::error::Result;
use crate::layout::Parameter;
use crate::operand::QuantizationSpec;
use crate::step::Step;

/// Enough tokens for the GEMMs to run at full speed.
const CHUNK_TOKENS: usize = 4096;
/// A CPU is at full speed with far fewer, and shares its memory.
const HOST_CHUNK_BYTES: usize = 128 << 20;

pub(crate) struct Head {
    /// `[vocab, width]`: the embedding's own table, if they are tied.
    pub weight: Parameter,
}

/// What a batch is scored against.
#[derive(Clone, Copy)]
pub(crate) struct Targets<'a> {
    /// i32, `[tokens]`.
    pub ids: &'a Tensor,
    /// f32, `[tokens]`: receives each token's loss.
    pub losses: &'a Tensor,
}

/// Asks for the backward pass along with the forward one.
#[derive(Clone, Copy)]
pub(crate) struct Backward<'a> {
    /// One f32: the weight of each token's loss.
    pub scale: &'a Tensor,
    /// Receives the gradient of the head's input.
    pub grad_x: &'a Tensor,
}

impl Head {
    /// The logits of every row of `x`, in f32.
    pub fn logits(&self, step: &mut Step, x: &Tensor) -> Result<Tensor> {
        let weight = step.weight_operand(self.weight, QuantizationSpec::PLAIN)?.by_rows()?;
        let ([tokens, _], [vocab, _]) = (x.dims()?, weight.dims()?);
        let logits = step.tensor(DType::F32, &[tokens, vocab])?;
        step.run(Gemm::new(x, &weight, &logits))?;
        Ok(logits)
    }

    /// Both passes run chunk by chunk, because the gradient of the logits takes their place.
    pub fn loss(&self, step: &mut Step, x: &Tensor, targets: Targets, backward: Option<Backward>) -> Result<()> {
        let weight = step.weight_operand(self.weight, QuantizationSpec::PLAIN)?.by_rows()?;
        let ([tokens, _], [vocab, _]) = (x.dims()?, weight.dims()?);
        let chunk = chunk_tokens(step, vocab).min(tokens);
        let buffer = step.aligned_matrix(x.dtype(), [chunk, vocab])?;
        for start in (0..tokens).step_by(chunk) {
            let end = tokens.min(start + chunk);
            let part = |tensor: &Tensor| tensor.slice(0, start..end);
            let (x, logits) = (part(x)?, buffer.slice(0, 0..end - start)?);
            step.run(Gemm::new(&x, &weight, &logits))?;
            let scale = backward.map(|backward| backward.scale);
            step.run(CrossEntropy::new(&logits, &part(targets.ids)?, &part(targets.losses)?).gradient_scale(scale))?;
            if let Some(Backward { grad_x, .. }) = backward {
                step.run(Gemm::new(&logits, &weight.transpose(0, 1)?, &part(grad_x)?))?;
                step.add_to_gradient(self.weight, &logits.transpose(0, 1)?, &x.transpose(0, 1)?, None)?;
            }
        }
        Ok(())
    }
}

/// A power of two, so that usual batches divide into equal chunks.
fn chunk_tokens(step: &Step, vocab: usize) -> usize {
    let info = step.stream().device().info();
    let budget = if info.host_memory.is_set() { HOST_CHUNK_BYTES } else { info.total_memory as usize / 32 };
    let fitting = budget / (vocab * step.recipe().activations().bytes() as usize);
    1 << fitting.clamp(16, CHUNK_TOKENS).ilog2()
}
