//! A model's shape, read from and written to Hugging Face's `config.json`.

mod deepseek;
mod experts;
mod family;
mod keys;
pub(crate) mod quantization;
mod qwen;
mod rope;
#[cfg(test)]
mod tests;

use std::path::Path;

pub(crate) use deepseek::{DeepSeekConfig, LatentConfig};
pub(crate) use experts::ExpertsConfig;
pub(crate) use family::Family;
use keys::Keys;
use serde_json::{Map, Value, json};

use crate::error::{Error, Result, refuse};
use crate::files::read_json;
use crate::rope::RopeConfig;

const MAX_LAYERS: usize = 1 << 10;
const MAX_HEADS: usize = 1 << 10;
const MAX_HEAD_DIM: usize = 1 << 10;
const MAX_WIDTH: usize = 1 << 20;
const MAX_VOCAB: usize = 1 << 24;
const MAX_CONTEXT: usize = 1 << 24;
const DEFAULT_NORM_EPSILON: f64 = 1e-6;

/// The checked shape of a model.
#[derive(Clone, Debug)]
pub struct ModelConfig {
    pub(crate) family: Family,
    pub(crate) layers: usize,
    pub(crate) hidden: usize,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    /// The part of a head that is rotated: all of it, but for latent attention.
    pub(crate) head_dim: usize,
    pub(crate) intermediate: usize,
    pub(crate) vocab: usize,
    pub(crate) context: usize,
    pub(crate) tied: bool,
    pub(crate) norm_epsilon: f32,
    pub(crate) init_deviation: f32,
    pub(crate) rope: RopeConfig,
    pub(crate) end_tokens: Vec<u32>,
    pub(crate) deepseek: Option<DeepSeekConfig>,
    pub(crate) experts: Option<ExpertsConfig>,
    /// The factor on the auxiliary loss that balances its experts, unless a run names another.
    pub(crate) aux_loss: f64,
    /// The weights that share a scale, if its checkpoint is in FP8.
    pub(crate) scale_block: [usize; 2],
    /// The names of the linear layers that stay in BF16. They belong to a run, and are not exported.
    pub(crate) bf16_layers: Vec<String>,
    /// Every key as it was read, so that an export loses none.
    source: Map<String, Value>,
}

impl ModelConfig {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        Self::parse(read_json(path)?).map_err(|problem| Error::in_file(path, problem))
    }

    /// Absent keys take the defaults of transformers, except for the sizes, which must be given.
    pub(crate) fn parse(source: Map<String, Value>) -> Result<Self> {
        let keys = Keys(&source);
        let family = Family::parse(keys)?;
        let (deepseek, experts) = match family {
            Family::DeepSeekV2 | Family::DeepSeekV3 => {
                Some(DeepSeekConfig::parse(keys, family == Family::DeepSeekV2)?).unzip()
            }
            Family::Qwen3Moe => (None, Some(qwen::experts(keys)?)),
            _ => (None, None),
        };
        refuse_what_we_lack(keys, family)?;
        let defaults = family.defaults();
        let hidden = keys.size("hidden_size", None, MAX_WIDTH)?;
        let heads = keys.size("num_attention_heads", None, MAX_HEADS)?;
        let absent = defaults.kv_heads.filter(|_| !keys.is_null("num_key_value_heads"));
        let kv_heads = keys.size("num_key_value_heads", absent.or(Some(heads)), MAX_HEADS)?;
        let (head_key, head_dim) = match deepseek {
            Some(deepseek) => ("qk_rope_head_dim", deepseek.latent.rotated),
            None => ("head_dim", keys.size("head_dim", defaults.head_dim.or(Some(hidden / heads)), MAX_HEAD_DIM)?),
        };
        if deepseek.is_some() && kv_heads != heads {
            refuse!(
                "`num_key_value_heads` ({kv_heads}) must equal `num_attention_heads` ({heads}) in latent attention"
            );
        }
        if !heads.is_multiple_of(kv_heads) {
            refuse!("`num_attention_heads` ({heads}) must be a multiple of `num_key_value_heads` ({kv_heads})");
        }
        if !head_dim.is_multiple_of(2) {
            refuse!("`{head_key}` is {head_dim}, and RoPE needs it even");
        }
        let layers = keys.size("num_hidden_layers", None, MAX_LAYERS)?;
        Ok(Self {
            family,
            layers,
            aux_loss: experts
                .filter(|experts| experts.dense_layers < layers)
                .map_or(0.0, |experts| experts.aux_loss(keys)),
            hidden,
            heads,
            kv_heads,
            head_dim,
            intermediate: keys.size("intermediate_size", None, MAX_WIDTH)?,
            vocab: keys.size("vocab_size", None, MAX_VOCAB)?,
            context: keys.size("max_position_embeddings", Some(defaults.context), MAX_CONTEXT)?,
            tied: keys.flag("tie_word_embeddings")?,
            norm_epsilon: keys.positive("rms_norm_eps", Some(DEFAULT_NORM_EPSILON))? as f32,
            init_deviation: keys.positive("initializer_range", Some(0.02))? as f32,
            rope: rope::parse(keys)?,
            end_tokens: token_ids(&source, "eos_token_id")?,
            deepseek,
            experts,
            scale_block: quantization::scale_block(keys)?,
            bf16_layers: Vec::new(),
            source,
        })
    }

    /// The number of decoder blocks.
    pub fn layers(&self) -> usize {
        self.layers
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
        let [gemms, vectors] = self.block_weights(|experts| experts.count);
        gemms + vectors + embeddings + self.hidden as u64
    }

    /// The arithmetic of training on one token, forward and backward: six operations for each weight of a matrix
    /// GEMM that it meets, and the causal half of attention.
    pub fn flops_per_token(&self, seq_len: usize) -> f64 {
        let gemms = self.block_weights(|experts| experts.top_k)[0] as f64 + self.vocab as f64 * self.hidden as f64;
        let attention = (self.layers * self.heads * self.head_sizes().iter().sum::<usize>()) as f64 * seq_len as f64;
        6.0 * (gemms + attention / 2.0)
    }

    /// The weights of the blocks' GEMMs, with so many `routed` experts in a layer, and those of their vectors.
    fn block_weights(&self, routed: impl Fn(ExpertsConfig) -> usize) -> [u64; 2] {
        let [attention, inner_vectors] = match self.deepseek {
            Some(deepseek) => deepseek.latent.weights(self.hidden, self.heads),
            None => {
                let biases = usize::from(self.family.has_qkv_bias()) * (self.heads + 2 * self.kv_heads);
                let norms = usize::from(self.family.has_head_norms()) * 2;
                [2 * (self.heads + self.kv_heads) * self.hidden, biases + norms]
                    .map(|heads| heads as u64 * self.head_dim as u64)
            }
        };
        let experts = self.experts.map_or(0, |experts| experts.weights(self.hidden, routed(experts)));
        let (layers, sparse) = (self.layers as u64, self.routers().map_or(0, |[routers, _]| routers as u64));
        let dense = (layers - sparse) * 3 * self.intermediate as u64 * self.hidden as u64;
        [layers * attention + dense + sparse * experts, layers * (2 * self.hidden as u64 + inner_vectors)]
    }

    /// The number of blocks with experts, and of the experts in each, if there are any.
    pub(crate) fn routers(&self) -> Option<[usize; 2]> {
        let experts = self.experts.filter(|experts| experts.dense_layers < self.layers)?;
        Some([self.layers - experts.dense_layers, experts.count])
    }

    /// The size of a head's keys, and that of its values.
    pub(crate) fn head_sizes(&self) -> [usize; 2] {
        self.deepseek.map_or([self.head_dim; 2], |DeepSeekConfig { latent, .. }| [latent.key_size(), latent.value_size])
    }

    /// Whether what is saved has the head as a copy of the embedding. vLLM never ties a DeepSeek's head, nor SGLang that
    /// of Qwen's experts, and both then serve an uninitialised one.
    pub(crate) fn saves_tied_head(&self) -> bool {
        self.tied && self.experts.is_some()
    }

    /// A model with one block of each of this one's kinds, and a small vocabulary.
    pub(crate) fn sample(&self) -> Self {
        let (dense, sparse) = (
            usize::from(self.experts.is_none_or(|experts| experts.dense_layers > 0)),
            usize::from(self.routers().is_some()),
        );
        let experts = self.experts.map(|experts| ExpertsConfig { dense_layers: dense, ..experts });
        Self { layers: dense + sparse, vocab: self.vocab.min(256), experts, bf16_layers: Vec::new(), ..self.clone() }
    }

    /// The same for a model that starts from random weights.
    pub(crate) fn untrained(self) -> Self {
        let aux_loss = self.routers().map_or(0.0, |_| self.aux_loss.max(experts::AUX_LOSS_FROM_SCRATCH));
        Self { aux_loss, ..self }
    }

    pub(crate) fn set_layers(&mut self, layers: usize) -> Result<()> {
        if !(1..=MAX_LAYERS).contains(&layers) {
            refuse!("--layers must be from 1 to {MAX_LAYERS}, not {layers}");
        }
        self.layers = layers;
        Ok(())
    }

    /// The `config.json` of a checkpoint whose weights have the type `dtype`, as PyTorch spells it.
    pub(crate) fn to_json(&self, dtype: &str, context: usize) -> Value {
        let mut keys = self.source.clone();
        keys.shift_remove("transformers_version");
        keys.shift_remove(quantization::KEY);
        // It names Python files that are not copied.
        keys.shift_remove("auto_map");
        keys.entry("architectures").or_insert(json!([self.family.architecture()]));
        if let Some(Value::Array(kinds)) = keys.get_mut("layer_types") {
            kinds.resize(self.layers, "full_attention".into());
        }
        if let Some(window) = keys.get_mut("sliding_window") {
            *window = Value::Null;
        }
        // Servers and converters have defaults of their own, or none, so nothing that we resolved is left to them.
        let resolved = json!({
            "num_hidden_layers": self.layers,
            "num_key_value_heads": self.kv_heads,
            "max_position_embeddings": context,
            "hidden_act": "silu",
            "tie_word_embeddings": self.tied,
        });
        let of_family = match (self.deepseek, self.experts) {
            (Some(deepseek), Some(experts)) => deepseek.to_json(experts),
            (None, Some(experts)) => qwen::to_json(experts, self.head_dim),
            _ => json!({"head_dim": self.head_dim}),
        };
        for resolved in [resolved, of_family, rope::to_json(&self.rope, Keys(&self.source))] {
            keys.extend(resolved.as_object().cloned().unwrap_or_default());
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
fn refuse_what_we_lack(keys: Keys, family: Family) -> Result<()> {
    if let Some(activation) = keys.get("hidden_act").filter(|name| *name != "silu" && *name != "swish") {
        refuse!("`hidden_act` {activation} is not supported; only \"silu\" is");
    }
    for key in ["attention_bias", "mlp_bias", "rope_interleaved"] {
        if keys.flag(key)? && !(key == "attention_bias" && family.has_qkv_bias()) {
            refuse!("`{key}` is not supported; use a model without it");
        }
    }
    if keys.get("attention_dropout").is_some_and(|rate| rate.as_f64() != Some(0.0)) {
        refuse!("`attention_dropout` is not supported; set it to 0");
    }
    if !keys.flag_or("is_causal", true)? {
        refuse!("`is_causal` must be true; attention that sees later tokens is not supported");
    }
    if keys.get("per_layer_config").is_some_and(|layers| *layers != json!({})) {
        refuse!("`per_layer_config` is not supported; use a model whose layers have the same settings");
    }
    if keys.get("transformers_weights").is_some() {
        refuse!("`transformers_weights` is not supported; name that file model.safetensors, and remove the key");
    }
    family.refuse_sliding_window(keys)
}

/// The ids under `key`, which may hold nothing, a number or a list.
pub(crate) fn token_ids(keys: &Map<String, Value>, key: &str) -> Result<Vec<u32>> {
    let ids = match Keys(keys).get(key) {
        None => &[],
        Some(Value::Array(ids)) => &ids[..],
        Some(id) => std::slice::from_ref(id),
    };
    let id = |value: &Value| match value.as_u64().and_then(|id| u32::try_from(id).ok()) {
        Some(id) => Ok(id),
        None => refuse!("`{key}` must be a token id or a list of them, not {value}"),
    };
    ids.iter().map(id).collect()
}
