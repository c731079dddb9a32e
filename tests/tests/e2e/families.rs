//! The forms in which the later families are published and saved, and their chat templates.

use std::collections::BTreeMap;

use fp8_tests::{Sandbox, json_lines, package_file};
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;
use serde_json::json;

use crate::export::{edit, loss};
use crate::outside::{losses_by_transformers, python};

fn with_model(model: &str) -> Sandbox {
    let sandbox = Sandbox::default();
    sandbox.add_model(model);
    sandbox.add_tokens(model);
    sandbox
}

/// The shape and the BF16 values of each. A step may change the sign of a zero.
pub fn tensors(sandbox: &Sandbox, model: &str) -> BTreeMap<String, (Vec<usize>, Vec<f32>)> {
    let file = sandbox.read(&format!("{model}/model.safetensors"));
    let contents = |(name, tensor): (String, TensorView)| {
        let values = tensor.data().as_chunks().0.iter().map(|&bytes| fp8_core::widen_bf16(u16::from_le_bytes(bytes)));
        (name, (tensor.shape().to_vec(), values.collect()))
    };
    SafeTensors::deserialize(&file).unwrap().tensors().into_iter().map(contents).collect()
}

#[test]
fn an_export_and_a_run_save_the_very_tensors_that_transformers_does() {
    for model in ["gpt_oss", "mixtral", "gemma3_text"] {
        let sandbox = with_model(model);
        sandbox.fp8(&format!("export --model {model} --out served")).exits(0);
        let unchanged = "--steps 1 --lr 1e-50 --state bf16";
        sandbox.fp8(&format!("train --model {model} --data tokens.npy --seq-len 8 {unchanged} --out run")).exits(0);
        for saved in ["served", "run/model"] {
            assert!(tensors(&sandbox, saved) == tensors(&sandbox, model), "{saved} of {model}");
        }
    }
    with_model("gpt_oss").fp8("export --model gpt_oss --format fp8 --out fp8").is_refused(&["--format bf16"]);
}

#[test]
fn experts_in_mxfp4_are_read_as_transformers_dequantizes_them() {
    let sandbox = with_model("gpt_oss");
    let (plain, file) =
        (tensors(&sandbox, "gpt_oss"), std::fs::read(package_file("fixtures/gpt_oss/mxfp4.safetensors")).unwrap());
    for (name, tensor) in SafeTensors::deserialize(&file).unwrap().tensors() {
        edit(&sandbox, "gpt_oss", name.rsplit_once('_').unwrap().0, None);
        edit(&sandbox, "gpt_oss", &name, Some(tensor));
    }
    let mut config = sandbox.json("gpt_oss/config.json");
    config["quantization_config"] = json!({"quant_method": "mxfp4"});
    sandbox.write("gpt_oss/config.json", config.to_string());
    sandbox.fp8("export --model gpt_oss --out served").exits(0);
    assert!(tensors(&sandbox, "served") == plain);
    assert!(sandbox.json("served/config.json").get("quantization_config").is_none());
    assert_eq!(loss(&sandbox, "gpt_oss", "fp32"), loss(&sandbox, "served", "fp32"));
}

#[test]
fn a_multimodal_gemma_is_read_and_saved_as_its_text_model() {
    let sandbox = with_model("gemma3_text");
    let (file, text) = (sandbox.read("gemma3_text/model.safetensors"), sandbox.json("gemma3_text/config.json"));
    let stored = SafeTensors::deserialize(&file).unwrap();
    for (folder, prefix, vision) in [
        ("older", "language_model.model.", "vision_tower.norm"),
        ("newer", "model.language_model.", "model.vision_tower.norm"),
    ] {
        let renamed = stored.tensors().into_iter().map(|(name, tensor)| (name.replacen("model.", prefix, 1), tensor));
        let all = renamed.chain([(vision.to_owned(), stored.tensor("model.norm.weight").unwrap())]);
        sandbox.write(&format!("{folder}/model.safetensors"), safetensors::serialize(all, None).unwrap());
        sandbox
            .write(&format!("{folder}/config.json"), json!({"model_type": "gemma3", "text_config": text}).to_string());
        let said = sandbox.fp8(&format!("export --model {folder} --out {folder}/served")).exits(0).stderr;
        assert!(said.contains("skipped 1 tensors for images"), "{said}");
        assert!(tensors(&sandbox, &format!("{folder}/served")) == tensors(&sandbox, "gemma3_text"));
        assert_eq!(loss(&sandbox, &format!("{folder}/served"), "fp32"), loss(&sandbox, "gemma3_text", "fp32"));
    }
}

/// Each config leaves out all that has a default, so that a wrong one shows too.
#[test]
#[ignore = "needs transformers, in FP8_TEST_PYTHON"]
fn transformers_gets_our_loss_on_what_we_save_of_each() {
    let sandbox = Sandbox::default();
    let families = ["mistral", "mixtral", "smollm3", "gemma3_text", "gpt_oss", "glm4_moe"];
    for family in families {
        let mut keys = json!({
            "model_type": family, "hidden_size": 32, "intermediate_size": 24, "num_attention_heads": 8, "head_dim": 8,
            "num_hidden_layers": 6, "vocab_size": 259, "initializer_range": 0.2, "num_experts_per_tok": 2,
            "pad_token_id": null,
        });
        match family {
            "glm4_moe" => (keys["n_routed_experts"], keys["moe_intermediate_size"]) = (4.into(), 8.into()),
            _ => (keys["num_local_experts"], keys["sliding_window"]) = (4.into(), 11.into()),
        }
        sandbox.write("shape.json", keys.to_string());
        sandbox
            .fp8(&format!("train --model shape.json --data tokens.npy --seq-len 48 --steps 3 --lr 3e-3 --out {family}"))
            .exits(0);
        // transformers reads our weights by the config as it was given, and then by the one that we save.
        sandbox.write(&format!("{family}/given/config.json"), keys.to_string());
        sandbox.write(
            &format!("{family}/given/model.safetensors"),
            sandbox.read(&format!("{family}/model/model.safetensors")),
        );
    }
    let folders = families.map(|family| [format!("{family}/given"), format!("{family}/model")]).concat();
    for (folder, theirs) in folders.iter().zip(losses_by_transformers(&sandbox, &folders, "tokens.npy", "48")) {
        let ours = loss(&sandbox, folder, "fp32");
        assert!((ours - theirs).abs() < 2e-4, "{folder}: {ours} against {theirs}");
    }
}

/// Under its name in trl: a template's special tokens from the tokenizer's end token on, the one at which an answer stops, and
/// what is learned of two answers.
const TEMPLATES: [(&str, &str, &str, [&str; 2]); 5] = [
    ("mistral", "</s> [INST] [/INST]", "</s>", [" Four.</s>", " Six.</s>"]),
    ("smollm3", "<|im_end|> <|im_start|>", "<|im_end|>", ["Four.<|im_end|>", "Six.<|im_end|>"]),
    ("gemma3", "<eos> <start_of_turn> <end_of_turn>", "<end_of_turn>", ["Four.<end_of_turn>", "Six.<end_of_turn>"]),
    (
        "gptoss",
        "<|return|> <|start|> <|end|> <|message|> <|channel|> <|call|>",
        "<|return|>",
        ["<|channel|>final<|message|>Four.<|end|>", "<|channel|>final<|message|>Six.<|return|>"],
    ),
    (
        "glm4moe",
        "<|endoftext|> [gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|>",
        "<|user|>",
        ["\n<think></think>\nFour.<|user|>", "\n<think></think>\nSix.<|user|>"],
    ),
];

#[test]
#[ignore = "needs transformers and trl, in FP8_TEST_PYTHON"]
fn the_published_template_of_each_teaches_the_answers_and_where_to_stop() {
    let (sandbox, turns) = (Sandbox::default(), ["Two and two?", "Four.", "And two more?", "Six."]);
    let messages =
        ["user", "assistant"].iter().cycle().zip(turns).map(|(role, text)| json!({"role": role, "content": text}));
    sandbox.write("chat.jsonl", json!({"messages": Vec::from_iter(messages)}).to_string());
    let paths = python(&sandbox, "published_templates.py", &[]);
    for (name, special, stop, _) in TEMPLATES {
        let path = paths.lines().find(|path| path.ends_with(&format!("/{name}.jinja"))).unwrap();
        let tokens: Vec<_> = special.split(' ').chain(["<|begin|>"]).zip(261..).collect();
        let added = tokens.iter().map(|(token, id)| (id.to_string(), json!({"content": token, "special": true})));
        let settings = json!({
            "added_tokens_decoder": serde_json::Map::from_iter(added), "bos_token": "<|begin|>", "eos_token": tokens[0].0,
            "chat_template": std::fs::read_to_string(path).unwrap(),
        });
        sandbox.write("tokenizer/tokenizer_config.json", settings.to_string());
        let bytes = std::fs::read(package_file("fixtures/chats/tokenizer/tokenizer.json")).unwrap();
        sandbox.write("tokenizer/tokenizer.json", bytes);
        sandbox.fp8(&format!("tokenize --data chat.jsonl --tokenizer tokenizer --out {name}")).exits(0);

        let shape = json!({
            "model_type": "llama", "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1,
            "num_hidden_layers": 1, "vocab_size": 272,
        });
        sandbox.write("shape.json", shape.to_string());
        sandbox.fp8(&format!("train --model shape.json --data {name} --steps 1 --out {name}-run")).exits(0);
        let ends = &sandbox.json(&format!("{name}-run/model/config.json"))["eos_token_id"];
        let after_calls =
            [("gptoss", "<|call|>"), ("glm4moe", "<|observation|>")].into_iter().filter(|(own, _)| *own == name);
        let id_of = |stop: &str| json!(tokens.iter().find(|(token, _)| *token == stop).unwrap().1);
        let stops: Vec<_> = [stop].into_iter().chain(after_calls.map(|(_, stop)| stop)).map(id_of).collect();
        assert!(ends.as_array().map_or(std::slice::from_ref(ends), Vec::as_slice).ends_with(&stops), "{name}: {ends}");
    }
    let arguments = [&["chat.jsonl"][..], &TEMPLATES.map(|(name, ..)| name)].concat();
    let learned = json_lines(&python(&sandbox, "learned_texts.py", &arguments));
    assert_eq!(learned, TEMPLATES.map(|(.., answers)| json!(answers)));
}
