//! Multi-token prediction, against the reference in `make_prediction.py`.

use fp8_core::Recipe;
use serde_json::Value;

use super::{corpus, cpu, distance, fixture, gradients, reference_of, settings, trainer};
use crate::Source;
use crate::data::Batch;
use crate::files::CONFIG;
use crate::files::read_json;
use crate::files::reader::Checkpoint;
use crate::train::{Settings, Trainer};

const FAMILIES: [&str; 2] = ["deepseek_mtp", "glm4_moe_mtp"];

pub(super) fn predicting(mut source: Source) -> Source {
    source.set_mtp_loss(0.3).map(|()| source).unwrap()
}

fn expected(family: &str) -> Value {
    read_json(&fixture(&format!("../{family}/expected.json"))).unwrap().into()
}

fn masking_trainer(source: &Source, [batch, grad_accum]: [usize; 2]) -> Trainer<'_> {
    trainer(
        &cpu(),
        source,
        Settings { documents: 6, balance: false, ..settings(Recipe::Fp32, [48, batch, grad_accum]) },
    )
}

/// That of a step, with documents as short as one token, and with tokens that are not learned.
fn masked_batch(source: &Source, expected: &Value, step: usize) -> Batch {
    let (plain, mut batch) = (corpus(source, 48).part(0..4, 4, |index| 4 * step + index).unwrap(), Batch::default());
    let starts: Vec<usize> = serde_json::from_value(expected["starts"].clone()).unwrap();
    for (inputs, targets) in plain.inputs.chunks(48).zip(plain.targets.chunks(48)) {
        let sequence: Vec<_> = inputs[..1].iter().chain(targets).map(|&id| id as u32).collect();
        batch.push_documents(&sequence, starts.iter().copied());
    }
    let unlearned = expected["unlearned"].as_i64().unwrap() as i32;
    batch.targets.iter_mut().filter(|target| **target % unlearned == 0).for_each(|target| *target = -1);
    batch
}

#[test]
fn each_gradient_matches_the_reference() {
    for family in FAMILIES {
        let source = predicting(reference_of(family));
        let theirs = Checkpoint::of_file(&fixture(&format!("../{family}")), "gradients.safetensors", CONFIG).unwrap();
        let mut trainer = masking_trainer(&source, [4, 1]);
        let (_, flat) = gradients(&mut trainer, &masked_batch(&source, &expected(family), 0));
        let layout = &trainer.model.store().layout;
        let parts: Vec<_> = layout.parts().into_iter().filter(|part| layout[part.parameter].is_trainable()).collect();
        assert_eq!(parts.len(), theirs.names().count());
        assert_eq!(parts.iter().map(|part| part.range.len() as u64).sum::<u64>(), source.config.parameters());
        for part in parts {
            let values = theirs.tensor(part.name, &part.shape).unwrap().read_all().unwrap();
            let distance = distance(&flat[part.range], &values);
            assert!(distance < 1e-4, "{family}, {}: {distance}", part.name);
        }
    }
}

#[test]
fn steps_with_documents_and_unlearned_tokens_match_the_reference() {
    for family in FAMILIES {
        let (source, expected) = (predicting(reference_of(family)), expected(family));
        let mut trainer = masking_trainer(&source, [2, 2]);
        for step in 0..5 {
            let outcome = trainer.step(&masked_batch(&source, &expected, step), 3e-3).unwrap();
            let ours =
                [("loss", outcome.loss), ("mtp_loss", outcome.mtp_loss.unwrap()), ("grad_norm", outcome.grad_norm)];
            for (key, value) in ours {
                let theirs = expected["masked"][key][step].as_f64().unwrap();
                assert!((value - theirs).abs() < 2e-4, "{family}, step {step}: {key} is {value}, not {theirs}");
            }
        }
    }
}

/// The backward pass then stops at the head.
#[test]
fn it_trains_alone_above_a_frozen_model() {
    let (whole, mut alone) = (predicting(reference_of(FAMILIES[0])), predicting(reference_of(FAMILIES[0])));
    alone.freeze(&["embed_tokens", "layers.0", "model.norm", "lm_head"].map(String::from)).unwrap();
    let batch = masked_batch(&whole, &expected(FAMILIES[0]), 0);
    let [all, own] = [&whole, &alone].map(|source| {
        let mut trainer = masking_trainer(source, [4, 1]);
        let (flat, layout) = (gradients(&mut trainer, &batch).1, &trainer.model.store().layout);
        let is_further = |name: &str| crate::pretrained::layer_of(name) > Some(0);
        let parts = layout.parts().into_iter().filter(|part| layout[part.parameter].is_trainable());
        Vec::from_iter(parts.filter(|part| is_further(part.name)).flat_map(|part| flat[part.range].to_vec()))
    });
    assert!(!own.is_empty() && own == all);
}
