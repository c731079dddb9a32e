//! Adapters and frozen weights, against the model in which all weights train.

use std::collections::{BTreeMap, HashMap};
use std::fs;

use fp8_core::{Flavor, Recipe};
use fp8_host::Call;
use fp8_nn::params::{Lora, RankAndAlpha, Role};
use fp8_nn::recompute::Choices;
use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64Mcg;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::json;

use super::experts::awkward_experts;
use super::memory::three_steps;
use super::{
    FAMILIES, awkward, cpu, cpu_in, distance, first_batch, gradients, read, recorded_step, reference_of, settings,
    trainer,
};
use crate::train::planner::Planner;
use crate::train::{Settings, State, Trainer};
use crate::{ExportFormat, Model, Source};

const RANK: usize = 3;
const ALPHA: f64 = 4.5;
const SHAPE: [usize; 3] = [24, 2, 2];

fn names(list: &str) -> Vec<String> {
    list.split(',').map(String::from).collect()
}

pub(super) fn adapted(mut source: Source, targets: &str) -> Source {
    source.add_adapters(Some(RANK), Some(ALPHA), &names(targets)).map(|()| source).unwrap()
}

/// As PEFT adapts all of a model whose experts transformers stacks, with its routers.
fn adapted_in_stacks(mut source: Source) -> Source {
    let ((_, layout), default) = (source.config.decoder(), RankAndAlpha { rank: RANK, alpha: ALPHA });
    let specs = layout.parameters().map(|weight| &layout[weight]).filter(|spec| spec.may_have_adapter());
    let targets = BTreeMap::from_iter(specs.flat_map(|spec| spec.names()).map(|name| (name.into(), default))).into();
    source.adapt(Lora { default, targets, is_stacked: true }, &layout).map(|()| source).unwrap()
}

pub(super) fn frozen(mut source: Source, list: &str) -> Source {
    source.freeze(&names(list)).map(|()| source).unwrap()
}

/// The part of a `flat` buffer that belongs to each tensor that trains.
fn by_name(trainer: &Trainer, flat: &[f32]) -> HashMap<String, Vec<f32>> {
    let layout = &trainer.model.store().layout;
    let parts = layout.parts().into_iter().filter(|part| layout[part.parameter].is_trainable());
    parts.map(|part| (part.name.into(), flat[part.range].into())).collect()
}

/// One whose `B` are not zero, so that the adapters act.
fn with_random_adapters(source: &Source, recipe: Recipe) -> Trainer<'_> {
    let (trainer, mut random) = (trainer(&cpu(), source, settings(recipe, SHAPE)), Pcg64Mcg::seed_from_u64(0));
    let weights = &trainer.model.store().trainable;
    let values: Vec<f32> = (0..weights.elements()).map(|_| random.random_range(-0.1..0.1)).collect();
    trainer.model.stream().upload(weights, &values).unwrap();
    trainer
}

/// `scale` times the product of a matrix of so many `rows` and one of so many `columns`, which are read by place.
fn product(
    [rows, inner, columns]: [usize; 3],
    left: impl Fn(usize, usize) -> f32,
    right: impl Fn(usize, usize) -> f32,
) -> Vec<f32> {
    let element = |index: usize| (0..inner).map(|k| left(index / columns, k) * right(k, index % columns)).sum::<f32>();
    (0..rows * columns).map(|index| (ALPHA / RANK as f64) as f32 * element(index)).collect()
}

#[test]
fn adapters_have_the_loss_of_the_merged_model_and_their_gradients_follow_from_its() {
    let some = [("llama", "q_proj,v_proj,layers.1.mlp.up_proj"), ("deepseek", "kv_a_proj_with_mqa,up_proj")];
    let cases = FAMILIES.into_iter().chain(["gpt_oss"]).map(|family| (family, "")).chain(some);
    let sources = cases.map(|(family, targets)| (family, adapted(reference_of(family), targets)));
    for (family, source) in sources.chain([("deepseek", adapted_in_stacks(reference_of("deepseek")))]) {
        let plain = reference_of(family);
        let (mut merged, mut ours) =
            (trainer(&cpu(), &plain, settings(Recipe::Fp32, SHAPE)), with_random_adapters(&source, Recipe::Fp32));
        let adapters = by_name(&ours, &read(&ours, &ours.model.store().trainable));
        let (mut weights, mut adapted) = (read(&merged, &merged.model.store().trainable), Vec::new());
        for part in merged.model.store().layout.parts() {
            let mut names = Lora::names(part.name);
            if source.config.tuning.lora().unwrap().is_stacked && part.name.contains(".experts.") {
                names[0] = names[0].replace("up_proj", "gate_proj");
            }
            let [a, b] = names.each_ref().map(|name| adapters.get(name));
            let (Some(a), Some(b), &[outputs, inputs]) = (a, b, &part.shape[..]) else { continue };
            let update = product([outputs, RANK, inputs], |i, k| b[i * RANK + k], |k, j| a[k * inputs + j]);
            weights[part.range].iter_mut().zip(update).for_each(|(weight, update)| *weight += update);
            adapted.push((part.name.to_owned(), names, a, b, outputs, inputs));
        }
        merged.model.stream().upload(&merged.model.store().trainable, &weights).unwrap();

        let batch = first_batch(&ours);
        let ((loss, actual), (merged_loss, whole)) = (gradients(&mut ours, &batch), gradients(&mut merged, &batch));
        assert!((loss - merged_loss).abs() < 1e-5, "{family}");
        let (actual, whole) = (by_name(&ours, &actual), by_name(&merged, &whole));
        let mut expected = HashMap::new();
        for (name, names, a, b, outputs, inputs) in adapted {
            let of_weight = |i, j| whole[&name][i * inputs + j];
            let of_a = product([RANK, outputs, inputs], |k, i| b[i * RANK + k], of_weight);
            let of_b = product([outputs, inputs, RANK], of_weight, |j, k| a[k * inputs + j]);
            for (name, term) in names.into_iter().zip([of_a, of_b]) {
                let sum = expected.entry(name).or_insert(vec![0.0; term.len()]);
                sum.iter_mut().zip(term).for_each(|(sum, term)| *sum += term);
            }
        }
        for (name, actual) in actual {
            assert!(distance(&actual, &expected[&name]) < 1e-4, "{family}: {name}");
        }
    }
}

#[test]
fn adapters_on_a_base_in_fp8_are_near_fp32_in_every_recipe() {
    for source in [awkward(json!({})), awkward_experts(json!({}))].map(|source| adapted(source, "")) {
        let run = |recipe: Recipe| {
            let mut trainer = with_random_adapters(&source, recipe);
            let store = trainer.model.store();
            assert!(store.layout.linears().all(|weight| store.buffer_of(weight).dtype().is_fp8() == recipe.is_fp8()));
            let batch = first_batch(&trainer);
            let result = gradients(&mut trainer, &batch);
            assert!(trainer.histories.are_ready(), "{recipe}");
            result
        };
        let (loss, expected) = run(Recipe::Fp32);
        for &recipe in Recipe::ALL {
            let (other_loss, actual) = run(recipe);
            let apart = distance(&actual, &expected);
            assert!((other_loss - loss).abs() < 0.06 && apart < 0.25, "{recipe}: {other_loss} for {loss}, {apart}");
        }
    }
}

#[test]
fn no_choice_of_what_is_kept_changes_a_bit() {
    let sources = [
        adapted(awkward(json!({"model_type": "qwen2"})), ""),
        adapted(awkward_experts(json!({})), "layers.1.mlp,layers.1.self_attn.q_a_proj"),
        adapted_in_stacks(awkward_experts(json!({}))),
        frozen(awkward_experts(json!({"num_hidden_layers": 3})), "embed_tokens,layers.0,down_proj,mlp.gate"),
    ];
    let (stream, mut random) = (cpu(), Pcg64Mcg::seed_from_u64(0));
    let recipes = [Recipe::Tilewise, Recipe::Delayed, Recipe::Mxfp8, Recipe::Bf16];
    for (source, recipe) in sources.iter().flat_map(|source| recipes.map(|recipe| (source, recipe))) {
        for (state, fp8_swiglu_input) in [(State::Fp32, None), (State::Bf16, Some(true))] {
            let settings = Settings { fp8_swiglu_input, ..settings(recipe, [7, 2, 3]) };
            let planner = Planner { stream: &stream, source, settings, validation: None };
            let (expected, order) =
                (three_steps(planner, state, Choices::default()), planner.recompute_order(state).unwrap());
            let mut arbitrary = order.without(0);
            order.candidates.iter().for_each(|&candidate| arbitrary.set(candidate, random.random()));
            for choices in [order.without(order.candidates.len()), arbitrary] {
                assert!(three_steps(planner, state, choices) == expected, "{recipe}, {state:?}");
            }
        }
    }
}

#[test]
fn freezing_some_weights_leaves_the_gradients_of_the_others() {
    let lists =
        ["embed_tokens,layers.0", "lm_head,norm,input_layernorm,down_proj", "embed_tokens,layers", "self_attn,mlp"];
    for family in ["qwen2", "qwen3_moe", "deepseek", "gemma3_text", "gpt_oss"] {
        let run = |source: &Source| {
            let mut trainer = trainer(&cpu(), source, settings(Recipe::Fp32, SHAPE));
            let batch = first_batch(&trainer);
            let (loss, flat) = gradients(&mut trainer, &batch);
            (loss, by_name(&trainer, &flat))
        };
        let (loss, all) = run(&reference_of(family));
        for list in lists {
            let (same_loss, some) = run(&frozen(reference_of(family), list));
            assert!(same_loss == loss && (1..all.len()).contains(&some.len()), "{family}: {list}");
            assert!(some.iter().all(|(name, gradient)| *gradient == all[name]), "{family}: {list}");
        }
    }
}

#[test]
fn the_backward_pass_stops_where_nothing_trains_below_and_frozen_layers_have_no_wgrad() {
    let launches = |source: Source| {
        let calls = recorded_step(&source, Recipe::Tilewise, 1);
        ["attention_backward", "embedding_backward", "gemm"]
            .map(|name| calls.iter().filter(|&&call| call == Call::Launch(name)).count())
    };
    let llama = || reference_of("llama");
    assert_eq!(launches(llama()), [2, 1, 3 * 9]);
    assert_eq!(launches(frozen(llama(), "layers.0")), [2, 1, 3 * 9 - 4]);
    assert_eq!(launches(frozen(llama(), "embed_tokens,layers.0,lm_head")), [1, 0, 3 * 9 - 2 * 4 - 1]);
    // An adapter has four GEMMs of its own.
    assert_eq!(launches(adapted(llama(), "layers.1.mlp.down_proj")), [1, 0, 9 + 5 + 4]);
}

#[test]
fn no_step_transposes_a_base_that_has_room() {
    let quantizers = |source: &Source, micro_batches| {
        let calls = recorded_step(source, Recipe::Tilewise, micro_batches);
        calls.iter().filter(|&&call| call == Call::Launch("quantize")).count()
    };
    for source in [awkward(json!({})), awkward_experts(json!({}))].map(|source| adapted(source, "")) {
        // The first micro-batch quantizes one weight, which is the head's.
        assert_eq!(2 * quantizers(&source, 1) - quantizers(&source, 2), 1);
    }
}

#[test]
fn the_bias_of_a_frozen_router_stays() {
    for (source, moves) in
        [(adapted(reference_of("deepseek"), ""), false), (frozen(reference_of("deepseek"), "experts"), true)]
    {
        let mut trainer = trainer(&cpu(), &source, settings(Recipe::Bf16, SHAPE));
        let layout = &trainer.model.store().layout;
        let bias = layout.parameters().find(|&each| layout[each].role == Role::BalancingBias).unwrap();
        let before = read(&trainer, trainer.model.store().buffer_of(bias));
        trainer.step(&first_batch(&trainer), 1e-3).unwrap();
        assert_eq!(read(&trainer, trainer.model.store().buffer_of(bias)) != before, moves);
    }
}

#[test]
fn a_base_that_is_published_in_fp8_keeps_its_bytes_and_scales() {
    let (folder, sizes) = (tempfile::tempdir().unwrap(), json!({"hidden_size": 256, "moe_intermediate_size": 128}));
    let [plain, published] = ["plain", "published"].map(|name| folder.path().join(name));
    let open = |path: &std::path::Path| Source::open(path.to_str().unwrap(), None, &mut ()).unwrap();
    Model::load(&cpu(), &awkward_experts(sizes), Recipe::Bf16, 0, &mut ()).unwrap().save(&plain, &mut ()).unwrap();
    open(&plain).export(ExportFormat::Fp8, &published, &mut ()).unwrap();
    // Our own scales are powers of two, and others' are not.
    let (path, floats) = (published.join("model.safetensors"), |bytes: &[u8]| {
        bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect::<Vec<_>>()
    });
    let file = fs::read(&path).unwrap();
    let mut tensors: HashMap<_, _> = HashMap::new();
    for (name, view) in SafeTensors::deserialize(&file).unwrap().iter() {
        let moved = floats(view.data())
            .into_iter()
            .zip(1..)
            .flat_map(|(scale, n)| (scale * (1.0 + n as f32 / 7.0)).to_le_bytes());
        let bytes = if name.ends_with("scale_inv") { moved.collect() } else { view.data().to_vec() };
        tensors.insert(name.to_owned(), (view.dtype(), view.shape().to_vec(), bytes));
    }
    let views = tensors
        .iter()
        .map(|(name, (dtype, shape, bytes))| (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap()));
    safetensors::serialize_to_file(views, None, &path).unwrap();

    let source = adapted(open(&published), "");
    for (flavor, factor) in [(Flavor::OCP, 1.0), (Flavor::FNUZ, 2.0)] {
        let mut trainer = trainer(&cpu_in(flavor), &source, settings(Recipe::Tilewise, [8, 1, 1]));
        let (store, stream) = (trainer.model.store(), trainer.model.stream());
        let in_fp8: Vec<_> = store
            .layout
            .linears()
            .filter(|&weight| store.layout[weight].names().all(|name| tensors[name].0 == Dtype::F8_E4M3))
            .collect();
        assert_eq!(in_fp8.len(), 4);
        for weight in in_fp8 {
            let stored = |suffix: &str| {
                store.layout[weight]
                    .names()
                    .flat_map(|name| tensors[&format!("{name}{suffix}")].2.clone())
                    .collect::<Vec<_>>()
            };
            let codes =
                stored("").into_iter().map(|code| if flavor == Flavor::FNUZ && code == 0x80 { 0 } else { code });
            assert!(stream.download::<u8>(&store.buffer_of(weight).bytes()).unwrap().into_iter().eq(codes));
            let scales =
                read(&trainer, &store.buffer_of(weight).scales().unwrap()).into_iter().filter(|&scale| scale != 0.0);
            assert!(scales.eq(floats(&stored("_scale_inv")).into_iter().map(|scale| factor * scale)));
        }
        assert!(!trainer.step(&first_batch(&trainer), 1e-3).unwrap().was_skipped());
    }
}
