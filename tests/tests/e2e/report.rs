//! `fp8 report` and `fp8 compare`.

use std::fs;

use fp8_tests::{Sandbox, json_lines, number};
use safetensors::SafeTensors;

use crate::health::plant_outlier;

const SETUP: &str = "--data tokens.npy --val val.npy --seq-len 48 --steps 4 --lr 1e-3 --deterministic";

fn page(sandbox: &Sandbox, name: &str) -> String {
    String::from_utf8(sandbox.read(name)).unwrap()
}

#[test]
fn a_report_has_its_curves_and_maps_in_one_file_and_users_names_stay_text() {
    let sandbox = Sandbox::default();
    plant_outlier(&sandbox);
    let (run, model) = ("<img src=x onerror=\"alert(1)\">", "<script>&'");
    std::fs::rename(sandbox.path("llama"), sandbox.path(model)).unwrap();
    sandbox.fp8(&format!("train {SETUP} --recipe tensorwise")).flag("--model", model).flag("--out", run).exits(0);
    sandbox.fp8(&format!("train {SETUP} --model deepseek --stop-at 2 --out moe")).exits(0);
    // A live run may be in the middle of a line, and a file may have been edited.
    sandbox.write("moe/metrics.jsonl", [&sandbox.read("moe/metrics.jsonl")[..], b"{\"step\": 3, \"lo"].concat());
    sandbox.write("moe/health.jsonl", page(&sandbox, "moe/health.jsonl").replace("o_proj", "\\\"><script>"));
    for _ in 0..2 {
        sandbox.fp8("report moe").flag("--", run).exits(0);
    }
    let page = page(&sandbox, "report.html");
    for expected in [
        "Training loss",
        "Validation loss",
        "Learning rate",
        "Tokens per second",
        "Largest attention logit",
        "Busiest expert",
        "<tr><th>layer 1</th>",
        "title=\"expert 11: ",
        "mlp.experts.down_proj gradient",
        "The gradient of <code>model.layers.0.mlp.down_proj</code>: 98.4% of its values are flushed",
        "&lt;img src=x onerror=&quot;alert(1)&quot;&gt;",
        "&lt;script&gt;&amp;&#39;",
    ] {
        assert!(page.contains(expected), "{expected}");
    }
    assert_eq!(page.matches("<svg").count(), 10);
    assert!(["<img", "<script", "href=", "url(", "<link"].iter().all(|foreign| !page.contains(foreign)));

    sandbox.fp8("report deepseek").is_refused(&["deepseek holds no run"]);
    sandbox.fp8("report moe --out tokens.npy").is_refused(&["not overwritten"]);
}

#[test]
fn a_comparison_is_of_the_branches_that_train_would_make_as_eval_sees_them() {
    let sandbox = Sandbox::default();
    sandbox.write("run.toml", "model = 'llama/config.json'\nseed = 4\nwarmup = 1\n");
    let line =
        format!("compare --config run.toml {SETUP} --branch-steps 2 --seeds 2 --recipes TILEWISE,bf16 --out all");
    let lines = json_lines(&sandbox.fp8(&format!("{line} --json")).exits(0).stdout);
    let branches = ["bf16-4", "bf16-5", "bf16-again-4", "bf16-again-5", "report.html", "tilewise-4", "tilewise-5"];
    assert_eq!(sandbox.list("all"), [&branches[..], &["trunk"]].concat());
    let [baseline, tilewise, again, last] = &lines[..] else { panic!("{lines:?}") };
    assert_eq!(sandbox.metrics("all/trunk")[3]["lr"], 1e-3);

    sandbox
        .fp8("train --init-from all/trunk --recipe tilewise --seed 5 --steps 2 --schedule linear --out own")
        .exits(0);
    let alone = sandbox.fp8("eval --model own/model --data val.npy --seq-len 48").result();
    let loss = |line: &serde_json::Value, seed: usize| line["val_losses"][seed].as_f64().unwrap();
    assert!((loss(tilewise, 1) - number(&alone, "loss")).abs() < 1e-6, "{tilewise} {alone}");
    let gap = [0, 1].map(|seed| loss(tilewise, seed) / loss(baseline, seed) - 1.0).iter().sum::<f64>() / 2.0;
    assert!(gap != 0.0 && (number(tilewise, "gap") - gap).abs() < 1e-12 && number(tilewise, "speed") > 0.0);
    assert!(number(last, "noise_floor") > 0.0 && again["gap"] == 0.0 && again["verdict"] == "within 0.1%");
    assert!(page(&sandbox, "all/report.html").contains("<td>within 0.1%</td>"));

    sandbox.fp8(&line).is_refused(&["never overwritten"]);
    let more = sandbox.fp8(&format!("{line} --resume --recipes mxfp8 --json")).exits(0);
    assert_eq!(json_lines(&more.stdout)[1]["val_losses"], tilewise["val_losses"]);
    assert_eq!(["training ", "has finished before"].map(|text| more.stderr.matches(text).count()), [2, 6]);
    sandbox.fp8(&format!("{line} --resume --recipes rowwise --clip 2")).is_refused(&["rowwise", "`clip`"]);
    assert!(!sandbox.path("all/rowwise-4").exists());
    sandbox.fp8("compare --out none").is_refused(&["--val"]);
    sandbox.fp8(&format!("compare --model llama {SETUP} --no-shuffle --out none")).is_refused(&["--no-shuffle"]);
    sandbox.fp8(&format!("compare --model llama {SETUP} --branch-steps 1 --out none")).is_refused(&["--steps"]);
}

/// A branch that went on after its decay would be set beside new ones that decay once.
#[test]
fn a_comparison_that_resumes_ends_as_a_whole_one_and_extends_no_run() {
    for (model, length, first) in [("llama", "", "bf16-0"), ("llama/config.json", "--branch-steps 4", "trunk")] {
        let sandbox = Sandbox::default();
        let flags = format!("{SETUP} --seeds 2 --recipes tilewise --save-every 2 --keep 2 {length}");
        let line = format!("compare --model {model} {flags} --out all --resume --json");
        let losses = || json_lines(&sandbox.fp8(&line).exits(0).stdout)[1]["val_losses"].clone();
        let (whole, metrics) = (losses(), sandbox.metrics(&format!("all/{first}")));
        sandbox.fp8(&line.replace("--steps 4", "--steps 6")).is_refused(&[first, "has begun with another"]);
        assert_eq!(sandbox.metrics(&format!("all/{first}")), metrics);

        // As if it had been killed halfway through its last branch.
        for folder in ["model", "checkpoints/step-00000004"] {
            fs::remove_dir_all(sandbox.path(&format!("all/tilewise-1/{folder}"))).unwrap();
        }
        assert_eq!(losses(), whole);
    }
}

#[test]
fn the_runs_of_a_comparison_take_the_micro_batches_of_its_first() {
    let sandbox = Sandbox::default();
    let line =
        "compare --model llama/config.json --data tokens.npy --val val.npy --seq-len 8 --steps 1 --seeds 2 --out all";
    sandbox.fp8(&format!("{line} --recipes bf16 --batch 3 --grad-accum 2")).exits(0);
    sandbox.fp8(&format!("{line} --recipes tilewise --resume")).exits(0);
    assert_eq!(sandbox.metrics("all/tilewise-1")[0]["tokens"], 8 * 3 * 2);
}

#[test]
fn a_comparison_says_which_recipe_does_harm() {
    let sandbox = Sandbox::default();
    plant_outlier(&sandbox);
    let table = sandbox.fp8(&format!("compare --model llama {SETUP} --seeds 2 --out all")).exits(0).stdout;
    let row = |name| table.lines().find(|line| line.starts_with(name)).expect(&table);
    assert!(row("tensorwise ").contains("operands harmed") && row("bf16 ").ends_with("baseline"), "{table}");
}

#[test]
fn a_comparison_evaluates_adapters() {
    let sandbox = Sandbox::default();
    let line = format!("compare --model llama {SETUP} --lora-rank 2 --seeds 2 --recipes tilewise --out all --json");
    let lines = json_lines(&sandbox.fp8(&line).exits(0).stdout);
    let alone = sandbox.fp8("eval --model llama --adapter all/tilewise-0/adapter --data val.npy --seq-len 48");
    assert!((lines[1]["val_losses"][0].as_f64().unwrap() - number(&alone.result(), "loss")).abs() < 1e-6);
}

#[test]
fn a_comparison_of_optimizers_is_of_whole_runs() {
    let sandbox = Sandbox::default();
    let line = format!("compare --model llama/config.json {SETUP} --seeds 2 --out all --json --optimizers");
    let lines = json_lines(&sandbox.fp8(&format!("{line} adamw,muon")).exits(0).stdout);
    assert_eq!(sandbox.list("all"), ["adamw-0", "adamw-1", "muon-0", "muon-1", "report.html"]);
    sandbox.fp8(&format!("train --model llama/config.json {SETUP} --seed 1 --optimizer muon --out own")).exits(0);
    assert!(sandbox.files("own/model") == sandbox.files("all/muon-1/model"));
    assert!(lines[0]["verdict"] == "baseline" && lines[1]["optimizer"] == "muon" && lines[1]["gap"] != 0.0);
    sandbox.fp8(&format!("{line} muon")).is_refused(&["two optimizers"]);
}

/// The harm is done to the finished branches of a second `bf16`: their logits become too steep.
#[test]
fn a_comparison_finds_a_planted_harm_of_three_tenths_of_a_percent() {
    let sandbox = Sandbox::default();
    let line = format!("compare --model llama {SETUP} --recipes bf16 --out all --resume --json");
    let again = || json_lines(&sandbox.fp8(&line).exits(0).stdout).swap_remove(1);
    assert_eq!(again()["verdict"], "within 0.1%");
    for seed in 0..3 {
        let name = format!("all/bf16-again-{seed}/model/model.safetensors");
        let mut file = sandbox.read(&name);
        let (header, tensors) = SafeTensors::read_metadata(&file).unwrap();
        let (start, end) = tensors.info("model.norm.weight").unwrap().data_offsets;
        for gain in file[8 + header..][start..end].as_chunks_mut().0 {
            *gain = (1.0225 * f32::from_le_bytes(*gain)).to_le_bytes();
        }
        sandbox.write(&name, file);
    }
    let harmed = again();
    assert!(harmed["verdict"] == "worse" && (0.0025..0.0035).contains(&number(&harmed, "gap")), "{harmed}");
}
