//! Seeded chats with tools, reasoning, weights and nulls. Each text has a word of its own, by which the rule is checked.

use std::process::Command;
use std::{env, fs};

use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64Mcg;
use serde_json::{Value, json};

use super::{encode, fixture, learned_ids, learned_texts, read, tokenizer_for};
use crate::chat::{ChatFormat, Encoded};
use crate::tokenizer::Tokenizer;

/// Every tokenizer of these tests has it.
const SPELLED: &str = "<result>";

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Learned,
    Given,
    /// The reasoning of an earlier turn.
    LearnedIfThere,
    /// That of an answer which is not learned.
    GivenIfThere,
}

struct RandomChat {
    random: Pcg64Mcg,
    record: Value,
    words: Vec<(String, Fate)>,
    learned_answers: usize,
}

impl RandomChat {
    fn new(seed: u64) -> Self {
        let mut chat =
            Self { random: Pcg64Mcg::seed_from_u64(seed), record: json!({}), words: Vec::new(), learned_answers: 0 };
        let (has_tools, has_reasoning, has_nulls) = (chat.chance(0.5), chat.chance(0.4), chat.chance(0.4));
        let mut messages = Vec::new();
        if chat.chance(0.3) {
            messages.push(json!({"role": "system", "content": chat.text(Fate::Given)}));
        }
        let turns = chat.random.random_range(1..=3);
        for turn in 1..=turns {
            messages.push(json!({"role": "user", "content": chat.text(Fate::Given)}));
            let ends_with_call = has_tools && turn == turns && chat.chance(0.2);
            if ends_with_call || has_tools && chat.chance(0.6) {
                let calls = if chat.chance(0.8) { 1 } else { 2 };
                let answer = chat.answer(calls, has_reasoning, ends_with_call);
                let ids: Vec<_> = (0..calls).map(|call| answer["tool_calls"][call]["id"].clone()).collect();
                messages.push(answer);
                for id in ids.into_iter().filter(|_| !ends_with_call) {
                    messages.push(json!({"role": "tool", "tool_call_id": id, "content": chat.text(Fate::Given)}));
                }
            }
            if !ends_with_call {
                messages.push(chat.answer(0, has_reasoning, turn == turns));
            }
        }
        for message in messages.iter_mut().filter_map(Value::as_object_mut).filter(|_| has_nulls) {
            for key in ["tool_calls", "reasoning_content", "weight", "name", "tool_call_id"] {
                message.entry(key).or_insert(Value::Null);
            }
        }
        let properties = json!({"place": {"type": "string", "description": "Where"}, "by": {"type": "number", "description": "How far"}});
        let parameters = json!({"type": "object", "properties": properties, "required": ["place"]});
        let tool = json!({"type": "function", "function": {"name": "look_up", "description": "a < b & é", "parameters": parameters}});
        let tools = (has_tools && chat.chance(0.7)).then(|| json!([tool]));
        chat.record = json!({"messages": messages, "tools": tools});
        chat
    }

    fn chance(&mut self, probability: f64) -> bool {
        self.random.random_bool(probability)
    }

    fn text(&mut self, fate: Fate) -> String {
        let word = format!("w{}w", self.words.len());
        let [before, after] = [["", "", " ", "\n", "assistant ", "é\"\\"], ["", ".", " 🙂\n", " user", "9", SPELLED]]
            .map(|choices| *choices.choose(&mut self.random).unwrap());
        self.words.push((word.clone(), fate));
        [before, &word, after].concat()
    }

    fn answer(&mut self, calls: usize, has_reasoning: bool, is_last: bool) -> Value {
        let is_learned = is_last || self.chance(0.7);
        let fate = if is_learned { Fate::Learned } else { Fate::Given };
        self.learned_answers += usize::from(is_learned);
        let mut answer =
            json!({"role": "assistant", "content": if self.chance(0.5) { "".into() } else { Value::Null }});
        if self.chance(if calls == 0 { 0.95 } else { 0.2 }) {
            answer["content"] = self.text(fate).into();
        } else if calls == 0 {
            answer["content"] = "".into();
        }
        if has_reasoning && self.chance(0.8) {
            let earlier = if is_learned { Fate::LearnedIfThere } else { Fate::GivenIfThere };
            let reasoning = self.text(if is_last { fate } else { earlier });
            match answer["content"].as_str().filter(|_| self.chance(0.5)) {
                Some(text) => answer["content"] = format!("<think>\n{reasoning}\n</think>\n\n{text}").into(),
                None => answer["reasoning_content"] = reasoning.into(),
            }
        }
        if calls > 0 {
            answer["tool_calls"] = (0..calls).map(|_| self.call(fate)).collect();
        }
        if !is_learned {
            answer["weight"] = 0.into();
        }
        answer
    }

    fn call(&mut self, fate: Fate) -> Value {
        let number = [json!(1e-5), json!(2.5), json!(12)].choose(&mut self.random).cloned();
        let arguments = match self.random.random_range(0..5) {
            0 => json!({}),
            1 => json!({"by": number}),
            _ => json!({"place": self.text(fate), "by": number}),
        };
        let arguments = if self.chance(0.5) { arguments.to_string().into() } else { arguments };
        let id = format!("id{:07}", self.random.random_range(0..1_000_000));
        json!({"id": id, "type": "function", "function": {"name": "look_up", "arguments": arguments}})
    }

    /// What is wrong with its tokens and their mask, if anything.
    fn fault(&self, tokenizer: &Tokenizer, encoded: &Encoded) -> Option<String> {
        let (text, stretches) = (tokenizer.decode_all(&encoded.ids).unwrap(), learned_texts(tokenizer, encoded));
        let is_right = |(word, fate): &&(String, Fate)| {
            let (is_there, is_learned) = (text.contains(word), stretches.iter().any(|stretch| stretch.contains(word)));
            match fate {
                Fate::Learned => is_learned,
                Fate::Given => is_there && !is_learned,
                Fate::LearnedIfThere => is_there == is_learned,
                Fate::GivenIfThere => !is_learned,
            }
        };
        let ends = |ids: &Vec<u32>| tokenizer.added_token(ids[ids.len() - 1]).is_some();
        let is_spelled = |&id: &u32| tokenizer.added_token(id).is_some_and(|token| token.content == SPELLED);
        let is_answer = |message: &&Value| message["role"] == "assistant" && message["weight"] != 0;
        let answers = self.record["messages"].as_array().unwrap().iter().filter(is_answer);
        let calls: usize = answers.map(|answer| answer["tool_calls"].as_array().map_or(0, Vec::len)).sum();
        let fault = match self.words.iter().find(|word| !is_right(word)) {
            Some((word, _)) => format!("{word} is on the wrong side"),
            None if stretches.len() != self.learned_answers => "another number of answers is learned".into(),
            None if !learned_ids(encoded).iter().all(ends) => "an answer lacks its end token".into(),
            None if stretches.concat().matches("look_up").count() < calls => "a call is not learned".into(),
            None if encoded.ids.iter().any(is_spelled) => "a spelled token is read as one".into(),
            None => return None,
        };
        Some(format!("{fault}\n{}\n{text:?}\n{stretches:?}", self.record))
    }
}

#[test]
fn each_learned_answer_is_under_the_loss_whole_and_nothing_else_is() {
    let folder = tempfile::tempdir().unwrap();
    let complete = read("complete.jinja");
    let without_headers =
        complete.replace("{{- '<|turn|>' ~ message.role ~ '\\n' }}", "{{- '<|turn|>' if message.role == 'user' }}");
    let without_headers = without_headers.replace("<|turn|>assistant\\n", "").replace("<|stop|>\\n", "<|stop|>");
    let partial = ["rewrites.jinja", "begins.jinja"].map(read);
    for (template, takes_all) in
        [(&complete, true), (&without_headers, true), (&partial[0], false), (&partial[1], false)]
    {
        let tokenizer = tokenizer_for(folder.path(), template);
        let (format, mut taken) = (ChatFormat::new(&tokenizer).unwrap(), 0);
        for chat in (0..300).map(RandomChat::new) {
            match encode(&format, &chat.record, &[]) {
                Ok(encoded) => {
                    chat.fault(&tokenizer, &encoded.unwrap()).inspect(|fault| panic!("{fault}"));
                    taken += 1;
                }
                Err(problem) => assert!(!takes_all && problem.contains("leaves out"), "{problem}\n{}", chat.record),
            }
        }
        assert!(taken > 100, "{taken}");
    }
}

#[test]
#[ignore = "needs transformers and trl, in FP8_TEST_PYTHON"]
fn published_templates_keep_the_rule_and_give_the_ids_of_transformers() {
    let python = |arguments: &[&std::ffi::OsStr]| {
        let mut command = Command::new(env::var_os("FP8_TEST_PYTHON").expect("set FP8_TEST_PYTHON"));
        let output = command.arg(fixture("../../python/published_templates.py")).args(arguments).output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(output.status.success(), "{stdout}{stderr}");
        stdout
    };
    let (folder, mut faults) = (tempfile::tempdir().unwrap(), Vec::new());
    for (number, path) in (0..).zip(python(&[]).lines().map(std::path::Path::new)) {
        let place = folder.path().join(path.file_stem().unwrap());
        let tokenizer = tokenizer_for(&place, &fs::read_to_string(path).unwrap());
        let format = ChatFormat::new(&tokenizer).map_err(|error| error.to_string());
        let result = |chat: RandomChat| {
            let encoded = format.as_ref().map_err(String::clone).and_then(|format| encode(format, &chat.record, &[]));
            let encoded = encoded.map(Option::unwrap);
            let fault = encoded.as_ref().ok().and_then(|encoded| chat.fault(&tokenizer, encoded));
            faults.extend(fault.map(|fault| format!("{}: {fault}", place.display())));
            let is_needed = |(_, fate): &&(String, Fate)| matches!(fate, Fate::Learned | Fate::Given);
            let words: Vec<_> = chat.words.iter().filter(is_needed).map(|(word, _)| word).collect();
            json!({"chat": chat.record, "words": words, "ids": encoded.as_ref().ok().map(|encoded| &encoded.ids), "refusal": encoded.as_ref().err()})
        };
        let results: Value = (40 * number..40 * (number + 1)).map(RandomChat::new).map(result).collect();
        fs::write(place.join("results.json"), results.to_string()).unwrap();
    }
    assert!(faults.is_empty(), "{}", faults.join("\n\n"));
    println!("{}", python(&[folder.path().as_os_str()]));
}
