//! Finds what a chat says in what its template writes.
//!
//! The chat is rendered twice: as it is, and with a pair of markers around each fragment of its texts. If the second
//! text without its markers is the first, they have changed nothing, and show where each fragment went. Markers are
//! digits, which no filter or escape alters. They stay inside white space and between the template's delimiters, so
//! that trimming and splitting keep them.

use std::ops::Range;

use aho_corasick::AhoCorasick;
use serde_json::{Map, Value};

use super::forms::Form;
use super::keys::{REASONING, carries_content};

/// The start of every marker. Its first digit occurs nowhere else in one, so digits beside it make no other.
const PREFIX: &str = "97310582640173";
/// After the prefix come a kind, and the number of a fragment in octal.
const OPEN: u8 = b'1';
const CLOSE: u8 = b'2';
const HIDE: u8 = b'3';
const NUMBER_DIGITS: usize = 8;

/// A stretch of one of the chat's strings.
pub(super) struct Fragment<'a> {
    pub text: &'a str,
    /// The delimiters and white space before it, if it is the first of its string.
    pub lead: &'a str,
    /// `None` in the list of tools.
    pub message: Option<usize>,
    /// The message's key that holds it.
    pub key: &'a str,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Content,
    /// Under a key of its own, or before a reasoning tag.
    Reasoning,
    /// Arguments as a string of JSON, which must be neither quoted nor escaped.
    Json,
    /// A control token in a name, an id or a schema, the rest of which the template may compute with.
    Spelling,
}

/// The strings that matter to one template.
pub(super) struct Patterns {
    /// Where it cuts or tests the text of any message.
    pub delimiters: AhoCorasick,
    /// Those and the reasoning tags, for the assistant's text.
    pub answer_delimiters: AhoCorasick,
    pub reasoning_tags: Vec<String>,
    pub control_tokens: AhoCorasick,
}

/// Marks the messages of one chat.
pub(super) struct Marker<'a> {
    patterns: &'a Patterns,
    form: Form,
    pub fragments: Vec<Fragment<'a>>,
    message: Option<usize>,
    key: &'a str,
}

/// A text without its markers.
pub(super) struct Located {
    pub text: String,
    /// The fragments that came through whole, in the order of the text.
    pub spans: Vec<Span>,
}

pub(super) struct Span {
    pub fragment: usize,
    pub bytes: Range<usize>,
}

impl<'a> Marker<'a> {
    pub fn new(patterns: &'a Patterns, form: Form) -> Self {
        Self { patterns, form, fragments: Vec::new(), message: None, key: "tools" }
    }

    pub fn tools(&mut self, tools: &'a Value) -> Value {
        (self.message, self.key) = (None, "tools");
        self.value(tools, Kind::Spelling)
    }

    pub fn message(&mut self, index: usize, message: &'a Value, hides_tags: bool) -> Value {
        let mut marked = Map::new();
        for (key, value) in message.as_object().into_iter().flatten() {
            (self.message, self.key) = (Some(index), key);
            let value = match (&key[..], value) {
                ("content", Value::String(text)) if message["role"] == "assistant" => {
                    self.answer(text, hides_tags).into()
                }
                ("tool_calls", _) => self.value(value, Kind::Spelling),
                (key, _) if REASONING.contains(&key) => self.value(value, Kind::Reasoning),
                (key, _) if key == "content" || carries_content(key, value) => self.value(value, Kind::Content),
                _ => self.value(value, Kind::Spelling),
            };
            marked.insert(key.clone(), value);
        }
        marked.into()
    }

    fn value(&mut self, value: &'a Value, kind: Kind) -> Value {
        match value {
            Value::String(text) => self.string(text, kind).into(),
            Value::Array(items) => items.iter().map(|item| self.value(item, kind)).collect(),
            Value::Object(keys) => {
                let entry = |(key, value): (&'a String, &'a Value)| {
                    let in_call = kind == Kind::Spelling && self.key == "tool_calls";
                    let inner = match in_call && matches!(&key[..], "arguments" | "parameters") {
                        true if self.form.arguments_as_text || value.is_string() => Kind::Json,
                        true => Kind::Content,
                        false => kind,
                    };
                    (self.string(key, Kind::Spelling), self.value(value, inner))
                };
                keys.iter().map(entry).collect()
            }
            other => other.clone(),
        }
    }

    fn string(&mut self, text: &'a str, kind: Kind) -> String {
        let (mut marked, mut done) = (String::new(), 0);
        let finder = if kind == Kind::Spelling { &self.patterns.control_tokens } else { &self.patterns.delimiters };
        for found in finder.find_iter(text) {
            if kind == Kind::Spelling {
                marked += &text[done..found.start()];
                self.enclose(text, found.range(), kind, &mut marked);
            } else {
                self.enclose(text, done..found.start(), kind, &mut marked);
                marked += &text[found.range()];
            }
            done = found.end();
        }
        match kind {
            Kind::Spelling => marked += &text[done..],
            _ => self.enclose(text, done..text.len(), kind, &mut marked),
        }
        marked
    }

    /// The assistant's text, in which all before the last reasoning tag is reasoning.
    fn answer(&mut self, text: &'a str, hides_tags: bool) -> String {
        let (mut marked, mut done) = (String::new(), 0);
        let last_tag = self.patterns.reasoning_tags.iter().filter_map(|tag| text.rfind(tag)).max();
        for found in self.patterns.answer_delimiters.find_iter(text) {
            let kind = if Some(found.start()) <= last_tag { Kind::Reasoning } else { Kind::Content };
            self.enclose(text, done..found.start(), kind, &mut marked);
            marked += &if hides_tags { self.patterns.hide(&text[found.range()]) } else { text[found.range()].into() };
            done = found.end();
        }
        self.enclose(text, done..text.len(), Kind::Content, &mut marked);
        marked
    }

    /// Appends some `bytes` of a string, as a fragment unless they are blank.
    fn enclose(&mut self, string: &'a str, bytes: Range<usize>, kind: Kind, marked: &mut String) {
        // Python's `strip` takes these four for white space too.
        let is_space = |c: char| c.is_whitespace() || ('\x1C'..='\x1F').contains(&c);
        let part = &string[bytes.clone()];
        let (text, indent) = (part.trim_matches(is_space), part.len() - part.trim_start_matches(is_space).len());
        if text.is_empty() {
            return marked.push_str(part);
        }
        let (number, is_first) = (self.fragments.len(), marked.len() == bytes.start);
        let lead = if is_first && kind != Kind::Spelling { string[..bytes.start + indent].trim_start() } else { "" };
        let parts =
            [&part[..indent], &marker(OPEN, number), text, &marker(CLOSE, number), &part[indent + text.len()..]];
        marked.extend(parts);
        self.fragments.push(Fragment { text, lead, message: self.message, key: self.key, kind });
    }
}

impl Patterns {
    pub fn has_reasoning_tag(&self, text: &str) -> bool {
        self.reasoning_tags.iter().any(|tag| text.contains(tag))
    }

    /// `text` with a marker inside each reasoning tag, so that the template does not see it.
    pub fn hide(&self, text: &str) -> String {
        self.reasoning_tags.iter().fold(text.to_owned(), |text, tag| {
            let (first, rest) = tag.split_at(tag.ceil_char_boundary(1));
            text.replace(tag, &[first, &marker(HIDE, 0), rest].concat())
        })
    }
}

fn marker(kind: u8, number: usize) -> String {
    format!("{PREFIX}{}{number:0NUMBER_DIGITS$o}", char::from(kind))
}

impl Located {
    /// From a text with the markers of so many `fragments`.
    pub fn new(marked: &str, fragments: usize) -> Self {
        let (mut parts, mut spans, mut open) = (marked.split(PREFIX), Vec::new(), None);
        let mut text = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            let number = part.get(1..=NUMBER_DIGITS).and_then(|digits| usize::from_str_radix(digits, 8).ok());
            match (part.bytes().next(), number.filter(|&number| number < fragments.max(1))) {
                (Some(OPEN), Some(fragment)) => open = Some((fragment, text.len())),
                (Some(CLOSE), Some(fragment)) => {
                    let start = open.take().filter(|&(opened, _)| opened == fragment);
                    spans.extend(start.map(|(_, start)| Span { fragment, bytes: start..text.len() }));
                }
                (Some(HIDE), Some(0)) => {}
                // The chat has these digits itself.
                _ => {
                    text.extend([PREFIX, part]);
                    continue;
                }
            }
            text += &part[1 + NUMBER_DIGITS..];
        }
        Self { text, spans }
    }

    /// Whether any of these bytes came from the chat.
    pub fn has_fragment_in(&self, bytes: Range<usize>) -> bool {
        let next = self.spans.partition_point(|span| span.bytes.end <= bytes.start);
        self.spans.get(next).is_some_and(|span| span.bytes.start < bytes.end)
    }
}
