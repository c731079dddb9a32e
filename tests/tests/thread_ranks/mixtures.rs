//! A mixture of text and of ids with labels, which the first rank tokenizes for all.

use fp8_core::Recipe;
use fp8_models::{Course, Progress, ReadOptions, RunFolder, Schedule, Settings, SharedReader, Source, Trainer};
use fp8_tests::{Sandbox, number};
use serde_json::json;

use crate::backend::{IDS, on_ranks};

const SEQ_LEN: usize = 16;

#[derive(Default)]
struct Witness {
    has_tokenized: bool,
    source_tokens: Vec<(String, u64)>,
    /// The tokens and the targets of each sequence that the device has trained on.
    sequences: Vec<Vec<Vec<i32>>>,
}

impl Progress for Witness {
    fn transfer(&mut self, what: &str, _: u64, _: u64) {
        self.has_tokenized |= what == "tokenizing";
    }

    fn mixed(&mut self, tokens: &[(String, u64)]) {
        self.source_tokens = tokens.into();
    }
}

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::default();
    sandbox.write("text.txt", (0..200).map(|number| format!("{number} ")).collect::<String>());
    let row =
        |n: u64| format!("{}\n", json!({"input_ids": [n, 2, n + 1, 4, 5, n], "labels": [-100, -100, n + 1, 4, 5, n]}));
    sandbox.write("rows.jsonl", (0..30).map(row).collect::<String>());
    sandbox
}

/// Starts or resumes the run in `out`, and gives what the first rank saw, with the sequences of all in sorted order.
fn train(sandbox: &Sandbox, out: &str, ranks: usize, stop_at: Option<u64>) -> Witness {
    let path = |name| sandbox.path(name);
    let mut witnesses = on_ranks(ranks, |stream| {
        let (ranks, mut witness) = (stream.ranks(), Witness::default());
        let resumed = RunFolder::resume(&path(out), ranks, &mut ()).unwrap();
        let mut folder = resumed.unwrap_or_else(|| RunFolder::create(&path(out), "", ranks, &mut ()).unwrap());
        let pretrained = Source::open(path("llama").to_str().unwrap(), None, &mut ()).unwrap();
        let source = folder.source().unwrap().unwrap_or(pretrained);
        let (mut reader, mut options) = (SharedReader::new(&path(out), ranks), ReadOptions::default());
        options.weights = vec![3.0, 1.0];
        let data =
            reader.read(&["text.txt", "rows.jsonl"].map(path), &options, &source, Some(SEQ_LEN), &mut witness).unwrap();

        let mut settings = Settings::new(source.config(), Some(SEQ_LEN));
        (settings.recipe, settings.batch, settings.global_batch) = (Recipe::Fp32, 1, Some(4));
        settings.documents = data.documents_per_window();
        let mut course = Course::new(Schedule::new(4, 3e-3));
        course.stop_at = stop_at;
        let mut trainer = Trainer::new(stream, &source, settings, None, &mut ()).unwrap();
        trainer.train(&data, course, Some(&mut folder), &mut witness).unwrap();
        // The head also looks rows up, to sort them.
        let of_tokens = IDS.take().into_iter().filter(|(choices, _)| *choices > 2 * SEQ_LEN as u64);
        let ids: Vec<_> = of_tokens.map(|(_, ids)| ids).collect();
        // A rank that idles has no targets.
        let learns = |pair: &&[Vec<i32>]| pair[1].iter().any(|&target| target >= 0);
        witness.sequences = ids.chunks(2).filter(learns).map(Vec::from).collect();
        witness
    });
    assert!(witnesses.iter().enumerate().all(|(rank, witness)| witness.has_tokenized == (rank == 0)));
    let mut sequences: Vec<_> = witnesses.iter().flat_map(|witness| witness.sequences.clone()).collect();
    sequences.sort();
    Witness { sequences, ..witnesses.remove(0) }
}

fn losses(sandbox: &Sandbox, run: &str) -> Vec<f64> {
    sandbox.metrics(run).iter().map(|line| number(line, "loss")).collect()
}

#[test]
fn a_mixture_resumes_bit_for_bit_on_the_same_ranks() {
    let sandbox = sandbox();
    train(&sandbox, "whole", 2, None);
    train(&sandbox, "parts", 2, Some(1));
    train(&sandbox, "parts", 2, None);
    assert!(sandbox.files("parts/model") == sandbox.files("whole/model"));
}

#[test]
fn a_mixture_has_the_same_batches_on_any_number_of_ranks() {
    let sandbox = sandbox();
    for (step, ranks) in (1..).zip([3, 2, 4, 1]) {
        let [alone, parts] =
            [("alone", 1), ("parts", ranks)].map(|(out, ranks)| train(&sandbox, out, ranks, Some(step)));
        assert_eq!(alone.sequences.len(), 4);
        assert_eq!((parts.sequences, parts.source_tokens), (alone.sequences, alone.source_tokens), "step {step}");
    }
    // Ranks sum their gradients in another order.
    let [alone, parts] = ["alone", "parts"].map(|run| losses(&sandbox, run));
    assert!(parts.len() == 4 && alone.iter().zip(&parts).all(|(a, b)| (a - b).abs() < 1e-5), "{alone:?} {parts:?}");
}
