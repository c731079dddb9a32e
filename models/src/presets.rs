//! Well-known shapes, for training from random weights.

use serde_json::{Value, json};

use crate::config::ModelConfig;

struct Preset {
    name: &'static str,
    layers: usize,
    hidden: usize,
    heads: usize,
    kv_heads: usize,
    intermediate: usize,
    vocab: usize,
    tied: bool,
    context: usize,
    theta: f64,
    /// The factor of Llama 3 scaling, from a context of 8,192.
    stretch: Option<f64>,
}

const LLAMA3_8B: Preset = Preset {
    name: "llama3-8b",
    layers: 32,
    hidden: 4096,
    heads: 32,
    kv_heads: 8,
    intermediate: 14336,
    vocab: 128256,
    tied: false,
    context: 131072,
    theta: 5e5,
    stretch: Some(8.0),
};

const PRESETS: [Preset; 5] = [
    Preset {
        name: "tiny",
        layers: 4,
        hidden: 256,
        heads: 4,
        kv_heads: 2,
        intermediate: 768,
        vocab: 256,
        tied: false,
        context: 128,
        theta: 1e4,
        stretch: None,
    },
    Preset {
        name: "smollm2-135m",
        layers: 30,
        hidden: 576,
        heads: 9,
        kv_heads: 3,
        intermediate: 1536,
        vocab: 49152,
        tied: true,
        context: 8192,
        theta: 1e5,
        stretch: None,
    },
    Preset {
        name: "llama3-1b",
        layers: 16,
        hidden: 2048,
        intermediate: 8192,
        tied: true,
        stretch: Some(32.0),
        ..LLAMA3_8B
    },
    LLAMA3_8B,
    Preset { name: "llama3-70b", layers: 80, hidden: 8192, heads: 64, intermediate: 28672, ..LLAMA3_8B },
];

pub(crate) fn names() -> Vec<&'static str> {
    PRESETS.iter().map(|preset| preset.name).collect()
}

pub(crate) fn find(name: &str) -> Option<ModelConfig> {
    let preset = PRESETS.iter().find(|preset| preset.name.eq_ignore_ascii_case(name))?;
    let scaling = preset.stretch.map(|factor| {
        json!({
            "rope_type": "llama3", "factor": factor, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        })
    });
    let Value::Object(keys) = json!({
        "model_type": "llama",
        "num_hidden_layers": preset.layers,
        "hidden_size": preset.hidden,
        "num_attention_heads": preset.heads,
        "num_key_value_heads": preset.kv_heads,
        "intermediate_size": preset.intermediate,
        "vocab_size": preset.vocab,
        "tie_word_embeddings": preset.tied,
        "max_position_embeddings": preset.context,
        "rms_norm_eps": 1e-5,
        "rope_theta": preset.theta,
        "rope_scaling": scaling,
    }) else {
        return None;
    };
    ModelConfig::parse(keys).ok()
}

#[cfg(test)]
mod tests {
    #[test]
    fn presets_have_the_published_numbers_of_weights() {
        let counts: Vec<_> = super::names().into_iter().map(|name| super::find(name).unwrap().parameters()).collect();
        assert_eq!(counts, [3_279_104, 134_515_008, 1_235_814_400, 8_030_261_248, 70_553_706_496]);
    }
}
