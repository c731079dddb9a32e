//! Mistral: without its sliding window, it is Llama.

use super::keys::Keys;
use super::llama::{self, HeadDefaults};
use super::{Architecture, Family, Sizes};
use crate::error::Result;

pub(super) const MISTRAL: Family = Family {
    model_type: "mistral",
    class: "MistralForCausalLM",
    default_context: 131_072,
    servers_tie_head: true,
    parse,
    presets: Vec::new,
};

fn parse(keys: Keys, sizes: &Sizes) -> Result<Architecture> {
    keys.refuse_flag("attention_bias")?;
    // An absent key means a window of 4,096.
    llama::refuse_sliding_window(!keys.is_null("sliding_window"))?;
    let attention = llama::attention(keys, sizes, HeadDefaults { kv_heads: Some(8), head_dim: None })?;
    Ok(llama::dense(sizes, attention))
}
