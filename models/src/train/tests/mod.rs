//! What a step computes, seen from inside. The end-to-end tests have the rest.

pub(super) mod experts;
mod families;
mod memory;
mod offload;
mod prediction;
mod ranks;
mod tuning;

use std::path::{Path, PathBuf};

use fp8_backend_cpu as _;
use fp8_core::abi::{DeviceOptions, Fill};
use fp8_core::{Flavor, Recipe, ScaleLayout};
use fp8_host::{Backend, Call, Stream, Tensor};
use fp8_nn::recompute::Choices;
use serde_json::{Value, json};

use crate::data::{Batch, Corpus};
use crate::files::CONFIG;
use crate::files::reader::Checkpoint;
use crate::generate::Reader;
use crate::train::planner::{Plan, Planner};
use crate::train::{Settings, State, Trainer};
use crate::{Model, Source, pretrained};

const FAMILIES: [&str; 6] = ["llama", "deepseek", "mistral", "qwen2", "qwen3", "qwen3_moe"];

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/llama").join(name)
}

fn cpu_in(flavor: Flavor) -> Stream {
    let mut options = DeviceOptions::default();
    options.flavor = flavor;
    Backend::named("cpu").unwrap().open(0, &options).unwrap().stream()
}

pub(super) fn cpu() -> Stream {
    cpu_in(Flavor::OCP)
}

fn reference() -> Source {
    reference_of("llama")
}

pub(super) fn reference_of(family: &str) -> Source {
    Source::open(fixture(&format!("../{family}/model")).to_str().unwrap(), None, &mut ()).unwrap()
}

/// No size is a multiple of 16, nor the vocabulary of 8.
pub(super) fn awkward(extra: Value) -> Source {
    let mut keys = json!({
        "model_type": "llama", "hidden_size": 36, "intermediate_size": 50, "num_attention_heads": 3,
        "num_key_value_heads": 1, "head_dim": 10, "num_hidden_layers": 2, "vocab_size": 259, "initializer_range": 0.1,
    });
    let keys = keys.as_object_mut().unwrap();
    keys.extend(extra.as_object().unwrap().clone());
    Source::shape(crate::ModelConfig::parse(keys.clone()).unwrap(), Default::default())
}

pub(super) fn corpus(source: &Source, seq_len: usize) -> Corpus {
    let keys = source.config.to_json("float32", 1);
    let family = keys["model_type"].as_str().unwrap().trim_end_matches("_v3").trim_end_matches("_v2");
    let own = source.checkpoint.as_ref().map(|model| model.folder().with_file_name("tokens.npy"));
    let tokens = own.filter(|path| path.exists()).unwrap_or_else(|| fixture(&format!("../{family}/tokens.npy")));
    Corpus::read(&[tokens], source, seq_len, &mut ()).unwrap()
}

pub(super) fn settings(recipe: Recipe, [seq_len, batch, grad_accum]: [usize; 3]) -> Settings {
    Settings { recipe, batch, grad_accum, ..Settings::new(&reference().config, Some(seq_len)) }
}

pub(super) fn trainer<'a>(stream: &Stream, source: &'a Source, settings: Settings) -> Trainer<'a> {
    Trainer::new(stream, source, settings, None, &mut ()).unwrap()
}

pub(super) fn first_batch(trainer: &Trainer) -> Batch {
    let corpus = corpus(trainer.model.source, trainer.settings.seq_len);
    let size = trainer.settings.windows();
    corpus.part(0..size, size, |index| index % corpus.windows()).unwrap()
}

pub(super) fn read(trainer: &Trainer, flat: &Tensor) -> Vec<f32> {
    trainer.model.stream().download_f32(flat).unwrap()
}

/// The loss and the flat gradients of a step that changes no weight.
pub(super) fn gradients(trainer: &mut Trainer, batch: &Batch) -> (f64, Vec<f32>) {
    (trainer.step(batch, 0.0).unwrap().loss, read(trainer, &trainer.gradients))
}

/// The norm of the difference, as a share of the norm of `expected`.
pub(super) fn distance(actual: &[f32], expected: &[f32]) -> f64 {
    assert_eq!(actual.len(), expected.len());
    let error: f64 = actual.iter().zip(expected).map(|(a, b)| f64::from(a - b).powi(2)).sum();
    (error / expected.iter().map(|&b| f64::from(b).powi(2)).sum::<f64>().max(f64::MIN_POSITIVE)).sqrt()
}

fn assert_gradients_match_transformers(family: &str, stream: &Stream, recipe: Recipe, tolerance: f64) {
    let source = reference_of(family);
    let mut expected = Checkpoint::of_file(&fixture(&format!("../{family}")), "gradients.safetensors", CONFIG).unwrap();
    pretrained::name_experts(&mut expected, &source.config);
    let mut trainer = trainer(stream, &source, settings(recipe, [48, 4, 1]));
    let batch = first_batch(&trainer);
    let (_, flat) = gradients(&mut trainer, &batch);
    let layout = &trainer.model.store().layout;
    let parts: Vec<_> = layout.parts().into_iter().filter(|part| layout[part.parameter].is_trainable()).collect();
    assert_eq!(parts.len(), expected.names().count());
    assert_eq!(parts.iter().map(|part| part.range.len() as u64).sum::<u64>(), source.config.parameters());
    let mut experts = [Vec::new(), Vec::new()];
    for part in parts {
        let values = expected.tensor(part.name, &part.shape).unwrap().read_all().unwrap();
        // Rounding sends some tokens to other experts, of which one has no token at all. So they count together.
        if recipe != Recipe::Fp32 && part.name.contains(".experts.") {
            experts[0].extend(&flat[part.range]);
            experts[1].extend(values);
            continue;
        }
        let distance = distance(&flat[part.range], &values);
        assert!(distance < tolerance, "{recipe}, {}: {distance}", part.name);
    }
    assert!(distance(&experts[0], &experts[1]) < tolerance, "{recipe}");
}

#[test]
fn each_gradient_matches_transformers() {
    for family in FAMILIES.into_iter().chain(families::LATER) {
        assert_gradients_match_transformers(family, &cpu(), Recipe::Fp32, 1e-4);
        assert_gradients_match_transformers(family, &cpu().with_fusion(false), Recipe::Fp32, 1e-4);
    }
}

/// The norm of all gradients would hide a small tensor that is wholly wrong, which is 1 or more away.
#[test]
fn each_gradient_is_near_that_of_transformers_in_every_recipe() {
    for family in ["llama", "qwen2", "qwen3", "smollm3", "gemma3_text"] {
        assert_gradients_match_transformers(family, &cpu(), Recipe::Bf16, 0.03);
    }
    for flavor in [Flavor::OCP, Flavor::FNUZ] {
        for &recipe in Recipe::ALL.iter().filter(|recipe| recipe.is_fp8()) {
            assert_gradients_match_transformers("llama", &cpu_in(flavor), recipe, 0.35);
            assert_gradients_match_transformers("deepseek", &cpu_in(flavor), recipe, 0.7);
        }
    }
}

/// Of the loss and the gradients of a first step.
pub(super) fn assert_every_recipe_is_near_fp32(source: &Source, shape: [usize; 3]) {
    let run = |recipe| {
        let mut trainer = trainer(&cpu(), source, settings(recipe, shape));
        let batch = first_batch(&trainer);
        gradients(&mut trainer, &batch)
    };
    let (loss, expected) = run(Recipe::Fp32);
    for &recipe in Recipe::ALL {
        let (other_loss, actual) = run(recipe);
        assert!((other_loss - loss).abs() < 0.06 && distance(&actual, &expected) < 0.25, "{recipe}");
    }
}

#[test]
fn every_recipe_takes_sizes_that_are_no_multiple_of_anything() {
    assert_every_recipe_is_near_fp32(&awkward(json!({})), [7, 3, 1]);
}

#[test]
fn the_loss_is_a_mean_over_targets_and_not_of_means() {
    let source = reference();
    let run = |shape, counted: &[usize]| {
        let mut trainer = trainer(&cpu(), &source, settings(Recipe::Fp32, shape));
        let mut batch = first_batch(&trainer);
        (0..8).filter(|index| !counted.contains(index)).for_each(|index| batch.targets[index] = -1);
        gradients(&mut trainer, &batch)
    };
    // The first micro-batch has one target, and the second three.
    let (loss, accumulated) = run([4, 1, 2], &[2, 4, 5, 7]);
    let ((one, _), (three, _)) = (run([4, 2, 1], &[2]), run([4, 2, 1], &[4, 5, 7]));
    assert!((one - three).abs() > 0.1 && (loss - (one + 3.0 * three) / 4.0).abs() < 1e-5);
    assert!(distance(&accumulated, &run([4, 2, 1], &[2, 4, 5, 7]).1) < 1e-5);
}

#[test]
fn the_chunks_of_the_head_add_up() {
    let source = awkward(json!({"num_hidden_layers": 1}));
    let run = |shape| {
        let mut trainer = trainer(&cpu(), &source, settings(Recipe::Fp32, shape));
        let batch = first_batch(&trainer);
        gradients(&mut trainer, &batch)
    };
    let ((chunked_loss, chunked), (loss, whole)) = (run([10, 420, 1]), run([10, 210, 2]));
    assert!((chunked_loss - loss).abs() < 1e-5 && distance(&chunked, &whole) < 1e-4);
}

/// As a pipeline's schedule would: each micro-batch is in its first blocks while the other is in its last.
#[test]
fn micro_batches_may_be_in_flight_together_and_in_ranges_of_blocks() {
    let source = reference_of("deepseek");
    let mut trainer = trainer(&cpu(), &source, Settings { balance: false, ..settings(Recipe::Tilewise, [16, 2, 2]) });
    let batch = first_batch(&trainer);
    let (_, in_turn) = gradients(&mut trainer, &batch);
    trainer.model.stream().run(Fill::new(&trainer.gradients).value(f64::NAN)).unwrap();

    let (decoder, mut ctx) = (&trainer.model.decoder, trainer.context(None).unwrap());
    let batches = [0, 1].map(|number| trainer.micro_batch(number).unwrap());
    let in_flight = batches.each_ref().map(|batch| decoder.forward(&mut ctx, batch, 0..1, None, &[]).unwrap());
    for (number, (x, lower)) in in_flight.into_iter().enumerate() {
        let (y, upper) = decoder.forward(&mut ctx, &batches[number], 1..source.config.layers(), Some(x), &[]).unwrap();
        let targets = trainer.targets(number).unwrap();
        let grad_y = decoder.loss(&mut ctx, (y, &upper), &targets, trainer.token_weight(), &[]).unwrap();
        let grad_x = decoder.backward(&mut ctx, upper, grad_y, &[]).unwrap().unwrap();
        let grad_x = decoder.gradient(&ctx, &lower, &grad_x).unwrap();
        assert!(decoder.backward(&mut ctx, lower, grad_x, &[]).unwrap().is_none());
    }
    let (interleaved, layout) = (read(&trainer, &trainer.gradients), &trainer.model.store().layout);
    for part in layout.parts().into_iter().filter(|part| layout[part.parameter].is_trainable()) {
        assert!(interleaved[part.range.clone()] == in_turn[part.range], "{}", part.name);
    }
}

#[test]
fn tokens_without_a_target_skip_the_head_and_change_no_result() {
    let source = awkward(json!({"num_hidden_layers": 1}));
    // Each sequence is one document, so masking them changes only how the head runs.
    let shape = |documents| Settings { documents, ..settings(Recipe::Fp32, [10, 500, 1]) };
    for (kept, chunks) in [(0, 1), (3, 1), (5, 2), (10, 3)] {
        let [whole, skipping] = [0, 1].map(|documents| {
            let mut trainer = trainer(&cpu(), &source, shape(documents));
            let mut batch = first_batch(&trainer);
            batch.targets.chunks_mut(10).for_each(|sequence| sequence[kept..].fill(-1));
            let result = gradients(&mut trainer, &batch);
            assert_eq!(trainer.model.stream().device().memory().allocations, 1);
            (result, batch)
        });
        let (((loss, expected), batch), ((other_loss, actual), _)) = (whole, skipping);
        assert!((loss - other_loss).abs() < 1e-5 && distance(&actual, &expected) < 1e-4, "{kept}");

        let (recorder, plan) = (cpu().dry_run(), trainer(&cpu(), &source, shape(1)).plan);
        let planner = Planner { stream: &recorder, source: &source, settings: shape(1), validation: None };
        Trainer::empty(planner, plan).unwrap().step(&batch, 0.0).unwrap();
        let calls = recorder.device().take_calls();
        assert_eq!(calls.iter().filter(|&&call| call == Call::Launch("cross_entropy")).count(), chunks, "{kept}");
    }
}

#[test]
fn a_tied_table_gets_the_gradients_of_both_its_uses() {
    let (tied, untied) = (awkward(json!({"tie_word_embeddings": true})), awkward(json!({})));
    let [mut tied, mut untied] =
        [&tied, &untied].map(|source| trainer(&cpu(), source, settings(Recipe::Fp32, [7, 3, 1])));
    let parts = untied.model.store().layout.parts();
    let (table, head) = (parts[0].range.clone(), parts[parts.len() - 1].range.clone());
    let values = &read(&untied, &untied.model.store().trainable)[table.clone()];
    untied.model.stream().upload(&untied.model.store().trainable.slice(0, head.clone()).unwrap(), values).unwrap();

    let batch = first_batch(&tied);
    let ((_, tied), (_, apart)) = (gradients(&mut tied, &batch), gradients(&mut untied, &batch));
    let sum: Vec<_> = apart[table.clone()].iter().zip(&apart[head]).map(|(a, b)| a + b).collect();
    assert!(distance(&tied[table], &sum) < 1e-5);
}

#[test]
fn a_step_whose_gradient_is_not_finite_leaves_no_trace() {
    let source = reference();
    for &state in State::ALL {
        let run = |with_a_bad_step: bool| {
            let mut trainer =
                trainer(&cpu(), &source, Settings { state: Some(state), ..settings(Recipe::Delayed, [16, 2, 1]) });
            let batch = first_batch(&trainer);
            trainer.step(&batch, 1e-2).unwrap();
            if with_a_bad_step {
                let (stream, weight) =
                    (trainer.model.stream().clone(), trainer.model.store().placement.vectors().start);
                let weight = trainer.model.store().trainable.slice(0, weight..weight + 1).unwrap();
                let sound = stream.download_f32(&weight).unwrap();
                stream.run(Fill::new(&weight).value(f64::INFINITY)).unwrap();
                assert!(trainer.step(&batch, 1e-2).unwrap().was_skipped());
                stream.upload_f32(&weight, &sound).unwrap();
            }
            assert!(!trainer.step(&batch, 1e-2).unwrap().was_skipped());
            (read(&trainer, &trainer.model.store().trainable), trainer.histories.fixed().collect::<Vec<_>>())
        };
        assert!(run(true) == run(false), "{state:?}");
    }
}

#[test]
fn delayed_scaling_starts_as_tensorwise_and_then_follows_its_history() {
    let source = reference();
    let [mut delayed, mut tensorwise] =
        [Recipe::Delayed, Recipe::Tensorwise].map(|recipe| trainer(&cpu(), &source, settings(recipe, [16, 1, 2])));
    let batch = first_batch(&delayed);
    let first = gradients(&mut tensorwise, &batch);
    assert!(gradients(&mut delayed, &batch) == first);

    // Two blocks of four linear layers with three operands.
    let amaxes: Vec<_> = delayed.histories.fixed().collect();
    assert!(amaxes.len() == 24 && amaxes.iter().all(|&amax| amax > 0.0));
    delayed.model.evaluate(&corpus(&source, 16), 8, &mut ()).unwrap();
    assert!(delayed.histories.fixed().eq(amaxes.clone()), "evaluation records nothing");

    // Now both micro-batches are scaled by the larger of their amaxes, which moves the rounding and no more.
    let second = gradients(&mut delayed, &batch).1;
    assert!(second != first.1 && distance(&second, &first.1) < 0.35);
    // A history that is far too high flushes every GEMM to zero, and leaves the blocks without gradient.
    delayed.histories.record(&[1e30; 24]);
    let (_, flushed) = gradients(&mut delayed, &batch);
    let parts = delayed.model.store().layout.parts();
    let mut linears = parts.iter().filter(|part| part.name.contains("_proj"));
    assert!(linears.all(|part| flushed[part.range.clone()].iter().all(|&value| value == 0.0)));
}

#[test]
fn delayed_scaling_does_not_wipe_weights_that_began_as_zeros() {
    let source = reference();
    let [delayed, tensorwise] = [Recipe::Delayed, Recipe::Tensorwise].map(|recipe| {
        let mut trainer = trainer(&cpu(), &source, settings(recipe, [16, 1, 2]));
        for part in trainer.model.store().layout.parts().iter().filter(|part| part.name.contains("down_proj")) {
            let weights = trainer.model.store().trainable.slice(0, part.range.clone()).unwrap();
            trainer.model.stream().run(Fill::new(&weights)).unwrap();
        }
        let batch = first_batch(&trainer);
        [(); 2].map(|()| trainer.step(&batch, 1e-2).unwrap().loss)
    });
    assert_eq!(delayed, tensorwise);
}

#[test]
fn a_dry_run_predicts_the_peak_and_a_real_run_allocates_nothing() {
    let source = reference();
    let validation = corpus(&source, 48);
    for (&recipe, fusion) in Recipe::ALL.iter().flat_map(|recipe| [(recipe, true), (recipe, false)]) {
        let (stream, state) = (cpu().with_fusion(fusion), State::ALL[usize::from(fusion)]);
        let settings = Settings { state: Some(state), ..settings(recipe, [48, 3, 2]) };
        let mut trainer = Trainer::new(&stream, &source, settings, Some(&validation), &mut ()).unwrap();
        let (batch, resting) = (first_batch(&trainer), stream.device().memory().live);
        for _ in 0..3 {
            trainer.step(&batch, 1e-3).unwrap();
        }
        trainer.model.evaluate(&validation, settings.batch, &mut ()).unwrap();
        let memory = stream.device().memory();
        assert_eq!((memory.peak, memory.allocations, memory.live), (trainer.predicted_peak(), 1, resting), "{recipe}");
    }
}

pub(super) fn recorded_step(source: &Source, recipe: Recipe, grad_accum: usize) -> Vec<Call> {
    let settings = settings(recipe, [16, 2, grad_accum]);
    let (plan, recorder) = (trainer(&cpu(), source, settings).plan, cpu().dry_run());
    let mut trainer = Trainer::empty(Planner { stream: &recorder, source, settings, validation: None }, plan).unwrap();
    trainer.transpose_base().unwrap();
    recorder.device().take_calls();
    trainer.step(&first_batch(&trainer), 1e-3).unwrap();
    recorder.device().take_calls()
}

#[test]
fn a_device_that_has_only_powers_of_two_keeps_the_head_in_bf16() {
    let (source, cpu) = (reference(), cpu());
    for (layout, is_in_bf16) in [(ScaleLayout::ALIGNED, false), (ScaleLayout::TILED, true)] {
        let calls = |bf16_head| {
            let mut info = *cpu.device().info();
            info.scale_layout = layout;
            let stream = &cpu.device().dry_run_as(info).stream();
            let settings = Settings { bf16_head, ..settings(Recipe::Tilewise, [16, 2, 1]) };
            let planner = Planner { stream, source: &source, settings, validation: None };
            let mut trainer = Trainer::empty(planner, Plan::new(State::Bf16, Choices::default())).unwrap();
            trainer.step(&planner.blank_batch(0), 0.0).unwrap();
            stream.device().take_calls()
        };
        assert_eq!(calls(false) == calls(true), is_in_bf16, "{layout:?}");
    }
}

#[test]
fn a_step_uploads_at_its_start_and_waits_once_at_its_end() {
    for &recipe in Recipe::ALL {
        let calls = recorded_step(&reference(), recipe, 3);
        let [Call::Upload, Call::Upload, between @ .., Call::Download] = &calls[..] else { panic!("{calls:?}") };
        assert!(between.iter().all(|call| matches!(call, Call::Launch(_))), "{calls:?}");
    }
}

#[test]
fn weights_are_quantized_once_in_a_step_and_producers_quantize_their_own_results() {
    for grad_accum in [1, 3] {
        let calls = recorded_step(&reference(), Recipe::Tilewise, grad_accum);
        let count = |name| calls.iter().filter(|&&call| call == Call::Launch(name)).count();
        // In each of two blocks: four weights, and for each micro-batch attention's result and gradient. Then the
        // head's weight, and for each micro-batch its input.
        assert_eq!(
            [count("quantize"), count("add"), count("sum_squares"), count("adamw")],
            [2 * (4 + 2 * grad_accum) + 1 + grad_accum, 0, 1, 2]
        );
    }
}

#[test]
fn random_weights_depend_on_the_seed_and_not_on_the_threads() {
    let source = awkward(json!({"vocab_size": 10_000}));
    let draw = |threads, seed| {
        let draw = || {
            let model = Model::load(&cpu(), &source, Recipe::Fp32, seed, &mut ()).unwrap();
            model.stream().download_f32(&model.store().trainable).unwrap()
        };
        rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(draw)
    };
    let weights = draw(1, 5);
    assert!(weights == draw(3, 5) && weights != draw(1, 6));
    let table = &weights[..360_000];
    let deviation = (table.iter().map(|&w| f64::from(w * w)).sum::<f64>() / table.len() as f64).sqrt();
    assert!((deviation - 0.1).abs() < 1e-3 && table[..100] != table[1 << 16..][..100]);
}

#[test]
fn random_weights_have_biases_of_zero_and_norms_of_one() {
    let source = awkward(json!({"model_type": "qwen2"}));
    let model = Model::load(&cpu(), &source, Recipe::Fp32, 0, &mut ()).unwrap();
    let (weights, parts) =
        (model.stream().download_f32(&model.store().trainable).unwrap(), model.store().layout.parts());
    for (end, value) in [("k_proj.bias", 0.0), ("norm.weight", 1.0)] {
        let part = parts.iter().find(|part| part.name.ends_with(end)).unwrap();
        assert!(weights[part.range.clone()].iter().all(|&weight| weight == value), "{end}");
    }
}

#[test]
fn the_cache_gives_the_logits_of_the_whole_sequence() {
    FAMILIES.map(reference_of).into_iter().for_each(assert_cache_is_faithful);
}

#[test]
fn a_long_prompt_gives_the_same_logits_at_once_as_in_pieces() {
    for source in FAMILIES.into_iter().chain(families::LATER).map(reference_of) {
        let model = Model::load(&cpu(), &source, Recipe::Fp32, 0, &mut ()).unwrap();
        let text: Vec<_> = (0..301).map(|place| place * place % 61).collect();
        let [at_once, in_pieces] = [&[300, 301][..], &[200, 300, 301]].map(|ends| {
            let mut reader = Reader::new(&model, text.len()).unwrap();
            Vec::from_iter(ends.iter().map(|&end| reader.next_logits(&text[..end]).unwrap()))
        });
        assert!(distance(&at_once.concat(), &in_pieces[1..].concat()) < 1e-4);
    }
}

fn assert_cache_is_faithful(source: Source) {
    let (model, corpus) = (Model::load(&cpu(), &source, Recipe::Fp32, 0, &mut ()).unwrap(), corpus(&source, 24));
    let first = corpus.part(0..1, 1, |index| index).unwrap();
    let ids: Vec<_> = first.inputs[..1].iter().chain(&first.targets).map(|&id| id as u32).collect();
    let (text, mut reader) = (&ids, Reader::new(&model, 24).unwrap());
    let loss = |logits: Vec<f32>, target: u32| {
        logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln() - f64::from(logits[target as usize])
    };
    let sum: f64 = (1..=24).map(|end| loss(reader.next_logits(&text[..end]).unwrap(), text[end])).sum();
    assert!((sum / 24.0 - model.evaluate_first(1, &corpus, 1, &mut ()).unwrap().loss).abs() < 1e-5);

    // A full cache starts again from the latter half, here read in one piece.
    let afresh = Reader::new(&model, 24).unwrap().next_logits(&text[13..]).unwrap();
    assert!(distance(&reader.next_logits(text).unwrap(), &afresh) < 1e-5);
}
