//! LoRA and `--freeze`.

use std::fs;

use fp8_tests::{Sandbox, number};
use serde_json::{Value, json};

use crate::outside::{loss_by_transformers, python};

const DATA: &str = "--data tokens.npy --seq-len 48";
const RUN: &str = "--data tokens.npy --seq-len 48 --batch 2 --lr 1e-2 --deterministic";

/// Its tokens are within the vocabulary of each.
fn with_more_models() -> Sandbox {
    let sandbox = Sandbox::default();
    ["gpt_oss", "mixtral", "qwen3_moe"].into_iter().for_each(|model| sandbox.add_model(model));
    sandbox.add_tokens("gpt_oss");
    sandbox
}

fn loss(sandbox: &Sandbox, model: &str) -> f64 {
    number(&sandbox.fp8(&format!("eval --model {model} {DATA} --recipe fp32")).result(), "loss")
}

#[test]
fn adapters_learn_resume_exactly_and_are_all_that_a_run_saves() {
    let cases = [
        ("llama", "--recipe delayed --rope-scaling yarn:2"),
        ("deepseek", "--state bf16"),
        ("gpt_oss", "--state bf16 --optimizer muon"),
    ];
    for (model, flags) in cases {
        let sandbox = with_more_models();
        let line = format!("train --model {model} --lora-rank 4 {RUN} {flags} --steps 10");
        assert_eq!(sandbox.fp8(&format!("{line} --out whole")).result()["adapter"], "whole/adapter");
        sandbox.fp8(&format!("{line} --out run --stop-at 4")).exits(0);
        sandbox.fp8("train --resume --out run").exits(0);
        assert!(sandbox.files("run/adapter") == sandbox.files("whole/adapter"));
        assert_eq!(sandbox.untimed_metrics("run"), sandbox.untimed_metrics("whole"));
        assert!(!sandbox.path("run/model").exists() && !sandbox.path("run/checkpoints/step-00000010/model").exists());
        assert!(sandbox.fp8("train --resume --out run").exits(0).stdout.contains("nothing to do"));

        // The positions of the run go with its adapters.
        let adapted = loss(&sandbox, &format!("{model} --adapter run"));
        sandbox.fp8(&format!("export --model {model} --adapter run/adapter --out merged")).exits(0);
        assert!(
            adapted < loss(&sandbox, model) - 0.05 && (loss(&sandbox, "merged") - adapted).abs() < 2e-5,
            "{adapted}"
        );
        assert!(model != "llama" || sandbox.json("merged/config.json").to_string().contains("yarn"));

        sandbox.fp8("train --resume --out run --steps 11").exits(0);
        assert!(sandbox.files("run/adapter-until-10") == sandbox.files("whole/adapter"));
        sandbox.fp8("train --init-from run --steps 1 --out phase").exits(0);
        sandbox
            .fp8(&format!("train --model {model} --adapter phase/adapter {RUN} --steps 2 --stop-at 1 --out next"))
            .exits(0);
        fs::remove_dir_all(sandbox.path("phase")).unwrap();
        sandbox.fp8("train --resume --out next").exits(0);
        assert!(number(&sandbox.metrics("next")[0], "loss") < loss(&sandbox, model));
    }
}

#[test]
fn frozen_weights_are_saved_as_they_were_and_may_thaw_when_a_run_resumes() {
    let sandbox = Sandbox::default();
    let line = format!("train --model llama --freeze embed_tokens,layers.0 {RUN} --steps 4");
    sandbox.fp8(&format!("{line} --out whole")).exits(0);
    sandbox.fp8(&format!("{line} --out run --stop-at 2")).exits(0);
    sandbox.fp8("train --resume --out run").exits(0);
    assert!(sandbox.files("run/model") == sandbox.files("whole/model"));
    sandbox.fp8(&format!("train --model llama {DATA} --steps 1 --lr 0 --out original")).exits(0);
    let (original, moments) =
        (sandbox.tensors("original/model"), sandbox.tensors("run/checkpoints/step-00000004/first_moments"));
    for (name, values) in sandbox.tensors("run/model") {
        let is_frozen = name.contains("embed_tokens") || name.contains("layers.0");
        assert!((values == original[&name]) == is_frozen && moments.contains_key(&name) != is_frozen, "{name}");
    }
    sandbox.fp8("train --resume --out run --steps 6").flag("--freeze", "").exits(0);
    assert!(sandbox.tensors("run/model").iter().all(|(name, values)| *values != original[name]));
}

#[test]
fn llama3_70b_with_adapters_fits_one_h100() {
    let line =
        "plan --card h100 --model llama3-70b --lora-rank 16 --seq-len 2048 --batch 1 --health-every 0 --host-memory 0";
    let plan = Sandbox::default().fp8(line).result();
    assert!(plan["trainable_weights"] == 207_093_760 && plan["state"] == "fp32", "{plan}");
    assert!((68.0..69.0).contains(&number(&plan, "weights_gib")) && number(&plan, "moments_gib") < 1.6, "{plan}");
}

#[test]
fn what_cannot_be_adapted_or_frozen_is_refused() {
    let sandbox = Sandbox::default();
    let refused =
        |flags: &str, words: &[&str]| sandbox.fp8(&format!("train {DATA} --steps 2 {flags}")).is_refused(words);
    refused("--model llama --lora-alpha 8", &["give --lora-rank"]);
    refused("--model llama --lora-rank 0", &["from 1 to"]);
    refused("--model llama --lora-rank 2 --lora-targets lm_head", &["no linear layer", "`lm_head`"]);
    refused("--model llama --lora-rank 2 --freeze layers.0", &["leave out --freeze"]);
    refused("--model deepseek --lora-rank 2 --lora-targets experts.0", &["experts of a block"]);
    refused("--lora-rank 2", &["weights to adapt"]);
    refused("--model llama --freeze q_proj", &["packed with", "k_proj"]);
    refused("--model llama --freeze model,lm_head", &["nothing to train"]);
    assert!(!sandbox.path("runs").exists());

    sandbox.fp8(&format!("train --model llama {RUN} --steps 1 --out full")).exits(0);
    refused("--init-from full --lora-rank 2", &["has no adapters"]);
    sandbox
        .fp8(&format!("train --model llama --lora-rank 2 --lora-targets all-linear {RUN} --steps 1 --out run"))
        .exits(0);
    refused("--resume --out run --lora-rank 3", &["have --lora-rank 2"]);
    refused("--resume --out run --lora-targets o_proj", &["other --lora-targets"]);
    refused("--model run", &["give it as --adapter"]);
    refused("--model llama --adapter full", &["has no adapter_config.json"]);
    refused("--model llama --adapter owner/name", &["is no folder"]);
    refused("--model deepseek --adapter run", &["no adapter of a linear layer"]);
    let warning = sandbox.fp8(&format!("eval --model full/model --adapter run {DATA}")).exits(0).stderr;
    assert!(warning.contains("trained on other weights"), "{warning}");

    let config = sandbox.json("run/adapter/adapter_config.json");
    for (key, value, words) in [
        ("use_dora", json!(true), "`use_dora` is set"),
        ("init_lora_weights", json!("pissa"), "`init_lora_weights` is set"),
        ("rank_pattern", json!({"o_proj": 0}), "`rank_pattern` must be from 1"),
        ("rank_pattern", json!({"(": 1}), "no plain regular expression"),
        ("rank_pattern", json!({"o_proj": 1}), "adapter_config.json implies"),
        ("alpha_pattern", json!({"q_proj": 1}), "need the same rank and alpha"),
        ("target_parameters", json!("down_proj"), "a list of names"),
        ("target_parameters", json!(["down_proj_bias"]), "a bias can have no adapter"),
    ] {
        let mut changed = config.clone();
        changed[key] = value;
        sandbox.write("run/adapter/adapter_config.json", changed.to_string());
        refused("--model llama --adapter run", &[words]);
    }
    sandbox.write("llama/model.safetensors", sandbox.read("full/model/model.safetensors"));
    refused("--resume --out run", &["have changed"]);
    fs::remove_dir_all(sandbox.path("llama")).unwrap();
    refused("--resume --out run", &["is gone"]);
}

#[test]
fn adapters_of_experts_that_peft_would_read_otherwise_are_refused() {
    let sandbox = with_more_models();
    let line = format!("train --lora-rank 2 {RUN} --steps 1");
    sandbox.fp8(&format!("{line} --model gpt_oss --lora-targets up_proj")).is_refused(&["both or neither"]);
    for (model, key, value, words) in [
        ("gpt_oss", "peft_version", json!("0.19.0"), "transposed"),
        ("deepseek", "target_parameters", json!(["gate_up_proj"]), "one adapter for all experts"),
    ] {
        sandbox.fp8(&format!("{line} --model {model} --out {key}")).exits(0);
        let path = format!("{key}/adapter/adapter_config.json");
        let mut config = sandbox.json(&path);
        config[key] = value;
        sandbox.write(&path, config.to_string());
        sandbox.fp8(&format!("eval --model {model} --adapter {key} {DATA}")).is_refused(&[words]);
    }
}

/// What PEFT gives for a `job` of `peft_losses.py`.
fn peft(sandbox: &Sandbox, job: Value) -> Value {
    serde_json::from_str(&python(sandbox, "peft_losses.py", &[&job.to_string()])).unwrap()
}

/// Each of the `runs` is a model and the folder of a run that has adapted it.
fn assert_peft_loads(sandbox: &Sandbox, runs: &[[&str; 2]]) {
    let adapters: Vec<_> = runs.iter().map(|[model, run]| json!([model, format!("{run}/adapter")])).collect();
    let theirs = peft(sandbox, json!({"train": {}, "load": adapters}));
    for (index, [model, run]) in runs.iter().enumerate() {
        let ours = loss(sandbox, &format!("{model} --adapter {run}"));
        sandbox.fp8(&format!("export --model {model} --adapter {run} --out {run}-merged")).exits(0);
        let gaps = [theirs["load"][index].as_f64().unwrap(), loss(sandbox, &format!("{run}-merged"))].map(|x| x - ours);
        println!("{run}: {gaps:?}");
        assert!(gaps.iter().all(|gap| gap.abs() < 2e-4) && ours < loss(sandbox, model) - 0.01, "{run}: {gaps:?}");
    }
}

#[test]
#[ignore = "needs PEFT, in FP8_TEST_PYTHON"]
fn peft_loads_our_adapters() {
    let sandbox = with_more_models();
    let cases = [
        ("all", "llama", ""),
        ("some", "llama", "k_proj,layers.1.mlp.up_proj"),
        ("experts", "deepseek", ""),
        ("few-experts", "deepseek", "layers.1.mlp.experts"),
        ("other-names", "mixtral", ""),
        ("stacks", "gpt_oss", ""),
        (
            "lone-stacks",
            "gpt_oss",
            "layers.0.mlp.experts.*.down_proj,layers.1.mlp.experts.*.gate_proj,layers.1.mlp.experts.*.up_proj",
        ),
    ];
    for (name, model, targets) in cases {
        let line = format!("train --model {model} --lora-rank 4 --lora-alpha 6 {RUN} --steps 5 --out {name}");
        sandbox.fp8(&line).flag("--lora-targets", targets).exits(0);
    }
    assert_peft_loads(&sandbox, &cases.map(|(name, model, _)| [model, name]));
    let gap = loss_by_transformers(&sandbox, "all-merged", "tokens.npy", "48") - loss(&sandbox, "llama --adapter all");
    assert!(gap.abs() < 2e-4, "{gap}");
}

/// transformers 5 has other names for those, and PEFT only warns of a name that it does not find.
#[test]
#[ignore = "needs PEFT, in FP8_TEST_PYTHON"]
fn peft_loads_adapters_by_expert_of_some_blocks_and_with_patterns_and_those_of_routers_as_modules() {
    let sandbox = with_more_models();
    let edit = |path: &str, key: &str, value: Value| {
        let mut config = sandbox.json(path);
        config[key] = value;
        sandbox.write(path, config.to_string());
    };
    edit("mixtral/config.json", "num_hidden_layers", json!(2));
    sandbox.fp8(&format!("train --model mixtral/config.json {DATA} --steps 1 --out deep")).exits(0);
    let train =
        |model: &str, flags: &str| sandbox.fp8(&format!("train --model {model} {RUN} --steps 5 {flags}")).exits(0);
    train("deep/model", "--lora-rank 4 --lora-targets layers.1 --out some");
    edit("some/adapter/adapter_config.json", "alpha_pattern", json!({"w1|w3": 40, "w2": 24}));
    train("deep/model", "--adapter some --out patterns");
    assert_eq!(sandbox.json("patterns/adapter/adapter_config.json")["rank_pattern"].as_object().unwrap().len(), 5);

    let routers = json!({"target_modules": ["q_proj", "gate"]});
    peft(&sandbox, json!({"train": {"peft": ["qwen3_moe", routers]}, "load": []}));
    edit("peft/adapter_config.json", "target_parameters", Value::Null);
    edit("peft/adapter_config.json", "alpha_pattern", json!({"gate": 2}));
    train("qwen3_moe", "--adapter peft --lora-targets q_proj --out routers");
    assert_peft_loads(&sandbox, &[["deep/model", "patterns"], ["qwen3_moe", "routers"]]);
}

#[test]
#[ignore = "needs PEFT, in FP8_TEST_PYTHON"]
fn five_steps_from_an_adapter_of_peft_give_its_losses_and_it_loads_the_result() {
    let sandbox = with_more_models();
    let all = json!({"target_modules": "all-linear"});
    let cases = json!({
        "all": ["llama", all],
        "some": ["llama", {"target_modules": ["q_proj", "v_proj", "up_proj"], "use_rslora": true}],
        "patterns": ["llama", {
            "target_modules": "all-linear", "rank_pattern": {"o_proj": 2}, "alpha_pattern": {r"layers\.1\..*": 3},
        }],
        "routers": ["deepseek", all],
        "other-names": ["mixtral", all],
        "stabilized": ["qwen3_moe", {"target_modules": ["gate_proj", "up_proj", "down_proj"], "use_rslora": true}],
        "lone-stack": ["qwen3_moe", {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj"]}],
        "interleaved": ["gpt_oss", {
            "target_modules": "all-linear", "rank_pattern": {"experts.gate_up_proj": 3},
            "target_parameters": ["experts.down_proj", "1.mlp.experts.gate_up_proj", "router.weight"],
        }],
    });
    let theirs = peft(&sandbox, json!({"train": cases, "load": []}));
    let cases = cases.as_object().unwrap().iter();
    let runs = Vec::from_iter(cases.map(|(name, case)| (name, case[0].as_str().unwrap(), format!("{name}-run"))));
    for (name, model, run) in &runs {
        let flags =
            "--batch 4 --no-shuffle --steps 5 --lr 3e-3 --schedule constant --warmup 0 --recipe fp32 --no-balance";
        sandbox.fp8(&format!("train --model {model} --adapter {name} {DATA} {flags} --stop-at 2 --out {run}")).exits(0);
        sandbox.fp8(&format!("train --resume --out {run}")).exits(0);
        let metrics = sandbox.metrics(run);
        let gap = |step: usize| (number(&metrics[step], "loss") - theirs["train"][name][step].as_f64().unwrap()).abs();
        println!("{name}: {:?}", [0, 1, 2, 3, 4].map(gap));
        assert!((0..5).all(|step| gap(step) < 2e-4), "{name}: {theirs}");
    }
    assert_peft_loads(&sandbox, &Vec::from_iter(runs.iter().map(|(_, model, run)| [*model, &run[..]])));
}
