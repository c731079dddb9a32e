//! Launches `attention/mma_backward.cu`, attention's backward pass in five GEMMs.

use fp8_backend_gpu::kernel_file;
use fp8_backend_gpu::own::{ATTENTION_HEADERS, ATTENTION_WORKSPACE, File, Launch, Sequence, vectors};
use fp8_core::DType;
use fp8_core::abi::{AttentionBackward, Op, View};
use fp8_sdk::{Error, Result};

use super::THREADS;

pub(super) const FILES: &[File] = &{
    let [_, sequences, attention] = ATTENTION_HEADERS;
    [
        sequences,
        attention,
        ATTENTION_WORKSPACE,
        kernel_file!("mma_ring.h"),
        kernel_file!("attention/order.h"),
        kernel_file!("attention/mma_backward.cu"),
    ]
};

/// Of a head of the queries and keys, and of the values.
const SIZES: [[u64; 2]; 3] = [[64, 64], [128, 128], [192, 128]];
/// The kernel's `KEYS`.
const KEYS: u64 = 128;

/// For `Plan::with_own`. It adds up the queries' gradient in no fixed order.
pub(crate) fn launch(sequence: &mut Sequence, op: &Op<View>) -> Result<()> {
    let Op::AttentionBackward(op) = op else {
        return Err(Error::unsupported(format!("{} is no backward pass of attention", op.name())));
    };
    require_fit(op)?;
    let ([batch, tokens, kv_heads, size], value_size) = (op.k.shape, op.v.shape[3]);
    let by_keys = Launch::new("mma_attention_backward", FILES, THREADS, true)
        .constant("SIZE", size as u32)
        .constant("VALUE_SIZE", value_size as u32)
        .constant("MULTIPROCESSORS", sequence.geometry().multiprocessors)
        .constant("FP8", false)
        .constant("STEP_BYTES", 128u32)
        .blocks(batch * kv_heads * tokens.div_ceil(KEYS));
    // Narrow heads leave registers and shared memory for more queries in a turn.
    sequence.attention_backward_by_keys(op, by_keys, if size == 64 { 64 } else { 32 })
}

fn require_fit(op: &AttentionBackward<View>) -> Result<()> {
    let views = [op.q, op.k, op.v, op.out, op.grad_out, op.grad_q, op.grad_k, op.grad_v];
    let need = if op.q.dtype != DType::BF16 || !SIZES.contains(&[op.q.shape[3], op.v.shape[3]]) {
        format!("keys and values of {SIZES:?} in bf16")
    } else if !vectors(&views) {
        "heads that are aligned to 16 bytes".into()
    } else if !(1e-12..1e12).contains(&op.score_scale()) {
        // The scores start from a logarithm that is divided by it.
        "scales from 1e-12 to 1e12".into()
    } else {
        return Ok(());
    };
    Err(Error::unsupported(format!("the pipelined attention takes {need}")))
}

#[cfg(test)]
mod tests {
    use fp8_backend_gpu::{Geometry, Kernel, Plan, Platform, Runtime};
    use fp8_core::abi::{Buffer, Stream};

    use super::*;
    use crate::nvrtc::inspect;

    fn backward(sizes: [u64; 2]) -> AttentionBackward<View> {
        let [q, v] = sizes.map(|size| View::packed(Buffer(0), 0, DType::BF16, &[1, 256, 2, size]));
        AttentionBackward::new(q, q, v, v, v, v, q, q, v)
    }

    #[test]
    fn only_aligned_heads_of_known_sizes_and_usual_scales_are_taken() {
        let is_taken = |op| require_fit(&op).is_ok();
        assert!(SIZES.map(backward).into_iter().all(is_taken));
        assert!(![[96, 96], [128, 64], [256, 256]].map(backward).into_iter().any(is_taken));
        let mut shifted = backward([64, 64]);
        shifted.grad_k.offset = 8;
        assert!(!is_taken(shifted));
        assert!(![-0.1, 1e-30, 1e30].map(|scale| backward([64, 64]).scale(scale)).into_iter().any(is_taken));
    }

    /// Compiles each kernel for this target, and holds it to the limits.
    struct Inspector(&'static str);

    impl Runtime for Inspector {
        type Loaded = ();

        fn geometry(&self) -> Geometry {
            Geometry { lanes: 32, multiprocessors: 128, shared_bytes: 99 << 10, mx: false }
        }

        fn load(&self, kernel: &Kernel) -> Result<()> {
            let source = kernel.source(Platform::Nvidia) + "static_assert(sizeof(Shared) <= 99 << 10);";
            let built = inspect(&source, self.0)?;
            assert_eq!(built.spilled_bytes, 0, "{}: {}", self.0, built.log);
            Ok(())
        }

        unsafe fn launch(&self, _: Stream, (): &(), _: u32, _: &[u8]) -> Result<()> {
            unreachable!("nothing is launched")
        }
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn its_three_kernels_compile_for_ada_hopper_and_sm_120_without_spills() {
        let table = Some(View::packed(Buffer(0), 0, DType::I32, &[4]));
        let [narrow, usual, latent] = SIZES.map(backward);
        for (target, op) in [
            ("sm_89", narrow.window(128u64)),
            ("sm_89", latent),
            ("sm_90a", latent),
            ("sm_120a", usual.documents(table)),
            ("sm_120a", latent.documents(table)),
        ] {
            Plan::with_own(&Inspector(target), &op.into(), launch).unwrap_or_else(|error| panic!("{error}"));
        }
    }
}
