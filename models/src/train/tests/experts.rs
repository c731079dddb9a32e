//! What a step with experts does besides, seen from inside.

use fp8_core::Recipe;
use fp8_core::abi::Fill;
use fp8_host::Call;
use fp8_nn::params::Role;
use serde_json::{Value, json};

use super::{
    assert_every_recipe_is_near_fp32, awkward, cpu, first_batch, gradients, read, recorded_step, reference_of,
    settings, trainer,
};
use crate::Source;
use crate::train::{Settings, Trainer};

/// No size is a multiple of 8.
pub(in crate::train) fn awkward_experts(extra: Value) -> Source {
    let mut keys = json!({
        "model_type": "deepseek_v3", "num_key_value_heads": 3, "q_lora_rank": 14, "kv_lora_rank": 11,
        "qk_nope_head_dim": 5, "qk_rope_head_dim": 6, "v_head_dim": 7, "first_k_dense_replace": 1,
        "n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 9, "n_group": 1, "topk_group": 1,
    });
    keys.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    awkward(keys)
}

fn biases(trainer: &Trainer) -> Vec<f32> {
    let store = trainer.model.store();
    let biases = store.layout.parameters().filter(|&each| store.layout[each].role == Role::BalancingBias);
    biases.flat_map(|bias| read(trainer, store.buffer_of(bias))).collect()
}

#[test]
fn the_launches_do_not_depend_on_the_number_of_experts_and_nothing_is_read_between() {
    for &recipe in Recipe::ALL {
        let [few, many] =
            [4, 64].map(|experts| recorded_step(&awkward_experts(json!({"n_routed_experts": experts})), recipe, 2));
        assert_eq!(few, many, "{recipe}");
        // The last two move the one router's biases.
        let [Call::Upload, Call::Upload, between @ .., Call::Download, Call::Download, Call::Upload] = &many[..] else {
            panic!("{many:?}")
        };
        assert!(between.iter().all(|call| matches!(call, Call::Launch(name) if *name != "add")), "{many:?}");
        assert_eq!(between.iter().filter(|&&call| call == Call::Launch("dispatch")).count(), 4);
    }
}

#[test]
fn every_recipe_takes_awkward_experts_with_and_without_their_options() {
    // Every token takes every expert, so that rounding cannot change the assignments.
    let plainest =
        json!({"q_lora_rank": null, "n_shared_experts": 0, "rope_interleave": false, "num_experts_per_tok": 6});
    for source in [json!({"num_experts_per_tok": 6}), plainest].map(awkward_experts) {
        assert_every_recipe_is_near_fp32(&source, [7, 3, 2]);
    }
}

#[test]
fn an_expert_without_tokens_has_a_zero_gradient_whatever_the_last_step_left() {
    let source = awkward_experts(json!({"n_routed_experts": 64}));
    let mut trainer = trainer(&cpu(), &source, Settings { balance: false, ..settings(Recipe::Tilewise, [3, 1, 1]) });
    let (batch, parts) = (first_batch(&trainer), trainer.model.store().layout.parts());
    let experts: Vec<_> =
        parts.into_iter().filter(|part| part.name.contains(".experts.")).map(|part| part.range).collect();
    let (_, first) = gradients(&mut trainer, &batch);
    let all = trainer.gradients.slice(0, experts[0].start..experts[2 * 64 - 1].end).unwrap();
    trainer.model.stream().run(Fill::new(&all).value(f64::NAN)).unwrap();
    assert!(gradients(&mut trainer, &batch).1 == first);
    let idle = experts.into_iter().filter(|range| first[range.clone()].iter().all(|&value| value == 0.0)).count();
    assert!((3 * 58..=3 * 62).contains(&idle), "{idle}");
}

#[test]
fn balancing_evens_out_the_load_and_moves_nothing_in_a_skipped_step() {
    let source = reference_of("deepseek");
    let mut trainer = trainer(&cpu(), &source, settings(Recipe::Fp32, [48, 2, 2]));
    let (batch, before) = (first_batch(&trainer), biases(&trainer));
    let [least, most] = trainer.step(&batch, 0.0).unwrap().expert_loads.unwrap();
    assert!(least < 0.5 && most > 1.5, "{least} and {most}");
    assert!(biases(&trainer).iter().zip(&before).all(|(after, before)| ((after - before).abs() - 1e-3).abs() < 1e-6));
    let [least, most] = (0..600).map(|_| trainer.step(&batch, 0.0).unwrap()).last().unwrap().expert_loads.unwrap();
    assert!(least > 0.8 && most < 1.2, "{least} and {most}");

    let (settled, weight) = (biases(&trainer), trainer.model.store().placement.vectors().start);
    trainer
        .model
        .stream()
        .run(Fill::new(&trainer.model.store().trainable.slice(0, weight..weight + 1).unwrap()).value(f64::NAN))
        .unwrap();
    assert!(trainer.step(&batch, 0.0).unwrap().was_skipped());
    assert_eq!(biases(&trainer), settled);
}

#[test]
fn the_auxiliary_loss_evens_out_the_load_without_the_biases() {
    let source = reference_of("deepseek");
    let spread = |aux_loss| {
        let mut trainer =
            trainer(&cpu(), &source, Settings { balance: false, aux_loss, ..settings(Recipe::Fp32, [48, 2, 2]) });
        let (batch, before) = (first_batch(&trainer), biases(&trainer));
        let [least, most] = (0..30).map(|_| trainer.step(&batch, 3e-3).unwrap()).last().unwrap().expert_loads.unwrap();
        assert_eq!(biases(&trainer), before);
        most - least
    };
    let (without, with) = (spread(0.0), spread(3.0));
    assert!(with < 0.6 * without, "{with} against {without}");
}
