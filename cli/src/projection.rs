//! How long a step might take on many GPUs. Nothing here is measured over real links, so it states its assumptions.

use fp8_core::abi::DeviceInfo;
use fp8_host::Traffic;
use fp8_models::{MemoryPlan, ModelConfig, Settings};

/// The GPUs of a machine.
const NEIGHBOURS: usize = 8;
/// Bytes per second from each GPU to other machines: a card of 400 Gb/s.
const NETWORK: f64 = 50e9;
/// The share of a link's rate that a collective reaches.
const LINK_SHARE: f64 = 0.8;
/// The MFU that a GPU's step reaches, without what is recomputed.
const FP8_MFU: f64 = 0.35;
const BF16_MFU: f64 = 0.55;

/// The parts of a step, in seconds.
pub struct Projection {
    pub compute: f64,
    /// Gathers and scatters, which run beside it.
    pub beside: f64,
    /// The collectives that it waits for.
    pub exposed: f64,
    pub assumptions: String,
}

impl Projection {
    /// `link` is the bytes per second from one GPU to its neighbours. `None` if its peak is not known.
    pub fn new(
        plan: &MemoryPlan,
        config: &ModelConfig,
        settings: &Settings,
        info: &DeviceInfo,
        link: f64,
    ) -> Option<Self> {
        let (format, peak, share) = match settings.recipe.is_fp8() && info.native_fp8.is_set() {
            true => ("FP8", info.peak_fp8, FP8_MFU),
            false => ("BF16", info.peak_bf16, BF16_MFU),
        };
        let tokens = settings.seq_len * settings.batch * settings.grad_accum;
        // A forward pass is a third of the work.
        let flops = tokens as f64 * config.flops_per_token(settings.seq_len) * (1.0 + plan.recomputed_share / 3.0);
        let seconds = |beside: bool| {
            let chosen =
                plan.traffic.iter().filter(|kind| matches!(kind.name, "all_gather" | "reduce_scatter") == beside);
            chosen.fold(0.0, |sum, kind| sum + kind.bytes as f64 / (LINK_SHARE * rate(kind, link)))
        };
        let assumptions = format!(
            "each GPU computes at {:.0}% of its {format} peak; a machine has {NEIGHBOURS}, each with {:.0} GB/s to its \
             neighbours and {:.0} GB/s to other machines, of which collectives reach {:.0}%; gathers and scatters overlap \
             the computing, and other collectives do not; there is no latency, and the experts' load is even",
            100.0 * share,
            link / 1e9,
            NETWORK / 1e9,
            100.0 * LINK_SHARE
        );
        (peak > 0.0).then(|| Self {
            compute: flops / (share * peak),
            beside: seconds(true),
            exposed: seconds(false),
            assumptions,
        })
    }

    pub fn seconds(&self) -> f64 {
        self.compute.max(self.beside) + self.exposed
    }
}

/// The bytes per second that a rank can send in such a collective.
fn rate(&Traffic { name, ranks, stride, .. }: &Traffic, link: f64) -> f64 {
    let near = NEIGHBOURS.div_ceil(stride).min(ranks);
    match name {
        _ if near == ranks => link,
        "all_to_all" => link.min(NETWORK * (ranks - 1) as f64 / (ranks - near) as f64),
        // A ring leaves each machine once, so the group's cards there can each carry a ring of their own.
        _ => link.min(NETWORK * near as f64),
    }
}
