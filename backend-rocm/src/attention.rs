//! Launches AMD's own attention, and says what it takes.

use fp8_backend_gpu::kernel_file;
use fp8_backend_gpu::own::{
    ATTENTION_HEADERS, ATTENTION_WORKSPACE, File, Launch, Sequence, vectors, with_attention_operands,
};
use fp8_core::DType;
use fp8_core::abi::{Attention, AttentionBackward, Op, View};
use fp8_sdk::{Error, Result};

/// A kernel's files, after the headers that both have.
macro_rules! files {
    ($($file:expr),+) => {{
        let [tiles, sequences, attention] = ATTENTION_HEADERS;
        let (schedule, buffers) = (kernel_file!("schedule.h"), kernel_file!("buffers.h"));
        &[tiles, sequences, attention, schedule, buffers, kernel_file!("attention_tiles.h"), $($file),+]
    }};
}
const FORWARD: &[File] = files!(kernel_file!("attention_forward.cu"));
const BACKWARD: &[File] = files!(ATTENTION_WORKSPACE, kernel_file!("attention_backward.cu"));
pub(crate) const FILES: [&[File]; 2] = [FORWARD, BACKWARD];

/// The largest heads of queries and of values that fit the registers.
const MAX_SIZES: [u64; 2] = [192, 128];
/// The kernels find what lies in a block's tokens, or among a head's statistics, with an offset of 31 bits.
const MAX_STRIDE: u64 = 1 << 21;
const MAX_TOKENS: u64 = 1 << 27;
/// The tokens of a wave.
const TOKENS: u64 = 32;

/// For `Plan::with_own`. The backward pass adds up the queries' gradient in no fixed order.
pub fn launch_attention(sequence: &mut Sequence, op: &Op<View>) -> Result<()> {
    match op {
        Op::Attention(op) => forward(sequence, op),
        Op::AttentionBackward(op) => backward(sequence, op),
        _ => Err(Error::unsupported(format!("{} is no attention", op.name()))),
    }
}

fn forward(sequence: &mut Sequence, op: &Attention<View>) -> Result<()> {
    require_tiles(op, [&op.out; 4])?;
    let launch = tiled("attention_forward", FORWARD, 8, op, op.q.shape[2]);
    sequence.push(with_attention_operands(launch, op, [&op.out; 4], 0)?);
    Ok(())
}

fn backward(sequence: &mut Sequence, op: &AttentionBackward<View>) -> Result<()> {
    let forward = op.forward();
    require_tiles(&forward, [&op.grad_out, &op.grad_q, &op.grad_k, &op.grad_v])?;
    sequence.attention_backward_by_keys(op, tiled("attention_backward", BACKWARD, 4, &forward, op.k.shape[2]), 1)
}

/// A kernel whose blocks each take some tokens of one of `heads`.
fn tiled(name: &'static str, files: &'static [File], waves: u32, op: &Attention<View>, heads: u64) -> Launch {
    let [batch, tokens, _, size] = op.q.shape;
    Launch::new(name, files, waves * 64, true)
        .constant("SIZE", size.next_multiple_of(64) as u32)
        .constant("VALUE_SIZE", op.v.shape[3].next_multiple_of(64) as u32)
        .blocks(batch * heads * tokens.div_ceil(TOKENS * u64::from(waves)))
}

fn require_tiles(op: &Attention<View>, gradients: [&View; 4]) -> Result<()> {
    let views = || [&op.q, &op.k, &op.v, &op.out].into_iter().chain(gradients);
    // Only the end of its last token bounds a head, so tokens must not overlap.
    let has_near_tokens = |view: &View| (view.shape[3]..=MAX_STRIDE).contains(&view.strides[1]);
    let needs = [
        (op.q.dtype == DType::BF16, "activations in bf16"),
        (op.positions.is_none(), "as many queries as keys"),
        (op.q.shape[3] <= MAX_SIZES[0] && op.v.shape[3] <= MAX_SIZES[1], "heads of up to 192 and 128 values"),
        (op.q.shape[1] <= MAX_TOKENS, "up to 2^27 tokens"),
        (
            vectors(views()) && views().all(has_near_tokens),
            "tokens that are aligned to 16 bytes and at most 4 MiB apart",
        ),
        (op.score_scale().is_normal() && op.score_scale() > 0.0, "a positive scale"),
    ];
    match needs.into_iter().find(|(is_met, _)| !is_met) {
        Some((_, need)) => Err(Error::unsupported(format!("AMD's own attention takes {need}"))),
        None => Ok(()),
    }
}
