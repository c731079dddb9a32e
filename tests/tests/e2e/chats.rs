//! Chats, and documents that do not see each other.

use std::fs;

use fp8_tests::{Sandbox, json_lines, number, package_file};
use serde_json::{Value, json};

use crate::outside::{online, python};
use crate::text::write_tokenizer;

/// A turn is `<s>`, a word for its role, its text and `<unk>`, which is not the tokenizer's end token.
const TEMPLATE: &str = "{% for message in messages %}
    {% if message.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}
    {% if message.role != 'developer' %}
    <s> {{ 'two' if message.role == 'assistant' else 'one' }} {{ message.content }} <unk>
    {% endif %}
{% endfor %}
{% if add_generation_prompt %}    <s> two{% endif %}";
const FLAGS: &str = "--tokenizer words --chat-template turns.jinja --recipe fp32";

fn chat(turns: &[&str]) -> String {
    let roles = ["user", "assistant"].into_iter().cycle();
    let messages: Value = roles.zip(turns).map(|(role, text)| json!({"role": role, "content": text})).collect();
    format!("{}\n", json!({"messages": messages}))
}

fn chats() -> Vec<String> {
    let long = "four one three ".repeat(6);
    let given = json!({
        "prompt": [{"role": "user", "content": "one"}, {"role": "assistant", "content": "four four"}],
        "completion": [{"role": "assistant", "content": "three"}],
    });
    vec![
        chat(&["three", "four three"]),
        chat(&[&long, "one", "two", "three one four"]),
        format!("{}\n", json!({"prompt": "four", "completion": long})),
        format!("{given}\n"),
        chat(&["one one", ""]),
    ]
}

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::default();
    write_tokenizer(&sandbox, "words");
    sandbox.write("turns.jinja", TEMPLATE);
    sandbox.write("chats.jsonl", chats().concat());
    sandbox
}

/// The numbers in a `.npy` that `fp8 tokenize` has written.
fn array(sandbox: &Sandbox, name: &str, width: usize) -> Vec<u64> {
    let file = sandbox.read(name);
    let numbers = file[10 + usize::from(u16::from_le_bytes([file[8], file[9]]))..].chunks(width);
    numbers.map(|bytes| bytes.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte))).collect()
}

/// The loss over the targets of several evaluations, and their number.
fn pooled(results: impl Iterator<Item = Value>) -> (f64, f64) {
    let parts = results.map(|result| (number(&result, "loss"), number(&result, "tokens")));
    let (sum, tokens) = parts.fold((0.0, 0.0), |(sum, all), (loss, tokens)| (sum + loss * tokens, all + tokens));
    (sum / tokens, tokens)
}

#[test]
fn packed_chats_have_the_loss_and_the_gradient_of_the_same_chats_one_at_a_time() {
    let sandbox = sandbox();
    for model in ["llama", "deepseek"] {
        let eval = |flags: &str| sandbox.fp8(&format!("eval --model {model} {FLAGS} {flags}")).result();
        let (alone, tokens) = pooled(chats().iter().map(|line| {
            sandbox.write("one.jsonl", line);
            eval("--data one.jsonl --seq-len 36")
        }));
        assert_eq!(tokens, f64::from(3 + 2 + 4 + 19 + 2 + 1));
        let steps =
            ["--seq-len 100 --batch 1", "--seq-len 36 --batch 3 --plain", "--seq-len 36 --batch 1 --grad-accum 3"];
        let norms = steps.map(|flags| {
            let packed = eval(&format!("--data chats.jsonl {}", flags.trim_end_matches("--grad-accum 3")));
            assert!(packed["tokens"] == tokens && (number(&packed, "loss") - alone).abs() < 1e-5, "{packed}: {alone}");
            let line = format!("train --model {model} {FLAGS} --data chats.jsonl {flags} --json");
            let step = json_lines(&sandbox.fp8(&line).exits(0).stdout).remove(0);
            assert!(step["epoch"] == 1.0 && (number(&step, "loss") - alone).abs() < 1e-5, "{step}: {alone}");
            number(&step, "grad_norm")
        });
        assert!(norms.iter().all(|norm| (norm / norms[0] - 1.0).abs() < 1e-4), "{norms:?}");
    }
}

#[test]
fn an_answer_of_weight_zero_is_only_context() {
    let sandbox = sandbox();
    let targets = [0, 1].map(|weight| {
        let line = chat(&["one", "four", "one", "three"]);
        sandbox.write("chats.jsonl", line.replace("\"four\"", &format!(r#""four", "weight": {weight}"#)));
        number(&sandbox.fp8(&format!("eval --model llama --data chats.jsonl {FLAGS}")).result(), "tokens")
    });
    assert_eq!(targets, [2.0, 4.0]);
}

#[test]
fn content_in_parts_and_a_template_in_json_are_read_as_meant() {
    let (sandbox, plain) = (sandbox(), chat(&["one", "four three"]));
    let parts = r#"[{"type": "text", "text": "four"}, {"type": "text", "text": "three"}]"#;
    sandbox.write("parts.jsonl", plain.replace("\"four three\"", parts));
    sandbox.write("plain.jsonl", plain);
    sandbox.write("settings.json", json!({"eos_token": "</s>", "chat_template": TEMPLATE}).to_string());
    let eval = |data, template| {
        sandbox.fp8(&format!("eval --model llama --tokenizer words --data {data} --chat-template {template}")).result()
    };
    let expected = eval("plain.jsonl", "turns.jinja");
    assert_eq!(eval("parts.jsonl", "turns.jinja"), expected);
    assert_eq!(eval("plain.jsonl", "settings.json"), expected);
}

#[test]
fn masked_documents_have_the_loss_that_they_have_apart() {
    let sandbox = Sandbox::default();
    let texts = [("a", "The first one."), ("b", "!"), ("c", "A second, which is longer"), ("d", "and a last")];
    texts.iter().for_each(|(name, text)| sandbox.write(&format!("texts/{name}.txt"), text));
    let eval = |flags: &str| sandbox.fp8(&format!("eval --model llama --recipe fp32 {flags}")).result();
    let apart = texts.iter().filter(|(_, text)| text.len() > 1);
    let (apart, tokens) =
        pooled(apart.map(|(name, text)| eval(&format!("--data texts/{name}.txt --seq-len {}", text.len() - 1))));
    let (masked, plain) = (eval("--data texts --seq-len 49 --doc-mask"), eval("--data texts --seq-len 49"));
    assert!(masked["tokens"] == tokens && (number(&masked, "loss") - apart).abs() < 1e-5, "{masked}: {apart}");
    assert!((number(&plain, "loss") - apart).abs() > 1e-2, "{plain}: {apart}");
    assert!(
        sandbox.fp8("eval --model llama --data tokens.npy --doc-mask").exits(0).stderr.contains("no sequence with two")
    );
    // Sequences of 7 end with a document, and within one.
    assert_eq!(eval("--data texts --seq-len 7 --doc-mask")["tokens"], tokens);

    let line = "train --model llama --data texts --seq-len 7 --doc-mask --val-fraction 0.25 --steps 6 --deterministic";
    sandbox.fp8(&format!("{line} --out whole")).exits(0);
    sandbox.fp8(&format!("{line} --out halves --stop-at 3")).exits(0);
    sandbox.fp8("train --resume --out halves").exits(0);
    assert_eq!(sandbox.untimed_metrics("whole"), sandbox.untimed_metrics("halves"));
    let timed =
        sandbox.fp8("bench train --model llama --seq-len 1100 --batch 1 --doc-mask --steps 1 --untimed 0").result();
    assert_eq!(timed["peak_gib"], timed["predicted_peak_gib"]);
}

#[test]
fn a_model_without_a_template_learns_to_answer_and_its_export_stops() {
    let sandbox = sandbox();
    sandbox.write("llama/generation_config.json", r#"{"eos_token_id": 2, "top_k": 5}"#);
    let lines =
        [chat(&["three", "four three", "four", "one"]), chat(&["four", "two two"]), chat(&["", &"one ".repeat(40)])];
    sandbox.write("chats.jsonl", lines.concat());
    let line = format!("train --model llama {FLAGS} --data chats.jsonl --seq-len 32 --steps 60 --lr 3e-3 --out run");
    let said = sandbox.fp8(&format!("{line} --stop-at 30")).exits(0).stderr;
    for words in
        ["1 of 3 chats are longer", "--seq-len 45 takes", "2 chats fill 1 sequences", "learned \" four three <unk>\""]
    {
        assert!(said.contains(words), "no `{words}` in {said}");
    }
    sandbox.fp8("train --resume --out run --chat-template words").is_refused(&["another --chat-template"]);
    sandbox.fp8("train --resume --out run").exits(0);
    sandbox.fp8("export --model run/model --out served").exits(0);
    assert_eq!(sandbox.json("served/generation_config.json"), json!({"eos_token_id": [2, 0], "top_k": 5}));
    assert_eq!(sandbox.read("served/chat_template.jinja"), TEMPLATE.as_bytes());

    let generate = || sandbox.fp8("generate --model served --chat --temperature 0");
    assert_eq!(generate().flag("--prompt", "four").result()["tokens"], 2);
    let answers = generate().through(&["sh", "-c", r#"printf 'three\nfour\n' | "$@""#, "sh"]).exits(0).stdout;
    assert_eq!(answers.lines().map(str::trim).collect::<Vec<_>>(), ["four three", "one"]);
}

#[test]
fn chats_are_prepared_with_their_mask_and_their_template() {
    let sandbox = sandbox();
    sandbox.write("one.jsonl", &chats()[3]);
    sandbox.fp8("tokenize --data one.jsonl --tokenizer words --chat-template turns.jinja --out corpus").exits(0);
    assert_eq!(array(&sandbox, "corpus/tokens.npy", 1), [1, 3, 3, 0, 1, 4, 6, 6, 0, 1, 4, 5, 0]);
    assert_eq!(array(&sandbox, "corpus/learned.npy", 1), [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1]);
    let eval = |flags: &str| sandbox.fp8(&format!("eval --model llama --tokenizer words {flags}"));
    let prepared = eval("--data corpus --chat-template corpus").result();
    assert_eq!(prepared, eval("--data one.jsonl --chat-template turns.jinja").result());
    eval("--data corpus").is_refused(&["another chat template"]);
}

#[test]
fn what_would_teach_the_wrong_thing_is_refused_with_its_line() {
    let sandbox = sandbox();
    let eval = |flags: &str| sandbox.fp8(&format!("eval --model llama --data chats.jsonl {flags}"));
    eval("").is_refused(&["--tokenizer"]);
    eval("--tokenizer words").is_refused(&["--chat-template"]);
    eval(&format!("{FLAGS} --seq-len 5")).is_refused(&["no chat", "--seq-len 5"]);
    eval(&format!("{FLAGS} --field chosen")).is_refused(&["chats.jsonl:1:", "has no `chosen`"]);
    eval("--tokenizer words --chat-template words/tokenizer_config.json").is_refused(&["has no chat template"]);
    for (template, words) in [(TEMPLATE.replace("<unk>", "four"), "learn to stop"), ("\n{% if %}".into(), "line 2")] {
        sandbox.write("bad.jinja", template);
        eval("--tokenizer words --chat-template bad.jinja").is_refused(&[words]);
    }
    for (line, words) in [
        (chat(&["one"]), "\"assistant\""),
        (chat(&["one", "two"]).replace("user", "tool"), "no tools"),
        (chat(&["one", "two"]).replace("\"two\"", "null"), "`content`"),
        (r#"{"messages": [{"speaker": "gpt", "value": "one"}]}"#.into(), "`role`"),
        (r#"{"prompt": "one", "completion": 2}"#.into(), "`completion`"),
        (r#"{"prompt": "one", "completion": null}"#.into(), "`completion` is null"),
        (chat(&["one", "two", "one", "two"]).replacen("assistant", "Assistant", 1), "\"Assistant\""),
        (chat(&["one", "two"]).replace("\"two\"", r#""two", "weight": 0.5"#), "`weight` 0.5"),
        (chat(&["one", "two"]).replace("user", "human"), "the `role` \"human\""),
        (chat(&["one", "two"]).replace("user", "developer"), "leaves out some of the `content` of message 1"),
        (chat(&["one", "two"]).replace("\"one\"", r#"[{"type": "image_url"}]"#), "only text"),
        (r#"{"input": "four", "prompt": "one", "completion": "two"}"#.into(), "`input`"),
        (r#"{"tools": "some", "prompt": "one", "completion": "two"}"#.into(), "`tools`"),
    ] {
        sandbox.write("chats.jsonl", chat(&["one", "two"]) + &line);
        eval(FLAGS).is_refused(&["chats.jsonl:2:", words]);
    }
}

#[test]
fn what_a_template_has_no_place_for_is_refused_or_dropped_on_purpose() {
    let sandbox = sandbox();
    let plain = chat(&["three", "two"]);
    let mut rich: Value = serde_json::from_str(&plain).unwrap();
    rich["tools"] = json!([{"type": "function", "function": {"name": "four"}}]);
    rich["messages"][1]["reasoning_content"] = "one".into();
    sandbox.write("plain.jsonl", plain);
    sandbox.write("rich.jsonl", rich.to_string());
    let eval = |flags: &str| sandbox.fp8(&format!("eval --model llama {FLAGS} --data {flags}"));
    eval("rich.jsonl").is_refused(&["rich.jsonl:1:", "--drop-keys reasoning_content"]);
    eval("rich.jsonl --drop-keys reasoning_content").is_refused(&["rich.jsonl:1:", "--drop-keys tools"]);
    assert_eq!(eval("rich.jsonl --drop-keys reasoning_content,tools").result(), eval("plain.jsonl").result());
    let line = format!("train --model llama {FLAGS} --data rich.jsonl --drop-keys tools,reasoning_content --steps 2");
    sandbox.fp8(&format!("{line} --stop-at 1 --out run")).exits(0);
    sandbox.fp8("train --resume --out run").exits(0);
}

#[test]
fn every_chat_that_fits_the_context_is_trained_on_and_the_rest_is_counted() {
    let sandbox = sandbox();
    let mut config = sandbox.json("llama/config.json");
    config["max_position_embeddings"] = 1000.into();
    sandbox.write("llama/config.json", config.to_string());
    let lengths = (0..100).map(|index| if index < 5 { 10 } else { 520 + index }).chain([2000]);
    let mut lines: Vec<_> = lengths.clone().map(|words| chat(&[&"one ".repeat(words), "two"])).collect();
    lines.push(chat(&["one", "two"]).replacen('{', r#"{"label": false, "#, 1));
    lines.push(chat(&[&"one ".repeat(2 << 20), "two"]));
    sandbox.write("chats.jsonl", lines.concat());
    let line = format!("train --model llama {FLAGS} --data chats.jsonl --steps 1 --out run --json");
    let output = sandbox.fp8(&line).exits(0);
    assert!(output.stderr.contains("more than 4 MiB: chats.jsonl:103"), "{}", output.stderr);
    let data = json_lines(&output.stdout).pop().unwrap()["data"].take();
    assert_eq!(data["tokens"], lengths.take(100).map(|words| words + 7).sum::<usize>());
    let counts = ["long_chats", "long_chat_tokens", "marked_chats", "oversize_chats"];
    assert_eq!(counts.map(|key| number(&data["left_out"], key)), [1.0, 2007.0, 1.0, 1.0]);
    assert_eq!(sandbox.json("run/data.json")["data"], data);
    assert!(String::from_utf8(sandbox.read("run/config.toml")).unwrap().contains("seq_len = 640\nbatch = 3\n"));
}

#[test]
#[cfg(target_os = "linux")]
fn a_huge_chat_is_left_out_in_little_memory() {
    let sandbox = sandbox();
    sandbox.write("chats.jsonl", chat(&[&"one ".repeat(50 << 18), "two"]) + &chat(&["one", "two"]));
    let line = format!("train --model llama {FLAGS} --data chats.jsonl --seq-len 8 --steps 100000 --json");
    let mut run = sandbox.fp8(&line).start();
    run.next_result();
    assert!(run.peak_memory() < 150 << 20, "{}", run.peak_memory());
    assert!(run.kill().contains("chats.jsonl:1"));
}

/// The rows of a tensor of BF16.
fn rows(sandbox: &Sandbox, model: &str, name: &str) -> Vec<Vec<u8>> {
    let file = sandbox.read(&format!("{model}/model.safetensors"));
    let tensor = safetensors::SafeTensors::deserialize(&file).unwrap().tensor(name).unwrap();
    tensor.data().chunks(2 * tensor.shape()[1]).map(Vec::from).collect()
}

#[test]
fn an_end_of_turn_that_is_untrained_starts_from_the_end_of_text() {
    let sandbox = sandbox();
    let (names, file) = (["lm_head.weight", "model.embed_tokens.weight"], sandbox.read("llama/model.safetensors"));
    let head = rows(&sandbox, "llama", names[0]);
    let start = file.windows(head[0].len()).position(|bytes| bytes == head[0]).unwrap();
    // The turn ends with token 0 and the model with token 2. An unused row is like other unused ones, or has faded.
    for (out, (row, is_trained)) in
        [(&head[0], true), (&head[200], false), (&vec![0; head[0].len()], false)].into_iter().enumerate()
    {
        sandbox.write("llama/model.safetensors", [&file[..start], row, &file[start + row.len()..]].concat());
        let line = format!("train --model llama {FLAGS} --data chats.jsonl --state bf16 --lr 0 --steps 1 --out {out}");
        sandbox.fp8(&line).exits(0);
        for name in names {
            let mut expected = rows(&sandbox, "llama", name);
            expected[0] = expected[if is_trained { 0 } else { 2 }].clone();
            assert!(rows(&sandbox, &format!("{out}/model"), name) == expected, "{name} of {out}");
        }
    }
}

#[test]
#[ignore = "needs the hub, transformers in FP8_TEST_PYTHON, and FP8_TEST_LLAMA_CPP"]
fn the_guide_works_and_transformers_agrees_on_ids_masks_loss_and_answer() {
    const QUESTION: &str = "What is the capital of France?";
    let sandbox = Sandbox::default();
    for (from, name) in [("..", "examples/chats.toml"), ("..", "examples/chats/train.jsonl")]
        .into_iter()
        .chain(["chats.jsonl", "begins.jinja", "rewrites.jinja"].map(|name| ("fixtures/chats", name)))
    {
        sandbox.write(name, fs::read(package_file(from).join(name)).unwrap());
    }
    online(sandbox.fp8("train --config examples/chats.toml")).exits(0);
    online(sandbox.fp8("export --model HuggingFaceTB/SmolLM2-135M-Instruct --adapter runs/chats/adapter --out served"))
        .exits(0);
    let ours =
        sandbox.fp8("generate --model served --chat --temperature 0 --recipe fp32").flag("--prompt", QUESTION).result();
    let answer = ours["text"].as_str().unwrap();
    assert!(answer.starts_with("In short, ") && answer.contains("Paris"), "{answer}");
    assert_eq!(crate::outside::answer_by_llama_cpp(&sandbox, "served", QUESTION), format!("{answer} [end of text]"));

    let arguments = ["served", QUESTION, "chats.jsonl", "begins.jinja", "rewrites.jinja"];
    let theirs: Value = serde_json::from_str(&python(&sandbox, "transformers_chats.py", &arguments)).unwrap();
    assert!(theirs["answer"] == format!("{answer}<|im_end|>") && theirs["pads_with_end"] == true, "{theirs}");
    for (index, template) in ["served", "begins.jinja", "rewrites.jinja"].into_iter().enumerate() {
        sandbox
            .fp8(&format!("tokenize --data chats.jsonl --model served --chat-template {template} --out {index}"))
            .exits(0);
        let ours =
            [("tokens", 2), ("learned", 1)].map(|(name, width)| array(&sandbox, &format!("{index}/{name}.npy"), width));
        assert_eq!(json!(ours), theirs["rendered"][index], "{template}");
    }
    let packed = sandbox.fp8("eval --model served --data chats.jsonl --seq-len 160 --recipe fp32").result();
    println!("packed: {packed}; one at a time, by transformers: {}", theirs["loss"]);
    assert!((number(&packed, "loss") - number(&theirs, "loss")).abs() < 2e-4);
}

#[test]
#[ignore = "needs the hub, and transformers, in FP8_TEST_PYTHON"]
fn a_base_model_learns_to_end_its_turn_in_twenty_steps() {
    let sandbox = Sandbox::default();
    let line = |n: usize| chat(&[&format!("What follows {n}?"), &format!("{} follows {n}.", n + 1)]);
    sandbox.write("chats.jsonl", (10..30).map(line).collect::<String>());
    let model = "HuggingFaceTB/SmolLM2-135M";
    let flags = "--data chats.jsonl --seq-len 48 --batch 1 --steps 20 --lr 2e-4 --recipe fp32 --health-every 0";
    online(sandbox.fp8(&format!("train --model {model} --chat-template {model}-Instruct {flags} --out run"))).exits(0);
    let arguments = ["run/model", "What follows 41?", "42 follows 41."];
    let probability: f64 = python(&sandbox, "end_of_turn.py", &arguments).trim().parse().unwrap();
    println!("the end of the turn has probability {probability}");
    assert!(probability > 0.9, "{probability}");
}
