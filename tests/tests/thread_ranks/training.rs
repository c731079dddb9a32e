//! The trainer as a library, on several ranks against one.

use fp8_core::Recipe;
use fp8_host::{Ranks, Stream};
use fp8_models::{
    Corpus, Course, Decay, MemoryPlan, Model, OptimizerKind, RunFolder, Schedule, Settings, Source, State, Trainer,
};
use fp8_tests::{Sandbox, Tolerances, package_file};
use serde_json::json;

use crate::backend::on_ranks;

const SEQ_LEN: usize = 48;
const STEPS: u64 = 2;

const FP32: Tolerances = Tolerances::FP32;
/// AdamW's first step magnifies the rounding of small gradients, and more layers magnify that in the second.
const FP32_DEEP: Tolerances = Tolerances { grad_norm: 5e-5, ..FP32 };
const FP8_DENSE: Tolerances = Tolerances::DENSE;
const FP8_MOE: Tolerances = Tolerances::SPARSE;

/// How a run is spread over its ranks.
#[derive(Clone, Copy, Debug)]
struct Mesh {
    ranks: usize,
    pipeline: usize,
    tensor: usize,
    context: usize,
    shard_ranks: Option<usize>,
    expert_ranks: Option<usize>,
    machine: usize,
    capacity: f64,
    /// Whether each rank has so little memory that it offloads its moments and its master weights.
    offloads: bool,
}

/// FSDP over all the ranks, and expert parallelism too if there are experts.
const fn fsdp(ranks: usize) -> Mesh {
    Mesh {
        ranks,
        pipeline: 1,
        tensor: 1,
        context: 1,
        shard_ranks: None,
        expert_ranks: None,
        machine: 8,
        capacity: 1.5,
        offloads: false,
    }
}

/// So many ranks, with these along the pipeline, tensor and context axes.
const fn mixed(ranks: usize, [pipeline, tensor, context]: [usize; 3]) -> Mesh {
    Mesh { pipeline, tensor, context, ..fsdp(ranks) }
}

/// Two replicas of two shards.
const HSDP: Mesh = Mesh { shard_ranks: Some(2), ..fsdp(4) };
/// Every rank holds everything.
const DDP: Mesh = Mesh { shard_ranks: Some(1), expert_ranks: Some(1), ..fsdp(2) };
/// Each axis alone. Four ranks along `context` outnumber the heads of keys.
const AXES: [Mesh; 5] =
    [mixed(2, [2, 1, 1]), mixed(3, [3, 1, 1]), mixed(2, [1, 2, 1]), mixed(2, [1, 1, 2]), mixed(4, [1, 1, 4])];
const MIXES: [Mesh; 5] = [
    mixed(4, [2, 1, 1]),
    mixed(4, [1, 2, 1]),
    mixed(4, [1, 2, 2]),
    mixed(8, [2, 2, 2]),
    Mesh { shard_ranks: Some(2), expert_ranks: Some(2), ..mixed(8, [2, 2, 1]) },
];

struct Experiment {
    sandbox: Sandbox,
    model: &'static str,
    recipe: Recipe,
    has_chats: bool,
    /// Chooses what trains, in a model that has been saved.
    tuning: Option<fn(&mut Source)>,
    optimizer: OptimizerKind,
    qk_clip: f64,
}

impl Experiment {
    fn new(model: &'static str, recipe: Recipe) -> Self {
        let (sandbox, optimizer) = (Sandbox::with_uneven_models(), OptimizerKind::AdamW);
        Self { sandbox, model, recipe, has_chats: false, tuning: None, optimizer, qk_clip: 0.0 }
    }

    fn with_muon(self) -> Self {
        Self { optimizer: OptimizerKind::Muon, ..self }
    }

    /// Its weights start so large that some heads need it.
    fn with_qk_clip(self) -> Self {
        let mut config = self.sandbox.json(self.model);
        config["initializer_range"] = 0.5.into();
        self.sandbox.write(self.model, config.to_string());
        Self { qk_clip: 20.0, ..self }
    }

    fn tuned(self, tuning: fn(&mut Source)) -> Self {
        let source = Source::open(self.sandbox.path(self.model).to_str().unwrap(), None, &mut ()).unwrap();
        on_ranks(1, |stream| {
            let model = Model::load(stream, &source, Recipe::Fp32, 0, &mut ()).unwrap();
            model.save(&self.sandbox.path("saved"), &mut ()).unwrap();
        });
        Self { tuning: Some(tuning), ..self }
    }

    /// Its sequences hold several documents, and only some of their tokens have a target.
    fn on_chats(self) -> Self {
        let chat = |number: usize| {
            let [question, answer] = [number % 3, number % 7].map(|length| "ab ".repeat(1 + length));
            json!({"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]})
        };
        self.sandbox.write("chats.jsonl", (0..21).map(|number| format!("{}\n", chat(number))).collect::<String>());
        let template = "{% for m in messages %}{{ '<user>' if m.role == 'user' else '<bot>' }}{{ m.content }}<end>{% endfor %}\
            {{ '<bot>' if add_generation_prompt }}";
        self.sandbox.write("chat.jinja", template);
        Self { has_chats: true, ..self }
    }

    /// Starts or resumes the run in the folder `out`. Five micro-batches go round on no number of ranks.
    fn train(&self, out: &str, mesh: Mesh, stop_at: Option<u64>) {
        self.train_in(self.recipe, out, mesh, stop_at);
    }

    fn train_in(&self, recipe: Recipe, out: &str, mesh: Mesh, stop_at: Option<u64>) {
        let (path, tokenizer) = (|name| self.sandbox.path(name), package_file("fixtures/chats/tokenizer"));
        let (file, seq_len) = if self.has_chats { ("chats.jsonl", 2 * SEQ_LEN) } else { ("tokens.npy", SEQ_LEN) };
        let has_experts = self.sandbox.json(self.model)["num_experts_per_tok"].is_number();
        let summaries = on_ranks(mesh.ranks, |stream| {
            let resumed = RunFolder::resume(&path(out), stream.ranks(), &mut ()).unwrap();
            let mut folder =
                resumed.unwrap_or_else(|| RunFolder::create(&path(out), "", stream.ranks(), &mut ()).unwrap());
            let tokenizer = tokenizer.to_str().filter(|_| self.has_chats);
            let model = if self.tuning.is_some() { "saved" } else { self.model };
            let mut untrained = Source::open(path(model).to_str().unwrap(), tokenizer, &mut ()).unwrap();
            if self.has_chats {
                untrained.set_chat_template(path("chat.jinja").to_str().unwrap(), &mut ()).unwrap();
            }
            let mut source = folder.source().unwrap().unwrap_or(untrained);
            self.tuning.inspect(|tuning| tuning(&mut source));
            let mut settings = Settings::new(source.config(), Some(seq_len));
            let data = Corpus::read(&[path(file)], &source, seq_len, &mut ()).unwrap();
            assert_eq!(data.documents_per_window() > 1, self.has_chats);

            (settings.recipe, settings.batch, settings.global_batch) = (recipe, 1, Some(5));
            (settings.shard_ranks, settings.expert_ranks) =
                (mesh.shard_ranks, mesh.expert_ranks.filter(|_| has_experts));
            [settings.pipeline_ranks, settings.tensor_ranks, settings.context_ranks] =
                [mesh.pipeline, mesh.tensor, mesh.context].map(Some);
            (settings.machine_ranks, settings.expert_capacity) = (mesh.machine, mesh.capacity);
            (settings.optimizer, settings.qk_clip) = (self.optimizer, self.qk_clip);
            settings.documents = data.documents_per_window();
            if mesh.offloads {
                settings = short_of_memory(stream, &source, settings);
            }
            let mut course = Course::new(Schedule::new(STEPS, 3e-3));
            (course.schedule.decay, course.save_every, course.stop_at) = (Decay::Constant, Some(1), stop_at);

            let mut trainer = Trainer::new(stream, &source, settings, Some(&data), &mut ()).unwrap();
            let summary = trainer.train(&data, course, Some(&mut folder), &mut ()).unwrap();
            (summary.steps, summary.loss, summary.val_loss)
        });
        assert_eq!(summaries, vec![summaries[0]; mesh.ranks]);
        assert_eq!(summaries[0].0, stop_at.unwrap_or(STEPS));
    }

    fn assert_matches_one_rank(&self, meshes: &[Mesh], tolerances: Tolerances) {
        for (out, recipe) in [("alone", self.recipe), ("exact", Recipe::Fp32)] {
            if !self.sandbox.path(out).exists() && (out == "alone" || tolerances.tensor.is_none()) {
                self.train_in(recipe, out, fsdp(1), None);
            }
        }
        for &mesh in meshes {
            let out = format!("{mesh:?}");
            self.train(&out, mesh, None);
            self.sandbox.assert_same_run(&out, ["alone", "exact"], tolerances);
        }
    }

    fn assert_resumed_as_whole(&self) {
        self.sandbox.assert_same_run("resumed", ["whole"; 2], FP32);
        assert!(self.sandbox.distance(["whole/model".into(), "resumed/model".into()]) < 1e-4);
    }
}

/// The `settings` with less and less memory, until the master weights lie on the host. The first rank tries that for all.
fn short_of_memory(stream: &Stream, source: &Source, mut settings: Settings) -> Settings {
    (settings.state, settings.host_memory) = (Some(State::Fp32), Some(1 << 26));
    let ranks = stream.ranks();
    let imaginary = stream.dry_run().with_ranks(&Ranks::imaginary(0, ranks.count()));
    while let Some(plan) = (ranks.rank() == 0)
        .then(|| MemoryPlan::new(&imaginary, source, settings, &mut ()).unwrap())
        .filter(|plan| plan.host.weights == 0)
    {
        settings.memory = Some(plan.peak - (plan.moments + plan.activations + plan.weights) / 2);
    }
    settings.memory = Some(ranks.each(settings.memory.unwrap_or(0)).unwrap()[0]);
    settings
}

#[test]
fn ranks_that_offload_compute_save_and_resume_the_same_bits() {
    for (experiment, mesh) in [
        (Experiment::new("sparse.json", Recipe::Tensorwise), fsdp(2)),
        (Experiment::new("deep-llama.json", Recipe::Tilewise), mixed(2, [2, 1, 1])),
        (Experiment::new("deep-llama.json", Recipe::Tilewise).with_muon(), mixed(2, [1, 2, 1])),
        (Experiment::new("dense.json", Recipe::Tilewise), DDP),
        (Experiment::new("dense.json", Recipe::Tilewise).with_muon().with_qk_clip(), fsdp(2)),
    ] {
        let model = experiment.model;
        experiment.train("whole", mesh, None);
        for stop_at in [Some(1), None] {
            experiment.train("offloaded", Mesh { offloads: true, ..mesh }, stop_at);
        }
        assert!(experiment.sandbox.files("offloaded/model") == experiment.sandbox.files("whole/model"), "{model}");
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
    let experts_on_each = Mesh { expert_ranks: Some(1), ..fsdp(2) };
    let experiment = Experiment::new("sparse.json", Recipe::Tilewise);
    experiment.assert_matches_one_rank(&[experts_on_each], FP8_MOE);
    experiment.assert_matches_one_rank(&[fsdp(2), fsdp(3)], FP8_MOE.with_other_noise());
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
    experiment.assert_resumed_as_whole();
}

#[test]
fn each_axis_alone_and_their_mixes_match_one_rank_for_llama() {
    Experiment::new("deep-llama.json", Recipe::Fp32).assert_matches_one_rank(&[AXES, MIXES].concat(), FP32);
}

#[test]
fn each_axis_alone_and_their_mixes_match_one_rank_for_qwen() {
    Experiment::new("deep-qwen3_moe.json", Recipe::Fp32).assert_matches_one_rank(&[AXES, MIXES].concat(), FP32);
    // Its biases are sliced with their layers.
    Experiment::new("deep-qwen2.json", Recipe::Fp32).assert_matches_one_rank(&[mixed(3, [1, 3, 1]), MIXES[3]], FP32);
}

#[test]
fn each_axis_alone_and_their_mixes_match_one_rank_for_deepseek() {
    Experiment::new("deep-deepseek.json", Recipe::Fp32).assert_matches_one_rank(&[AXES, MIXES].concat(), FP32_DEEP);
}

#[test]
fn windows_sinks_and_the_biases_of_experts_match_one_rank() {
    Experiment::new("deep-gemma3_text.json", Recipe::Fp32).assert_matches_one_rank(&[MIXES[3]], FP32);
    let (experiment, crowded) = (Experiment::new("deep-gpt_oss.json", Recipe::Fp32), Mesh { capacity: 0.2, ..fsdp(3) });
    experiment.assert_matches_one_rank(&[mixed(4, [1, 2, 2]), crowded], FP32);
    // Its experts are saved in stacks, and the optimizer's state for them is not.
    experiment.train("resumed", crowded, Some(1));
    experiment.train("resumed", AXES[0], None);
    experiment.sandbox.assert_same_run("resumed", ["alone"; 2], FP32);
}

#[test]
fn chats_keep_their_documents_and_targets_in_every_layout() {
    for model in ["deep-llama.json", "deep-qwen3_moe.json", "deep-deepseek.json"] {
        Experiment::new(model, Recipe::Fp32).on_chats().assert_matches_one_rank(&[AXES[4], MIXES[3]], FP32);
    }
}

#[test]
fn every_axis_stays_within_the_noise_of_fp8() {
    for (model, tolerances) in
        [("deep-llama.json", FP8_DENSE), ("deep-qwen3_moe.json", FP8_MOE), ("deep-deepseek.json", FP8_MOE)]
    {
        let experiment = Experiment::new(model, Recipe::Tilewise);
        experiment.assert_matches_one_rank(&[AXES[2], AXES[3], MIXES[3]], tolerances.with_other_noise());
        // A pipeline changes no operand.
        experiment.assert_matches_one_rank(&AXES[..1], FP8_DENSE);
    }
    for recipe in [Recipe::Delayed, Recipe::Tensorwise, Recipe::Rowwise, Recipe::Mxfp8] {
        Experiment::new("deep-llama.json", recipe).assert_matches_one_rank(&[MIXES[4]], FP8_DENSE.with_other_noise());
    }
}

#[test]
fn tokens_reach_their_experts_across_machines_and_in_further_rounds() {
    let machines = |ranks, machine| Mesh { machine, ..fsdp(ranks) };
    let crowded = |mesh| Mesh { capacity: 0.2, ..mesh };
    let meshes = [machines(4, 2), machines(6, 3), crowded(fsdp(3)), crowded(machines(8, 2)), crowded(MIXES[4])];
    Experiment::new("deep-deepseek.json", Recipe::Fp32).assert_matches_one_rank(&meshes, FP32);
    Experiment::new("deep-qwen3_moe.json", Recipe::Tilewise)
        .assert_matches_one_rank(&meshes[3..4], FP8_MOE.with_other_noise());
}

#[test]
fn a_run_resumes_in_any_other_layout() {
    for model in ["deep-llama.json", "deep-qwen3_moe.json"] {
        let experiment = Experiment::new(model, Recipe::Fp32);
        experiment.train("whole", fsdp(1), None);
        experiment.train("resumed", MIXES[3], Some(1));
        experiment.train("resumed", mixed(6, [1, 3, 1]), None);
        experiment.assert_resumed_as_whole();
    }
}

/// Newton-Schulz is in 16 bits, where the order of the gradients' sums can tip a rounding.
const MUON: Tolerances = Tolerances { loss: 1e-4, grad_norm: 2e-4, ..FP32 };

#[test]
fn muon_matches_one_rank() {
    let experiment = |model| Experiment::new(model, Recipe::Fp32).with_muon();
    experiment("deep-qwen2.json").assert_matches_one_rank(&[fsdp(3), HSDP, mixed(4, [1, 2, 1]), MIXES[4]], MUON);
    experiment("all-experts.json")
        .assert_matches_one_rank(&[fsdp(3), Mesh { expert_ranks: Some(2), ..HSDP }, DDP], MUON);
    let from_zero = Tolerances { tensor: Some(1e-2), ..MUON };
    experiment("deep-qwen2.json").tuned(adapt).assert_matches_one_rank(&[fsdp(2)], from_zero);
}

#[test]
fn qk_clip_matches_one_rank() {
    for (model, mesh) in [("deep-qwen2.json", mixed(8, [2, 2, 2])), ("all-experts.json", mixed(4, [1, 1, 2]))] {
        let experiment = Experiment::new(model, Recipe::Fp32).with_qk_clip();
        experiment.assert_matches_one_rank(&[mesh], MUON);
        let unclipped = Experiment { qk_clip: 0.0, ..experiment };
        unclipped.train("unclipped", fsdp(1), None);
        assert!(unclipped.sandbox.distance(["alone/model".into(), "unclipped/model".into()]) > 0.05, "{model}");
    }
}

fn adapt(source: &mut Source) {
    source.add_adapters(Some(4), None, &[]).unwrap();
}

#[test]
fn adapters_match_one_rank() {
    let experiment = |model, recipe| Experiment::new(model, recipe).tuned(adapt);
    experiment("deep-qwen2.json", Recipe::Fp32).assert_matches_one_rank(&[fsdp(3), mixed(8, [2, 2, 2])], FP32_DEEP);
    experiment("sparse.json", Recipe::Fp32).assert_matches_one_rank(&[Mesh { capacity: 0.5, ..fsdp(3) }], FP32_DEEP);
    experiment("deep-gpt_oss.json", Recipe::Fp32).assert_matches_one_rank(&[mixed(4, [2, 2, 1])], FP32_DEEP);
    for recipe in [Recipe::Tilewise, Recipe::Tensorwise] {
        experiment("dense.json", recipe).assert_matches_one_rank(&[fsdp(3)], FP8_DENSE);
    }
    let sliced = experiment("deep-qwen2.json", Recipe::Tilewise);
    sliced.assert_matches_one_rank(&[mixed(4, [1, 2, 1])], FP8_DENSE.with_other_noise());
}

/// Nothing trains on the first pipeline stages, and some ranks of the last hold no matrix that does.
#[test]
fn frozen_weights_match_one_rank() {
    let freeze = |source: &mut Source| {
        let names = ["embed_tokens", "layers.0", "layers.1", "layers.2", "layers.3", "mlp"];
        source.freeze(&names.map(String::from)).unwrap();
    };
    let experiment = Experiment::new("deep-llama.json", Recipe::Fp32).tuned(freeze);
    experiment.assert_matches_one_rank(&[fsdp(5), mixed(4, [2, 2, 1])], FP32_DEEP);
}

/// With two depths. A pipeline's last stage then needs the embedding as well.
#[test]
fn multi_token_prediction_matches_one_rank_and_resumes_in_another_layout() {
    let experiment = Experiment::new("deep-deepseek.json", Recipe::Fp32);
    let mut config = experiment.sandbox.json(experiment.model);
    (config["num_hidden_layers"], config["num_nextn_predict_layers"]) = (2.into(), 2.into());
    config.as_object_mut().unwrap().remove("layer_types");
    experiment.sandbox.write(experiment.model, config.to_string());
    let experiment = experiment.on_chats().tuned(|source| source.set_mtp_loss(0.3).unwrap());
    let crowded = Mesh { capacity: 0.2, ..fsdp(3) };
    experiment.assert_matches_one_rank(&[crowded, MIXES[3]], FP32);
    assert!(experiment.sandbox.metrics("alone")[0]["mtp_loss"].is_f64());
    experiment.train("resumed", fsdp(2), Some(1));
    experiment.train("resumed", AXES[0], None);
    experiment.sandbox.assert_same_run("resumed", ["alone"; 2], FP32);
}
