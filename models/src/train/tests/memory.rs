//! The planner's choices change time and memory, and nothing else.

use fp8_core::Recipe;
use fp8_host::Call;
use fp8_nn::recompute::Choices;
use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64Mcg;
use serde_json::json;

use super::experts::awkward_experts;
use super::prediction::predicting;
use super::{awkward, corpus, cpu, distance, first_batch, gradients, read, reference_of, settings, trainer};
use crate::Source;
use crate::train::planner::{Effort, Planner};
use crate::train::{Settings, State, Trainer};

/// The bits of the losses, gradient norms, state and amaxes of three steps, which also reach the dry run's peaks exactly.
pub(super) fn three_steps(planner: Planner, state: State, choices: Choices) -> Vec<u32> {
    let stream = cpu().with_fusion(state == State::Fp32);
    let planner = Planner { stream: &stream, ..planner };
    let plan = planner.dry_run(Effort::Exact, state, choices).unwrap();
    stream.device().reserve(plan.peak_bytes).unwrap();
    stream.device().reserve_pinned(plan.host_bytes).unwrap();
    let mut trainer = Trainer::empty(planner, plan).unwrap();
    trainer.fill(0, &mut ()).unwrap();
    let (batch, mut numbers) = (first_batch(&trainer), Vec::new());
    for _ in 0..3 {
        let outcome = trainer.step(&batch, 1e-2).unwrap();
        numbers.extend([outcome.loss as f32, outcome.grad_norm as f32]);
        numbers.extend(outcome.readings.iter().flatten().flat_map(|reading| reading.amax));
        numbers.extend(trainer.histories.fixed());
    }
    numbers.extend(read(&trainer, &trainer.model.store().trainable));
    numbers.extend(
        trainer.optimizer.state(trainer.model.store()).iter().flat_map(|(_, moments)| read(&trainer, moments.flat)),
    );
    let (memory, pinned) = (stream.device().memory(), stream.device().pinned_memory());
    assert!(pinned.peak == trainer.predicted_host_peak() && pinned.allocations <= 1, "{pinned:?}");
    assert_eq!((memory.peak, memory.allocations), (trainer.predicted_peak(), 1));
    assert!(numbers.iter().all(|number| number.is_finite()));
    numbers.into_iter().map(f32::to_bits).collect()
}

#[test]
fn no_choice_changes_a_bit() {
    let sources = [
        awkward(json!({})),
        awkward(json!({"model_type": "qwen2"})),
        awkward_experts(json!({"model_type": "qwen3_moe", "num_experts": 6, "mlp_only_layers": [0]})),
        awkward_experts(json!({})),
        awkward_experts(json!({"q_lora_rank": null, "n_shared_experts": 0})),
    ];
    assert_no_choice_changes_a_bit(&sources, Recipe::ALL);
}

#[test]
fn no_choice_changes_a_bit_with_sinks_biases_and_further_norms() {
    let sources = [
        awkward(json!({"model_type": "gemma3_text", "sliding_window": 3, "sliding_window_pattern": 2})),
        awkward(
            json!({"model_type": "gpt_oss", "sliding_window": 3, "num_local_experts": 5, "num_experts_per_tok": 2}),
        ),
        awkward(json!({"model_type": "smollm3", "no_rope_layer_interval": 2})),
    ];
    assert_no_choice_changes_a_bit(&sources, &[Recipe::Tilewise, Recipe::Delayed, Recipe::Bf16]);
}

#[test]
fn no_choice_changes_a_bit_with_multi_token_prediction() {
    let source = predicting(awkward_experts(json!({"num_nextn_predict_layers": 2})));
    assert_no_choice_changes_a_bit(&[source], &[Recipe::Tilewise, Recipe::Delayed]);
}

fn assert_no_choice_changes_a_bit(sources: &[Source], recipes: &[Recipe]) {
    let (stream, mut random) = (cpu(), Pcg64Mcg::seed_from_u64(0));
    for (source, &recipe) in sources.iter().flat_map(|source| recipes.iter().map(move |recipe| (source, recipe))) {
        for (state, fp8_swiglu_input) in [(State::Fp32, false), (State::Bf16, false), (State::Fp32, true)] {
            let settings = Settings {
                fp8_swiglu_input: Some(fp8_swiglu_input),
                aux_loss: 0.01,
                health_every: 100 * u64::from(state == State::Fp32),
                ..settings(recipe, [7, 2, 3])
            };
            let planner = Planner { stream: &stream, source, settings, validation: None };
            let (expected, recompute_order) =
                (three_steps(planner, state, Choices::default()), planner.recompute_order(state).unwrap());
            let mut arbitrary = recompute_order.without(0);
            recompute_order.candidates.iter().for_each(|&candidate| arbitrary.set(candidate, random.random()));
            let all = recompute_order.candidates.len();
            for choices in
                [recompute_order.without(all), recompute_order.without(random.random_range(1..all)), arbitrary]
            {
                assert!(three_steps(planner, state, choices) == expected, "{recipe}, {state:?}, {fp8_swiglu_input}");
            }
        }
    }
}

#[test]
fn a_run_fills_the_memory_that_it_is_given_and_takes_no_more() {
    let source = awkward(json!({"num_hidden_layers": 12}));
    let (validation, settings) =
        (corpus(&source, 64), Settings { state: Some(State::Fp32), ..settings(Recipe::Tensorwise, [64, 2, 3]) });
    let whole = trainer(&cpu(), &source, settings).predicted_peak();
    for percent in [95, 85, 75] {
        let (stream, memory) = (cpu(), whole * percent / 100);
        let mut trainer =
            Trainer::new(&stream, &source, Settings { memory: Some(memory), ..settings }, Some(&validation), &mut ())
                .unwrap();
        trainer.step(&first_batch(&trainer), 1e-3).unwrap();
        trainer.model.evaluate(&validation, settings.batch, &mut ()).unwrap();
        let used = stream.device().memory();
        assert!(used.allocations == 1 && (memory * 98 / 100..=memory).contains(&used.peak), "{used:?} of {memory}");
    }
}

#[test]
fn a_gpu_of_unknown_speed_has_the_default_step_of_any_other() {
    let (source, cpu) = (reference_of("llama"), cpu());
    for peak_bf16 in [0.0, 1e15] {
        let mut info = *cpu.device().info();
        (info.host_memory, info.peak_bf16, info.free_memory) = (false.into(), peak_bf16, 1 << 34);
        let gpu = cpu.device().dry_run_as(info).stream();
        let sized = settings(Recipe::Tilewise, [64, 4, 1]).sized_for(&gpu, &source, None).unwrap();
        assert_eq!(sized.tokens(), 32768);
    }
}

#[test]
fn a_block_that_keeps_nothing_repeats_every_gemm_but_its_last() {
    let (source, recorder) = (reference_of("llama"), cpu().dry_run());
    let planner = Planner {
        stream: &recorder,
        source: &source,
        settings: settings(Recipe::Tilewise, [16, 2, 1]),
        validation: None,
    };
    let recompute_order = planner.recompute_order(State::Bf16).unwrap();
    let [whole, least] = [0, recompute_order.candidates.len()].map(|count| {
        let mut trainer = Trainer::empty(
            planner,
            planner.dry_run(Effort::Exact, State::Bf16, recompute_order.without(count)).unwrap(),
        )
        .unwrap();
        trainer.step(&first_batch(&trainer), 0.0).unwrap();
        let calls = recorder.device().take_calls();
        ["gemm", "attention"].map(|name| calls.iter().filter(|&&call| call == Call::Launch(name)).count())
    });
    assert_eq!(least, [whole[0] + 2 * 3, whole[1] + 2]);
}

#[test]
fn swiglus_input_in_fp8_saves_memory_and_moves_the_gradients_a_little_but_not_the_loss() {
    for (family, recipe) in [("llama", Recipe::Fp32), ("llama", Recipe::Tilewise), ("deepseek", Recipe::Tensorwise)] {
        let source = reference_of(family);
        let [(loss, exact), (same_loss, rounded)] = [false, true].map(|fp8_swiglu_input| {
            let mut trainer = trainer(
                &cpu(),
                &source,
                Settings { fp8_swiglu_input: Some(fp8_swiglu_input), ..settings(recipe, [48, 4, 1]) },
            );
            let batch = first_batch(&trainer);
            gradients(&mut trainer, &batch)
        });
        let distance = distance(&rounded, &exact);
        assert!(
            loss == same_loss && (1e-3..if recipe.is_fp8() { 0.25 } else { 0.06 }).contains(&distance),
            "{family}, {recipe}: {distance}"
        );
    }
    let source = awkward(json!({"num_hidden_layers": 8, "intermediate_size": 256}));
    let [exact, rounded] = [false, true].map(|fp8_swiglu_input| {
        trainer(
            &cpu(),
            &source,
            Settings { fp8_swiglu_input: Some(fp8_swiglu_input), ..settings(Recipe::Tilewise, [256, 4, 1]) },
        )
        .predicted_peak()
    });
    assert!(rounded < exact * 4 / 5, "{rounded} against {exact}");
}

#[test]
fn by_default_swiglus_input_is_in_fp8_only_between_gemms_that_read_fp8() {
    let cases = [
        (Recipe::Tilewise, "", true),
        (Recipe::Tilewise, "down_proj", false),
        (Recipe::Tilewise, "gate_proj", false),
        (Recipe::RowwiseWithGwHp, "", false),
        (Recipe::Bf16, "", false),
    ];
    for (recipe, in_bf16, expected) in cases {
        let mut source = reference_of("llama");
        source.keep_in_bf16(&[in_bf16.into()], &mut ()).unwrap();
        let [default, exact] = [None, Some(false)].map(|fp8_swiglu_input| {
            let mut trainer = trainer(&cpu(), &source, Settings { fp8_swiglu_input, ..settings(recipe, [16, 2, 1]) });
            let batch = first_batch(&trainer);
            gradients(&mut trainer, &batch).1
        });
        assert_eq!(default != exact, expected, "{recipe}, {in_bf16}");
    }
}
