//! Tokenizers, and generation.

use fp8_tests::{Sandbox, backends};
use serde_json::{Value, json};

/// Writes a tokenizer of whole words. It begins a document with `<s>`, and asks for truncation as some real ones do.
pub fn write_tokenizer(sandbox: &Sandbox, folder: &str) {
    let words = ["<unk>", "<s>", "</s>", "one", "two", "three", "four"];
    let special = |id: usize| {
        json!({
            "id": id, "content": words[id], "special": true, "single_word": false, "lstrip": false, "rstrip": false,
            "normalized": false,
        })
    };
    let template = json!([{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
    let vocab: Value = words.iter().zip(0..).map(|(word, id)| (*word, id)).collect();
    let definition = json!({
        "version": "1.0",
        "truncation": {"max_length": 3, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [special(0), special(1), special(2)],
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {
            "type": "TemplateProcessing", "single": template, "pair": template,
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "<unk>"},
    });
    sandbox.write(&format!("{folder}/tokenizer.json"), definition.to_string());
    sandbox.write(&format!("{folder}/tokenizer_config.json"), r#"{"eos_token": {"content": "</s>"}}"#);
}

#[test]
fn each_file_is_a_document_between_its_beginning_and_end_tokens() {
    let sandbox = Sandbox::default();
    write_tokenizer(&sandbox, "llama");
    sandbox.write("a.txt", "\u{FEFF}one two\r\nthree four");
    sandbox.write("b.txt", "two");
    sandbox.write("ids.npy", crate::data::npy("|u1", 9, &[1, 3, 4, 5, 6, 2, 1, 4, 2]));
    let eval = |data| sandbox.fp8(&format!("eval --model llama --seq-len 8 --data {data}")).result();
    assert_eq!(eval("a.txt b.txt"), eval("ids.npy"));
}

#[test]
fn a_model_learns_a_text_keeps_its_tokenizer_and_stops_at_the_end_token() {
    for (backend, tokenizer) in backends().into_iter().zip(["words", "words/tokenizer.json"]) {
        let sandbox = Sandbox::default();
        write_tokenizer(&sandbox, "words");
        sandbox.write("count.txt", "one two three four");
        let line = format!("train --tokenizer {tokenizer} --data count.txt --seq-len 5 --batch 1 --steps 12 --out run");
        sandbox.fp8(&line).flag("--backend", backend).exits(0);
        assert_eq!(
            sandbox.list("run/model"),
            ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
        );
        assert_eq!(sandbox.json("run/model/config.json")["eos_token_id"], 2);

        let generate = |flags| {
            sandbox.fp8(&format!("generate --model run/model --temperature 0 {flags}")).flag("--backend", backend)
        };
        assert_eq!(generate("--prompt one").exits(0).stdout, "one two three four\n");
        assert_eq!(
            generate("--recipe tilewise --tokens 2").result(),
            json!({"prompt": "", "text": "one two", "tokens": 2})
        );

        sandbox.write("back.txt", "one four three two");
        let line = "train --model run/model --lora-rank 8 --data back.txt --seq-len 5 --batch 1 --steps 20 --lr 3e-3";
        sandbox.fp8(&format!("{line} --out tuned")).flag("--backend", backend).exits(0);
        assert_eq!(generate("--prompt one --adapter tuned").exits(0).stdout, "one four three two\n");

        // A prompt is not ended, even by a tokenizer that ends each document itself.
        let mut definition = sandbox.json("run/model/tokenizer.json");
        let processor = &mut definition["post_processor"];
        processor["single"].as_array_mut().unwrap().push(json!({"SpecialToken": {"id": "</s>", "type_id": 0}}));
        processor["special_tokens"]["</s>"] = json!({"id": "</s>", "ids": [2], "tokens": ["</s>"]});
        sandbox.write("run/model/tokenizer.json", definition.to_string());
        assert_eq!(generate("--prompt one").exits(0).stdout, "one two three four\n");
    }
}

#[test]
fn random_weights_end_with_their_tokenizers_token_and_not_that_of_their_shape() {
    let sandbox = Sandbox::default();
    write_tokenizer(&sandbox, "words");
    assert_eq!(sandbox.json("deepseek/config.json")["eos_token_id"], 1);
    let line = "train --model deepseek/config.json --tokenizer words --data tokens.npy --seq-len 8 --steps 1 --out run";
    sandbox.fp8(line).exits(0);
    assert_eq!(sandbox.json("run/model/config.json")["eos_token_id"], 2);
}

#[test]
fn characters_of_several_bytes_come_out_whole_even_past_the_context() {
    let sandbox = Sandbox::default();
    let mut config = sandbox.json("llama/config.json");
    config["max_position_embeddings"] = 16.into();
    sandbox.write("short.json", config.to_string());
    sandbox.write("signs.txt", "aé€𝄞z".repeat(100));
    sandbox.fp8("train --model short.json --data signs.txt --steps 40 --lr 1e-2 --out run").exits(0);
    // As Mistral's tokenizer spells the characters that it has no token for.
    let vocab: Value = (0..256).map(|byte| (format!("<0x{byte:02X}>"), byte)).collect();
    let model = json!({"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": true});
    sandbox.write("fallback.json", json!({"model": model, "decoder": {"type": "ByteFallback"}}).to_string());
    for flags in ["", "--tokenizer fallback.json"] {
        let line = format!("generate --model run/model --prompt aé --temperature 0 --tokens 52 {flags}");
        assert_eq!(sandbox.fp8(&line).exits(0).stdout, "aé€𝄞z".repeat(5) + "\n");
    }
    sandbox.fp8("generate --model run/model --prompt seventeen-letters").is_refused(&["17 tokens", "context is 16"]);
}

#[test]
fn the_seed_decides_a_sample() {
    let sandbox = Sandbox::default();
    let sample = |flags| sandbox.fp8(&format!("generate --model llama --tokens 30 {flags}")).result()["text"].clone();
    assert_eq!(sample("--seed 1"), sample("--seed 1"));
    assert_ne!(sample("--seed 1"), sample("--seed 2"));
    assert_eq!(sample("--seed 1 --temperature 0"), sample("--seed 2 --temperature 0"));
}

#[test]
fn a_tokenizer_that_does_not_fit_is_refused() {
    let sandbox = Sandbox::default();
    write_tokenizer(&sandbox, "words");
    let mut config = sandbox.json("llama/config.json");
    config["vocab_size"] = 6.into();
    sandbox.write("six.json", config.to_string());
    sandbox.fp8("train --model six.json --tokenizer words").is_refused(&["7 tokens", "only 6", "vocab_size"]);
    sandbox.fp8("train --tokenizer six.json").is_refused(&["six.json", "not a Hugging Face tokenizer.json"]);
    sandbox.fp8("train --tokenizer llama").is_refused(&["tokenizer.json", "no such file"]);
}

#[test]
fn a_tokenizer_that_we_cannot_read_is_not_replaced_by_bytes_and_stays_with_its_model() {
    let sandbox = Sandbox::default();
    sandbox.write("a.txt", "one two three four");
    for name in ["tokenizer_config.json", "tekken.json", "tiktoken.model", "tokenizer.model"] {
        sandbox.write(&format!("llama/{name}"), "pieces");
        for line in ["generate --model llama", "train --model llama --data a.txt --seq-len 8"] {
            sandbox.fp8(line).is_refused(&[name, "tokenizer.json"]);
        }
    }
    sandbox.fp8("train --model llama --data tokens.npy --seq-len 8 --steps 2 --stop-at 1 --out run").exits(0);
    sandbox.fp8("train --resume --out run").exits(0);
    assert_eq!(sandbox.read("run/model/tiktoken.model"), b"pieces");
}

#[test]
fn weights_with_more_tokens_than_bytes_and_no_tokenizer_take_bytes_only_when_told() {
    let sandbox = Sandbox::default();
    let mut config = sandbox.json("llama/config.json");
    config["vocab_size"] = 300.into();
    sandbox.write("shape.json", config.to_string());
    sandbox.fp8("train --model shape.json --data tokens.npy --seq-len 8 --steps 1 --out run").exits(0);
    sandbox.fp8("generate --model run/model --tokens 1").is_refused(&["300 tokens", "bytes"]);
    sandbox.fp8("generate --model run/model --tokens 1 --tokenizer bytes").exits(0);
}

#[test]
fn documents_end_with_the_models_token_if_the_tokenizer_names_none_or_are_refused() {
    let sandbox = Sandbox::default();
    write_tokenizer(&sandbox, "llama");
    sandbox.write("lone/tokenizer.json", sandbox.read("llama/tokenizer.json"));
    sandbox.write("a.txt", "one two");
    let eval =
        |flags: &str| sandbox.fp8(&format!("eval --model llama --data a.txt a.txt --seq-len 7 {flags}")).result();
    let expected = eval("");
    std::fs::remove_file(sandbox.path("llama/tokenizer_config.json")).unwrap();
    assert!(eval("") == expected && eval("--tokenizer lone/tokenizer.json") == expected);
    sandbox.fp8("tokenize --data a.txt --tokenizer llama --out corpus").exits(0);
    assert_eq!(sandbox.read("corpus/tokens.npy")[128..], [1, 3, 4, 2]);
    assert_eq!(sandbox.json("corpus/tokenizer_config.json")["eos_token"], "</s>");
    for line in ["tokenize --out other", "train --seq-len 2"] {
        let command = sandbox.fp8(&format!("{line} --data a.txt --tokenizer lone/tokenizer.json"));
        command.is_refused(&["no token to end a document", "eos_token"]);
    }
}
