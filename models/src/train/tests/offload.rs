//! Offload changes where values lie, and nothing else.
//!
//! The CPU makes each copy as late as the streams' order allows, and leaves NaNs in its target until then. So a missing wait,
//! or memory that is used again too soon, changes the bits here.

use fp8_core::Recipe;
use fp8_nn::params::StateOnHost;
use fp8_nn::recompute::{Choices, Fate, Offload};
use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64Mcg;
use serde_json::json;

use super::experts::awkward_experts;
use super::memory::three_steps;
use super::prediction::predicting;
use super::tuning::{adapted, frozen};
use super::{awkward, corpus, cpu, first_batch, settings};
use crate::train::planner::Planner;
use crate::train::{MemoryPlan, Settings, State, Trainer};

#[test]
fn no_choice_of_what_is_offloaded_changes_a_bit() {
    let dense = || awkward(json!({"model_type": "qwen2", "num_hidden_layers": 3, "tie_word_embeddings": true}));
    let sparse = || awkward_experts(json!({"num_hidden_layers": 3}));
    let gemma =
        json!({"model_type": "gemma3_text", "sliding_window": 3, "sliding_window_pattern": 2, "num_hidden_layers": 3});
    let gpt_oss =
        json!({"model_type": "gpt_oss", "sliding_window": 3, "num_local_experts": 5, "num_experts_per_tok": 2});
    let cases = [
        (awkward(gemma), Recipe::Tilewise, State::Bf16),
        (awkward(gpt_oss), Recipe::Tilewise, State::Fp32),
        (dense(), Recipe::Delayed, State::Fp32),
        (dense(), Recipe::Bf16, State::Bf16),
        (sparse(), Recipe::Tensorwise, State::Bf16),
        (sparse(), Recipe::Mxfp8, State::Fp32),
        (predicting(awkward_experts(json!({"num_nextn_predict_layers": 2}))), Recipe::Tilewise, State::Fp32),
        (adapted(sparse(), ""), Recipe::Tilewise, State::Fp32),
        (frozen(dense(), "embed_tokens,layers.0,down_proj"), Recipe::Rowwise, State::Fp32),
    ];
    let (stream, mut random) = (cpu(), Pcg64Mcg::seed_from_u64(0));
    for &(ref source, recipe, state) in &cases {
        let settings = Settings { aux_loss: 0.01, health_every: 2, ..settings(recipe, [7, 2, 3]) };
        let planner = Planner { stream: &stream, source, settings, validation: None };
        let expected = three_steps(planner, state, Choices::default());
        for on_host in StateOnHost::ALL {
            // A link that takes no time has room for every value.
            let offload = Offload { state: on_host, room: u64::MAX, ..Offload::default() };
            let order = planner.offloading_order(state, offload).unwrap();
            let (least, mut arbitrary) = (order.without(order.candidates.len()), order.without(0));
            order.candidates.iter().for_each(|&candidate| arbitrary.set(candidate, random.random()));
            assert!(least.inputs().any(|(.., fate)| fate == Fate::Offloaded));
            assert!(arbitrary.values().any(|(_, value, fate)| fate == Fate::Offloaded && !value.of_weights));
            let only_state = on_host.has_weights().then(|| Choices::untraced(offload));
            for choices in [least, arbitrary].into_iter().chain(only_state) {
                assert!(three_steps(planner, state, choices) == expected, "{recipe}, {state:?}, {on_host:?}");
            }
        }
    }
}

#[test]
fn a_run_offloads_more_as_its_memory_shrinks_and_takes_what_was_planned() {
    let source = awkward(json!({"num_hidden_layers": 8}));
    let (validation, host_memory) = (corpus(&source, 16), 1 << 24);
    let settings = Settings { state: Some(State::Fp32), ..settings(Recipe::Tilewise, [16, 2, 2]) };
    let limited = |memory| Settings { memory, host_memory: Some(host_memory), ..settings };
    let whole = MemoryPlan::new(&cpu(), &source, limited(None), &mut ()).unwrap();
    let state = whole.weights + whole.gradients + whole.moments;
    let (mut losses, mut on_host) = (Vec::new(), Vec::new());
    for memory in [whole.peak, state, state * 9 / 16] {
        let (stream, settings) = (cpu(), limited(Some(memory)));
        let host = MemoryPlan::new(&stream, &source, settings, &mut ()).unwrap().host;
        let mut trainer = Trainer::new(&stream, &source, settings, Some(&validation), &mut ()).unwrap();
        trainer.step(&first_batch(&trainer), 1e-2).unwrap();
        losses.push(trainer.model.evaluate(&validation, settings.batch, &mut ()).unwrap().loss);
        on_host.push([host.moments > 0, host.weights > 0]);

        let (used, pinned) = (stream.device().memory(), stream.device().pinned_memory());
        assert!(used.allocations == 1 && used.peak <= memory, "{used:?} of {memory}");
        assert!(pinned.allocations <= 1 && pinned.peak == trainer.predicted_host_peak(), "{pinned:?}");
    }
    assert_eq!(losses, [losses[0]; 3]);
    assert!(on_host[0] == [false; 2] && on_host[1][0] && on_host[2] == [true; 2], "{on_host:?}");
}
