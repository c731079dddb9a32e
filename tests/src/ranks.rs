//! What the tests of several ranks share, whether those are processes or threads.

use std::collections::BTreeMap;

use safetensors::{Dtype, SafeTensors};
use serde_json::json;

use crate::{Sandbox, number, package_file};

/// How much further from the exact gradients those of several ranks may be than one rank's are.
const MOST_NOISE: f64 = 1.1;

/// How far a run may be from one rank's.
#[derive(Clone, Copy)]
pub struct Tolerances {
    /// Of each step, and of its validation.
    pub loss: f64,
    /// As a share of it.
    pub grad_norm: f64,
    /// After the first step, as a share of each tensor's norm.
    pub tensor: Option<f64>,
}

impl Tolerances {
    /// Only the order of sums differs.
    pub const FP32: Self = Self { loss: 1e-5, grad_norm: 1e-5, tensor: Some(1e-4) };
    /// In BF16 or FP8, without experts.
    pub const DENSE: Self = Self { loss: 0.06, grad_norm: 0.05, tensor: Some(1e-4) };
    /// The same with experts.
    pub const SPARSE: Self = Self { loss: 0.15, grad_norm: 0.15, tensor: Some(1e-3) };

    /// For ranks that exchange activations. They round partial sums, and FP8 turns the least difference into other noise.
    /// So their gradients cannot be one rank's, and must be about as near to the exact ones.
    pub const fn with_other_noise(self) -> Self {
        Self { tensor: None, ..self }
    }
}

impl Sandbox {
    /// The tensors of a folder, which are in f32 or BF16.
    pub fn tensors(&self, folder: &str) -> BTreeMap<String, Vec<f32>> {
        let mut all = BTreeMap::new();
        for (_, file) in self.files(folder).into_iter().filter(|(name, _)| name.ends_with(".safetensors")) {
            for (name, tensor) in SafeTensors::deserialize(&file).unwrap().iter() {
                let widened = |&bytes| f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << 16);
                let values = match tensor.dtype() {
                    Dtype::BF16 => tensor.data().as_chunks().0.iter().map(widened).collect(),
                    _ => tensor.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect(),
                };
                all.insert(name.into(), values);
            }
        }
        all
    }

    /// The largest distance between two folders' tensors of one name, as a share of their norm.
    pub fn distance(&self, folders: [String; 2]) -> f64 {
        self.distances(folders).into_iter().max_by(f64::total_cmp).unwrap()
    }

    /// Compares a run with that of one rank `alone`. Both have a checkpoint of their first step, and so has the `exact` run
    /// in `fp32` if the tolerances need it.
    pub fn assert_same_run(&self, run: &str, [alone, exact]: [&str; 2], tolerances: Tolerances) {
        let [ours, theirs] = [run, alone].map(|run| self.metrics(run));
        assert_eq!(ours.len(), theirs.len());
        for (ours, theirs) in ours.iter().zip(&theirs) {
            let gap = |key| if theirs[key].is_null() { 0.0 } else { (number(ours, key) - number(theirs, key)).abs() };
            let fits = gap("loss").max(gap("val_loss")).max(gap("mtp_loss")) < tolerances.loss
                && gap("grad_norm") < tolerances.grad_norm * number(theirs, "grad_norm");
            assert!(fits && ours["tokens"] == theirs["tokens"], "{run}: {ours} is not {theirs}");
        }
        // The first moments are the gradients, whose size AdamW would hide.
        let saved = |runs: [&str; 2], part: &str| runs.map(|run| format!("{run}/checkpoints/step-00000001/{part}"));
        let Some(tolerance) = tolerances.tensor else {
            let [ours, theirs] = [run, alone].map(|run| {
                self.distances(saved([exact, run], "first_moments")).iter().map(|each| each.powi(2)).sum::<f64>().sqrt()
            });
            return assert!(ours < MOST_NOISE * theirs, "{run}: it has {} times the noise", ours / theirs);
        };
        let weights = if self.path(&saved([run; 2], "adapter")[0]).exists() { "adapter" } else { "model" };
        for part in [weights, "first_moments"] {
            let apart = self.distance(saved([alone, run], part));
            assert!(apart < tolerance, "{run}: {part} is {apart} away");
        }
    }

    fn distances(&self, folders: [String; 2]) -> Vec<f64> {
        let [ours, theirs] = folders.map(|folder| self.tensors(&folder));
        assert!(!ours.is_empty() && ours.keys().eq(theirs.keys()));
        let norm =
            |values: &mut dyn Iterator<Item = f32>| values.map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt();
        let apart = |(a, b): (&Vec<f32>, &Vec<f32>)| {
            norm(&mut a.iter().zip(b).map(|(a, b)| a - b)) / norm(&mut a.iter().copied()).max(f64::MIN_POSITIVE)
        };
        ours.values().zip(theirs.values()).map(apart).collect()
    }

    /// It also has shapes that nothing divides: `dense.json`, which is tied, and `sparse.json`. With more layers and three
    /// groups of heads, there are `deep-` ones of the families `llama`, `qwen2`, `qwen3_moe`, `gemma3_text`, `gpt_oss`
    /// and `deepseek`. In `all-experts.json` each token takes every expert, so no rounding can change a router's choice.
    pub fn with_uneven_models() -> Self {
        let sandbox = Self::default();
        let sizes = json!({"hidden_size": 136, "intermediate_size": 200, "vocab_size": 700, "initializer_range": 0.1});
        let experts = json!({"n_routed_experts": 7, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 72});
        let (tied, heads) = (
            json!({"tie_word_embeddings": true}),
            json!({"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 16}),
        );
        let layers = |count: usize| json!({"num_hidden_layers": count, "layer_types": vec!["full_attention"; count]});
        for (name, model, own) in [
            ("dense", "llama", vec![&tied]),
            ("sparse", "deepseek", vec![&experts]),
            ("all-experts", "deepseek", vec![&experts, &json!({"num_experts_per_tok": 7})]),
            ("deep-llama", "llama", vec![&tied, &heads, &layers(5)]),
            ("deep-qwen2", "qwen2", vec![&heads, &layers(2)]),
            ("deep-gemma3_text", "gemma3_text", vec![&heads]),
            ("deep-gpt_oss", "gpt_oss", vec![&heads, &json!({"num_local_experts": 5})]),
            (
                "deep-qwen3_moe",
                "qwen3_moe",
                vec![&heads, &layers(4), &json!({"num_local_experts": 9, "moe_intermediate_size": 24})],
            ),
            (
                "deep-deepseek",
                "deepseek",
                vec![
                    &experts,
                    &layers(4),
                    &json!({"n_routed_experts": 9, "num_attention_heads": 5, "num_key_value_heads": 5}),
                ],
            ),
        ] {
            let mut config =
                sandbox.json(package_file(&format!("fixtures/{model}/model/config.json")).to_str().unwrap());
            for keys in own.into_iter().chain([&sizes]) {
                config.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
            }
            sandbox.write(&format!("{name}.json"), config.to_string());
        }
        sandbox
    }
}
