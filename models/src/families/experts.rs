//! The keys of the two kinds of experts that several families share.

use fp8_core::abi::Activation;
use fp8_nn::layers::spec::{ExpertsSpec, FeedForwardNames};

use super::keys::Keys;
use super::{MAX_EXPERTS, MAX_WIDTH};
use crate::error::{Result, refuse};

const MAX_SHARED: usize = 1 << 6;

/// The plainest experts: none is shared, and a softmax over those that a token has picked weighs them.
pub(super) fn softmax_experts(keys: Keys, hidden: usize) -> Result<ExpertsSpec> {
    // transformers takes either spelling.
    let key = if keys.get("num_local_experts").is_none() && keys.get("num_experts").is_some() {
        "num_experts"
    } else {
        "num_local_experts"
    };
    let count = keys.size(key, None, MAX_EXPERTS)?;
    Ok(ExpertsSpec {
        count,
        top_k: keys.size("num_experts_per_tok", None, count)?,
        hidden,
        shared: 0,
        softmax: true,
        normalize: true,
        scale: 1.0,
        clusters: None,
        has_bias: false,
        linear_biases: false,
        activation: Activation::SILU,
        names: &FeedForwardNames::USUAL,
    })
}

/// DeepSeek's, of which some are shared. Those of `v2` are scored by softmax, and later ones by sigmoid with a balancing bias.
pub(super) fn fine_grained_experts(keys: Keys, v2: bool) -> Result<ExpertsSpec> {
    let count = keys.size("n_routed_experts", None, MAX_EXPERTS)?;
    let top_k = keys.size("num_experts_per_tok", None, count)?;
    let normalize = keys.flag_or("norm_topk_prob", !v2)?;
    if v2 && normalize {
        refuse!("`norm_topk_prob` is not supported in a deepseek_v2 model; set it to false");
    }
    if keys.get("moe_layer_freq").is_some_and(|every| every != 1) {
        refuse!("`moe_layer_freq` is not supported; set it to 1");
    }
    Ok(ExpertsSpec {
        count,
        top_k,
        hidden: keys.size("moe_intermediate_size", None, MAX_WIDTH)?,
        shared: keys.count("n_shared_experts", Some(if v2 { 2 } else { 1 }), MAX_SHARED)?,
        softmax: v2,
        normalize,
        scale: keys.positive("routed_scaling_factor", Some(if v2 { 1.0 } else { 2.5 }))?,
        clusters: if v2 { None } else { clusters(keys, count, top_k)? },
        has_bias: !v2,
        linear_biases: false,
        activation: Activation::SILU,
        names: &FeedForwardNames::USUAL,
    })
}

fn clusters(keys: Keys, experts: usize, top_k: usize) -> Result<Option<[usize; 2]>> {
    let all = keys.size("n_group", Some(8), MAX_EXPERTS)?;
    let (kept, size) = (keys.size("topk_group", Some(4), all)?, experts / all);
    if size < 2 || size * all != experts {
        refuse!("`n_group` ({all}) must split `n_routed_experts` ({experts}) into equal groups of two or more");
    }
    if kept * size < top_k {
        refuse!("`topk_group` ({kept}) groups of {size} experts are fewer than `num_experts_per_tok` ({top_k})");
    }
    Ok((kept < all).then_some([all, kept]))
}
