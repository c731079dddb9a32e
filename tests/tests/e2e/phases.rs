//! A run that starts from another, and one that goes by its validation loss.

use fp8_tests::{Sandbox, number};
use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::datasets::{CHATS, lines};
use crate::mixtures::{MODEL, sandbox};
use crate::outside::loss_by_transformers;
use crate::resume::copy_fixture;

fn column(sandbox: &Sandbox, run: &str, key: &str) -> Vec<f64> {
    sandbox.metrics(run).iter().map(|line| number(line, key)).collect()
}

#[track_caller]
fn assert_close(found: &[f64], expected: &[f64]) {
    let is_close = |(a, b): (&f64, &f64)| (a - b).abs() < 1e-9;
    assert!(found.len() == expected.len() && found.iter().zip(expected).all(is_close), "{found:?} is not {expected:?}");
}

#[test]
fn phases_on_the_same_data_and_schedule_equal_the_unbroken_run() {
    let sandbox = sandbox();
    let mixture = format!("{MODEL} {CHATS} --data web.jsonl chats.jsonl --data-weights 2,1 --batch 2 --seed 5");
    let experts =
        "--model deepseek --data tokens.npy --seq-len 32 --batch 1 --recipe delayed --state bf16 --deterministic";
    for (name, flags) in [("mixture", &mixture[..]), ("experts", experts)] {
        let train = |flags: &str| sandbox.fp8(&format!("train {}", flags.replace('@', name))).result();
        train(&format!("{flags} --steps 8 --warmup 3 --lr 1e-2 --out @/whole"));
        train(&format!("{flags} --steps 8 --warmup 3 --lr 1e-2 --stop-at 2 --out @/1"));
        train("--init-from @/1 --stop-at 3 --out @/2");
        train("--init-from @/2/checkpoints/step-00000003 --stop-at 1 --out @/3");
        // A phase that has a checkpoint no longer needs its origin.
        std::fs::remove_dir_all(sandbox.path(&format!("{name}/2/checkpoints"))).unwrap();
        let last = train("--resume --out @/3");
        assert!(last["steps"] == 3 && last["skipped_steps"] == 0, "{last}");
        for key in ["loss", "lr", "grad_norm"] {
            let phases = [1, 2, 3].map(|phase| column(&sandbox, &format!("{name}/{phase}"), key));
            assert_eq!(phases.concat(), column(&sandbox, &format!("{name}/whole"), key), "{name}: {key}");
        }
        assert!(sandbox.files(&format!("{name}/3/model")) == sandbox.files(&format!("{name}/whole/model")), "{name}");
    }
}

#[test]
fn a_phase_on_the_data_of_a_first_edition_run_keeps_its_tokens_and_its_split() {
    for kind in ["chats", "text"] {
        let sandbox = Sandbox::default();
        copy_fixture(&sandbox, "edition-1/sources", "sources");
        copy_fixture(&sandbox, &format!("edition-1/{kind}"), ".");
        let phase = sandbox.fp8("train --init-from run --out phase").result();
        let unbroken = sandbox.fp8("train --resume --out run").result();
        for key in ["data", "loss", "val_loss"] {
            assert_eq!(phase[key], unbroken[key], "{kind}: {key}");
        }
    }
}

#[test]
fn a_flag_turns_off_what_a_phase_would_keep() {
    let sandbox = sandbox();
    let train = |flags: &str| sandbox.fp8(&format!("train --steps 1 {flags}")).exits(0);
    train(&format!("{MODEL} --data web.jsonl --bf16-head --power-of-two-scales --out first"));
    // Keeping the best would need validation.
    train("--init-from first --bf16-head=false --keep-best=false --out second");
    let config = String::from_utf8(sandbox.read("second/config.toml")).unwrap();
    assert!(config.contains("\nbf16_head = false\npower_of_two_scales = true\n"), "{config}");
}

#[test]
fn a_phase_takes_the_next_sequences_in_batches_of_any_size() {
    let sandbox = sandbox();
    let train = |flags: &str| sandbox.fp8(&format!("train {flags}")).exits(0);
    let frozen = format!("{MODEL} --data web.jsonl --batch 2 --lr 0");
    train(&format!("{frozen} --steps 4 --out whole"));
    train(&format!("{frozen} --steps 2 --out first"));
    train("--init-from first --batch 4 --steps 1 --out second");
    let (whole, second) = (column(&sandbox, "whole", "loss"), column(&sandbox, "second", "loss"));
    assert!((second[0] - (whole[2] + whole[3]) / 2.0).abs() < 1e-6);
}

#[test]
fn a_decay_that_starts_mid_run_starts_from_the_current_learning_rate() {
    let sandbox = sandbox();
    let train = |flags: &str| sandbox.fp8(&format!("train {flags}")).exits(0);
    train(&format!(
        "{MODEL} --data web.jsonl --steps 11 --lr 0.01 --min-lr 0 --warmup 0.09 --schedule linear --stop-at 5 --out run"
    ));
    assert_close(&column(&sandbox, "run", "lr"), &[0.01, 0.009, 0.008, 0.007, 0.006]);
    train("--init-from run --data code.jsonl --steps 4 --out phase");
    assert_close(&column(&sandbox, "phase", "lr"), &[0.006, 0.004, 0.002, 0.0]);
    sandbox.fp8("train --init-from phase").is_refused(&["decayed to 0", "--lr"]);
    train("--init-from run --steps 4 --lr 0.02 --warmup 0.5 --schedule constant --out warmed");
    assert_close(&column(&sandbox, "warmed", "lr"), &[0.01, 0.02, 0.02, 0.02]);

    // This decay ends a rounding error above its minimum.
    train(&format!("{MODEL} --data web.jsonl --steps 2 --lr 0.001 --out ended"));
    train("--init-from ended --steps 2 --out lower");
    assert_close(&column(&sandbox, "lower", "lr"), &[0.0001, 0.00001]);

    // A job script names its --lr each time.
    for stop in [6, 11] {
        train(&format!("--resume --out run --lr 0.01 --schedule cosine --stop-at {stop}"));
    }
    let cosine = (1..=6).map(|step| 0.003 + 0.003 * (f64::from(step) / 6.0 * std::f64::consts::PI).cos());
    assert_close(&column(&sandbox, "run", "lr")[5..], &cosine.collect::<Vec<_>>());
}

#[test]
fn what_a_phase_cannot_start_from_is_refused() {
    let sandbox = sandbox();
    sandbox.fp8(&format!("train {MODEL} --data web.jsonl --steps 2 --stop-at 1 --out run")).exits(0);
    sandbox.fp8("train --init-from llama").is_refused(&["llama: has no checkpoint", "--model"]);
    sandbox.fp8("train --init-from run --model llama").is_refused(&["leave out --model"]);
    sandbox.fp8("train --init-from run --out run").is_refused(&["never overwritten"]);
    sandbox.fp8("train --init-from run --out run --resume").is_refused(&["begun without --init-from"]);
    sandbox.write("run/checkpoints/step-00000001/model/config.json", "{}");
    sandbox.fp8("train --init-from run/checkpoints/step-00000001").is_refused(&["is damaged"]);
}

#[test]
fn a_phase_resumes_only_from_what_it_began_from() {
    let sandbox = sandbox();
    sandbox.write("job.toml", "resume = true\n[[phase]]\nsteps = 1");
    let job = |flags: &str| sandbox.fp8(&format!("train --config job.toml {MODEL} --data web.jsonl {flags}"));
    job("--steps 1 --out job").exits(0);
    let branch = |origin: &str| sandbox.fp8(&format!("train --init-from {origin} --steps 2 --resume --out branch"));
    branch("job --stop-at 1").exits(0);
    branch("job/phase-2").is_refused(&["another --init-from"]);
    branch("job").exits(0);
    branch("job --data-weights 2").is_refused(&["another --data-weights"]);

    std::fs::rename(sandbox.path("job"), sandbox.path("moved")).unwrap();
    assert_eq!(job("--steps 1 --out moved").exits(0).stdout.matches("nothing to do").count(), 2);
    assert!(job("--steps 2 --out moved").exits(2).stderr.contains("no longer ends"));
}

#[test]
fn a_bad_path_in_a_later_phase_is_refused_before_the_first_begins() {
    let sandbox = sandbox();
    let job = |keys: &str| {
        sandbox.write("job.toml", format!("resume = true\n[[phase]]\nsteps = 1\n[[phase]]\nsteps = 1\n{keys}"));
        sandbox.fp8(&format!("train --config job.toml {MODEL} --data web.jsonl --steps 1 --out job"))
    };
    for (keys, words) in [
        ("data = 'missing.jsonl'", "missing.jsonl"),
        ("val = 'missing.jsonl'", "missing.jsonl"),
        ("data = 'web.jsonl'\ndata_weights = [1, 2]", "2 weights for the 1 paths"),
        ("tokenizer = './missing.json'", "missing.json"),
        ("chat_template = 'missing.jinja'", "missing.jinja"),
        ("out = 'web.jsonl'", "is a file"),
    ] {
        job(keys).is_refused(&["phase 3", words]);
        assert!(!sandbox.path("job").exists(), "{keys}");
    }

    sandbox.write("last.jsonl", sandbox.read("web.jsonl"));
    job("data = 'last.jsonl'").exits(0);
    std::fs::remove_file(sandbox.path("last.jsonl")).unwrap();
    assert_eq!(job("data = 'last.jsonl'").exits(0).stdout.matches("nothing to do").count(), 3);
}

#[test]
fn rope_flags_extend_the_context_of_what_is_saved() {
    let sandbox = sandbox();
    sandbox.fp8(&format!("train {MODEL} --data web.jsonl --steps 1 --out short")).exits(0);
    let phase =
        |flags: &str| sandbox.fp8(&format!("train --init-from short --seq-len 96 --steps 2 {flags}")).exits(0).stderr;
    assert!(phase("--out plain").contains("--seq-len 96 is beyond the model's context of 48"));
    assert!(!phase("--rope-theta 5e4 --rope-scaling yarn:4 --stop-at 1 --out long").contains("beyond"));
    sandbox.fp8("train --resume --out long").exits(0);
    let config = sandbox.json("long/model/config.json");
    let scaling = json!({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 48});
    assert!(
        config["rope_scaling"] == scaling && config["rope_theta"] == 5e4 && config["max_position_embeddings"] == 192
    );
    assert_ne!(column(&sandbox, "long", "loss")[0], column(&sandbox, "plain", "loss")[0]);
    sandbox.fp8("train --rope-scaling yarn:0.5").is_refused(&["--rope-scaling", "1 or more"]);
}

#[test]
#[ignore = "needs transformers, in FP8_TEST_PYTHON"]
fn transformers_gets_our_loss_on_a_model_with_a_longer_context_and_more_tokens() {
    let sandbox = sandbox();
    for scaling in ["yarn:4", "llama3:8"] {
        let step = "--data tokens.npy --seq-len 96 --recipe fp32";
        let line = format!("train --model llama {CHATS} {step} --steps 2 --rope-theta 5e4 --rope-scaling {scaling}");
        let result = sandbox.fp8(&format!("{line} --val val.npy")).result();
        let theirs = loss_by_transformers(&sandbox, result["model"].as_str().unwrap(), "tokens.npy", "96");
        assert!((number(&result, "val_loss") - theirs).abs() < 1e-4, "{scaling}: {theirs} against {result}");
    }
}

fn rows(sandbox: &Sandbox, folder: &str, name: &str) -> Vec<Vec<f32>> {
    let file = sandbox.read(&format!("{folder}/model.safetensors"));
    let tensor = SafeTensors::deserialize(&file).unwrap().tensor(name).unwrap();
    let row = |bytes: &[u8]| bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect();
    tensor.data().chunks(4 * tensor.shape()[1]).map(row).collect()
}

#[test]
fn added_tokens_grow_the_embedding_and_the_optimizers_state() {
    let sandbox = sandbox();
    sandbox.fp8(&format!("train {MODEL} --tokenizer tokenizer --data web.jsonl --steps 2 --out base")).exits(0);
    let added: Value =
        (261..266).map(|id| (id.to_string(), json!({"content": format!("<{id}>"), "special": true}))).collect();
    sandbox.write("more/tokenizer.json", sandbox.read("tokenizer/tokenizer.json"));
    sandbox
        .write("more/tokenizer_config.json", json!({"eos_token": "<end>", "added_tokens_decoder": added}).to_string());
    sandbox.write("new.txt", "<265> <264> ".repeat(50));
    for start in ["--init-from base", "--model base/model"] {
        let line = format!("train {start} --tokenizer more --data new.txt --steps 2 --seq-len 8");
        let model = sandbox.fp8(&format!("{line} --lr 0")).result()["model"].as_str().unwrap().to_owned();
        assert_eq!(sandbox.json(&format!("{model}/config.json"))["vocab_size"], 266);
        for name in ["model.embed_tokens.weight", "lm_head.weight"] {
            let [old, new] = ["base/model", &model].map(|folder| rows(&sandbox, folder, name));
            let mean = old.iter().map(|row| row[3]).sum::<f32>() / 264.0;
            assert!(new[..264] == old && new[264] == new[265] && (new[265][3] - mean).abs() < 1e-7, "{name}");
        }
    }
    sandbox.fp8("train --init-from base --tokenizer more --data new.txt --steps 2 --stop-at 1 --out grown").exits(0);
    sandbox.fp8("train --resume --out grown").exits(0);

    let swapped = String::from_utf8(sandbox.read("more/tokenizer.json")).unwrap().replace("<call>", "<other>");
    sandbox.write("more/tokenizer.json", swapped);
    sandbox.fp8("train --init-from base --tokenizer more").is_refused(&["other ids"]);
}

#[test]
fn the_best_checkpoint_is_kept_and_a_run_that_no_longer_improves_ends() {
    let sandbox = sandbox();
    // It learns the letters that both have, and then by heart what only its own text has.
    sandbox.write("own.jsonl", lines([json!({"text": "abcd".repeat(100)})]));
    sandbox.write("other.jsonl", lines([json!({"text": "dbca".repeat(30)})]));
    let flags =
        "--data own.jsonl --val other.jsonl --lr 2e-2 --warmup 0 --schedule constant --steps 500 --eval-every 2";
    let line = format!("train {MODEL} {flags} --keep-best --patience 3 --keep 1");
    let whole = sandbox.fp8(&format!("{line} --out whole")).result();
    let (best, steps) = (number(&whole, "best_step"), number(&whole, "steps"));
    assert!(
        best > 2.0 && steps == best + 6.0 && whole["stopped_early"] == true && whole["finished"] == true,
        "{whole}"
    );
    let lowest = sandbox.metrics("whole").iter().filter_map(|line| line["val_loss"].as_f64()).fold(f64::MAX, f64::min);
    let kept = sandbox.fp8("eval --model whole/best --data other.jsonl --seq-len 48 --recipe fp32").result();
    assert!(whole["best_val_loss"] == lowest && (number(&kept, "loss") - lowest).abs() < 1e-6, "{kept}");
    assert!(sandbox.list("whole/checkpoints").len() == 1 && sandbox.path("whole/model").exists());

    // Neither the count nor the copy is lost by a stop, nor the copy by a kill just after its checkpoint.
    sandbox.fp8(&format!("{line} --stop-at {best} --out parts")).exits(0);
    std::fs::remove_dir_all(sandbox.path("parts/best")).unwrap();
    sandbox.fp8(&format!("train --resume --out parts --stop-at {}", best + 3.0)).exits(0);
    assert_eq!(sandbox.fp8("train --resume --out parts").result()["steps"], whole["steps"]);
    assert!(sandbox.files("parts/best") == sandbox.files("whole/best"));

    assert!(sandbox.fp8("train --resume --out whole").exits(0).stdout.contains("more --patience"));
    assert_eq!(number(&sandbox.fp8("train --resume --out whole --patience 4").result(), "steps"), steps + 2.0);
    sandbox.fp8("train --init-from whole/best --steps 1 --out next").exits(0);
    sandbox.fp8("train --keep-best").is_refused(&["--keep-best has nothing to validate on"]);
}
