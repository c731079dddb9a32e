//! Bad input gets exit status 2 and one short line with the cause and the remedy.

use fp8_tests::{Sandbox, backends};

#[test]
fn a_missing_driver_or_device() {
    let sandbox = Sandbox::default();
    sandbox.fp8("train --backend cuda").is_refused(&["driver"]);
    sandbox.fp8("train --backend cpu:7").is_refused(&["7"]);
    sandbox.fp8("train --backend tpu").is_refused(&["`tpu`", "cpu", "plugin"]);
}

#[test]
fn a_file_that_is_no_plugin() {
    let sandbox = Sandbox::default();
    sandbox.write("text.so", "This is long enough to be read as the header of a library, which it is not at all.");
    let other = sandbox.library("other", "#[unsafe(no_mangle)] extern \"C\" fn something_else() {}");
    for command in ["train", "check", "devices"] {
        sandbox.fp8(&format!("{command} --backend absent.so")).is_refused(&["absent.so", ";"]);
        sandbox.fp8(&format!("{command} --backend text.so")).is_refused(&["text.so", "plugin", ";"]);
        sandbox.fp8(&format!("{command} --backend {other}")).is_refused(&["other", "fp8_backend", ";"]);
    }
}

#[test]
fn a_plugin_of_another_abi_version() {
    let sandbox = Sandbox::default();
    let source = "#[unsafe(no_mangle)] extern \"C\" fn fp8_backend() -> &'static [u32; 4] { &[99, 3, 16, 0] }";
    let plugin = sandbox.library("future", source);
    sandbox.fp8(&format!("train --backend {plugin}")).is_refused(&["future", "ABI 99.3", "use a build for ABI 1"]);
}

#[test]
fn missing_short_or_unreadable_data() {
    let sandbox = Sandbox::default();
    sandbox.write("short.txt", "Too short.");
    sandbox.write("empty.txt", "");
    sandbox.write("wide.txt", b"\xFF\xFEa\0b\0");
    sandbox.write("cut.npy", &sandbox.read("tokens.npy")[..500]);
    for command in ["train --out run --data", "train --out run --data tokens.npy --val", "eval --model llama --data"] {
        let refused =
            |file: &str, words: &[&str]| sandbox.fp8(&format!("{command} {file} --seq-len 16")).is_refused(words);
        refused("absent.txt", &["absent.txt", "no such file", "check the path"]);
        refused("short.txt", &["short.txt", "10 tokens", "17", "smaller --seq-len"]);
        refused("empty.txt", &["empty.txt", "0 tokens"]);
        refused("wide.txt", &["wide.txt", "UTF-16", "UTF-8"]);
        refused("cut.npy", &["cut.npy", "961 values", "again"]);
        refused("llama", &["llama/config.json:1", "JSON Lines"]);
    }
    assert!(!sandbox.path("run").exists());
}

#[test]
fn a_token_id_outside_the_vocabulary() {
    let sandbox = Sandbox::default();
    let mut file = sandbox.read("tokens.npy");
    let last = file.len() - 2;
    file[last..].copy_from_slice(&256u16.to_le_bytes());
    sandbox.write("bad.npy", file);
    for (command, backend) in ["train", "eval"].into_iter().zip(backends()) {
        let run = sandbox.fp8(&format!("{command} --model llama --data bad.npy")).flag("--backend", backend);
        run.is_refused(&["bad.npy", "token id 256", "position 960", "vocabulary of 256", "tokenizer"]);
    }
}

#[test]
fn a_model_that_is_missing_damaged_or_beyond_us() {
    let sandbox = Sandbox::default();
    let refused = |model: &str, words: &[&str]| sandbox.fp8(&format!("train --model {model}")).is_refused(words);
    refused("llama3-9b", &["`llama3-9b`", "llama3-8b"]);
    refused("llama/absent", &["no model `llama/absent`"]);
    refused(".", &["no config.json"]);
    refused("llama/model.safetensors", &["only weights", "folder"]);
    sandbox.write("run/checkpoints/step-00000001/manifest.json", "");
    refused("run", &["has not finished", "checkpoints/step-N/model"]);

    let original = sandbox.json("llama/config.json");
    for (key, value, words) in [
        ("attention_bias", true.into(), "`attention_bias` is not supported"),
        ("intermediate_size", 128.into(), "gate_proj.weight` has the shape [96, 64]"),
        ("num_hidden_layers", 3.into(), "no `model.layers.2."),
        ("num_hidden_layers", 1.into(), "has `model.layers.1."),
    ] {
        let mut config = original.clone();
        config[key] = value;
        sandbox.write("llama/config.json", config.to_string());
        refused("llama", &[words]);
    }
    sandbox.write("llama/model.safetensors", &sandbox.read("llama/model.safetensors")[..100_000]);
    refused("llama", &["model.safetensors", "100000 bytes", "again"]);
}

#[test]
fn a_run_that_cannot_fit() {
    let sandbox = Sandbox::default();
    let mut config = sandbox.json("llama/config.json");
    (config["hidden_size"], config["intermediate_size"]) = (500_000.into(), 1_000_000.into());
    sandbox.write("huge.json", config.to_string());
    sandbox.fp8("train --model huge.json --out run").is_refused(&[
        "GiB with --state bf16",
        "cpu:0 has",
        "smaller model",
    ]);
    sandbox.fp8("generate --model huge.json").is_refused(&["GiB", "smaller model"]);
    assert!(!sandbox.path("run").exists());
}

#[test]
fn numbers_that_mean_nothing() {
    let sandbox = Sandbox::default();
    for flags in [
        "--steps 0",
        "--epochs 0",
        "--epochs nan",
        "--seq-len 0",
        "--batch 0",
        "--batch 18446744073709551615",
        "--grad-accum 0",
        "--lr -1",
        "--lr inf",
        "--min-lr 1",
        "--betas 0.9,1",
        "--clip -1",
        "--weight-decay nan",
        "--eval-every 5",
        "--save-every 0",
        "--keep 0",
        "--stop-at 0",
    ] {
        sandbox.fp8(&format!("train {flags}")).is_refused(&[flags.split(' ').next().unwrap()]);
    }
    sandbox.fp8("bench train --layers 0").is_refused(&["--layers"]);
    sandbox.fp8("generate --model llama --prompt a --temperature -1").is_refused(&["--temperature"]);
}
