//! Qwen2: Llama with a bias on the queries, keys and values.

use fp8_nn::layers::spec::GroupedQuerySpec;

use super::keys::Keys;
use super::llama::{self, HeadDefaults};
use super::{Architecture, Family, Sizes};
use crate::error::Result;

pub(super) const QWEN2: Family = Family {
    model_type: "qwen2",
    class: "Qwen2ForCausalLM",
    default_context: 32_768,
    servers_tie_head: true,
    parse,
    presets: Vec::new,
};

fn parse(keys: Keys, sizes: &Sizes) -> Result<Architecture> {
    refuse_sliding_window(keys)?;
    let attention = llama::attention(keys, sizes, HeadDefaults { kv_heads: Some(32), head_dim: None })?;
    Ok(llama::dense(sizes, GroupedQuerySpec { qkv_bias: true, ..attention }))
}

/// Qwen has one only if it is switched on.
pub(super) fn refuse_sliding_window(keys: Keys) -> Result<()> {
    llama::refuse_sliding_window(keys.flag("use_sliding_window")? && !keys.is_null("sliding_window"))
}
