//! The families of models. Each is one module, which turns the keys of a `config.json` into a spec for each block.
//!
//! To add one, write such a module and list it in [`FAMILIES`]. Nothing else knows one family from another.

mod config;
mod deepseek;
mod experts;
mod gemma3;
mod glm4;
mod gpt_oss;
mod keys;
mod latent;
mod llama;
mod mistral;
pub(crate) mod presets;
pub(crate) mod quantization;
mod qwen2;
mod qwen3;
mod rope;
mod smollm3;
#[cfg(test)]
mod tests;
mod windows;

use std::fmt;

use fp8_core::abi::Activation;
use fp8_nn::layers::rope::RopeConfig;
use fp8_nn::layers::spec::{AttentionSpec, BlockSpec, ExpertsSpec, FeedForwardSpec, NormSpec};
use serde_json::{Map, Value};

pub use self::config::ModelConfig;
use self::experts::{fine_grained_experts, softmax_experts};
use self::keys::Keys;
pub(crate) use self::keys::token_ids;
pub use self::rope::RopeScaling;
use crate::error::{Result, refuse};

const FAMILIES: [&Family; 14] = [
    &llama::LLAMA,
    &mistral::MISTRAL,
    &mistral::MIXTRAL,
    &qwen2::QWEN2,
    &qwen3::QWEN3,
    &qwen3::QWEN3_MOE,
    &smollm3::SMOLLM3,
    &gemma3::TEXT,
    &gemma3::MULTIMODAL,
    &gpt_oss::GPT_OSS,
    &glm4::GLM4_MOE,
    &deepseek::V2,
    &deepseek::V3,
    &deepseek::KIMI_K2,
];

const MAX_LAYERS: usize = 1 << 10;
const MAX_HEADS: usize = 1 << 10;
const MAX_HEAD_DIM: usize = 1 << 10;
const MAX_EXPERTS: usize = 1 << 10;
const MAX_WIDTH: usize = 1 << 20;
const MAX_CONTEXT: usize = 1 << 24;
/// The factor on the auxiliary loss that the published configs of Qwen3 and DeepSeek-V2 have.
const AUX_LOSS: f64 = 1e-3;

struct Family {
    model_type: &'static str,
    /// The class by which servers know it.
    class: &'static str,
    /// What transformers takes for an absent `max_position_embeddings`.
    default_context: usize,
    /// Whether vLLM and SGLang both honour `tie_word_embeddings`. One that does not serves an uninitialised head.
    servers_tie_head: bool,
    /// Whether its checkpoints hold the experts of a block only as [stacks](crate::files::stacks).
    stacks_experts: bool,
    /// Spells the keys that all families read as Llama does, with this family's defaults. It may hand the config on to
    /// another family, and doing it twice changes nothing more.
    normalize: fn(&mut Map<String, Value>) -> Result<()>,
    /// Absent keys take the defaults of transformers. It refuses what would make us compute another model.
    parse: fn(Keys, &Sizes) -> Result<Architecture>,
    /// Well-known shapes, each with the keys of its `config.json`.
    presets: fn() -> Vec<(&'static str, Value)>,
}

/// What all families spell alike.
struct Sizes {
    layers: usize,
    hidden: usize,
    heads: usize,
    intermediate: usize,
    norm: NormSpec,
    rope: RopeConfig,
}

/// What a family makes of a config.
#[derive(Default)]
struct Architecture {
    blocks: Vec<BlockSpec>,
    /// The family's own keys as they were resolved. Servers and converters have other defaults, or none.
    resolved: Value,
    /// The factor on the auxiliary loss that keeps its trained routers balanced.
    aux_loss: f64,
    /// The layers after the last block that a checkpoint may have, for multi-token prediction.
    prediction_layers: usize,
    embedding_scale: Option<f64>,
    /// RoPE's second table. The first is the one that all families have.
    local_rope: Option<RopeConfig>,
    /// Whether it honours `partial_rotary_factor`.
    rotates_part: bool,
}

impl Family {
    fn of(keys: Keys) -> Result<&'static Self> {
        let Some(kind) = keys.get("model_type") else {
            refuse!("`model_type` is missing; this must be the config.json of a Hugging Face model");
        };
        let Some(family) = FAMILIES.into_iter().find(|family| kind == family.model_type) else {
            refuse!(
                "`model_type` {kind} is not supported; use one of {}",
                FAMILIES.map(|family| family.model_type).join(", ")
            )
        };
        Ok(family)
    }
}

/// Ranks compare their configs in this form, and the addresses of functions differ between processes.
impl fmt::Debug for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.model_type)
    }
}

impl Sizes {
    /// Blocks with the `attention` and the `experts` that each one's index gives. One without experts has a dense layer.
    fn blocks(
        &self,
        attention: impl Fn(usize) -> AttentionSpec,
        experts: impl Fn(usize) -> Option<ExpertsSpec>,
    ) -> Vec<BlockSpec> {
        let &Self { hidden, intermediate, norm, .. } = self;
        let dense = FeedForwardSpec::Dense { intermediate, activation: Activation::SILU };
        let block = |index| {
            let feed_forward = experts(index).map_or(dense, FeedForwardSpec::Experts);
            BlockSpec { hidden, norm, post_norms: false, attention: attention(index), feed_forward }
        };
        (0..self.layers).map(block).collect()
    }
}
