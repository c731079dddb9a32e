//! The biases that steer tokens to idle experts. They have no gradient: the host moves them after each step.

use fp8_core::DType;
use fp8_core::abi::Reduction;
use fp8_host::{Ranks, Stream, Tensor};
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::families::ModelConfig;
use crate::files::reader::Checkpoint;

/// How far a bias moves in a step.
const RATE: f32 = 1e-3;

/// One bias for each expert of each router. They are f32 in every state, since BF16 would lose their steps.
pub(crate) struct Biases {
    names: Vec<String>,
    values: Vec<f32>,
    /// `[routers, experts]`. Absent if the model has no biases.
    pub on_device: Option<Tensor>,
}

impl Biases {
    pub fn zeros(stream: &Stream, config: &ModelConfig) -> Result<Self> {
        let names = bias_names(config);
        let shape = config.routers().filter(|_| !names.is_empty());
        let on_device = shape.map(|shape| stream.device().tensor(DType::F32, &shape)).transpose()?;
        let biases = Self { names, values: vec![0.0; on_device.as_ref().map_or(0, Tensor::elements)], on_device };
        biases.upload(stream).map(|()| biases)
    }

    /// Each router's biases, with their name in a checkpoint.
    pub fn named(&self) -> Vec<(&str, &[f32])> {
        self.names.iter().map(String::as_str).zip(self.values.chunks(self.experts())).collect()
    }

    pub fn load(&mut self, stream: &Stream, checkpoint: &Checkpoint) -> Result<()> {
        let experts = self.experts();
        for (name, values) in self.names.iter().zip(self.values.chunks_mut(experts)) {
            checkpoint.tensor(name, &[experts])?.read(0, values)?;
        }
        self.upload(stream)
    }

    /// Raises the bias of each expert that had fewer tokens than the mean, and lowers that of each that had more.
    pub fn balance(&mut self, stream: &Stream, loads: &Loads) -> Result<()> {
        for (bias, share) in self.values.iter_mut().zip(&loads.0) {
            *bias += RATE * f32::from(i8::from(*share < 1.0) - i8::from(*share > 1.0));
        }
        self.upload(stream)
    }

    fn experts(&self) -> usize {
        self.values.len().checked_div(self.names.len()).unwrap_or(1)
    }

    fn upload(&self, stream: &Stream) -> Result<()> {
        Ok(self.on_device.iter().try_for_each(|tensor| stream.upload(tensor, &self.values))?)
    }
}

/// The name in a checkpoint of each router's biases, if the model has them.
pub(crate) fn bias_names(config: &ModelConfig) -> Vec<String> {
    let biased = config.expert_blocks().filter(|(_, experts)| experts.has_bias);
    biased.map(|(index, _)| format!("model.layers.{index}.mlp.gate.e_score_correction_bias")).collect()
}

/// One router in one step.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Router {
    /// The number of its block.
    pub block: usize,
    /// The tokens of each expert, over the mean.
    pub loads: Vec<f32>,
}

/// The tokens that each expert of each router had in a step, over the mean of that router's experts.
pub(crate) struct Loads(Vec<f64>);

impl Loads {
    /// Each rank's `counts` are the bits of i32, `[micro-batches, routers, experts]`.
    pub fn new(ranks: &Ranks, counts: &[f32], [routers, experts]: [usize; 2]) -> Result<Self> {
        let mut sums = vec![0; routers * experts];
        for (index, count) in counts.iter().enumerate() {
            sums[index % (routers * experts)] += count.to_bits() as i32;
        }
        ranks.reduce(&mut sums, Reduction::SUM)?;
        let mut loads: Vec<_> = sums.into_iter().map(f64::from).collect();
        for router in loads.chunks_mut(experts) {
            let total = router.iter().sum::<f64>().max(1.0);
            router.iter_mut().for_each(|load| *load = *load * experts as f64 / total);
        }
        Ok(Self(loads))
    }

    /// Those of each router, for a model of this shape.
    pub fn routers(&self, config: &ModelConfig) -> Vec<Router> {
        let [_, experts] = config.routers().unwrap_or([0, 1]);
        let router =
            |(loads, block): (&[f64], _)| Router { block, loads: loads.iter().map(|&load| load as f32).collect() };
        self.0.chunks(experts).zip(config.expert_blocks().map(|(index, _)| index)).map(router).collect()
    }

    /// The least and the greatest.
    pub fn extremes(&self) -> [f64; 2] {
        self.0.iter().fold([f64::INFINITY, 0.0], |[least, most], &load| [least.min(load), most.max(load)])
    }
}
