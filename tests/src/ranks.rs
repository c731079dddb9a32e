//! What the tests of several ranks share, whether those are processes or threads.

use std::collections::BTreeMap;

use safetensors::SafeTensors;
use serde_json::json;

use crate::Sandbox;

impl Sandbox {
    /// Those of a folder, which are in f32.
    fn tensors(&self, folder: &str) -> BTreeMap<String, Vec<f32>> {
        let mut all = BTreeMap::new();
        for (_, file) in self.files(folder).into_iter().filter(|(name, _)| name.ends_with(".safetensors")) {
            for (name, tensor) in SafeTensors::deserialize(&file).unwrap().iter() {
                all.insert(
                    name.into(),
                    tensor.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect(),
                );
            }
        }
        all
    }

    /// The largest distance between two folders' tensors of one name, as a share of their norm.
    pub fn distance(&self, folders: [String; 2]) -> f64 {
        let [ours, theirs] = folders.map(|folder| self.tensors(&folder));
        assert!(!ours.is_empty() && ours.keys().eq(theirs.keys()));
        let norm =
            |values: &mut dyn Iterator<Item = f32>| values.map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt();
        let apart = |(a, b): (&Vec<f32>, &Vec<f32>)| {
            norm(&mut a.iter().zip(b).map(|(a, b)| a - b)) / norm(&mut a.iter().copied()).max(f64::MIN_POSITIVE)
        };
        ours.values().zip(theirs.values()).map(apart).max_by(f64::total_cmp).unwrap()
    }

    /// It also has shapes that nothing divides: `dense.json`, which is tied, and `sparse.json`.
    pub fn with_uneven_models() -> Self {
        let sandbox = Self::default();
        let sizes = json!({"hidden_size": 136, "intermediate_size": 200, "vocab_size": 700, "initializer_range": 0.1});
        let experts = json!({"n_routed_experts": 7, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 72});
        for (name, model, own) in
            [("dense", "llama", json!({"tie_word_embeddings": true})), ("sparse", "deepseek", experts)]
        {
            let mut config = sandbox.json(&format!("{model}/config.json"));
            [&sizes, &own]
                .into_iter()
                .for_each(|keys| config.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone()));
            sandbox.write(&format!("{name}.json"), config.to_string());
        }
        sandbox
    }
}
