//! Finds the largest attention logit of each head.
//!
//! Attention's log-sum-exp exceeds it by at most the logarithm of the number of keys, and by next to nothing once a few
//! large logits stand out. So QK-clip gets its figure for free. A step that measures its health wants small logits right
//! too, and takes attention again at a lower temperature.

use fp8_core::DType;
use fp8_core::abi::{Attention, HeadMaxima};
use fp8_host::{ErrorKind, Result, Tensor};

use super::Executor;

/// The factor on the logits in that second run, and so the divisor of its error: 0.04 at 32,768 keys.
const SHARPNESS: f64 = 256.0;

impl Executor<'_> {
    /// `forward` has run, and has heads from the `first_head` of the model on. Its `out` is only some room to write in, and
    /// may be too narrow.
    pub(crate) fn watch_logits(&self, forward: Attention<&Tensor>, first_head: usize) -> Result<()> {
        let (Some(training), [batch, queries, heads, _]) = (&self.training, forward.q.dims()?) else { return Ok(()) };
        let own = |all: &Tensor| all.slice(0, first_head..first_head + heads);
        if let Some(bounds) = training.logit_bounds {
            self.run(HeadMaxima::new(forward.log_sum_exp, &own(bounds)?).factor(1.0))?;
        }
        // What only the probe needs is no part of a block's trace.
        let Some(probe) = training.probe else { return Ok(()) };
        let log_sum_exp = self.device().tensor(DType::F32, &[batch, heads, queries])?;
        let values = forward.v.slice(3, 0..forward.out.shape()[3])?;
        let sharp = Attention::new(forward.q, forward.k, &values, forward.out, &log_sum_exp);
        self.stream.run(sharp.scale(forward.scale * SHARPNESS).documents(forward.documents).window(forward.window))?;
        match self.stream.run(HeadMaxima::new(&log_sum_exp, &own(&probe.max_logits)?).factor(SHARPNESS.recip())) {
            // A backend can train without this op.
            Err(refusal) if refusal.kind() == ErrorKind::Unsupported => Ok(()),
            outcome => outcome,
        }
    }
}
