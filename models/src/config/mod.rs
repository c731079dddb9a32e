//! A model's shape, read from and written to Hugging Face's `config.json`.

mod deepseek;
mod keys;
pub(crate) mod quantization;
mod rope;

use std::path::Path;

pub(crate) use deepseek::{DeepSeekConfig, ExpertsConfig, LatentConfig};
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

/// The checked shape of a Llama or DeepSeek model.
#[derive(Clone, Debug)]
pub struct ModelConfig {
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
        let deepseek = match keys.get("model_type") {
            None => refuse!("`model_type` is missing; this must be the config.json of a Hugging Face model"),
            Some(kind) if kind == "llama" => None,
            Some(kind) if kind == "deepseek_v2" || kind == "deepseek_v3" => {
                Some(DeepSeekConfig::parse(keys, kind == "deepseek_v2")?)
            }
            Some(kind) => refuse!(
                "`model_type` {kind} is not supported; use a \"llama\", \"deepseek_v3\" or \"deepseek_v2\" model"
            ),
        };
        refuse_what_we_lack(keys)?;
        let hidden = keys.size("hidden_size", None, MAX_WIDTH)?;
        let heads = keys.size("num_attention_heads", None, MAX_HEADS)?;
        let kv_heads = keys.size("num_key_value_heads", Some(heads), MAX_HEADS)?;
        let (head_key, head_dim) = match deepseek {
            Some(deepseek) => ("qk_rope_head_dim", deepseek.latent.rotated),
            None => ("head_dim", keys.size("head_dim", Some(hidden / heads), MAX_HEAD_DIM)?),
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
        Ok(Self {
            layers: keys.size("num_hidden_layers", None, MAX_LAYERS)?,
            hidden,
            heads,
            kv_heads,
            head_dim,
            intermediate: keys.size("intermediate_size", None, MAX_WIDTH)?,
            vocab: keys.size("vocab_size", None, MAX_VOCAB)?,
            context: keys.size("max_position_embeddings", Some(2048), MAX_CONTEXT)?,
            tied: keys.flag("tie_word_embeddings")?,
            norm_epsilon: keys.positive("rms_norm_eps", Some(1e-6))? as f32,
            init_deviation: keys.positive("initializer_range", Some(0.02))? as f32,
            rope: rope::parse(keys)?,
            end_tokens: token_ids(&source, "eos_token_id")?,
            deepseek,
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
        let [products, norms] = self.block_weights(|experts| experts.count);
        products + norms + embeddings + self.hidden as u64
    }

    /// The arithmetic of training on one token, forward and backward: six operations for each weight of a matrix
    /// product that it meets, and the causal half of attention.
    pub fn flops_per_token(&self, seq_len: usize) -> f64 {
        let products = self.block_weights(|experts| experts.top_k)[0] as f64 + self.vocab as f64 * self.hidden as f64;
        let attention = (self.layers * self.heads * self.head_sizes().iter().sum::<usize>()) as f64 * seq_len as f64;
        6.0 * (products + attention / 2.0)
    }

    /// The weights of the blocks' products, with so many `routed` experts in a layer, and those of their norms.
    fn block_weights(&self, routed: impl Fn(ExpertsConfig) -> usize) -> [u64; 2] {
        let [attention, inner_norms] = match self.deepseek {
            Some(deepseek) => deepseek.latent.weights(self.hidden, self.heads),
            None => [2 * (self.heads + self.kv_heads) as u64 * self.head_dim as u64 * self.hidden as u64, 0],
        };
        let experts =
            self.deepseek.map_or(0, |deepseek| deepseek.experts.weights(self.hidden, routed(deepseek.experts)));
        let (layers, sparse) = (self.layers as u64, self.routers().map_or(0, |[routers, _]| routers as u64));
        let dense = (layers - sparse) * 3 * self.intermediate as u64 * self.hidden as u64;
        [layers * attention + dense + sparse * experts, layers * (2 * self.hidden as u64 + inner_norms)]
    }

    /// The number of blocks with experts, and of the experts in each, if there are any.
    pub(crate) fn routers(&self) -> Option<[usize; 2]> {
        let deepseek = self.deepseek.filter(|deepseek| deepseek.dense_layers < self.layers)?;
        Some([self.layers - deepseek.dense_layers, deepseek.experts.count])
    }

    /// The size of a head's keys, and that of its values.
    pub(crate) fn head_sizes(&self) -> [usize; 2] {
        self.deepseek.map_or([self.head_dim; 2], |DeepSeekConfig { latent, .. }| [latent.key_size(), latent.value_size])
    }

    /// A model with one block of each of this one's kinds, and a small vocabulary.
    pub(crate) fn sample(&self) -> Self {
        let (dense, sparse) = (
            usize::from(self.deepseek.is_none_or(|deepseek| deepseek.dense_layers > 0)),
            usize::from(self.routers().is_some()),
        );
        let deepseek = self.deepseek.map(|deepseek| DeepSeekConfig { dense_layers: dense, ..deepseek });
        Self { layers: dense + sparse, vocab: self.vocab.min(256), deepseek, bf16_layers: Vec::new(), ..self.clone() }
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
        let architecture = match self.deepseek {
            None => "LlamaForCausalLM",
            Some(deepseek) if deepseek.experts.softmax => "DeepseekV2ForCausalLM",
            Some(_) => "DeepseekV3ForCausalLM",
        };
        keys.entry("architectures").or_insert(json!([architecture]));
        if self.deepseek.is_some() {
            // transformers would take 128, whatever the number of heads.
            keys.insert("num_key_value_heads".into(), self.kv_heads.into());
            keys.insert("num_nextn_predict_layers".into(), 0.into());
            // It names Python files that are not copied.
            keys.shift_remove("auto_map");
        }
        keys.insert("num_hidden_layers".into(), self.layers.into());
        keys.insert("max_position_embeddings".into(), context.into());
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
    for key in ["attention_bias", "mlp_bias", "rope_interleaved"] {
        if keys.flag(key)? {
            refuse!("`{key}` is not supported; use a model without it");
        }
    }
    if keys.get("attention_dropout").is_some_and(|rate| rate.as_f64() != Some(0.0)) {
        refuse!("`attention_dropout` is not supported; set it to 0");
    }
    if keys.get("sliding_window").is_some() && keys.get("use_sliding_window").is_none_or(|used| used != false) {
        refuse!("`sliding_window` is not supported; use a model with full attention");
    }
    quantization::check(keys)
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rope::RopeScaling;

    fn parse(extra: Value) -> Result<ModelConfig> {
        let mut keys = json!({
            "model_type": "llama", "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4,
            "num_hidden_layers": 2, "vocab_size": 256,
        });
        let keys = keys.as_object_mut().unwrap();
        keys.extend(extra.as_object().unwrap().clone());
        ModelConfig::parse(keys.clone())
    }

    #[test]
    fn old_and_new_rope_spellings_agree() {
        let scaling = |mut keys: Value| {
            keys["factor"] = 8.into();
            keys["low_freq_factor"] = 1.into();
            keys["high_freq_factor"] = 4.into();
            keys["original_max_position_embeddings"] = 40.into();
            keys
        };
        let new = parse(json!({"rope_parameters": scaling(json!({"rope_type": "llama3", "rope_theta": 5e5}))}));
        let new = new.unwrap().rope;
        assert!(new.theta == 5e5 && matches!(new.scaling, Some(RopeScaling::Llama3(scaling)) if scaling.factor == 8.0));
        for key in ["rope_type", "type"] {
            let old = parse(json!({"rope_theta": 500000, "rope_scaling": scaling(json!({key: "llama3"}))}));
            assert_eq!(old.unwrap().rope, new);
        }
    }

    #[test]
    fn absent_and_null_keys_take_the_defaults_of_transformers() {
        let config = parse(json!({"rope_scaling": null, "head_dim": null, "sliding_window": null})).unwrap();
        assert_eq!((config.kv_heads, config.head_dim, config.tied, config.norm_epsilon), (4, 16, false, 1e-6));
        assert_eq!(config.rope, RopeConfig { theta: 1e4, scaling: None });
        assert_eq!(parse(json!({"head_dim": 32})).unwrap().head_dim, 32);
        assert_eq!(parse(json!({"eos_token_id": [7, 9]})).unwrap().end_tokens, [7, 9]);
        assert!(parse(json!({"sliding_window": 4096, "use_sliding_window": false})).is_ok());
    }

    #[test]
    fn what_we_lack_and_absurd_sizes_are_refused_by_name() {
        for (extra, name) in [
            (json!({"model_type": "gpt2"}), "gpt2"),
            (json!({"hidden_act": "gelu"}), "gelu"),
            (json!({"attention_bias": true}), "attention_bias"),
            (json!({"mlp_bias": true}), "mlp_bias"),
            (json!({"attention_dropout": 0.1}), "attention_dropout"),
            (json!({"sliding_window": 4096}), "sliding_window"),
            (json!({"quantization_config": {}}), "quantization_config"),
            (json!({"quantization_config": {"quant_method": "awq"}}), "awq"),
            (json!({"quantization_config": {"quant_method": "fp8"}}), "weight_block_size"),
            (json!({"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}}), "static"),
            (json!({"rope_scaling": {"type": "dynamic", "factor": 2}}), "dynamic"),
            (json!({"rope_parameters": {"partial_rotary_factor": 0.5}}), "partial_rotary_factor"),
            (json!({"num_key_value_heads": 3}), "num_key_value_heads"),
            (json!({"vocab_size": 1u64 << 40}), "vocab_size"),
            (json!({"hidden_size": 0}), "hidden_size"),
            (json!({"num_hidden_layers": "two"}), "num_hidden_layers"),
        ] {
            let message = parse(extra).unwrap_err().to_string();
            assert!(message.contains(name), "{message}");
        }
    }

    #[test]
    fn experts_that_we_cannot_route_as_transformers_does_are_refused_by_name() {
        let deepseek = |extra: Value| {
            let mut keys = json!({
                "model_type": "deepseek_v3", "n_routed_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 8,
            });
            keys.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
            parse(keys)
        };
        let ranks = [json!({}), json!({"q_lora_rank": null})]
            .map(|keys| deepseek(keys).unwrap().deepseek.unwrap().latent.query_rank);
        assert_eq!(ranks, [Some(1536), None]);
        for (extra, name) in [
            (json!({"n_group": 3, "topk_group": 1}), "n_group"),
            (json!({"n_group": 16}), "n_group"),
            (json!({"topk_group": 1}), "topk_group"),
            (json!({"num_experts_per_tok": 17}), "num_experts_per_tok"),
            (json!({"n_routed_experts": 1 << 20}), "n_routed_experts"),
            (json!({"scoring_func": "softmax"}), "scoring_func"),
            (json!({"moe_layer_freq": 2}), "moe_layer_freq"),
            (json!({"qk_rope_head_dim": 7}), "qk_rope_head_dim"),
            (json!({"num_key_value_heads": 2}), "num_key_value_heads"),
            (json!({"model_type": "deepseek_v2", "topk_method": "group_limited_greedy"}), "topk_method"),
            (json!({"model_type": "deepseek_v2", "norm_topk_prob": true}), "norm_topk_prob"),
        ] {
            let message = deepseek(extra).unwrap_err().to_string();
            assert!(message.contains(name), "{message}");
        }
    }

    #[test]
    fn an_export_keeps_keys_that_we_do_not_read() {
        let exported = parse(json!({"use_cache": false, "torch_dtype": "float16"})).unwrap().to_json("float32", 64);
        assert_eq!((&exported["use_cache"], &exported["torch_dtype"]), (&json!(false), &json!("float32")));
    }
}
