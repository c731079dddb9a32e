//! What defines a step of training.

use fp8_core::{DType, Recipe};
use serde::{Deserialize, Serialize};

use super::declare::{KeyKind, KeyType, settings};
use super::keys::{negated, recipe_by_name};
use crate::error::{Result, refuse};
use crate::families::ModelConfig;
use crate::setting::{
    AUX_LOSS, BATCH, BETAS, CLIP, EXPERT_CAPACITY, GRAD_ACCUM, MOMENTUM, QK_CLIP, SEQ_LEN, Setting, WEIGHT_DECAY,
};
use crate::train::optim::{Hyperparameters, OptimizerKind};

/// The most tokens in one step on one device.
const MAX_STEP_TOKENS: usize = 1 << 26;
/// On all ranks together, which count an expert's in i32.
const MAX_GLOBAL_TOKENS: usize = i32::MAX as usize;
/// QK-clip goes by a bound that may exceed the logits by the logarithm of a sequence's length, which is at most 18.
const LEAST_QK_CLIP: f64 = 20.0;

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

impl KeyType for State {
    fn kind() -> KeyKind {
        KeyKind::Choice(Self::ALL.iter().map(|state| state.name()).collect())
    }
}

impl KeyType for OptimizerKind {
    fn kind() -> KeyKind {
        KeyKind::Choice(Self::ALL.iter().map(|optimizer| optimizer.name()).collect())
    }
}

settings! {
    /// The shape of a step and the optimizer's constants.
    #[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
    #[non_exhaustive]
    pub struct Settings(config: &ModelConfig, seq_len: usize) {
        /// How linear layers compute.
        #[serde(with = "recipe_by_name")]
        recipe: Recipe = Recipe::default(),
        /// Tokens in a sequence.
        seq_len: usize = seq_len,
        /// Sequences in a micro-batch.
        batch: usize = (2048 / seq_len.max(1)).clamp(1, 4),
        /// The most documents in a sequence, which then do not see each other; 0 lets attention run across them. To
        /// train, it is the data's [`documents_per_window`](crate::Corpus::documents_per_window).
        documents: usize = 0,
        /// Whether each step moves the routers' biases toward an even load.
        #[serde(rename = "no_balance", with = "negated")]
        balance: bool = true,
        /// The most bytes that the run may take, if that is less than the device has. It changes no result.
        #[serde(rename = "memory_bytes")]
        memory: Option<u64> = None,
        /// The most bytes of the host's memory that a rank may offload to; 0 for none. By default it is a safe share of
        /// what is free, and none on a CPU. It changes no result.
        #[serde(rename = "host_memory_bytes")]
        host_memory: Option<u64> = None,
    }
    keys(None) {
        /// Keep the head's backward GEMMs in BF16, as its forward GEMM is.
        bf16_head: bool = false,
        /// Under tilewise, scale the layers' inputs by powers of two on every chip, as on Blackwell and MI350.
        power_of_two_scales: bool = false,
        /// The precision of weights, gradients and moments: fp32 or bf16.
        state: Option<State> = None => "fp32 where it fits",
        /// Micro-batches in a step, on each rank.
        grad_accum: usize = 1 => "1, or as the default batch needs",
        /// Sequences in a step on all ranks together, a multiple of the batch. It sets the micro-batches of each rank.
        global_batch: Option<usize> = None,
        /// adamw, or muon, which takes the same learning rate and decay and needs fewer tokens for a loss.
        optimizer: OptimizerKind = OptimizerKind::AdamW,
        /// The decay of matrices. Norms have none.
        weight_decay: f64 = 0.1,
        /// AdamW's betas.
        betas: [f64; 2] = [0.9, 0.95],
        /// Muon's momentum.
        momentum: f64 = 0.95,
        /// Shrink a head's query and key weights whenever its attention logits pass this, such as 100; 0 for never.
        qk_clip: f64 = 0.0,
        /// The largest norm of the gradients; 0 for no clipping.
        clip: f64 = 1.0,
        /// The factor on an auxiliary loss that evens out the experts' load.
        aux_loss: f64 = config.aux_loss => "0.01 from random weights, else the model's",
        /// Whether SwiGLU's input is kept in FP8 for the backward pass, which halves it.
        fp8_swiglu_input: Option<bool> = None => "in the FP8 layers",
        /// Draws random weights, the order of the data, and rounding.
        seed: u64 = 0,
        /// Measure what FP8 does to each layer in the first step and every N; 0 for never.
        health_every: u64 = 100,
    }
    keys(Some("Ranks")) {
        /// Divide the blocks among so many ranks: pipeline parallelism.
        pipeline_ranks: Option<usize> = None => "the fastest layout; 1 if tensor or context ranks are given",
        /// Slice the linear layers among so many neighbouring ranks: tensor parallelism.
        tensor_ranks: Option<usize> = None => "likewise",
        /// Divide each sequence among so many ranks: context parallelism.
        context_ranks: Option<usize> = None => "likewise",
        /// Shard a pipeline stage's weights among so many neighbouring ranks, and repeat them on the rest.
        shard_ranks: Option<usize> = None => "all, unless fewer are faster",
        /// The same for the experts.
        expert_ranks: Option<usize> = None => "as many as can be, unless fewer are faster",
        /// The tokens that a rank's experts have room for, over their even share. More take further rounds.
        expert_capacity: f64 = 1.5,
        /// The GPUs of one machine, to which a token crosses only once.
        machine_ranks: usize = 8 => "the launcher's, or 8",
    }
}

impl Settings {
    /// The defaults, for sequences of `seq_len`, or else of 512 tokens or the model's whole context if that is less.
    pub fn new(config: &ModelConfig, seq_len: Option<usize>) -> Self {
        Self::defaults(config, seq_len.unwrap_or(config.context.min(512)))
    }

    /// The same step, dealt to so many `ranks`. Its sequences do not depend on their layout: ranks that share
    /// micro-batches run so many more of them.
    pub fn on_ranks(self, ranks: usize) -> Result<Self> {
        self.check().and(self.data_parallel_ranks(ranks))?;
        let Some(sequences) = self.global_batch.or((ranks > 1).then(|| self.local_sequences().saturating_mul(ranks)))
        else {
            return Ok(self);
        };
        let (batch, most) = (self.batch, MAX_GLOBAL_TOKENS / self.seq_len);
        if !(1..=most).contains(&sequences) || !sequences.is_multiple_of(batch) {
            refuse!("a global batch must be a multiple of {BATCH} {batch}, from {batch} to {most}, not {sequences}");
        }
        let grad_accum = (sequences / batch).div_ceil(self.data_parallel_ranks(ranks)?);
        let dealt = Self { global_batch: Some(sequences), grad_accum, ..self };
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

    pub(crate) fn hyperparameters(&self) -> Hyperparameters {
        let &Self { optimizer: kind, betas, momentum, weight_decay, clip, seed, .. } = self;
        Hyperparameters { kind, betas, momentum, weight_decay, clip, seed }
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
        if !(0.0..1.0).contains(&self.momentum) {
            refuse!("{MOMENTUM} must be at least 0 and below 1, not {}", self.momentum);
        }
        not_negative(QK_CLIP, self.qk_clip)?;
        if self.qk_clip > 0.0 && self.qk_clip < LEAST_QK_CLIP {
            refuse!("{QK_CLIP} must be 0, or {LEAST_QK_CLIP} or more, not {}; 100 is usual", self.qk_clip);
        }
        if self.expert_capacity == 0.0 {
            refuse!("{EXPERT_CAPACITY} must be above 0");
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
