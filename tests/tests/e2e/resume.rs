//! A run that is stopped and resumed is the run that was not.

use std::fs;

use fp8_core::Recipe;
use fp8_tests::{Sandbox, Tolerances, backends, number, package_file};

/// Steps of three sequences out of ten, so that the ends of the data fall inside steps 4 and 7.
const TRAIN: &str = "train --data tokens.npy --seq-len 96 --batch 1 --grad-accum 3 --steps 9 --lr 1e-2 --deterministic";

fn nine_steps_equal_three_times_three(model: &str) {
    let sandbox = Sandbox::default();
    for (index, recipe) in Recipe::ALL.iter().enumerate() {
        let state = ["fp32", "bf16"][index % 2];
        let flags = format!("--model {model} --recipe {recipe} --state {state} --val val.npy --eval-every 6");
        let (whole, parts) = (format!("{recipe}-whole"), format!("{recipe}-parts"));
        let expected = sandbox.fp8(&format!("{TRAIN} {flags} --save-every 9 --out {whole}")).result();
        let sitting = |line: &str, threads| {
            sandbox.fp8(&format!("{line} --resume --out {parts}")).env("RAYON_NUM_THREADS", threads).result()
        };
        let first = sitting(&format!("{TRAIN} {flags} --save-every 9 --stop-at 3"), "1");
        assert!(first["steps"] == 3 && first["finished"] == false && first.get("model").is_none(), "{first}");
        sitting("train --stop-at 6", "3");
        let last = sitting("train", "2");

        for key in ["steps", "tokens", "loss", "val_loss", "finished"] {
            assert_eq!(last[key], expected[key], "{recipe}: {key}");
        }
        assert_eq!(sandbox.untimed_metrics(&parts), sandbox.untimed_metrics(&whole), "{recipe}");
        for folder in ["model", "checkpoints/step-00000009"] {
            let [parts, whole] = [&parts, &whole].map(|run| sandbox.files(&format!("{run}/{folder}")));
            assert!(parts == whole, "{recipe}: {folder}");
        }
    }
}

#[test]
fn nine_steps_of_llama_equal_three_times_three_in_every_recipe() {
    nine_steps_equal_three_times_three("llama");
}

#[test]
fn nine_steps_of_deepseek_equal_three_times_three_in_every_recipe() {
    nine_steps_equal_three_times_three("deepseek");
}

#[test]
fn a_checkpoint_resumes_on_another_backend_in_another_flavor_and_without_its_source() {
    let sandbox = Sandbox::default();
    crate::text::write_tokenizer(&sandbox, "llama");
    sandbox.write("llama/generation_config.json", "{}");
    let line = format!("{TRAIN} --model llama --recipe delayed");
    let expected = number(&sandbox.fp8(&format!("{line} --out whole")).result(), "loss");
    sandbox.fp8(&format!("{line} --stop-at 3 --keep 1 --out run")).exits(0);
    fs::remove_dir_all(sandbox.path("llama")).unwrap();
    let resume = sandbox.fp8(&format!("{line} --resume --out run --flavor fnuz --save-every 2"));
    let loss = number(&resume.flag("--backend", backends()[1]).result(), "loss");
    assert!(loss != expected && (loss - expected).abs() < 0.05 * expected, "{loss} against {expected}");
    assert_eq!(sandbox.list("run/model"), sandbox.list("whole/model"));
    assert_eq!(sandbox.list("run/checkpoints"), ["step-00000009"]);
    sandbox.fp8("eval --model run/checkpoints/step-00000009/model --data tokens.npy --seq-len 96").exits(0);
}

#[test]
fn what_decides_the_data_cannot_change_and_the_rest_changes_aloud() {
    let sandbox = Sandbox::default();
    sandbox.fp8(&format!("{TRAIN} --model llama --stop-at 3 --out run")).exits(0);
    let mut other = sandbox.read("tokens.npy");
    other[500] ^= 1;
    sandbox.write("other.npy", other);
    sandbox.write("moved.npy", sandbox.read("tokens.npy"));
    let before = sandbox.files("run");
    for (flags, words) in [
        ("--data other.npy", "other data"),
        ("--seq-len 48", "--seq-len at 96, not 48"),
        ("--batch 2", "--grad-accum at 3, not 6"),
        ("--seed 1", "--seed"),
        ("--no-shuffle", "--no-shuffle"),
        ("--steps 2", "past the end"),
        ("--model tiny", "another --model"),
    ] {
        sandbox.fp8(&format!("train --resume --out run {flags}")).is_refused(&[words]);
    }
    sandbox.fp8("train --resume").is_refused(&["--out"]);
    assert!(sandbox.files("run") == before);

    let flags = "--data moved.npy --batch 3 --grad-accum 1 --recipe delayed --lr 5e-3 --steps 7 --stop-at 5";
    let notes = sandbox.fp8(&format!("train --resume --out run {flags}")).exits(0).stderr;
    assert!(notes.contains("`lr` was 0.01, and is 0.005 from step 4") && notes.contains("`recipe` was"), "{notes}");
    assert_eq!(sandbox.read("run/config-until-3.toml"), before["config.toml"]);
    let summary = sandbox.fp8("train --resume --out run").result();
    assert!(summary["steps"] == 7 && summary["recipe"] == "delayed");
}

/// Without a history, a step of delayed scaling is one of `tensorwise`.
#[test]
fn delayed_scaling_takes_current_amaxes_only_if_a_layer_leaves_bf16() {
    let sandbox = Sandbox::default();
    for (in_bf16, is_current) in [("layers.1", true), ("layers.0 layers.1.mlp", false)] {
        let [delayed, tensorwise] = ["delayed", "tensorwise"].map(|recipe| {
            let out = format!("--out {recipe}-{is_current}");
            let first = format!("{TRAIN} --model llama --recipe delayed --bf16-layers layers.0 --stop-at 2 {out}");
            sandbox.fp8(&first).exits(0);
            let then = format!("train --resume --recipe {recipe} --bf16-layers {in_bf16} --stop-at 3 {out}");
            number(&sandbox.fp8(&then).result(), "loss")
        });
        assert_eq!(delayed == tensorwise, is_current, "{in_bf16}");
    }
}

#[test]
fn a_run_that_saved_nothing_starts_again_with_the_defaults_of_its_new_flags() {
    let sandbox = Sandbox::default();
    let line = "train --model llama --seq-len 48 --batch 1 --resume --out run --data tokens.npy";
    sandbox.fp8(&format!("{line} --lr 1e38")).fails(1, &["not finite"]);
    sandbox.fp8("train --resume --out run").fails(1, &["not finite"]);
    let summary = sandbox.fp8(&format!("{line} tokens.npy")).result();
    assert!(summary["steps"] == 40 && summary["skipped_steps"] == 0, "{summary}");
}

#[test]
fn a_run_inside_the_folder_of_its_data_resumes() {
    let sandbox = Sandbox::default();
    sandbox.write("book/one.txt", "It was a dark and stormy night.");
    sandbox.fp8("train --model llama --data book --seq-len 8 --steps 2 --stop-at 1 --out book/runs/a").exits(0);
    assert_eq!(sandbox.fp8("train --resume --out book/runs/a").result()["finished"], true);
}

#[test]
fn the_last_rate_follows_a_new_one_unless_it_was_chosen() {
    let sandbox = Sandbox::default();
    for (out, flags, last) in [("a", "", 1e-5), ("b", "--min-lr 5e-5", 5e-5)] {
        sandbox.fp8(&format!("{TRAIN} --model llama {flags} --stop-at 1 --out {out}")).exits(0);
        sandbox.fp8(&format!("train --resume --out {out} --lr 1e-4 --steps 2")).exits(0);
        assert!((number(&sandbox.metrics(out)[1], "lr") / last - 1.0).abs() < 1e-9, "{out}");
    }
}

#[test]
#[cfg(unix)]
fn a_run_says_that_it_is_new_and_how_to_go_on_in_words_that_a_shell_takes() {
    let sandbox = Sandbox::default();
    let start = sandbox.fp8(&format!("{TRAIN} --model llama --stop-at 8 --resume")).flag("--out", "it's $1").exits(0);
    assert!(start.stderr.contains("has no run to resume"), "{}", start.stderr);
    let advice = format!("\"$0\" {}", start.stdout.split_once("to go on: fp8 ").unwrap().1);
    sandbox.fp8("").through(&["sh", "-c", &advice]).exits(0);
    assert_eq!(sandbox.metrics("it's $1").len(), 9);
}

#[test]
fn a_job_that_is_queued_again_after_its_end_changes_nothing() {
    let sandbox = Sandbox::default();
    let line = format!("{TRAIN} --model llama --save-every 2 --keep 3 --resume --out run");
    let (first, files) = (sandbox.fp8(&line).result(), sandbox.files("run"));
    assert_eq!(sandbox.list("run/checkpoints"), ["step-00000006", "step-00000008", "step-00000009"]);
    let again = sandbox.fp8(&line).result();
    assert!(["steps", "tokens", "loss", "finished", "model"].iter().all(|key| again[key] == first[key]), "{again}");
    sandbox.fp8("train --resume --out run --steps 8").is_refused(&["has finished", "a shorter one"]);
    let changes = [("--data", "llama/config.json"), ("--lr", "1e-3"), ("--recipe", "bf16")];
    for (flag, value) in changes.into_iter().chain([("--optimizer", "muon"), ("--qk-clip", "100")]) {
        sandbox.fp8("train --resume --out run").flag(flag, value).is_refused(&["has finished with another", flag]);
    }
    assert!(sandbox.files("run") == files);
}

#[test]
fn more_steps_extend_a_finished_run_from_its_last() {
    let sandbox = Sandbox::default();
    let line = "train --model llama --data tokens.npy --seq-len 48 --schedule constant --warmup 0 --deterministic";
    sandbox.fp8(&format!("{line} --steps 8 --stop-at 2 --out run")).exits(0);
    sandbox.fp8("train --resume --out run").exits(0);
    let eight = sandbox.files("run/model");
    let said = sandbox.fp8("train --resume --out run --steps 12").exits(0).stderr;
    assert!(said.contains("resuming after step 8") && sandbox.files("run/model-until-8") == eight, "{said}");
    sandbox.fp8(&format!("{line} --steps 12 --out whole")).exits(0);
    assert!(sandbox.files("run/model") == sandbox.files("whole/model"));
    assert_eq!(sandbox.untimed_metrics("run"), sandbox.untimed_metrics("whole"));

    // As the first release left a finished run.
    fs::remove_dir_all(sandbox.path("run/checkpoints/step-00000012")).unwrap();
    let before = sandbox.files("run");
    sandbox.fp8("train --resume --out run --steps 14").is_refused(&["no checkpoint", "give run/model as --model"]);
    assert!(sandbox.files("run") == before);
}

#[test]
fn more_epochs_extend_a_finished_run_and_the_same_do_not() {
    let sandbox = Sandbox::default();
    let line = "train --model llama --data tokens.npy --seq-len 96 --batch 1 --resume --out run --epochs";
    for (epochs, steps, trains) in [(0.3, 3, true), (0.3, 3, false), (0.31, 4, true), (0.31, 4, false)] {
        let summary = sandbox.fp8(&format!("{line} {epochs}")).result();
        assert!(summary["steps"] == steps && summary.get("recipe").is_some() == trains, "{summary}");
    }
}

/// Copies the files of a fixture into a folder of the sandbox.
pub fn copy_fixture(sandbox: &Sandbox, fixture: &str, folder: &str) {
    for (name, contents) in sandbox.files(package_file("fixtures").join(fixture).to_str().unwrap()) {
        sandbox.write(&format!("{folder}/{name}"), contents);
    }
}

/// The fixture stays as it is: a new format adds another beside it. See `fixtures/README.md`.
fn assert_frozen_run_resumes(sandbox: &Sandbox, fixture: &str) {
    assert_frozen_run_resumes_within(2e-3, sandbox, fixture);
}

/// The first loss is always that of the release. Those after an update may `drift` so far.
fn assert_frozen_run_resumes_within(drift: f64, sandbox: &Sandbox, fixture: &str) {
    copy_fixture(sandbox, fixture, ".");
    let config = || String::from_utf8(sandbox.read("run/config.toml")).unwrap();
    let stored = config();
    let said = sandbox.fp8("train --resume --out run").exits(0).stderr;
    let changes = said.lines().filter(|line| line.contains("` was not set, and is "));
    assert_eq!(Vec::from_iter(changes), [""; 0]);
    // A run that began again would have the same losses.
    assert!(said.contains("resuming after step 3"), "{said}");
    let (metrics, expected) = (sandbox.metrics("run"), sandbox.metrics("expected"));
    assert_eq!(metrics.len(), expected.len());
    for (line, expected) in metrics.iter().zip(&expected) {
        let tolerance = if number(line, "step") <= 4.0 { 2e-3 } else { drift };
        assert!((number(line, "loss") - number(expected, "loss")).abs() < tolerance, "{line} against {expected}");
    }
    // Some keys do not show in the loss. Those with paths have been made absolute.
    let (paths, resumed) = (["model =", "tokenizer =", "chat_template =", "data ="], config());
    assert!(resumed.contains("\nbf16_head = true\npower_of_two_scales = true\n"), "{resumed}");
    for line in stored.lines().skip(1).filter(|line| !paths.iter().any(|key| line.starts_with(key))) {
        assert!(resumed.lines().any(|kept| kept == line), "no `{line}` in {resumed}");
    }
}

#[test]
fn a_checkpoint_of_format_version_1_resumes() {
    assert_frozen_run_resumes(&Sandbox::default(), "checkpoint-v1");
}

/// Today's rules would give these runs other files, tokens, masks and splits.
#[test]
fn runs_of_the_first_edition_resume_on_the_data_that_they_began_with() {
    for kind in ["chats", "text"] {
        let sandbox = Sandbox::default();
        copy_fixture(&sandbox, "edition-1/sources", "sources");
        assert_frozen_run_resumes(&sandbox, &format!("edition-1/{kind}"));
        let validated = ["run", "expected"].map(|run| number(sandbox.metrics(run).last().unwrap(), "val_loss"));
        assert!((validated[0] - validated[1]).abs() < 2e-3, "{validated:?}");
        // The checkpoints that they save now keep their edition.
        assert_eq!(sandbox.fp8("train --resume --out run --steps 10").result()["steps"], 10);
    }
}

#[test]
fn a_checkpoint_of_format_version_1_with_experts_and_bf16_state_resumes_on_its_corpus() {
    let sandbox = Sandbox::default();
    copy_fixture(&sandbox, "corpus-v1", "corpus-v1");
    // The experts' gradients are rounded otherwise than by that release, and tokens then choose other experts.
    assert_frozen_run_resumes_within(Tolerances::SPARSE.loss, &sandbox, "checkpoint-v1-experts");
    let norms = ["run", "expected"].map(|run| number(&sandbox.metrics(run)[3], "grad_norm"));
    assert!((norms[0] / norms[1] - 1.0).abs() < 0.01, "{norms:?}");

    // So the moments are checked by themselves, through a step that keeps them as they are.
    let sandbox = Sandbox::default();
    copy_fixture(&sandbox, "corpus-v1", "corpus-v1");
    copy_fixture(&sandbox, "checkpoint-v1-experts", ".");
    sandbox.fp8("train --resume --out run --stop-at 4 --keep 2 --betas 0.9999999,0.9999999").exits(0);
    for moments in ["first_moments", "second_moments"] {
        let apart = sandbox.distance([3, 4].map(|step| format!("run/checkpoints/step-{step:08}/{moments}")));
        assert!(apart < 2e-3, "{moments}: {apart}");
    }
}
