//! The layout of a run on its ranks: the shape of the mesh, and the blocks of each pipeline stage.

use fp8_host::Ranks;
use fp8_nn::layers::spec::{AttentionSpec, BlockSpec, FeedForwardSpec};
use fp8_nn::mesh::{Mesh, MeshShape};
use fp8_nn::pipeline::{Direction, Schedule};

use super::Settings;
use crate::error::{Result, refuse};
use crate::families::ModelConfig;
use crate::setting::{CONTEXT_RANKS, EXPERT_RANKS, MACHINE_RANKS, PIPELINE_RANKS, SEQ_LEN, SHARD_RANKS, TENSOR_RANKS};

/// The most pipeline stages on one rank. More shorten the bubble, and each adds an exchange.
const MOST_STAGES: usize = 8;
/// What that exchange costs, as a share of a block.
const EXCHANGE_COST: f64 = 0.05;
/// The time of a FLOP in the head, whose forward GEMM is in BF16 and whose loss is a pass over memory, against a block's.
const HEAD_COST: f64 = 1.1;

impl Settings {
    /// The ranks along the pipeline, tensor and context axes.
    pub(crate) fn model_parallel_ranks(&self) -> [usize; 3] {
        [self.pipeline_ranks, self.tensor_ranks, self.context_ranks].map(|ranks| ranks.unwrap_or(1))
    }

    /// Those of so many `ranks` that take different sequences.
    pub(crate) fn data_parallel_ranks(&self, ranks: usize) -> Result<usize> {
        let [pipeline, tensor, context] = self.model_parallel_ranks();
        let sharing = pipeline.saturating_mul(tensor).saturating_mul(context);
        if !ranks.is_multiple_of(sharing) {
            refuse!(
                "{PIPELINE_RANKS} {pipeline} x {TENSOR_RANKS} {tensor} x {CONTEXT_RANKS} {context} must divide the number \
                 of ranks, {ranks}"
            );
        }
        Ok(ranks / sharing)
    }

    /// The groups in which `ranks` hold a model.
    pub(crate) fn mesh(&self, config: &ModelConfig, ranks: &Ranks) -> Result<Mesh> {
        let shape = self.mesh_shape(config, ranks.count())?;
        Ok(Mesh::new(ranks, shape, self.stage_boundaries(config, shape.pipeline))?)
    }

    /// The layout on so many `ranks`, in words.
    pub fn layout(&self, config: &ModelConfig, ranks: usize) -> Result<String> {
        let MeshShape { pipeline, tensor, context, shard, expert, .. } = self.mesh_shape(config, ranks)?;
        let mut text = format!(
            "{PIPELINE_RANKS} {pipeline} {TENSOR_RANKS} {tensor} {CONTEXT_RANKS} {context} {SHARD_RANKS} {shard}"
        );
        text.extend(config.routers().map(|_| format!(" {EXPERT_RANKS} {expert}")));
        let stages = self.stage_boundaries(config, pipeline).len() + 1;
        text.extend((pipeline > 1).then(|| format!(", in {stages} pipeline stages")));
        Ok(text)
    }

    /// Refuses a layout that the model cannot have.
    pub(crate) fn mesh_shape(&self, config: &ModelConfig, ranks: usize) -> Result<MeshShape> {
        self.data_parallel_ranks(ranks)?;
        let ([pipeline, tensor, context], layers) = (self.model_parallel_ranks(), config.layers());
        if pipeline > layers {
            refuse!("{PIPELINE_RANKS} {pipeline} is more than the model's {layers} layers");
        }
        if !self.seq_len.is_multiple_of(tensor * context) {
            refuse!(
                "{SEQ_LEN} {} must be a multiple of {TENSOR_RANKS} {tensor} x {CONTEXT_RANKS} {context}",
                self.seq_len
            );
        }
        config.all_blocks().try_for_each(|block| check_division(block, tensor, context))?;
        if self.machine_ranks == 0 {
            refuse!("{MACHINE_RANKS} must be at least 1");
        }

        let (stage, experts) = (ranks / pipeline, config.routers().map_or(1, |[_, experts]| experts));
        let widest = (1..=experts.min(stage)).rfind(|&length| stage.is_multiple_of(length));
        let [shard, expert] = [self.shard_ranks.unwrap_or(stage), self.expert_ranks.or(widest).unwrap_or(1)];
        let group = if pipeline == 1 { "the number of ranks" } else { "the ranks of a pipeline stage" };
        for (setting, length) in [(SHARD_RANKS, shard), (EXPERT_RANKS, expert)] {
            if !stage.is_multiple_of(length) {
                refuse!("{setting} must divide {group}, {stage}, and {length} does not");
            }
        }
        if !shard.is_multiple_of(tensor) {
            refuse!(
                "{SHARD_RANKS} {shard} counts the tensor ranks too, so it must be a multiple of {TENSOR_RANKS} {tensor}"
            );
        }
        if expert > experts {
            let experts = config.routers().map_or(0, |_| experts);
            refuse!("{EXPERT_RANKS} {expert} is more than the {experts} experts that a layer has");
        }
        Ok(MeshShape { pipeline, context, tensor, shard, expert, machine: self.machine_ranks })
    }

    /// The first block of each stage but the first. A tick lasts as long as its slowest stage, so this takes the number of
    /// stages, and their blocks, with which the step's ticks take least time.
    fn stage_boundaries(&self, config: &ModelConfig, ranks: usize) -> Vec<usize> {
        if ranks == 1 {
            return Vec::new();
        }
        let (mut costs, head) = config.flops_by_block(self.seq_len);
        let exchange = EXCHANGE_COST * costs.iter().sum::<f64>() / costs.len() as f64;
        costs.push(HEAD_COST * head + config.prediction_flops(self.seq_len));
        let candidate = |stages| {
            let (boundaries, slowest) = partition(&costs, stages);
            let ticks = Schedule { ranks, stages, micro_batches: self.grad_accum }.ticks(Direction::Forward);
            (ticks as f64 * (slowest + exchange), boundaries)
        };
        let counts = (1..=MOST_STAGES).map(|each| each * ranks).filter(|&stages| stages <= costs.len());
        counts.map(candidate).min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, boundaries)| boundaries).unwrap_or_default()
    }
}

/// Every rank needs a head of the queries, and a tensor-parallel one a slice of each sliced layer.
fn check_division(block: &BlockSpec, tensor: usize, context: usize) -> Result<()> {
    let heads = match block.attention {
        AttentionSpec::GroupedQuery(spec) if tensor > spec.kv_heads => {
            refuse!("{TENSOR_RANKS} {tensor} is more than the model's {} heads of keys and values", spec.kv_heads)
        }
        AttentionSpec::GroupedQuery(spec) => spec.kv_heads / tensor * (spec.heads / spec.kv_heads),
        AttentionSpec::Latent(spec) => spec.heads / tensor,
    };
    if context > heads {
        refuse!("{TENSOR_RANKS} {tensor} x {CONTEXT_RANKS} {context} leaves some ranks without a head of attention");
    }
    if let FeedForwardSpec::Dense { intermediate, .. } = block.feed_forward
        && tensor > intermediate
    {
        refuse!("{TENSOR_RANKS} {tensor} is more than the model's intermediate size of {intermediate}");
    }
    Ok(())
}

/// Cuts the `costs` into so many runs, none empty, so that the dearest is as cheap as can be. Gives where each but the
/// first starts, and the cost of the dearest.
fn partition(costs: &[f64], runs: usize) -> (Vec<usize>, f64) {
    // From the end, so that the first stages, which keep the most micro-batches, get what is left.
    let cut = |limit: f64| {
        let (mut starts, mut sum) = (Vec::new(), 0.0);
        for (index, cost) in costs.iter().enumerate().rev() {
            let is_needed_for_the_rest = index + starts.len() + 1 < runs;
            if sum > 0.0 && (sum + cost > limit || is_needed_for_the_rest) {
                starts.insert(0, index + 1);
                sum = 0.0;
            }
            sum += cost;
        }
        starts
    };
    let (mut too_low, mut enough) = (costs.iter().copied().fold(0.0, f64::max), 2.0 * costs.iter().sum::<f64>());
    for _ in 0..30 {
        let middle = too_low.midpoint(enough);
        *(if cut(middle).len() < runs { &mut enough } else { &mut too_low }) = middle;
    }
    (cut(enough), enough)
}

#[cfg(test)]
mod tests {
    use super::partition;

    #[test]
    fn stages_are_as_even_as_can_be_and_none_is_empty() {
        assert_eq!(partition(&[1.0, 1.0, 1.0, 1.0, 2.0], 3).0, [2, 4]);
        assert_eq!(partition(&[1.0, 1.0, 1.0, 9.0], 4).0, [1, 2, 3]);
        assert_eq!(partition(&[1.0, 1.0, 1.0, 1.0, 9.0], 3).0, [1, 4]);
        assert!((partition(&[1.0; 7], 2).1 - 4.0).abs() < 1e-6);
    }
}
