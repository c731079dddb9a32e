//! The trainer as a library, on several ranks against one.

use fp8_core::Recipe;
use fp8_models::{Corpus, Course, Decay, RunFolder, Schedule, Settings, Source, Trainer};
use fp8_tests::{Sandbox, number};

use crate::backend::on_ranks;

const SEQ_LEN: usize = 48;
const STEPS: u64 = 2;

/// How far a run may be from one rank's.
#[derive(Clone, Copy)]
struct Tolerances {
    loss: f64,
    /// As a share of it.
    grad_norm: f64,
    /// After the first step, as a share of each tensor's norm.
    tensor: f64,
}

const FP32: Tolerances = Tolerances { loss: 1e-5, grad_norm: 1e-5, tensor: 1e-4 };
const FP8_DENSE: Tolerances = Tolerances { loss: 0.06, grad_norm: 0.05, tensor: 1e-4 };
const FP8_MOE: Tolerances = Tolerances { loss: 0.15, grad_norm: 0.15, tensor: 1e-3 };

/// How a run is spread over its ranks.
#[derive(Clone, Copy, Debug)]
struct Mesh {
    ranks: usize,
    shard_ranks: Option<usize>,
    expert_ranks: Option<usize>,
}

/// FSDP over all the ranks, and expert parallelism too if there are experts.
const fn fsdp(ranks: usize) -> Mesh {
    Mesh { ranks, shard_ranks: None, expert_ranks: None }
}

/// Two replicas of two shards.
const HSDP: Mesh = Mesh { ranks: 4, shard_ranks: Some(2), expert_ranks: None };
/// Every rank holds everything.
const DDP: Mesh = Mesh { ranks: 2, shard_ranks: Some(1), expert_ranks: Some(1) };

struct Experiment {
    sandbox: Sandbox,
    model: &'static str,
    recipe: Recipe,
}

impl Experiment {
    fn new(model: &'static str, recipe: Recipe) -> Self {
        Self { sandbox: Sandbox::with_uneven_models(), model, recipe }
    }

    /// Starts or resumes the run in the folder `out`. Four micro-batches leave the last of three ranks idle.
    fn train(&self, out: &str, mesh: Mesh, stop_at: Option<u64>) {
        let path = |name| self.sandbox.path(name);
        let summaries = on_ranks(mesh.ranks, |stream| {
            let resumed = RunFolder::resume(&path(out), stream.ranks(), &mut ()).unwrap();
            let mut folder =
                resumed.unwrap_or_else(|| RunFolder::create(&path(out), "", stream.ranks(), &mut ()).unwrap());
            let untrained = Source::open(path(self.model).to_str().unwrap(), None, &mut ()).unwrap();
            let source = folder.source().unwrap().unwrap_or(untrained);
            let mut settings = Settings::new(source.config(), Some(SEQ_LEN));
            let data = Corpus::read(&[path("tokens.npy")], &source, SEQ_LEN, &mut ()).unwrap();

            (settings.recipe, settings.batch, settings.global_batch) = (self.recipe, 1, Some(4));
            (settings.shard_ranks, settings.expert_ranks) = (mesh.shard_ranks, mesh.expert_ranks);
            let mut course = Course::new(Schedule::new(STEPS, 3e-3));
            (course.schedule.decay, course.save_every, course.stop_at) = (Decay::Constant, Some(1), stop_at);

            let mut trainer = Trainer::new(stream, &source, settings, None, &mut ()).unwrap();
            let summary = trainer.train(&data, course, Some(&mut folder), &mut ()).unwrap();
            (summary.steps, summary.loss)
        });
        assert_eq!(summaries, vec![(stop_at.unwrap_or(STEPS), summaries[0].1); mesh.ranks]);
    }

    fn assert_same_run(&self, [expected, found]: [&str; 2], tolerances: Tolerances) {
        let [theirs, ours] = [expected, found].map(|run| self.sandbox.metrics(run));
        assert_eq!(ours.len() as u64, STEPS);
        for (ours, theirs) in ours.iter().zip(&theirs) {
            let gap = |key| (number(ours, key) - number(theirs, key)).abs();
            let fits =
                gap("loss") < tolerances.loss && gap("grad_norm") < tolerances.grad_norm * number(theirs, "grad_norm");
            assert!(fits, "{found}: {ours} is not {theirs}");
        }
        // The first moments are the gradients, whose size AdamW would hide.
        for part in ["model", "first_moments"] {
            let apart =
                self.sandbox.distance([expected, found].map(|run| format!("{run}/checkpoints/step-00000001/{part}")));
            assert!(apart < tolerances.tensor, "{found}: {part} is {apart} away");
        }
    }

    fn assert_matches_one_rank(&self, meshes: &[Mesh], tolerances: Tolerances) {
        self.train("alone", fsdp(1), None);
        for &mesh in meshes {
            let out = format!("{mesh:?}");
            self.train(&out, mesh, None);
            self.assert_same_run(["alone", &out], tolerances);
        }
    }
}

#[test]
fn a_dense_model_matches_one_rank_in_fp32() {
    Experiment::new("dense.json", Recipe::Fp32).assert_matches_one_rank(&[fsdp(2), fsdp(3), HSDP], FP32);
}

#[test]
fn an_moe_matches_one_rank_in_fp32() {
    let hsdp = Mesh { expert_ranks: Some(2), ..HSDP };
    Experiment::new("sparse.json", Recipe::Fp32).assert_matches_one_rank(&[fsdp(2), fsdp(3), hsdp, DDP], FP32);
}

#[test]
fn a_dense_model_matches_one_rank_in_fp8() {
    Experiment::new("dense.json", Recipe::Tilewise).assert_matches_one_rank(&[fsdp(2), fsdp(3)], FP8_DENSE);
    Experiment::new("dense.json", Recipe::Delayed).assert_matches_one_rank(&[fsdp(2)], FP8_DENSE);
}

#[test]
fn an_moe_matches_one_rank_in_fp8() {
    Experiment::new("sparse.json", Recipe::Tilewise).assert_matches_one_rank(&[fsdp(2), fsdp(3)], FP8_MOE);
}

#[test]
fn a_checkpoint_of_three_ranks_resumes_on_two() {
    let experiment = Experiment::new("sparse.json", Recipe::Fp32);
    experiment.train("whole", fsdp(3), None);
    experiment.train("resumed", fsdp(3), Some(1));
    let before = experiment.sandbox.metrics("resumed");
    experiment.train("resumed", fsdp(2), None);
    // Its speed shows that the first step did not run again.
    assert_eq!(experiment.sandbox.metrics("resumed")[..1], before);
    experiment.assert_same_run(["whole", "resumed"], FP32);
    assert!(experiment.sandbox.distance(["whole/model".into(), "resumed/model".into()]) < FP32.tensor);
}
