//! The shape of a model's experts, whichever family's keys it came from.

use super::keys::Keys;

pub(super) const MAX_EXPERTS: usize = 1 << 10;
/// The factor that the published configs of Qwen3 and DeepSeek-V2 have.
const AUX_LOSS: f64 = 1e-3;
/// That of the Switch Transformer. Random routers collapse within a few steps under less, and a bias needs hundreds to
/// undo that.
pub(super) const AUX_LOSS_FROM_SCRATCH: f64 = 1e-2;

#[derive(Clone, Copy, Debug)]
pub(crate) struct ExpertsConfig {
    /// The leading blocks that have no experts.
    pub dense_layers: usize,
    pub count: usize,
    pub top_k: usize,
    /// Of one expert.
    pub hidden: usize,
    /// The experts that every token meets.
    pub shared: usize,
    /// DeepSeek-V3 scores by sigmoid, and the others by softmax.
    pub softmax: bool,
    pub normalize: bool,
    pub scale: f64,
    /// The groups of experts, and how many of them a token may pick from. Absent if it may pick from all.
    pub clusters: Option<[usize; 2]>,
}

impl ExpertsConfig {
    /// Only DeepSeek-V3's checkpoints have a place for a balancing bias.
    pub fn has_bias(&self) -> bool {
        !self.softmax
    }

    /// The factor on the auxiliary loss that keeps a trained router balanced. One with a bias needs none.
    pub(super) fn aux_loss(&self, keys: Keys) -> f64 {
        let given =
            ["router_aux_loss_coef", "aux_loss_alpha"].into_iter().find_map(|key| keys.positive(key, None).ok());
        if self.has_bias() { 0.0 } else { given.unwrap_or(AUX_LOSS) }
    }

    /// The weights of the router, the shared experts, and so many of the others.
    pub(super) fn weights(&self, width: usize, routed: usize) -> u64 {
        width as u64 * (self.count + 3 * self.hidden * (self.shared + routed)) as u64
    }
}
