//! What defines a step of training.

use fp8_core::{DType, Recipe};
use fp8_host::Ranks;
use fp8_nn::mesh::Mesh;
use serde::{Deserialize, Serialize};

use super::keys::{negated, recipe_by_name};
use crate::error::{Result, refuse};
use crate::families::ModelConfig;
use crate::setting::{
    AUX_LOSS, BATCH, BETAS, CLIP, EXPERT_CAPACITY, EXPERT_RANKS, GRAD_ACCUM, SEQ_LEN, SHARD_RANKS, Setting,
    WEIGHT_DECAY,
};
use crate::train::optim::Hyperparameters;

/// The most tokens in one step on one device.
const MAX_STEP_TOKENS: usize = 1 << 26;
/// On all ranks together, which count an expert's in i32.
const MAX_GLOBAL_TOKENS: usize = i32::MAX as usize;

/// The precision of weights, gradients and the optimizer's moments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum State {
    /// 16 bytes for each weight.
    Fp32,
    /// 8 bytes for each weight. Updates are rounded stochastically.
    Bf16,
}

impl State {
    /// Every state, the most precise first.
    pub const ALL: &[Self] = &[Self::Fp32, Self::Bf16];

    /// Its name in a config.
    pub fn name(self) -> &'static str {
        match self {
            Self::Fp32 => "fp32",
            Self::Bf16 => "bf16",
        }
    }

    pub(crate) fn dtype(self) -> DType {
        match self {
            Self::Fp32 => DType::F32,
            Self::Bf16 => DType::BF16,
        }
    }
}

/// The shape of a step and the optimizer's constants.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Settings {
    /// How linear layers compute.
    #[serde(with = "recipe_by_name")]
    pub recipe: Recipe,
    /// Keeps the head's backward GEMMs in BF16 under an FP8 recipe.
    pub bf16_head: bool,
    /// `None` takes the most precise state that fits.
    pub state: Option<State>,
    /// Tokens in a sequence.
    pub seq_len: usize,
    /// Sequences in a micro-batch.
    pub batch: usize,
    /// Micro-batches in a step, on each rank.
    pub grad_accum: usize,
    /// The sequences of a step on all ranks together, a multiple of `batch`. It sets `grad_accum`, and where the
    /// micro-batches do not go round, some ranks idle.
    pub global_batch: Option<usize>,
    /// The neighbouring ranks that hold the matrices between them. The others repeat them. `None` is all.
    pub shard_ranks: Option<usize>,
    /// The same for the experts. `None` is as many as can be.
    pub expert_ranks: Option<usize>,
    /// The tokens that a rank's experts have room for, over their even share.
    pub expert_capacity: f64,
    /// The most documents in a sequence, which then do not see each other; 0 lets attention run across them. To train,
    /// it is the data's [`documents_per_window`](crate::Corpus::documents_per_window).
    pub documents: usize,
    /// The decay rates of AdamW's moments.
    pub betas: [f64; 2],
    /// The decay of matrices. Norms have none.
    pub weight_decay: f64,
    /// The largest norm of the gradients; 0 for no clipping.
    pub clip: f64,
    /// Whether each step moves the routers' biases toward an even load.
    #[serde(rename = "no_balance", with = "negated")]
    pub balance: bool,
    /// The factor on each router's auxiliary loss; 0 for none. By default it is what keeps the model's experts balanced.
    pub aux_loss: f64,
    /// Keeps SwiGLU's input in FP8 for the backward pass in every layer, and not only between GEMMs that read FP8.
    #[serde(skip)]
    pub fp8_swiglu_input: bool,
    /// Keeps it in FP8 in no layer, which doubles its memory.
    #[serde(skip)]
    pub exact_swiglu_input: bool,
    /// The most bytes that the run may take, if that is less than the device has. It changes no result.
    #[serde(rename = "memory_bytes")]
    pub memory: Option<u64>,
    /// Draws random weights, the order of sequences and stochastic rounding.
    pub seed: u64,
    /// Measures the operands of linear layers in the first step and after every so many; 0 for never.
    pub health_every: u64,
}

impl Settings {
    /// The defaults, for sequences of `seq_len`, or else of 512 tokens or the model's whole context if that is less.
    pub fn new(config: &ModelConfig, seq_len: Option<usize>) -> Self {
        let seq_len = seq_len.unwrap_or(config.context.min(512));
        Self {
            recipe: Recipe::default(),
            bf16_head: false,
            state: None,
            seq_len,
            batch: (2048 / seq_len.max(1)).clamp(1, 4),
            grad_accum: 1,
            global_batch: None,
            shard_ranks: None,
            expert_ranks: None,
            expert_capacity: 3.0,
            documents: 0,
            betas: [0.9, 0.95],
            weight_decay: 0.1,
            clip: 1.0,
            balance: true,
            aux_loss: config.aux_loss,
            fp8_swiglu_input: false,
            exact_swiglu_input: false,
            memory: None,
            seed: 0,
            health_every: 100,
        }
    }

    /// The same step, dealt to so many `ranks`.
    pub fn on_ranks(self, ranks: usize) -> Result<Self> {
        self.check()?;
        let Some(sequences) = self.global_batch.or((ranks > 1).then(|| self.local_sequences().saturating_mul(ranks)))
        else {
            return Ok(self);
        };
        let (batch, most) = (self.batch, MAX_GLOBAL_TOKENS / self.seq_len);
        if !(1..=most).contains(&sequences) || !sequences.is_multiple_of(batch) {
            refuse!("a global batch must be a multiple of {BATCH} {batch}, from {batch} to {most}, not {sequences}");
        }
        let dealt = Self { global_batch: Some(sequences), grad_accum: (sequences / batch).div_ceil(ranks), ..self };
        dealt.check().map(|()| dealt)
    }

    /// The sequences of one step, once it is [dealt](Self::on_ranks) to all ranks.
    pub fn windows(&self) -> usize {
        self.global_batch.unwrap_or(self.local_sequences())
    }

    /// Their tokens.
    pub fn tokens(&self) -> usize {
        self.windows().saturating_mul(self.seq_len)
    }

    /// The sequences that one rank has room for in a step.
    pub(crate) fn local_sequences(&self) -> usize {
        self.batch.saturating_mul(self.grad_accum)
    }

    pub(crate) fn local_tokens(&self) -> usize {
        self.local_sequences().saturating_mul(self.seq_len)
    }

    /// Whether SwiGLU's input is kept in FP8, unless that is left to each layer's recipe.
    pub(crate) fn swiglu_input_in_fp8(&self) -> Option<bool> {
        (self.fp8_swiglu_input || self.exact_swiglu_input).then_some(self.fp8_swiglu_input)
    }

    pub(crate) fn hyperparameters(&self) -> Hyperparameters {
        let &Self { betas, weight_decay, clip, seed, .. } = self;
        Hyperparameters { betas, weight_decay, clip, seed }
    }

    /// The groups in which `ranks` hold a model.
    pub(crate) fn mesh(&self, config: &ModelConfig, ranks: &Ranks) -> Result<Mesh> {
        let (count, experts) = (ranks.count(), config.routers().map_or(1, |[_, experts]| experts));
        let widest = (1..=experts.min(count)).rfind(|&length| count.is_multiple_of(length));
        let lengths = [self.shard_ranks.unwrap_or(count), self.expert_ranks.or(widest).unwrap_or(1)];
        for (setting, length) in [SHARD_RANKS, EXPERT_RANKS].into_iter().zip(lengths) {
            if !count.is_multiple_of(length) {
                refuse!("{setting} must divide the number of ranks, {count}, and {length} does not");
            }
        }
        if lengths[1] > experts {
            let experts = config.routers().map_or(0, |_| experts);
            refuse!("{EXPERT_RANKS} {} is more than the {experts} experts that a layer has", lengths[1]);
        }
        Ok(Mesh::new(ranks, lengths[0], lengths[1])?)
    }

    /// Refuses values that mean nothing.
    pub fn check(&self) -> Result<()> {
        if !(1..=MAX_STEP_TOKENS).contains(&self.local_tokens()) {
            let Self { seq_len, batch, grad_accum, .. } = self;
            refuse!(
                "a step must have from 1 to {MAX_STEP_TOKENS} tokens, not {SEQ_LEN} {seq_len} x {BATCH} {batch} x \
                 {GRAD_ACCUM} {grad_accum}"
            );
        }
        if !self.betas.iter().all(|beta| (0.0..1.0).contains(beta)) {
            refuse!("{BETAS} must be at least 0 and below 1, not {},{}", self.betas[0], self.betas[1]);
        }
        if self.fp8_swiglu_input && self.exact_swiglu_input {
            refuse!("SwiGLU's input cannot be kept both in FP8 and exactly; set only one of the two");
        }
        not_negative(WEIGHT_DECAY, self.weight_decay)?;
        not_negative(EXPERT_CAPACITY, self.expert_capacity)?;
        not_negative(AUX_LOSS, self.aux_loss)?;
        not_negative(CLIP, self.clip)
    }
}

pub(crate) fn not_negative(setting: Setting, value: f64) -> Result<()> {
    if !(0.0..=f64::from(f32::MAX)).contains(&value) {
        refuse!("{setting} must be a finite number, 0 or more, not {value}");
    }
    Ok(())
}
