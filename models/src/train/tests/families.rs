//! Generation in the families with sliding windows, sinks, or RoPE that differs by layer or within a head.

use fp8_core::Recipe;

use super::{cpu, fixture, reference_of};
use crate::Model;
use crate::files::read_json;
use crate::generate::Reader;

pub(super) const LATER: [&str; 8] =
    ["mistral_window", "qwen2_window", "mixtral", "smollm3", "glm4_moe", "gemma3_text", "gpt_oss", "kimi_k2"];

#[test]
fn greedy_tokens_are_those_of_transformers_past_the_window() {
    for family in LATER {
        let expected = read_json(&fixture(&format!("../{family}/expected.json"))).unwrap();
        let greedy: Vec<u32> = serde_json::from_value(expected["greedy"].clone()).unwrap();
        let source = reference_of(family);
        let model = Model::load(&cpu(), &source, Recipe::Fp32, 0, &mut ()).unwrap();
        let mut reader = Reader::new(&model, greedy.len()).unwrap();
        let mut text = greedy[..expected["prompt"].as_u64().unwrap() as usize].to_vec();
        while text.len() < greedy.len() {
            let logits = reader.next_logits(&text).unwrap();
            text.push((0..).zip(logits).max_by(|(_, a), (_, b)| a.total_cmp(b)).unwrap().0);
        }
        assert_eq!(text, greedy, "{family}");
    }
}
