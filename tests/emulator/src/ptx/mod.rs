//! Runs the inline PTX of NVIDIA's kernels. An instruction that is not known here, to its last modifier, is a fault.
//!
//! What the hardware does beside the threads is done as late as it may be, and what it reads must not change until then.
//! So a wait that is missing shows. A fence that is missing does not, since there is only one copy of memory.

mod barriers;
mod cluster;
mod copies;
mod matrices;
mod scalars;
pub(crate) mod source;
mod statement;
mod tcgen05;
mod warps;

pub(crate) use cluster::{Cluster, Page, start_of};
pub use copies::TensorMap;
use statement::Operands;
pub(crate) use statement::Statement;

use crate::lane::Lane;

/// An error says what the hardware would not have done.
type Outcome<T = ()> = Result<T, String>;

const LANES: usize = 32;
/// They concern caches, registers, or what runs side by side only on a GPU.
const WITHOUT_EFFECT: [&str; 9] = [
    "createpolicy.fractional.L2::evict_first.b64",
    "fence.acq_rel.gpu",
    "fence.acquire.sync_restrict::shared::cluster.cluster",
    "fence.proxy.async.shared::cta",
    "fence.release.sync_restrict::shared::cta.cluster",
    "griddepcontrol.wait",
    "prefetch.global.L2",
    "setmaxnreg.dec.sync.aligned.u32",
    "setmaxnreg.inc.sync.aligned.u32",
];

/// Runs an instruction, by the first word of its opcode.
fn execute(lane: &Lane, family: &str, opcode: &str, operands: &Operands) -> Outcome {
    match family {
        "barrier" | "mbarrier" => barriers::execute(lane, opcode, operands),
        "cp" => copies::execute(lane, opcode, operands),
        "elect" | "ldmatrix" | "stmatrix" | "mma" | "wgmma" => warps::execute(lane, opcode, operands),
        "tcgen05" => tcgen05::execute(lane, opcode, operands),
        _ if WITHOUT_EFFECT.contains(&opcode) => Ok(()),
        _ => scalars::execute(lane, opcode, operands),
    }
}

fn unknown<T>() -> Outcome<T> {
    Err("it is not imitated".into())
}

fn require(holds: bool, otherwise: &str) -> Outcome {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}
