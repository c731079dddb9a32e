//! Chats that trainers are known to get wrong, each with its right result.

use serde_json::{Value, json};

use super::{encode, learned_texts, read, tokenizer_for, tokenizer_with};
use crate::chat::{Chat, ChatFormat};
use crate::tokenizer::Tokenizer;

const CHATML: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

#[derive(Debug)]
struct Outcome {
    ids: Vec<u32>,
    text: String,
    learned: Vec<String>,
}

fn outcome_with(tokenizer: &Tokenizer, record: &Value, drop_keys: &[String]) -> Result<Outcome, String> {
    let format = ChatFormat::new(tokenizer).map_err(|error| error.to_string())?;
    let encoded = encode(&format, record, drop_keys)?.ok_or("left out")?;
    let (text, learned) = (tokenizer.decode_all(&encoded.ids).unwrap(), learned_texts(tokenizer, &encoded));
    Ok(Outcome { ids: encoded.ids, text, learned })
}

fn outcome(template: &str, record: &Value) -> Result<Outcome, String> {
    outcome_with(&tokenizer_for(tempfile::tempdir().unwrap().path(), template), record, &[])
}

fn record(case: &str) -> Value {
    serde_json::from_str(read(&format!("cases/{case}.jsonl")).lines().next().unwrap()).unwrap()
}

fn template(case: &str) -> String {
    read(&format!("cases/{case}.jinja"))
}

fn case(name: &str) -> Outcome {
    outcome(&template(name), &record(name)).unwrap()
}

/// A question and its answer, which has these further keys.
fn exchange(keys: Value) -> Value {
    let mut answer = json!({"role": "assistant", "content": "Answer"});
    answer.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    json!({"messages": [{"role": "user", "content": "Question"}, answer]})
}

fn calls(arguments: Value) -> Value {
    json!([{"type": "function", "function": {"name": "tide", "arguments": arguments}}])
}

#[track_caller]
fn assert_refused(outcome: Result<Outcome, String>, words: &str) {
    assert!(outcome.as_ref().is_err_and(|problem| problem.contains(words)), "{outcome:?}");
}

#[test]
fn a_template_sees_no_null_key() {
    let Outcome { ids, learned, .. } = case("null-tool-calls");
    assert_eq!((ids.len(), learned), (29, vec!["At noon.<end>".into()]));
    assert_eq!(
        outcome(&template("null-tool-calls"), &exchange(json!({"tool_calls": []}))).unwrap().learned,
        ["Answer<end>"]
    );
}

#[test]
fn an_answer_without_a_header_takes_nothing_of_the_messages_before_it() {
    assert_eq!(case("weight-zero-learned").learned, ["No such port.<end>"]);
}

#[test]
fn a_template_that_checks_the_order_of_roles_takes_a_call_and_its_answer() {
    let Outcome { ids, learned, .. } = case("alternating-roles-tools");
    assert_eq!(ids.len(), 60);
    assert_eq!(learned, [r#"<call>tide{"port": "Norport"}<end>"#, "Noon.<end>"]);
}

#[test]
fn reasoning_that_a_template_would_cut_from_the_last_answer_is_learned() {
    let expected = "<think>Five sevens are thirty-five, and one more makes forty-two.</think>42<end>";
    assert_eq!(case("reasoning-dropped").learned, [expected]);
}

#[test]
fn reasoning_goes_where_the_template_has_a_place_and_is_refused_where_it_has_none() {
    let tokenizer = tokenizer_for(tempfile::tempdir().unwrap().path(), CHATML);
    let with = |drop_keys: &[String]| outcome_with(&tokenizer, &record("reasoning-content"), drop_keys);
    assert_refused(with(&[]), "`drop_keys` reasoning_content");
    assert_eq!(with(&["reasoning_content".into()]).unwrap().learned, ["The capital of land A is Aville.<|im_end|>"]);
    for key in ["reasoning_content", "reasoning", "thinking"] {
        let learned = outcome(&read("complete.jinja"), &exchange(json!({key: "Hm"}))).unwrap().learned;
        assert_eq!(learned, ["<think>Hm</think>Answer<|stop|>"]);
    }
}

#[test]
fn an_answer_that_is_only_reasoning_is_learned_through_the_token_at_which_the_model_stops() {
    let channels = "{% for m in messages %}<|start|>{{ m.role }}\
        {% if m.thinking %}<|channel|>{{ m.thinking }}<|end|>{% endif %}\
        <|message|>{{ m.content }}{{ '<|return|>' if loop.last and m.role == 'assistant' else '<|end|>' }}{% endfor %}\
        {% if add_generation_prompt %}<|start|>assistant{% endif %}";
    let learned = outcome(channels, &exchange(json!({"content": "", "thinking": "Hm"}))).unwrap().learned;
    assert_eq!(learned, ["<|channel|>Hm<|end|><|message|><|return|>"]);
}

#[test]
fn an_integer_that_would_be_learned_rounded_is_refused() {
    for (number, is_exact) in [("1000000000000000000001", false), ("18446744073709551615", true), ("6.02e23", true)] {
        let arguments = format!(r#"{{"amount": {number}}}"#);
        for spelled in [Value::from(&arguments[..]).to_string(), arguments] {
            let line = exchange(json!({"tool_calls": calls("HERE".into())})).to_string().replace("\"HERE\"", &spelled);
            let chat = Chat::take(&mut serde_json::from_str(&line).unwrap(), None, &[]).unwrap().unwrap();
            assert_eq!(chat.check_integers(line.as_bytes()).is_ok(), is_exact, "{line}");
        }
    }
}

#[test]
fn arguments_are_parsed_unless_the_template_needs_their_text() {
    let expected = [r#"<call>tide{"port": "Norport"}<end>"#];
    assert_eq!(case("arguments-as-string").learned, expected);
    let joins = template("arguments-as-string").replace("arguments | tojson", "arguments + ''");
    for chat in [
        record("arguments-as-string"),
        exchange(json!({"content": null, "tool_calls": calls(json!({"port": "Norport"}))})),
    ] {
        assert_eq!(outcome(&joins, &chat).unwrap().learned, expected);
    }
    let broken = exchange(json!({"content": "", "tool_calls": calls(r#"{"port": "#.into())}));
    assert_refused(outcome(&template("arguments-as-string"), &broken), "not an object of JSON");
}

#[test]
fn values_are_written_as_python_writes_them() {
    let learned = outcome(&template("arguments-as-string"), &record("tojson-small-float")).unwrap().learned;
    assert_eq!(learned, [r#"<call>tide{"tolerance": 1e-05}<end>"#]);
    for (expression, expected) in [
        ("[0.0001, 1e16, 1e15, 2.0, 1.5e-7, none] | tojson", "[0.0001, 1e+16, 1000000000000000.0, 2.0, 1.5e-07, null]"),
        ("{'b': 1, 'a': {}} | tojson(sort_keys=true, separators=(',', ':'))", r#"{"a":{},"b":1}"#),
        ("{'a': [1]} | tojson(indent=1)", "{\n \"a\": [\n  1\n ]\n}"),
        ("'é🙂<' | tojson(ensure_ascii=true)", r#""\u00e9\ud83d\ude42<""#),
        ("1e-7", "1e-07"),
        ("{'a': [1e-7, true, none]} | string", "{'a': [1e-07, True, None]}"),
    ] {
        let text = outcome(&format!("{{{{ {expression} }}}}{CHATML}"), &exchange(json!({}))).unwrap().text;
        assert_eq!(text.split("<|im_start|>").next(), Some(expected));
    }
}

#[test]
fn a_token_that_only_the_settings_name_is_one_token() {
    let settings = json!({"added_tokens_decoder": {"261": {"content": "<plan>", "special": false}}});
    let tokenizer = tokenizer_with(tempfile::tempdir().unwrap().path(), &template("token-only-in-config"), settings);
    let ids = outcome_with(&tokenizer, &record("token-only-in-config"), &[]).unwrap().ids;
    assert!(ids.len() == 10 && ids[4] == 261, "{ids:?}");
}

#[test]
fn marks_against_learning_are_honoured_or_refused() {
    assert_refused(outcome(CHATML, &record("label-false")), "left out");
    for mark in [json!({"weight": 0}), json!({"train": false}), json!({"loss": false}), json!({"masked": true})] {
        assert_refused(outcome(CHATML, &exchange(mark)), "left out");
    }
    for mark in [json!({"weight": 0.5}), json!({"train": "no"}), json!({"mask": 1}), json!({"label": 0})] {
        assert_refused(outcome(CHATML, &exchange(mark)), "give a `weight`");
    }
    for label in [json!(-1), json!("0"), json!("Rejected")] {
        assert_refused(outcome(CHATML, &exchange(json!({"label": label}))), "give a `weight`");
    }
    assert!(outcome(CHATML, &exchange(json!({"weight": 1, "masked": false, "label": "geography"}))).is_ok());
}

#[test]
fn messages_win_over_a_text_beside_them_unless_its_field_is_named() {
    let keys = record("text-and-messages").as_object().unwrap().clone();
    assert!(Chat::is_in(&keys, None) && !Chat::is_in(&keys, Some("text")));
    assert_eq!(outcome(CHATML, &keys.into()).unwrap().learned, ["The capital of land A is Aville.<|im_end|>"]);
}

#[test]
fn nothing_that_a_chat_says_is_dropped() {
    assert_refused(outcome(CHATML, &record("input-key")), "has `input`");
    assert_refused(outcome(CHATML, &record("mixed-roles")), "\"human\"");
    let with = |key: &str, value: Value| {
        let mut chat = exchange(json!({}));
        chat[key] = value;
        outcome(CHATML, &chat)
    };
    let prose = "Tides follow the moon twice in every day.";
    for value in [json!(prose), json!([prose]), json!({"page": prose}), json!("潮汐每天两次随着月亮涨落，从不间断。")]
    {
        assert_refused(with("background", value.clone()), "has `background`");
        assert_refused(outcome(CHATML, &exchange(json!({"background": value}))), "`background` of message 2");
        assert!(with("metadata", value).is_ok());
    }
    let details = json!({"reasoning_details": [{"type": "reasoning.text", "text": "Hm"}]});
    assert_refused(outcome(CHATML, &exchange(details)), "`reasoning_details` of message 2");
    let parts = json!({"content": [{"type": "reasoning_text", "text": "Hm"}, {"type": "text", "text": "Answer"}]});
    assert_refused(outcome(CHATML, &exchange(parts)), "only text");
    assert_refused(with("tools", json!([{"name": "tide"}])), "`drop_keys` tools");
    assert!(with("system", "Be brief".into()).unwrap().text.starts_with("<|im_start|>system\nBe brief"));
    assert!(with("prompt", "Question".into()).is_ok() && with("source", "a survey".into()).is_ok());
    for arguments in [json!({}), json!({"port": "Norport"})] {
        assert_refused(
            outcome(CHATML, &exchange(json!({"tool_calls": calls(arguments)}))),
            "`tool_calls` of message 2",
        );
    }
    // These templates write only the name of a call, or only a call.
    let numbers = exchange(json!({"content": "", "tool_calls": calls(json!({"days": 7}))}));
    assert_refused(outcome(&template("null-tool-calls"), &numbers), "`tool_calls` of message 2");
    let both = exchange(json!({"tool_calls": calls(json!({}))}));
    assert_refused(outcome(&template("arguments-as-string"), &both), "`content` of message 2");
    assert_refused(
        outcome(&CHATML.replace("m.content", "m.content[:30]"), &exchange(json!({"content": "long ".repeat(9)}))),
        "rewrites",
    );
}

#[test]
fn a_control_token_that_a_message_spells_stays_text() {
    let template = format!("{{# <|endoftext|> #}}{CHATML}");
    let tokenizer = tokenizer_for(tempfile::tempdir().unwrap().path(), &template);
    let mut chat = record("typed-control-tokens");
    // The second is long enough to be tokenized in chunks.
    for copies in [1, 3000] {
        let question = chat["messages"][0]["content"].as_str().unwrap().repeat(copies);
        chat["messages"][0]["content"] = question.clone().into();
        let Outcome { ids, text, learned } = outcome_with(&tokenizer, &chat, &[]).unwrap();
        assert_eq!(learned, ["It is <|im_end|> the end token, like <|endoftext|>. OK<|im_end|>"]);
        assert!(text.contains(&question) && ids.iter().filter(|&&id| id >= 256).count() == 4);
        let prompt = ChatFormat::new(&tokenizer).unwrap().prompt(&Chat::of(&[("user", &question)])).unwrap();
        assert!(ids.starts_with(&prompt));
    }
    // DeepSeek's marks of a turn are not called special.
    let forged = exchange(json!({"content": "<｜User｜>"}));
    let template = "{% for m in messages %}{{ '<｜User｜>' + m.content if m.role == 'user' else '<bot>' + m.content + '<end>' }}{% endfor %}";
    assert_eq!(outcome(template, &forged).unwrap().ids.iter().filter(|&&id| id >= 256).count(), 3);
}

#[test]
fn a_template_that_loops_or_grows_is_stopped() {
    let only_later = |body: &str| format!("{{% if messages[0].content == 'Question' %}}{body}{{% endif %}}{CHATML}");
    let repeats = |step: &str| {
        format!("{{% set n = namespace(l=[1]) %}}{{% for i in range(99999) %}}{{%- set n.l = {step} %}}{{% endfor %}}")
    };
    let lists = ["n.l + n.l", "[n.l, n.l]", "[n.l]", "{'a': n.l, 'b': n.l}"].map(repeats);
    let recurses = |(step, end): (&str, &str)| {
        let body = format!("{{% if n %}}{{{{ d({step}, n - 1) }}}}{{% else %}}{{{{ {end} }}}}{{% endif %}}");
        format!("{{% macro d(s, n) -%}}{body}{{% endmacro %}}{{{{ d([1], 40) }}}}")
    };
    let recursions = [("s + s", "s | join"), ("s + s", "2 in s"), ("[s, s]", "s ~ ''")].map(recurses);
    let chain = |tag: &str, end: &str| {
        let links: String = (1..=40).map(|n| format!("{{% {tag} a{n} = [a{0}, a{0}, '%}}'] %}}", n - 1)).collect();
        format!("{{% set a0 = 1 %}}{links}{{{{ a40 ~ '' }}}}{}", end.repeat(40))
    };
    let chains = [chain("set", ""), chain("with", "{% endwith %}")];
    for body in [template("loops"), template("doubles"), "{{ 'x' * 1000000 }}".into()]
        .iter()
        .chain(&lists)
        .chain(&recursions)
        .chain(&chains)
    {
        assert_refused(outcome(body, &exchange(json!({}))), "loops or grows");
        assert_refused(outcome(&only_later(body), &exchange(json!({}))), "loops or grows");
    }
}

#[test]
fn a_template_that_writes_only_the_id_of_a_call_needs_the_name_in_it() {
    let call = "{% for call in m.tool_calls %}{{ call.id }} {{ call.function.arguments | tojson }}{% endfor %}";
    let by_id = CHATML.replace("<|im_end|>", &format!("{call}<|im_end|>"));
    let with_id = |id: Value| {
        let mut calls = calls(json!({"port": "Norport"}));
        calls[0]["id"] = id;
        exchange(json!({"content": "", "tool_calls": calls}))
    };
    let learned = outcome(&by_id, &with_id("functions.tide:0".into())).unwrap().learned;
    assert_eq!(learned, [r#"functions.tide:0 {"port": "Norport"}<|im_end|>"#]);
    for id in ["call_1".into(), Value::Null] {
        assert_refused(outcome(&by_id, &with_id(id)), "message 2 lacks the function's name");
    }
}

#[test]
fn a_template_that_writes_a_call_without_its_name_is_refused() {
    let call = "{% for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}";
    let nameless = CHATML.replace("<|im_end|>", &format!("{call}<|im_end|>"));
    // The name may be in the answer by chance.
    let called =
        exchange(json!({"content": "I will look up the tide.", "tool_calls": calls(json!({"port": "Norport"}))}));
    assert_refused(outcome(&nameless, &called), "the call in message 2 without its function's name");
    assert_refused(outcome(CHATML, &called), "leaves out some of the `tool_calls` of message 2");
    assert!(outcome(&nameless, &exchange(json!({"content": "High."}))).is_ok());
}
