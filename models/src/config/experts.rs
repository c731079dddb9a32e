//! The shape of a model's experts, whichever family's keys it came from.

pub(super) const MAX_EXPERTS: usize = 1 << 10;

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

    /// The weights of the router, the shared experts, and so many of the others.
    pub(super) fn weights(&self, width: usize, routed: usize) -> u64 {
        width as u64 * (self.count + 3 * self.hidden * (self.shared + routed)) as u64
    }
}
