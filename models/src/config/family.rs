//! The values of `model_type`, and what transformers takes from each.

use super::keys::Keys;
use crate::error::{Result, refuse};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    Qwen3Moe,
    DeepSeekV2,
    DeepSeekV3,
}

/// What absent keys mean. `None` stands for what follows from the other sizes.
pub(super) struct Defaults {
    pub kv_heads: Option<usize>,
    pub head_dim: Option<usize>,
    pub context: usize,
}

impl Family {
    const ALL: [Self; 7] =
        [Self::Llama, Self::Mistral, Self::Qwen2, Self::Qwen3, Self::Qwen3Moe, Self::DeepSeekV2, Self::DeepSeekV3];

    pub(super) fn parse(keys: Keys) -> Result<Self> {
        let Some(kind) = keys.get("model_type") else {
            refuse!("`model_type` is missing; this must be the config.json of a Hugging Face model");
        };
        match Self::ALL.into_iter().find(|family| kind == family.name()) {
            Some(family) => Ok(family),
            None => {
                refuse!("`model_type` {kind} is not supported; use one of {}", Self::ALL.map(Self::name).join(", "))
            }
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Llama => "llama",
            Self::Mistral => "mistral",
            Self::Qwen2 => "qwen2",
            Self::Qwen3 => "qwen3",
            Self::Qwen3Moe => "qwen3_moe",
            Self::DeepSeekV2 => "deepseek_v2",
            Self::DeepSeekV3 => "deepseek_v3",
        }
    }

    /// The class by which servers know it.
    pub(super) fn architecture(self) -> &'static str {
        match self {
            Self::Llama => "LlamaForCausalLM",
            Self::Mistral => "MistralForCausalLM",
            Self::Qwen2 => "Qwen2ForCausalLM",
            Self::Qwen3 => "Qwen3ForCausalLM",
            Self::Qwen3Moe => "Qwen3MoeForCausalLM",
            Self::DeepSeekV2 => "DeepseekV2ForCausalLM",
            Self::DeepSeekV3 => "DeepseekV3ForCausalLM",
        }
    }

    pub(super) fn defaults(self) -> Defaults {
        let (kv_heads, head_dim, context) = match self {
            Self::Llama | Self::DeepSeekV2 => (None, None, 2048),
            Self::DeepSeekV3 => (None, None, 4096),
            Self::Mistral => (Some(8), None, 131_072),
            Self::Qwen2 => (Some(32), None, 32_768),
            Self::Qwen3 => (Some(32), Some(128), 32_768),
            Self::Qwen3Moe => (Some(4), None, 32_768),
        };
        Defaults { kv_heads, head_dim, context }
    }

    /// Whether the queries, keys and values have a bias.
    pub fn has_qkv_bias(self) -> bool {
        self == Self::Qwen2
    }

    /// Whether each head of the queries and keys is normed.
    pub fn has_head_norms(self) -> bool {
        matches!(self, Self::Qwen3 | Self::Qwen3Moe)
    }

    /// Mistral has a window unless it is null, and Qwen only if it is switched on.
    pub(super) fn refuse_sliding_window(self, keys: Keys) -> Result<()> {
        let slides = match self {
            Self::Mistral => !keys.is_null("sliding_window"),
            Self::Qwen2 | Self::Qwen3 | Self::Qwen3Moe => {
                keys.flag("use_sliding_window")? && !keys.is_null("sliding_window")
            }
            _ => keys.get("sliding_window").is_some() && keys.flag_or("use_sliding_window", true)?,
        };
        if slides {
            refuse!("`sliding_window` is not supported; if no sequence will be longer than the window, set it to null");
        }
        let mut kinds = keys.get("layer_types").and_then(|kinds| kinds.as_array()).into_iter().flatten();
        if let Some(kind) = kinds.find(|kind| *kind != "full_attention") {
            refuse!("`layer_types` has {kind}; use a model with only \"full_attention\"");
        }
        Ok(())
    }
}
