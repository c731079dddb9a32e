//! Offload changes where values lie, and nothing else.
//!
//! The CPU makes each copy as late as the streams' order allows, and leaves NaNs in its target until then. So a missing wait,
//! or memory that is used again too soon, changes the bits here.

use std::collections::HashSet;

use fp8_core::Recipe;
use fp8_host::Entry;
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
use crate::train::planner::{Plan, Planner};
use crate::train::{MemoryPlan, OptimizerKind, Settings, State, Trainer};

fn link(seconds_per_byte: f64, duplex_seconds_per_byte: f64) -> Offload {
    Offload { seconds_per_byte, duplex_seconds_per_byte, ..Offload::default() }
}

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
            let offload = planner.offload(on_host, u64::MAX, Offload::default());
            let order = planner.offloading_order(state, offload).unwrap();
            let least = order.without(order.candidates.len());
            assert!(least.inputs().any(|(.., fate)| fate == Fate::Offloaded));
            let mut draws = (0..10).map(|_| {
                let mut choices = order.without(0);
                order.candidates.iter().for_each(|&candidate| choices.set(candidate, random.random()));
                choices
            });
            let offloads_a_value = |choices: &Choices| {
                choices.values().any(|(_, value, fate)| fate == Fate::Offloaded && !value.of_weights)
            };
            let arbitrary = draws.find(offloads_a_value).unwrap();
            let only_state = on_host.has_weights().then(|| Choices::untraced(offload));
            for choices in [least, arbitrary].into_iter().chain(only_state) {
                assert!(three_steps(planner, state, choices) == expected, "{recipe}, {state:?}, {on_host:?}");
            }
        }
    }
}

#[test]
fn activations_in_the_place_of_gradients_change_no_bit() {
    let dense = || awkward(json!({"model_type": "qwen2", "num_hidden_layers": 5, "tie_word_embeddings": true}));
    let sparse = || awkward_experts(json!({"num_hidden_layers": 5, "num_nextn_predict_layers": 1}));
    let cases = [
        (dense(), Recipe::Tilewise, State::Bf16),
        (dense(), Recipe::Delayed, State::Fp32),
        (predicting(sparse()), Recipe::Mxfp8, State::Fp32),
        (frozen(dense(), "layers.1,o_proj"), Recipe::Bf16, State::Fp32),
    ];
    let stream = cpu();
    for &(ref source, recipe, state) in &cases {
        for (micro_batches, on_host) in
            [(1, StateOnHost::Nothing), (3, StateOnHost::Nothing), (2, StateOnHost::MomentsAndWeights)]
        {
            let settings = Settings { health_every: 2, ..settings(recipe, [7, 2, micro_batches]) };
            let planner = Planner { stream: &stream, source, settings, validation: None };
            // A link that is too fast takes every value, and one that is too slow no gradient.
            let plans = [5e-9, 1e-8, 2e-8].into_iter().flat_map(|seconds_per_byte| {
                let offload = planner.offload(on_host, u64::MAX, link(seconds_per_byte, seconds_per_byte));
                let order = planner.offloading_order(state, offload).unwrap();
                (0..order.candidates.len()).map(move |count| order.without(count))
            });
            let choices = plans.max_by_key(|choices| choices.borrowed().count()).unwrap();
            let borrowers = HashSet::<_>::from_iter(choices.borrowed().map(|value| value.block));
            assert!(borrowers.len() >= 2, "{recipe}, {micro_batches}: {borrowers:?}");
            let expected = three_steps(planner, state, Choices::default());
            assert!(three_steps(planner, state, choices) == expected, "{recipe}, {micro_batches}");
        }
    }
}

#[test]
fn a_link_that_is_slow_while_both_directions_are_busy_displaces_fewer_gradients_and_offloads_as_much() {
    let (stream, source) = (cpu(), awkward(json!({"num_hidden_layers": 6})));
    let planner =
        Planner { stream: &stream, source: &source, settings: settings(Recipe::Tilewise, [7, 2, 3]), validation: None };
    let most_moved = |duplex| {
        let offload = planner.offload(StateOnHost::Nothing, u64::MAX, link(1e-8, duplex));
        let order = planner.offloading_order(State::Fp32, offload).unwrap();
        let plans = Vec::from_iter((0..order.candidates.len()).map(|count| order.without(count)));
        [Fate::Borrowing, Fate::Offloaded]
            .map(|fate| plans.iter().map(|plan| plan.values().filter(|&(.., own)| own == fate).count()).max().unwrap())
    };
    let ([borrowing, offloaded], slow) = (most_moved(1e-8), most_moved(1e-6));
    assert!(borrowing > 0 && offloaded > 0 && slow == [0, offloaded], "{borrowing}, {offloaded}, {slow:?}");
}

#[test]
fn a_step_of_one_micro_batch_borrows_before_it_recomputes_and_needs_no_host() {
    let (source, settings) = (awkward(json!({"num_hidden_layers": 12})), settings(Recipe::Tilewise, [16, 2, 1]));
    let plan = |memory| MemoryPlan::new(&cpu(), &source, Settings { memory, ..settings }, &mut ()).unwrap();
    let whole = plan(None);
    let smaller = plan(Some(whole.peak - whole.activations / 4));
    assert!(whole.borrowed == 0 && smaller.borrowed > 0, "{smaller:?}");
    assert_eq!((smaller.recomputed_share, smaller.host.peak), (0.0, 0));
}

#[test]
fn offloaded_matrices_are_fetched_only_for_the_update_unless_qk_clip_may_change_them() {
    let (source, recorder) = (awkward(json!({})), cpu().dry_run());
    let fetched_less = |qk_clip, optimizer| {
        let settings = Settings { qk_clip, optimizer, health_every: 0, ..settings(Recipe::Tilewise, [16, 2, 2]) };
        let planner = Planner { stream: &recorder, source: &source, settings, validation: None };
        let offload = planner.offload(StateOnHost::MomentsAndWeights, u64::MAX, Offload::default());
        let mut trainer = Trainer::empty(planner, Plan::new(State::Fp32, Choices::untraced(offload))).unwrap();
        let [first, second] = [(); 2].map(|()| {
            recorder.device().take_timeline();
            trainer.step(&first_batch(&trainer), 0.0).unwrap();
            let fetched = |entry| if let Entry::Copy { bytes, to_host: false, .. } = entry { bytes } else { 0 };
            recorder.device().take_timeline().into_iter().map(fetched).sum::<u64>()
        });
        first - second
    };
    let (_, layout) = source.config.decoder();
    let matrices = layout.parameters().map(|weight| &layout[weight]).filter(|spec| spec.shape.len() > 1);
    let bytes: u64 = matrices.map(|spec| 4 * spec.elements() as u64).sum();
    assert_eq!([OptimizerKind::AdamW, OptimizerKind::Muon].map(|kind| fetched_less(0.0, kind)), [bytes; 2]);
    assert_eq!(fetched_less(100.0, OptimizerKind::Muon), 0);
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
