//! From a chat to its tokens, and to which of them the assistant wrote.
//!
//! Most templates do not mark the assistant's part, and some rewrite a turn once others follow it, so the start of a
//! chat need not render to the start of its text. A turn is therefore found in the whole text: it is what changes when
//! that one message is replaced.

mod record;
mod template;

use std::iter::zip;
use std::ops::Range;

use serde_json::Value;

pub use self::record::Chat;
pub(crate) use self::record::DEFAULT_FIELD;
use self::record::message;
use self::template::Template;
use crate::error::{Error, Result, refuse};
use crate::tokenizer::Tokenizer;

/// A text that no message begins or ends with. Unicode keeps this character for a program's own use.
const STAND_IN: &str = "\u{10FFFF}";

/// A tokenizer with its chat template.
pub struct ChatFormat<'a> {
    tokenizer: &'a Tokenizer,
    template: Template,
    /// The text after which the assistant is asked to write.
    cue: String,
}

pub(crate) struct Rendered {
    pub ids: Vec<u32>,
    /// For each token, whether it is one to predict.
    pub learned: Vec<bool>,
    /// Whether the chat has tools, or calls of them, that its text lacks.
    pub lacks_tools: bool,
}

impl<'a> ChatFormat<'a> {
    /// Refuses a tokenizer without a template that works.
    pub fn new(tokenizer: &'a Tokenizer) -> Result<Self> {
        let Some(source) = tokenizer.chat_template() else {
            match tokenizer.is_bytes() {
                true => refuse!("chats need a tokenizer with a chat template; give --tokenizer"),
                false => refuse!("the model has no chat template; give one with --chat-template"),
            }
        };
        let template = Template::new(&source, tokenizer.named_tokens()).map_err(Error::Input)?;
        let question = |cued| template.render(&[message("user", "Hello")], &Value::Null, cued).map_err(Error::Input);
        let (bare, cued) = (question(false)?, question(true)?);
        Ok(Self { tokenizer, template, cue: cued[difference(&cued, &bare).start..].to_owned() })
    }

    /// The tokens after which the assistant's answer comes.
    pub fn prompt(&self, chat: &Chat) -> Result<Vec<u32>> {
        self.tokenizer.encode_bare(&self.template.render(&chat.messages, &chat.tools, true).map_err(Error::Input)?)
    }

    /// The token with which the assistant ends its turn.
    pub fn end_of_turn(&self) -> Result<Option<u32>> {
        let Rendered { ids, learned, .. } = self.render(&Chat::of(&[("user", "Hello"), ("assistant", "Hello")]))?;
        Ok(zip(ids, learned).rfind(|&(_, learned)| learned).map(|(id, _)| id))
    }

    pub(crate) fn render(&self, chat: &Chat) -> Result<Rendered> {
        let render = |messages: &[Value]| self.template.render(messages, &chat.tools, false).map_err(Error::Input);
        let (text, mut messages) = (render(&chat.messages)?, chat.messages.clone());
        let mut with_stand_in = |index: usize, role: &str| {
            let own = std::mem::replace(&mut messages[index], message(role, STAND_IN));
            let other = render(&messages);
            messages[index] = own;
            other
        };
        // Many templates pass over a role that they do not know, and the model would learn answers to nothing.
        for (index, role) in chat.roles().enumerate().filter(|(_, role)| !matches!(*role, "user" | "assistant")) {
            if with_stand_in(index, role).is_ok_and(|other| other == text) {
                refuse!(
                    "the chat template leaves out a message of {role:?}; change its `role`, or the --chat-template"
                );
            }
        }
        // The template has put the beginning token there, if the model wants one.
        let (ids, spans) = self.tokenizer.encode_with_spans(&text)?;
        let (mut learned, mut done) = (vec![false; ids.len()], 0);
        for index in chat.answers() {
            let other = with_stand_in(index, "assistant")?;
            if other == text {
                continue;
            }
            let Range { start, end } = difference(&text, &other);
            // What the template puts between the cue and the message, the model must write too.
            let cue = text[..start].rfind(&self.cue).filter(|&at| at >= done);
            let start = cue.map_or(start, |at| at + self.cue.len());
            let token_at = |byte: usize| spans.partition_point(|&(_, end)| end <= byte);
            let last = token_at(text.len() - text[end..].trim_start().len());
            if !ids.get(last).is_some_and(|&id| self.tokenizer.is_added(id)) {
                refuse!(
                    "the chat template follows the assistant's turn with {:?}, and not with a special token, so the \
                     model would not learn to stop; give a --chat-template that does",
                    text[end..].chars().take(20).collect::<String>()
                );
            }
            learned[token_at(start)..=last].fill(true);
            done = spans[last].1;
        }
        // Nothing comes before the first token to predict it from.
        if !learned.iter().skip(1).any(|&learned| learned) {
            refuse!("the chat template leaves out all that the assistant says");
        }
        Ok(Rendered { ids, learned, lacks_tools: self.leaves_out_tools(chat, &text) })
    }

    /// Tools count as there if `text` names them, since many chats repeat them in a system message.
    fn leaves_out_tools(&self, chat: &Chat, text: &str) -> bool {
        let is_same = |messages: Vec<_>| self.template.render(&messages, &chat.tools, false).is_ok_and(|t| t == text);
        chat.tool_names().any(|name| !text.contains(name)) || chat.without_calls().is_some_and(is_same)
    }
}

/// The bytes of `text` between the start and the end that it has in common with `other`.
fn difference(text: &str, other: &str) -> Range<usize> {
    let start = common_bytes(text.chars(), other.chars());
    start..text.len() - common_bytes(text[start..].chars().rev(), other[start..].chars().rev())
}

fn common_bytes(a: impl Iterator<Item = char>, b: impl Iterator<Item = char>) -> usize {
    zip(a, b).take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8()).sum()
}
