//! One chat as its template writes it, with the place of all that it says.

use std::collections::HashMap;

use serde_json::Value;

use super::conventions::Conventions;
use super::forms::{Form, calls, function};
use super::keys::strings;
use super::markers::{Fragment, Kind, Located, Marker, Span};
use super::template::{Renderer, jinja};
use super::{Result, common_prefix};
use crate::setting::{CHAT_TEMPLATE, DROP_KEYS};
use crate::tokenizer::{Token, Tokenizer};

pub(super) struct Rendering<'a> {
    pub conventions: &'a Conventions,
    pub messages: &'a [Value],
    pub fragments: Vec<Fragment<'a>>,
    pub located: Located,
    pub renderer: &'a Renderer,
    tools: &'a Value,
    marked_messages: Vec<minijinja::Value>,
    marked_tools: minijinja::Value,
    /// The message whose reasoning no template may drop: the last of the assistant's, unless the user has replied.
    current_answer: Option<usize>,
}

/// How far a text agrees with a prompt.
pub(super) struct Agreement {
    pub end: usize,
    /// Whether that is the end of the prompt.
    pub is_whole: bool,
}

impl<'a> Rendering<'a> {
    /// `messages` are in the given `form` already.
    pub fn new(
        renderer: &'a Renderer,
        conventions: &'a Conventions,
        (messages, tools): (&'a [Value], &'a Value),
        form: Form,
        prompting: bool,
    ) -> Result<Self> {
        let (mut marker, current_answer) = (Marker::new(&conventions.patterns, form), current_answer(messages));
        let (mut plain, mut marked, mut questions) = (Vec::new(), Vec::<minijinja::Value>::new(), HashMap::new());
        for (index, message) in messages.iter().enumerate() {
            let hides_tags = form.hides_tags && current_answer == Some(index);
            plain.push(match message["content"].as_str().filter(|_| hides_tags) {
                Some(text) => {
                    let mut message = message.clone();
                    message["content"] = conventions.patterns.hide(text).into();
                    jinja(&message)
                }
                None => jinja(message),
            });
            // Mistral's templates compare questions, so equal ones must stay equal.
            let first = if message["role"] == "user" { *questions.entry(message).or_insert(index) } else { index };
            let known = marked.get(first).cloned();
            marked.push(known.unwrap_or_else(|| jinja(&marker.message(index, message, hides_tags))));
        }
        let (marked_tools, fragments) = (jinja(&marker.tools(tools)), marker.fragments);

        let mut text = renderer.render(&plain, &jinja(tools), prompting)?;
        if form.hides_tags {
            text = Located::new(&text, 0).text;
        }
        let located = Located::new(&renderer.render(&marked, &marked_tools, prompting)?, fragments.len());
        if located.text != text {
            let start = common_prefix(&text, &located.text);
            return Err(format!(
                "the chat template rewrites a message at {:?}, so its text cannot be told from the template's; give \
                 another {CHAT_TEMPLATE}",
                format!("{:.30}", &text[start..])
            ));
        }
        let marked_messages = marked;
        Ok(Self {
            conventions,
            messages,
            fragments,
            located,
            renderer,
            tools,
            marked_messages,
            marked_tools,
            current_answer,
        })
    }

    /// Adds the token at which the model stops after a last answer, if the template writes none.
    pub fn end_last_turn(&mut self) {
        let answer = self.messages.last().filter(|last| last["role"] == "assistant");
        if let Some(([user, tool], answer)) = self.conventions.next_turns.as_ref().zip(answer) {
            self.located.text += if calls(answer).is_empty() { user } else { tool };
        }
    }

    /// The message that a span came from.
    pub fn owner(&self, span: &Span) -> Option<usize> {
        self.fragments[span.fragment].message
    }

    /// Its tokens. A control token that the chat spells stays text.
    pub fn tokens(&self, tokenizer: &Tokenizer) -> Result<Vec<Token>> {
        let stays_text =
            |id, bytes| self.conventions.control_tokens.contains(&id) && self.located.has_fragment_in(bytes);
        tokenizer.encode_with_spans(&self.located.text, &stays_text).map_err(|error| error.to_string())
    }

    /// Refuses a text that lacks some of what the chat says. `learned` tells the answers to learn.
    pub fn check_whole(&self, learned: &[bool]) -> Result<()> {
        let (text, mut is_there) = (&self.located.text, vec![false; self.fragments.len()]);
        for Span { fragment: number, bytes } in &self.located.spans {
            let (fragment, written) = (&self.fragments[*number], &text[bytes.clone()]);
            is_there[*number] |= match fragment.kind {
                Kind::Json => written == fragment.text && !text[..bytes.start].ends_with('"'),
                _ => written == fragment.text || has_all_of(written, fragment.text),
            };
        }
        let lost = self.fragments.iter().zip(is_there).filter(|(_, is_there)| !is_there).map(|(fragment, _)| fragment);
        for Fragment { message, key, kind, text, .. } in lost {
            let Some(index) = *message else { continue };
            let has_place = *key == "content" || self.conventions.reasoning_key.is_some();
            let is_earlier = self.current_answer != Some(index);
            match kind {
                Kind::Spelling => {}
                Kind::Reasoning if !learned[index] || is_earlier && has_place => {}
                Kind::Json => return Err(format!("has the `arguments` {text:.40}, and not an object of JSON")),
                _ => return Err(self.left_out(index, key)),
            }
        }
        let first_caller = self.messages.iter().position(|message| !calls(message).is_empty());
        if let Some(index) = first_caller.filter(|_| !self.conventions.writes_calls) {
            return Err(self.left_out(index, "tool_calls"));
        }
        self.check_call_names()?;
        self.check_tools()
    }

    fn check_call_names(&self) -> Result<()> {
        for (index, message) in self.messages.iter().enumerate().filter(|_| !self.conventions.writes_call_names) {
            for call in calls(message) {
                if !self.conventions.writes_call_ids {
                    return Err(format!(
                        "the chat template writes the call in message {} without its function's name; give a \
                         {CHAT_TEMPLATE} that writes the name",
                        index + 1
                    ));
                }
                let [id, name] = [&call["id"], &function(call)["name"]].map(|text| text.as_str().unwrap_or_default());
                if !id.contains(name) {
                    return Err(format!(
                        "the chat template writes only the `id` of a call, and {id:?} in message {} lacks the function's \
                         name; give each call and its result an id such as \"functions.{name}:0\", or give a \
                         {CHAT_TEMPLATE} that writes the name",
                        index + 1
                    ));
                }
            }
        }
        Ok(())
    }

    /// Tools also count as there if a message names them all, since many chats repeat them in the first.
    fn check_tools(&self) -> Result<()> {
        let given = || self.messages.iter().filter(|message| message["role"] == "system" || message["role"] == "user");
        let is_named = |name: &str| given().flat_map(strings).any(|text| text.contains(name));
        let tools = self.tools.as_array().map_or(&[][..], Vec::as_slice);
        if tools.iter().all(|tool| function(tool)["name"].as_str().is_some_and(is_named)) {
            return Ok(());
        }
        match self.renderer.render(&self.marked_messages, &().into(), false) {
            Ok(marked) if Located::new(&marked, self.fragments.len()).text == self.located.text => Err(format!(
                "the chat template leaves out its `tools`; give a {CHAT_TEMPLATE} that writes them, or give \
                 {DROP_KEYS} tools to leave them out"
            )),
            _ => Ok(()),
        }
    }

    pub fn left_out(&self, index: usize, key: &str) -> String {
        let (number, role) = (index + 1, &self.messages[index]["role"]);
        let remedy = match key {
            "content" => "change the message".to_owned(),
            _ => format!("give {DROP_KEYS} {key} to leave it out"),
        };
        format!(
            "the chat template leaves out some of the `{key}` of message {number}, of {role}; give a {CHAT_TEMPLATE} \
             that writes it, or {remedy}"
        )
    }

    /// Where the text parts from the prompt that a server would make for the message at `index`. They are compared from
    /// the last fragment that both have, since a template may write earlier turns otherwise once more follow.
    pub fn agreement_with_prompt(&self, index: usize) -> Option<Agreement> {
        let prompt = self.renderer.render(&self.marked_messages[..index], &self.marked_tools, true).ok()?;
        let prompt = Located::new(&prompt, self.fragments.len());
        let in_both = |(position, span): (usize, &Span)| {
            let is_copy = |other: &&Span| other.fragment == span.fragment;
            let earlier_copies = prompt.spans[..position].iter().filter(is_copy).count();
            Some((span.bytes.end, self.located.spans.iter().filter(is_copy).nth(earlier_copies)?.bytes.end))
        };
        let (in_prompt, in_text) = prompt.spans.iter().enumerate().rev().find_map(in_both).unwrap_or_default();
        let shared = common_prefix(&prompt.text[in_prompt..], &self.located.text[in_text..]);
        Some(Agreement { end: in_text + shared, is_whole: in_prompt + shared == prompt.text.len() })
    }
}

pub(super) fn current_answer(messages: &[Value]) -> Option<usize> {
    let last = messages.iter().rposition(|message| message["role"] == "assistant" || message["role"] == "user")?;
    (messages[last]["role"] == "assistant").then_some(last)
}

/// Whether `written` has each letter and digit of `text` in turn, whatever was escaped between them.
fn has_all_of(written: &str, text: &str) -> bool {
    let mut written = written.chars();
    text.chars().filter(|c| c.is_alphanumeric()).all(|c| written.any(|other| other == c))
}
