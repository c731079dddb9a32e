//! The settings that this crate's messages name.

pub(crate) use fp8_data::Setting;

pub(crate) const AUX_LOSS: Setting = Setting("aux_loss");
pub(crate) const BATCH: Setting = Setting("batch");
pub(crate) const BETAS: Setting = Setting("betas");
pub(crate) const BF16_LAYERS: Setting = Setting("bf16_layers");
pub(crate) const CLIP: Setting = Setting("clip");
pub(crate) const DATA: Setting = Setting("data");
pub(crate) const EPOCHS: Setting = Setting("epochs");
pub(crate) const EVAL_EVERY: Setting = Setting("eval_every");
pub(crate) const EXPERT_CAPACITY: Setting = Setting("expert_capacity");
pub(crate) const EXPERT_RANKS: Setting = Setting("expert_ranks");
pub(crate) const FORMAT: Setting = Setting("format");
pub(crate) const GLOBAL_BATCH: Setting = Setting("global_batch");
pub(crate) const GPUS: Setting = Setting("gpus");
pub(crate) const GRAD_ACCUM: Setting = Setting("grad_accum");
pub(crate) const KEEP: Setting = Setting("keep");
pub(crate) const LAYERS: Setting = Setting("layers");
pub(crate) const LR: Setting = Setting("lr");
pub(crate) const MEMORY: Setting = Setting("memory");
pub(crate) const MIN_LR: Setting = Setting("min_lr");
pub(crate) const MODEL: Setting = Setting("model");
pub(crate) const NO_SHUFFLE: Setting = Setting("no_shuffle");
pub(crate) const OUT: Setting = Setting("out");
pub(crate) const RECIPE: Setting = Setting("recipe");
pub(crate) const RESUME: Setting = Setting("resume");
pub(crate) const SAVE_EVERY: Setting = Setting("save_every");
pub(crate) const SEED: Setting = Setting("seed");
pub(crate) const SEQ_LEN: Setting = Setting("seq_len");
pub(crate) const SHARD_RANKS: Setting = Setting("shard_ranks");
pub(crate) const STATE: Setting = Setting("state");
pub(crate) const STEPS: Setting = Setting("steps");
pub(crate) const STOP_AT: Setting = Setting("stop_at");
pub(crate) const TEMPERATURE: Setting = Setting("temperature");
pub(crate) const VAL: Setting = Setting("val");
pub(crate) const VAL_FRACTION: Setting = Setting("val_fraction");
pub(crate) const WEIGHT_DECAY: Setting = Setting("weight_decay");
