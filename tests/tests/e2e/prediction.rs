//! `--mtp-loss`, against the reference in `make_prediction.py`.

use fp8_tests::{Sandbox, number, package_file};

const STEPS: &str = "--data tokens.npy --seq-len 48 --batch 4 --steps 5 --lr 3e-3 --warmup 0 --schedule constant \
    --no-shuffle --no-balance";

fn with_model(model: &str) -> Sandbox {
    let sandbox = Sandbox::default();
    sandbox.add_model(model);
    sandbox.add_tokens(model);
    sandbox
}

#[test]
fn a_run_that_is_resumed_matches_the_reference_and_validates_the_main_head() {
    for model in ["deepseek_mtp", "glm4_moe_mtp"] {
        let sandbox = with_model(model);
        let expected = sandbox.json(package_file(&format!("fixtures/{model}/expected.json")).to_str().unwrap());
        for (recipe, tolerance) in [("fp32", 2e-4), ("tilewise", 0.15)] {
            let flags = format!("--model {model} --mtp-loss 0.3 --recipe {recipe} --val val.npy --stop-at 2");
            sandbox.fp8(&format!("train {STEPS} {flags} --out {recipe}")).exits(0);
            let summary = sandbox.fp8(&format!("train --resume --out {recipe}")).result();
            assert!(
                (number(&summary, "val_loss") - number(&expected, "eval_loss_after")).abs() < tolerance,
                "{summary}"
            );
            let metrics = sandbox.metrics(recipe);
            for (step, key) in (0..5).flat_map(|step| ["loss", "mtp_loss", "grad_norm"].map(|key| (step, key))) {
                let (ours, theirs) = (number(&metrics[step], key), expected["plain"][key][step].as_f64().unwrap());
                let gap = if key == "grad_norm" { ours / theirs - 1.0 } else { ours - theirs };
                assert!(gap.abs() < tolerance, "{model} in {recipe}: {key} is {ours}, not {theirs}");
            }
        }
        // What is saved has the published tensors, and the copies among them have trained with their originals.
        sandbox.fp8("export --model fp32/model --out served").exits(0);
        let (before, layer) =
            (sandbox.tensors(model), &sandbox.json(&format!("{model}/config.json"))["num_hidden_layers"]);
        for after in ["fp32/model", "served"].map(|folder| sandbox.tensors(folder)) {
            let own = |module: &str| format!("model.layers.{layer}.{module}.weight");
            assert!(after.keys().eq(before.keys()) && after[&own("eh_proj")] != before[&own("eh_proj")]);
            assert!(after[&own("embed_tokens")] == after["model.embed_tokens.weight"]);
            assert!(after[&own("shared_head.head")] == after["lm_head.weight"]);
        }
    }
}

#[test]
fn a_model_without_such_layers_gets_new_ones_and_keeps_its_own_loss() {
    let sandbox = with_model("glm4_moe");
    let train = |flags: &str| sandbox.fp8(&format!("train --model glm4_moe {STEPS} {flags}")).exits(0).stderr;
    assert!(train("--mtp-loss 0.1 --out with").contains("start from random weights"));
    train("--mtp-loss 0 --out without");
    let [with, without] = ["with", "without"].map(|run| sandbox.metrics(run).remove(0));
    assert!(with["loss"] == without["loss"] && with["mtp_loss"].is_f64() && without.get("mtp_loss").is_none());
    let layers = |run| sandbox.json(&format!("{run}/model/config.json"))["num_nextn_predict_layers"].clone();
    assert_eq!(["with", "without"].map(layers), [1, 0]);
}

#[test]
fn other_families_and_adapters_are_refused() {
    let train = |flags: &str| format!("train {STEPS} --mtp-loss 0.3 {flags}");
    Sandbox::default().fp8(&train("--model llama")).is_refused(&["llama model has no multi-token", "--mtp-loss"]);
    Sandbox::default().fp8(&train("--model deepseek --lora-rank 2")).is_refused(&["adapters cannot", "--mtp-loss"]);
}
