//! What a decoder computes, whichever family's config it came from.

use fp8_core::abi::Activation;

use crate::params::Tuning;

/// An embedding, blocks, a norm and the head.
#[derive(Clone, Copy)]
pub struct DecoderSpec<'a> {
    pub vocab: usize,
    pub hidden: usize,
    pub norm: NormSpec,
    /// The factor on the embedding's rows, if any. A tied head has none.
    pub embedding_scale: Option<f64>,
    /// Whether the head is the embedding's table.
    pub tied: bool,
    pub blocks: &'a [BlockSpec],
    /// Those of the layers for multi-token prediction, if they train.
    pub predictors: &'a [BlockSpec],
    /// The factor on the mean of their losses.
    pub prediction_loss: f64,
    pub tuning: &'a Tuning,
}

/// `h = x + attention(norm(x))`, then `h + feed_forward(norm(h))`
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BlockSpec {
    /// The width of the residual stream.
    pub hidden: usize,
    pub norm: NormSpec,
    /// Whether each branch also has a norm on its result.
    pub post_norms: bool,
    pub attention: AttentionSpec,
    pub feed_forward: FeedForwardSpec,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NormSpec {
    pub epsilon: f32,
    /// Whether the gain is `1 + weight`.
    pub zero_centered: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AttentionSpec {
    GroupedQuery(GroupedQuerySpec),
    Latent(LatentSpec),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GroupedQuerySpec {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// Whether the queries, keys and values have a bias.
    pub qkv_bias: bool,
    pub out_bias: bool,
    /// Whether each head of the queries and keys is normed. That needs RoPE.
    pub qk_norm: bool,
    /// The number of its table among the model's. Absent if the block has no RoPE.
    pub rope: Option<usize>,
    /// The first values of a head, which are those that RoPE rotates.
    pub rotated: usize,
    /// The factor on the scores.
    pub score_scale: f64,
    /// The keys that a query sees, with its own. Absent if it sees all before it.
    pub window: Option<usize>,
    /// Whether each head has a learned score that takes weight from the keys.
    pub sinks: bool,
}

/// Multi-head latent attention (MLA).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LatentSpec {
    pub heads: usize,
    /// Absent if the queries are not compressed.
    pub query_rank: Option<usize>,
    pub key_value_rank: usize,
    /// The two parts of a query's or a key's head.
    pub unrotated: usize,
    pub rotated: usize,
    pub value_size: usize,
    /// Whether RoPE pairs neighbouring values, or the two halves.
    pub interleaved: bool,
    /// YaRN's factor on the scores.
    pub score_factor: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FeedForwardSpec {
    Dense { intermediate: usize, activation: Activation },
    Experts(ExpertsSpec),
}

/// A mixture of experts (MoE).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ExpertsSpec {
    pub count: usize,
    pub top_k: usize,
    /// Of one expert.
    pub hidden: usize,
    /// The experts that every token meets.
    pub shared: usize,
    /// Whether the router scores by softmax, or by sigmoid.
    pub softmax: bool,
    pub normalize: bool,
    pub scale: f64,
    /// The groups of experts, and how many of them a token may pick from. Absent if it may pick from all.
    pub clusters: Option<[usize; 2]>,
    /// Whether the router has a bias for balancing.
    pub has_bias: bool,
    /// Whether the router and the linear layers of the routed experts have trained biases.
    pub linear_biases: bool,
    pub activation: Activation,
    pub names: &'static FeedForwardNames,
}

/// What a checkpoint calls the modules.
#[derive(Debug, PartialEq)]
pub struct FeedForwardNames {
    pub module: &'static str,
    pub router: &'static str,
    pub gate_up: [&'static str; 2],
    pub down: &'static str,
}

impl FeedForwardNames {
    pub const USUAL: Self =
        Self { module: "mlp", router: "gate", gate_up: ["gate_proj", "up_proj"], down: "down_proj" };
}

impl BlockSpec {
    pub fn latent(&self) -> Option<LatentSpec> {
        if let AttentionSpec::Latent(latent) = self.attention { Some(latent) } else { None }
    }

    pub fn window(&self) -> Option<usize> {
        if let AttentionSpec::GroupedQuery(attention) = self.attention { attention.window } else { None }
    }

    pub fn experts(&self) -> Option<ExpertsSpec> {
        if let FeedForwardSpec::Experts(experts) = self.feed_forward { Some(experts) } else { None }
    }
}

/// The heads as core attention sees them.
pub struct Heads {
    pub queries: usize,
    pub keys_and_values: usize,
    pub key_size: usize,
    pub value_size: usize,
    /// The part of a key that RoPE rotates.
    pub rotated: usize,
}

impl AttentionSpec {
    pub fn heads(&self) -> Heads {
        match *self {
            Self::GroupedQuery(GroupedQuerySpec { heads, kv_heads, head_dim, rotated, .. }) => {
                Heads { queries: heads, keys_and_values: kv_heads, key_size: head_dim, value_size: head_dim, rotated }
            }
            Self::Latent(latent @ LatentSpec { heads, value_size, rotated, .. }) => {
                Heads { queries: heads, keys_and_values: heads, key_size: latent.key_size(), value_size, rotated }
            }
        }
    }
}

impl LatentSpec {
    pub fn key_size(&self) -> usize {
        self.unrotated + self.rotated
    }
}
