//! What a template does with any chat, as its source and a few made-up chats show.

use std::collections::BTreeSet;

use aho_corasick::{AhoCorasick, MatchKind};
use regex::Regex;
use serde_json::{Value, json};

use super::forms::Form;
use super::keys::REASONING;
use super::markers::Patterns;
use super::record::{Chat, message};
use super::template::{Template, jinja};
use super::{Result, common_prefix};
use crate::tokenizer::Tokenizer;

/// They part an answer from its reasoning, also where the template takes no notice of them.
const REASONING_TAGS: [&str; 4] = ["<think>", "</think>", "[THINK]", "[/THINK]"];
/// The texts of the made-up chats.
const QUESTION: &str = "probe0question";
const ANSWER: &str = "probe1answer";
const FOLLOW_UP: &str = "probe2question";
const THOUGHT: &str = "probe3thought";
const FUNCTION: &str = "probe4function";
const ARGUMENT: &str = "probe5argument";
/// Mistral's templates insist on nine characters.
const CALL_ID: &str = "call00000";

pub(super) struct Conventions {
    pub patterns: Patterns,
    /// The tokens that only the template may write.
    pub control_tokens: BTreeSet<u32>,
    /// The token that ends the last answer of a chat.
    pub end_of_turn: Option<u32>,
    /// The one at which it stops after its tool calls, if that is another.
    pub end_of_calls: Option<u32>,
    /// Those two, and the one that ends an earlier answer.
    pub end_tokens: Vec<u32>,
    /// For a template that ends no turn, as GLM's: the tokens that begin the user's turn and a tool's. The model stops
    /// with those, so a chat gets one after its last answer.
    pub next_turns: Option<[String; 2]>,
    /// What the generation prompt has in common with the start of an answer's turn.
    pub header: String,
    /// What it writes between a question and the last answer, and how much of that is the prompt's.
    pub opening: (String, usize),
    /// The key from which it takes a message's reasoning.
    pub reasoning_key: Option<&'static str>,
    pub writes_calls: bool,
    pub writes_call_names: bool,
    /// Kimi K2's writes a call's id in place of its name, and counts on an id that has the name.
    pub writes_call_ids: bool,
}

struct Prober<'a> {
    template: &'a Template,
    tokenizer: &'a Tokenizer,
}

impl Conventions {
    pub fn of(source: &str, template: &Template, tokenizer: &Tokenizer) -> Result<Self> {
        let prober = Prober { template, tokenizer };
        let (question, answer) = (message("user", QUESTION), message("assistant", ANSWER));
        let [bare, prompt] = [false, true].map(|prompting| prober.render(&[&question], prompting));
        let (bare, prompt, answered) = (bare?, prompt?, prober.render(&[&question, &answer], false)?);
        let continued = prober.render(&[&question, &answer, &message("user", FOLLOW_UP)], false).unwrap_or_default();
        let (opening, closing) = (between(&answered, QUESTION, ANSWER), after(&answered, ANSWER));
        let [bare, prompt] = [&bare, &prompt].map(|text| after(text, QUESTION));
        let header = prompt.get(common_prefix(prompt, bare)..common_prefix(prompt, opening)).unwrap_or_default();

        let (last, earlier) = (prober.added(closing)?, prober.added(between(&continued, ANSWER, FOLLOW_UP))?);
        // An answer may have a closing tag before the token at which the model stops.
        let shared = tokenizer.end().filter(|end| last.contains(end) && earlier.contains(end));
        let text_of = |&id: &u32| tokenizer.added_token(id).map(|token| &token.content);
        let follows_at_once =
            |id: &u32| text_of(id).is_some_and(|token| between(&continued, ANSWER, FOLLOW_UP).starts_with(token));
        let next_user = earlier.first().copied().filter(|id| closing.is_empty() && follows_at_once(id));
        let end_of_turn = shared.or(last.first().copied()).or(next_user);
        let mut end_tokens: Vec<_> = end_of_turn.into_iter().chain(shared.or(earlier.first().copied())).collect();
        let called = prober.calls(1, None);
        let after_call = prober.added(called.as_deref().map_or("", |text| after(text, ARGUMENT)))?;
        let (mut next_turns, mut end_of_calls) = (None, None);
        if let Some(user) = next_user {
            let tool = prober.after_calls(called.as_deref()).unwrap_or(user);
            end_of_calls = Some(tool).filter(|&tool| tool != user);
            next_turns = Some([user, tool].map(|id| text_of(&id).cloned().unwrap_or_default()));
        } else if !after_call.iter().any(|id| end_tokens.contains(id)) {
            // A token that also comes between two calls ends only a call.
            let twice = prober.calls(2, None).unwrap_or_default();
            let between_calls = prober
                .added(twice.split(ARGUMENT).nth(1).filter(|_| twice.matches(ARGUMENT).count() > 1).unwrap_or(""))?;
            let last = after_call.last().filter(|id| !between_calls.contains(id)).copied();
            end_of_calls = tokenizer.end().filter(|end| after_call.contains(end)).or(last);
        }
        end_tokens.extend(end_of_calls);

        let reads = |key: &&str| {
            let mut reasoned = answer.clone();
            reasoned[key] = THOUGHT.into();
            let texts = [prober.render(&[&question, &reasoned], false).ok(), prober.calls(1, Some(key))];
            texts.iter().flatten().any(|text| text.contains(THOUGHT))
        };
        let mut reasoning_tags = literals(source, "r?split|r?partition");
        reasoning_tags.retain(|tag| !end_tokens.iter().filter_map(text_of).any(|end| end.contains(tag)));
        reasoning_tags.extend(REASONING_TAGS.map(String::from));
        let between_turns = [prober.added(opening)?, last, earlier].concat();
        let control_tokens = control_tokens(source, tokenizer, &between_turns, &reasoning_tags);
        let controls: Vec<_> = control_tokens.iter().filter_map(text_of).collect();
        let mut delimiters =
            literals(source, "r?split|r?partition|startswith|endswith|replace|removeprefix|removesuffix");
        delimiters.retain(|delimiter| !controls.iter().any(|token| token.contains(delimiter)));
        let patterns = Patterns {
            delimiters: finder(&delimiters)?,
            answer_delimiters: finder(delimiters.iter().chain(&reasoning_tags))?,
            reasoning_tags: reasoning_tags.into_iter().collect(),
            control_tokens: finder(controls)?,
        };
        let writes = |part| called.as_ref().is_none_or(|text| text.contains(part));
        Ok(Self {
            patterns,
            control_tokens,
            end_of_turn,
            end_of_calls,
            end_tokens,
            next_turns,
            header: header.to_owned(),
            opening: (opening.to_owned(), common_prefix(prompt, opening)),
            reasoning_key: REASONING.into_iter().find(reads),
            writes_calls: writes(FUNCTION) || writes(ARGUMENT),
            writes_call_names: writes(FUNCTION),
            writes_call_ids: writes(CALL_ID),
        })
    }
}

impl Prober<'_> {
    fn render(&self, messages: &[&Value], prompting: bool) -> Result<String> {
        let messages: Vec<_> = messages.iter().copied().map(jinja).collect();
        self.template.renderer(0, 0).render(&messages, &().into(), prompting)
    }

    /// A chat that ends with so many calls, in the form that shows most of them. They may have reasoning under a key.
    fn calls(&self, count: usize, reasoning_key: Option<&str>) -> Option<String> {
        self.calls_before(count, reasoning_key, None)
    }

    /// The added token with which a tool's result follows the text of a chat that has `called` it.
    fn after_calls(&self, called: Option<&str>) -> Option<u32> {
        let answered = self.calls_before(1, None, Some(&message("tool", FOLLOW_UP)))?;
        self.added(answered.strip_prefix(called?)?).ok()?.first().copied()
    }

    fn calls_before(&self, count: usize, reasoning_key: Option<&str>, result: Option<&Value>) -> Option<String> {
        let function = json!({"name": FUNCTION, "arguments": {"key": ARGUMENT}});
        let call = json!({"id": CALL_ID, "type": "function", "function": function});
        let mut answer = json!({"role": "assistant", "content": "", "tool_calls": vec![call; count]});
        reasoning_key.into_iter().for_each(|key| answer[key] = THOUGHT.into());
        let chat = Chat::new(vec![message("user", QUESTION), answer]);
        let render = |form: Form| {
            let answer = form.apply(&chat.messages[1], None);
            self.render(&Vec::from_iter([&chat.messages[0], &answer].into_iter().chain(result)), false).ok()
        };
        Form::all(&chat, false).into_iter().filter_map(render).min_by_key(|text| !text.contains(ARGUMENT))
    }

    /// The added tokens in some of the template's own text. Some vocabularies add runs of white space.
    fn added(&self, text: &str) -> Result<Vec<u32>> {
        let tokens = self.tokenizer.encode_with_spans(text, &|_, _| false).map_err(|error| error.to_string())?;
        let added = tokens.into_iter().filter(|token| token.is_added && !text[token.bytes.clone()].trim().is_empty());
        Ok(added.map(|token| token.id).collect())
    }
}

/// The special tokens, and those that mark turns without being called so, as DeepSeek's `<｜User｜>` does.
fn control_tokens(
    source: &str,
    tokenizer: &Tokenizer,
    between_turns: &[u32],
    tags: &BTreeSet<String>,
) -> BTreeSet<u32> {
    let marks_turns = |id: u32, text: &String| {
        let is_barred = text.starts_with("<|") || text.starts_with("<｜");
        let is_tag = text.starts_with(['<', '[']);
        (is_tag && between_turns.contains(&id) || is_barred && source.contains(text)) && !tags.contains(text)
    };
    let tokens = tokenizer.added_tokens().filter(|(id, token)| token.special || marks_turns(*id, &token.content));
    tokens.map(|(id, _)| id).chain(tokenizer.end()).collect()
}

/// The strings that a template gives as the first argument to these methods or filters, but for the shortest.
fn literals(source: &str, methods: &str) -> BTreeSet<String> {
    let call = Regex::new(&format!(r#"[.|]\s*(?:{methods})\(\s*(?:'([^']*)'|"([^"]*)")"#)).expect("a valid pattern");
    let arguments = call.captures_iter(source).map(|found| found.extract::<1>().1[0].replace("\\n", "\n"));
    arguments.map(|text| text.trim().to_owned()).filter(|text| text.len() > 2 && !text.contains('\\')).collect()
}

fn finder<'a>(texts: impl IntoIterator<Item = &'a String>) -> Result<AhoCorasick> {
    AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(texts).map_err(|cause| cause.to_string())
}

fn after<'a>(text: &'a str, word: &str) -> &'a str {
    text.rsplit_once(word).map_or("", |(_, rest)| rest)
}

fn between<'a>(text: &'a str, first: &str, second: &str) -> &'a str {
    after(text, first).split_once(second).map_or("", |(gap, _)| gap)
}
