//! The keys of latent attention.

use fp8_nn::layers::spec::LatentSpec;

use super::keys::Keys;
use super::{MAX_HEAD_DIM, MAX_HEADS, MAX_WIDTH, Sizes, windows};
use crate::error::{Result, refuse};

/// DeepSeek's `v2` always rotates neighbouring values.
pub(super) fn attention(keys: Keys, &Sizes { heads, ref rope, .. }: &Sizes, v2: bool) -> Result<LatentSpec> {
    keys.refuse_flag("attention_bias")?;
    windows::refuse_any(keys)?;
    let kv_heads = keys.size("num_key_value_heads", Some(heads), MAX_HEADS)?;
    if kv_heads != heads {
        refuse!("`num_key_value_heads` ({kv_heads}) must equal `num_attention_heads` ({heads}) in latent attention");
    }
    let rotated = keys.size("qk_rope_head_dim", Some(64), MAX_HEAD_DIM)?;
    if !rotated.is_multiple_of(2) {
        refuse!("`qk_rope_head_dim` is {rotated}, and RoPE needs it even");
    }
    Ok(LatentSpec {
        heads,
        query_rank: match keys.is_null("q_lora_rank") {
            true => None,
            false => Some(keys.size("q_lora_rank", Some(1536), MAX_WIDTH)?),
        },
        key_value_rank: keys.size("kv_lora_rank", Some(512), MAX_WIDTH)?,
        unrotated: keys.size("qk_nope_head_dim", Some(128), MAX_HEAD_DIM)?,
        rotated,
        value_size: keys.size("v_head_dim", Some(128), MAX_HEAD_DIM)?,
        interleaved: v2 || keys.flag_or("rope_interleave", true)?,
        score_factor: rope.score_factor(),
    })
}
