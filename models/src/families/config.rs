//! A model's shape, read from and written to Hugging Face's `config.json`.

use std::path::Path;

use fp8_nn::layers::rope::RopeConfig;
use fp8_nn::layers::spec::{BlockSpec, DecoderSpec, ExpertsSpec, NormSpec};
use fp8_nn::layers::{Decoder, EMBEDDING_WEIGHT, HEAD_WEIGHT};
use fp8_nn::params::{Layout, Role, Tuning};
use serde_json::{Map, Value, json};

use super::keys::{Keys, token_ids};
use super::{Family, MAX_CONTEXT, MAX_HEADS, MAX_LAYERS, MAX_WIDTH, RopeScaling, Sizes, quantization, rope, windows};
use crate::error::{Error, Result, refuse};
use crate::files::read_json;
use crate::setting::{LAYERS, MTP_LOSS};

const MAX_VOCAB: usize = 1 << 24;
/// A family that has multi-token prediction resolves this key.
const PREDICTION_LAYERS: &str = "num_nextn_predict_layers";
const DEFAULT_NORM_EPSILON: f64 = 1e-6;
/// The Switch Transformer's factor on the auxiliary loss. Random routers collapse within a few steps under less, and a
/// bias needs hundreds to undo that.
const AUX_LOSS_FROM_SCRATCH: f64 = 1e-2;

/// The checked shape of a model.
#[derive(Clone, Debug)]
pub struct ModelConfig {
    family: &'static Family,
    /// At least one. They have one kind of norm and rotate equally many values of a head, and those with experts have
    /// equally many.
    pub(crate) blocks: Vec<BlockSpec>,
    pub(crate) hidden: usize,
    pub(crate) vocab: usize,
    pub(crate) context: usize,
    pub(crate) tied: bool,
    embedding_scale: Option<f64>,
    pub(crate) init_deviation: f32,
    pub(crate) rope: RopeConfig,
    /// The second table of a model that has two.
    pub(crate) local_rope: Option<RopeConfig>,
    pub(crate) end_tokens: Vec<u32>,
    /// The factor on the auxiliary loss that balances its experts, unless a run names another.
    pub(crate) aux_loss: f64,
    /// The layers after the last block that its checkpoint has, for multi-token prediction.
    pub(crate) prediction_layers: usize,
    /// The blocks of those layers, if they train.
    pub(crate) predictors: Vec<BlockSpec>,
    /// The factor on their loss. It belongs to a run.
    prediction_loss: f64,
    /// Whether the vocabulary is no longer that of its checkpoint.
    has_new_vocab: bool,
    /// The weights that share a scale, if its checkpoint is in FP8.
    pub(crate) scale_block: [usize; 2],
    /// The names of the linear layers that stay in BF16. They belong to a run, and are not exported.
    pub(crate) bf16_layers: Vec<String>,
    /// Which weights train. That too belongs to a run.
    pub(crate) tuning: Tuning,
    /// Every key as it was read, so that an export loses none.
    source: Map<String, Value>,
    /// The family's own keys, with their defaults filled in.
    resolved: Value,
}

/// Counts of weights.
#[derive(Clone, Copy, Default)]
struct WeightCounts {
    all: u64,
    /// Those of the GEMMs that one token meets.
    active: u64,
}

impl ModelConfig {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        Self::parse(read_json(path)?).map_err(|problem| Error::in_file(path, problem))
    }

    /// Absent keys take the defaults of transformers, except for the sizes, which must be given.
    pub(crate) fn parse(mut source: Map<String, Value>) -> Result<Self> {
        (Family::of(Keys(&source))?.normalize)(&mut source)?;
        let keys = Keys(&source);
        let family = Family::of(keys)?;
        refuse_what_we_lack(keys)?;
        let sizes = Sizes {
            layers: keys.size("num_hidden_layers", None, MAX_LAYERS)?,
            hidden: keys.size("hidden_size", None, MAX_WIDTH)?,
            heads: keys.size("num_attention_heads", None, MAX_HEADS)?,
            intermediate: keys.size("intermediate_size", None, MAX_WIDTH)?,
            norm: NormSpec {
                epsilon: keys.positive("rms_norm_eps", Some(DEFAULT_NORM_EPSILON))? as f32,
                zero_centered: false,
            },
            rope: rope::parse(keys)?,
        };
        let architecture = (family.parse)(keys, &sizes)?;
        windows::check(keys, &architecture.blocks)?;
        if !architecture.rotates_part && rope::rotated_share(keys)? != 1.0 {
            refuse!("`partial_rotary_factor` is not supported in a {} model; remove it", family.model_type);
        }
        let has_experts = architecture.blocks.iter().any(|block| block.experts().is_some());
        Ok(Self {
            family,
            blocks: architecture.blocks,
            hidden: sizes.hidden,
            vocab: keys.size("vocab_size", None, MAX_VOCAB)?,
            context: keys.size("max_position_embeddings", Some(family.default_context), MAX_CONTEXT)?,
            tied: keys.flag("tie_word_embeddings")?,
            embedding_scale: architecture.embedding_scale,
            init_deviation: keys.positive("initializer_range", Some(0.02))? as f32,
            rope: sizes.rope,
            local_rope: architecture.local_rope,
            end_tokens: token_ids(&source, "eos_token_id")?,
            aux_loss: if has_experts { architecture.aux_loss } else { 0.0 },
            prediction_layers: architecture.prediction_layers,
            predictors: Vec::new(),
            prediction_loss: 0.0,
            has_new_vocab: false,
            scale_block: quantization::scale_block(keys)?,
            bf16_layers: Vec::new(),
            tuning: Tuning::All,
            resolved: architecture.resolved,
            source,
        })
    }

    /// The number of decoder blocks.
    pub fn layers(&self) -> usize {
        self.blocks.len()
    }

    /// The width of the residual stream.
    pub fn hidden(&self) -> usize {
        self.hidden
    }

    /// The number of token ids.
    pub fn vocab(&self) -> usize {
        self.vocab
    }

    /// The longest sequence that the model is made for.
    pub fn context(&self) -> usize {
        self.context
    }

    /// The number of weights.
    pub fn parameters(&self) -> u64 {
        let embeddings = if self.tied { 1 } else { 2 } * self.vocab as u64 * self.hidden as u64;
        // Each layer for multi-token prediction has a projection and three norms around its block.
        let around_predictors = self.predictors.len() as u64 * (2 * self.hidden as u64 + 3) * self.hidden as u64;
        self.block_weights().map(|weights| weights.all).sum::<u64>()
            + embeddings
            + self.hidden as u64
            + around_predictors
    }

    /// The arithmetic of training on one token, forward and backward: six operations for each weight of a GEMM
    /// that it meets, and the part of attention that its mask leaves.
    pub fn flops_per_token(&self, seq_len: usize) -> f64 {
        let (blocks, head) = self.flops_by_block(seq_len);
        blocks.iter().sum::<f64>() + head + self.prediction_flops(seq_len)
    }

    /// The same for each block, and for the head.
    pub(crate) fn flops_by_block(&self, seq_len: usize) -> (Vec<f64>, f64) {
        (self.block_flops(seq_len).take(self.layers()).collect(), 6.0 * self.vocab as f64 * self.hidden as f64)
    }

    /// The same for all layers of multi-token prediction. Each has a projection, and runs the head.
    pub(crate) fn prediction_flops(&self, seq_len: usize) -> f64 {
        let around = 6.0 * (2 * self.hidden + self.vocab) as f64 * self.hidden as f64;
        self.block_flops(seq_len).skip(self.layers()).map(|block| block + around).sum()
    }

    fn block_flops(&self, seq_len: usize) -> impl Iterator<Item = f64> {
        let of_block = move |(spec, weights): (&BlockSpec, WeightCounts)| {
            let heads = spec.attention.heads();
            let keys = fp8_host::mean_keys(seq_len as u64, spec.window().unwrap_or(0) as u64);
            let attention = (heads.queries * (heads.key_size + heads.value_size)) as f64 * keys;
            6.0 * (weights.active as f64 + attention)
        };
        self.all_blocks().zip(self.block_weights()).map(of_block)
    }

    /// With those for multi-token prediction that train.
    pub(crate) fn all_blocks(&self) -> impl Iterator<Item = &BlockSpec> {
        self.blocks.iter().chain(&self.predictors)
    }

    /// Its layers, and the layout of their parameters.
    pub(crate) fn decoder(&self) -> (Decoder, Layout) {
        self.decoder_with(&self.tuning)
    }

    /// The same if other weights trained.
    pub(crate) fn decoder_with(&self, tuning: &Tuning) -> (Decoder, Layout) {
        let &Self { vocab, hidden, embedding_scale, tied, ref blocks, ref predictors, prediction_loss, .. } = self;
        let norm = blocks[0].norm;
        Decoder::new(DecoderSpec {
            vocab,
            hidden,
            norm,
            embedding_scale,
            tied,
            blocks,
            predictors,
            prediction_loss,
            tuning,
        })
    }

    /// Those of each block, counted on a layout of each kind.
    fn block_weights(&self) -> impl Iterator<Item = WeightCounts> {
        let count = |spec: BlockSpec| {
            let (layout, mut counts) = (spec.layout(), WeightCounts::default());
            for weights in layout.parameters().map(|parameter| &layout[parameter]).filter(|each| each.is_trainable()) {
                let all = weights.elements() as u64;
                counts.all += all;
                counts.active += match (weights.role, spec.experts()) {
                    (Role::Linear | Role::Router, _) => all,
                    (Role::Experts, Some(experts)) => all / experts.count as u64 * experts.top_k as u64,
                    _ => 0,
                };
            }
            (spec, counts)
        };
        let kinds: Vec<_> = self.distinct_blocks().into_iter().map(count).collect();
        self.all_blocks()
            .filter_map(move |block| kinds.iter().find(|(kind, _)| kind == block).map(|(_, counts)| *counts))
    }

    fn distinct_blocks(&self) -> Vec<BlockSpec> {
        let mut distinct = Vec::new();
        for block in self.all_blocks() {
            distinct.extend(Some(*block).filter(|block| !distinct.contains(block)));
        }
        distinct
    }

    /// The index and the experts of each block that has any.
    pub(crate) fn expert_blocks(&self) -> impl Iterator<Item = (usize, ExpertsSpec)> {
        self.all_blocks().enumerate().filter_map(|(index, block)| Some((index, block.experts()?)))
    }

    /// The number of blocks with experts, and of the experts in each, if there are any.
    pub(crate) fn routers(&self) -> Option<[usize; 2]> {
        self.expert_blocks().next().map(|(_, experts)| [self.expert_blocks().count(), experts.count])
    }

    /// The values of a head that RoPE rotates.
    pub(crate) fn rotary_dim(&self) -> usize {
        self.blocks[0].attention.heads().rotated
    }

    /// The tensors that are saved as copies, each with its original: a tied head for servers that would not tie it, and
    /// the embedding and the head in each layer for multi-token prediction that trains, as those are published.
    pub(crate) fn saved_copies(&self) -> Vec<(String, &'static str)> {
        let head = if self.tied { EMBEDDING_WEIGHT } else { HEAD_WEIGHT };
        let tied = (self.tied && !self.family.servers_tie_head).then(|| (HEAD_WEIGHT.into(), head));
        let shared = |layer| {
            [("embed_tokens", EMBEDDING_WEIGHT), ("shared_head.head", head)]
                .map(|(module, original)| (format!("model.layers.{layer}.{module}.weight"), original))
        };
        tied.into_iter().chain((self.layers()..).take(self.predictors.len()).flat_map(shared)).collect()
    }

    /// Whether its checkpoints hold the experts of a block only as [stacks](crate::files::stacks).
    pub(crate) fn stacks_experts(&self) -> bool {
        self.family.stacks_experts
    }

    /// Whether those for multi-token prediction are saved as they were read. They have an embedding and a head of their own.
    pub(crate) fn carries_prediction_layers(&self) -> bool {
        self.prediction_layers > 0 && self.predictors.is_empty() && !self.has_new_vocab
    }

    /// A model with one block of each of this one's kinds, and a small vocabulary.
    pub(crate) fn sample(&self) -> Self {
        let (blocks, vocab) = (self.distinct_blocks(), self.vocab.min(256));
        Self { blocks, vocab, predictors: Vec::new(), bf16_layers: Vec::new(), tuning: Tuning::All, ..self.clone() }
    }

    /// The same for a model that starts from random weights.
    pub(crate) fn untrained(self) -> Self {
        let aux_loss = self.routers().map_or(0.0, |_| self.aux_loss.max(AUX_LOSS_FROM_SCRATCH));
        Self { aux_loss, prediction_layers: 0, ..self }
    }

    pub(crate) fn set_layers(&mut self, layers: usize) -> Result<()> {
        if !(1..=MAX_LAYERS).contains(&layers) {
            refuse!("{LAYERS} must be from 1 to {MAX_LAYERS}, not {layers}");
        }
        self.source.insert("num_hidden_layers".into(), layers.into());
        let changed = Self::parse(self.source.clone())?;
        (self.blocks, self.resolved) = (changed.blocks, changed.resolved);
        self.set_prediction_loss(self.prediction_loss)
    }

    /// Above 0, the layers for multi-token prediction train: those of the checkpoint, or else as many as the config names,
    /// and at least one.
    pub(crate) fn set_prediction_loss(&mut self, factor: f64) -> Result<()> {
        let mut predictors = Vec::new();
        if factor > 0.0 {
            if self.resolved.get(PREDICTION_LAYERS).is_none() {
                refuse!("a {} model has no multi-token prediction; leave out {MTP_LOSS}", self.family.model_type);
            }
            let (named, mut deeper) = (Self::parse(self.source.clone())?.prediction_layers, self.source.clone());
            let count = if self.prediction_layers > 0 { self.prediction_layers } else { named.max(1) };
            deeper.insert("num_hidden_layers".into(), (self.layers() + count).into());
            predictors = Self::parse(deeper)?.blocks.split_off(self.layers());
        }
        (self.predictors, self.prediction_loss) = (predictors, factor);
        Ok(())
    }

    pub(crate) fn set_rope(&mut self, theta: Option<f64>, scaling: Option<RopeScaling>) -> Result<()> {
        rope::change(&mut self.source, (&self.rope, self.context), theta, scaling);
        let changed = Self::parse(self.source.clone())?;
        (self.blocks, self.rope, self.context) = (changed.blocks, changed.rope, changed.context);
        self.resolved = changed.resolved;
        self.set_prediction_loss(self.prediction_loss)
    }

    pub(crate) fn set_vocab(&mut self, vocab: usize) -> Result<()> {
        self.source.insert("vocab_size".into(), vocab.into());
        (self.vocab, self.has_new_vocab) = (Self::parse(self.source.clone())?.vocab, true);
        Ok(())
    }

    /// The `config.json` of a checkpoint whose weights have the type `dtype`, as PyTorch spells it.
    pub(crate) fn to_json(&self, dtype: &str, context: usize) -> Value {
        let mut keys = self.source.clone();
        keys.shift_remove("transformers_version");
        keys.shift_remove(quantization::KEY);
        // It names Python files that are not copied.
        keys.shift_remove("auto_map");
        keys.entry("architectures").or_insert(json!([self.family.class]));
        windows::write(&mut keys, &self.blocks);
        // Servers and converters have defaults of their own, or none, so nothing that we resolved is left to them.
        let mut resolved = json!({"max_position_embeddings": context, "tie_word_embeddings": self.tied});
        if self.resolved.get("hidden_activation").is_none() {
            resolved["hidden_act"] = "silu".into();
        }
        for resolved in [&resolved, &self.resolved, &rope::to_json(&self.rope, Keys(&self.source))] {
            keys.extend(resolved.as_object().cloned().unwrap_or_default());
        }
        if self.carries_prediction_layers() {
            keys.insert(PREDICTION_LAYERS.into(), self.prediction_layers.into());
        } else if !self.predictors.is_empty() {
            keys.insert(PREDICTION_LAYERS.into(), self.predictors.len().into());
        }
        if Keys(&keys).get("rms_norm_eps").is_none() {
            keys.insert("rms_norm_eps".into(), DEFAULT_NORM_EPSILON.into());
        }
        // transformers 4 reads the first spelling, and 5 the second.
        keys.insert("torch_dtype".into(), dtype.into());
        keys.insert("dtype".into(), dtype.into());
        // Left out, these would default to ids 1 and 2, whatever those mean to the tokenizer.
        keys.entry("bos_token_id").or_insert(Value::Null);
        let end = match self.end_tokens[..] {
            [] => Value::Null,
            [only] => only.into(),
            _ => self.end_tokens.clone().into(),
        };
        keys.insert("eos_token_id".into(), end);
        Value::Object(keys)
    }
}

/// Refuses, by its key, any setting that would make us compute another model than transformers does.
fn refuse_what_we_lack(keys: Keys) -> Result<()> {
    if let Some(activation) = keys.get("hidden_act").filter(|name| *name != "silu" && *name != "swish") {
        refuse!("`hidden_act` {activation} is not supported; only \"silu\" is");
    }
    ["mlp_bias", "rope_interleaved"].into_iter().try_for_each(|key| keys.refuse_flag(key))?;
    keys.refuse_nonzero("attention_dropout")?;
    if !keys.flag_or("is_causal", true)? {
        refuse!("`is_causal` must be true; attention that sees later tokens is not supported");
    }
    if keys.get("per_layer_config").is_some_and(|layers| *layers != json!({})) {
        refuse!("`per_layer_config` is not supported; use a model whose layers have the same settings");
    }
    if keys.get("transformers_weights").is_some() {
        refuse!("`transformers_weights` is not supported; name that file model.safetensors, and remove the key");
    }
    Ok(())
}
