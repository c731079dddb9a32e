//! Reads JSON Lines: one document or chat in each line that is not blank.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, Read};
use std::path::Path;
use std::sync::Arc;

use serde::de::{Deserialize, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value, json};

use super::ReadOptions;
use super::chunks::{Batcher, ChatLine};
use super::documents::missing_field;
use crate::chat::Chat;
use crate::error::{Error, Result};
use crate::files::BYTE_ORDER_MARK;
use crate::progress::Progress;

const MAX_LINE_BYTES: u64 = 1 << 28;
/// About a million tokens. A chat is rendered whole, in some tens of times its size.
const MAX_CHAT_BYTES: usize = 1 << 22;
/// The most lines or keys that a message names.
const NAMED: usize = 10;

/// What was in the files, and is not in the corpus.
#[derive(Default)]
pub(super) struct Omissions {
    pub marked_chats: u64,
    pub oversize_chats: u64,
    /// The first of those.
    oversize_lines: Vec<String>,
    /// Beside the messages of a chat.
    unused_keys: BTreeSet<String>,
}

pub(super) fn read(
    path: &Path,
    mut contents: impl BufRead,
    options: &ReadOptions,
    batcher: &mut Batcher,
    omissions: &mut Omissions,
) -> Result<()> {
    let (mut line, shared_path, field) = (Vec::new(), Arc::<Path>::from(path), options.field.as_deref());
    let is_first_edition = batcher.tokenizer.edition().is_first();
    for number in 1.. {
        line.clear();
        let length = contents.by_ref().take(MAX_LINE_BYTES + 1).read_until(b'\n', &mut line);
        match length.map_err(|cause| Error::reading(path, cause))? as u64 {
            0 => break,
            1..=MAX_LINE_BYTES => {}
            _ => return Err(Error::at_line(path, number, format_args!("is longer than {MAX_LINE_BYTES} bytes"))),
        }
        // Files that were joined keep their byte-order marks.
        let line = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&line).trim_ascii_end();
        if line.is_empty() {
            continue;
        }
        if line.len() > MAX_CHAT_BYTES && !is_first_edition && is_chat(line, field) {
            omissions.add_oversize(path, number);
            continue;
        }
        let bad = |problem| Error::at_line(path, number, problem);
        let mut keys = object(line).map_err(bad)?;
        let chat = match is_first_edition {
            true => Chat::take_in_first_edition(&mut keys, field),
            false => Chat::take(&mut keys, field, &options.drop_keys),
        };
        match chat.map_err(bad)? {
            Some(chat) if chat.teaches() => {
                if !is_first_edition {
                    chat.check_integers(line).map_err(bad)?;
                }
                omissions
                    .unused_keys
                    .extend(keys.into_iter().map(|(key, _)| key).take(NAMED - omissions.unused_keys.len()));
                batcher.push_chat(ChatLine { chat, path: shared_path.clone(), number }, line.len())?;
            }
            Some(_) => omissions.marked_chats += 1,
            None => {
                batcher.push(&text_of(keys, options.text_field()).map_err(bad)?)?;
                batcher.end_document()?;
            }
        }
    }
    Ok(())
}

impl Omissions {
    fn add_oversize(&mut self, path: &Path, number: u64) {
        self.oversize_chats += 1;
        if self.oversize_lines.len() < NAMED {
            self.oversize_lines.push(format!("{}:{number}", path.display()));
        }
    }

    pub fn report(&self, progress: &mut dyn Progress) {
        if let count @ 1.. = self.oversize_chats {
            let (lines, more) = (self.oversize_lines.join(", "), if count > NAMED as u64 { " and more" } else { "" });
            progress.warn(&format!("left out {count} chats of more than {} MiB: {lines}{more}", MAX_CHAT_BYTES >> 20));
        }
        if let count @ 1.. = self.marked_chats {
            progress.note(&format!("left out {count} chats in which every answer is marked not to be learned"));
        }
        if !self.unused_keys.is_empty() {
            progress.note(&format!(
                "these keys of the chats do not reach the model: {:.300}",
                format!("{:?}", self.unused_keys)
            ));
        }
    }
}

fn object(line: &[u8]) -> Result<Map<String, Value>, String> {
    const FORM: &str = "JSON Lines has one whole object on each line";
    match serde_json::from_slice(line) {
        Ok(Value::Object(keys)) => Ok(keys),
        Ok(_) => Err(format!("is not a JSON object; {FORM}")),
        Err(_) if str::from_utf8(line).is_err() => Err("is not UTF-8; save the file as UTF-8".into()),
        Err(cause) => Err(format!("is not JSON ({}); {FORM}", cause.to_string().replace("line 1 ", ""))),
    }
}

fn text_of(mut keys: Map<String, Value>, field: &str) -> Result<String, String> {
    match keys.swap_remove(field) {
        Some(Value::String(text)) => Ok(text),
        Some(other) => {
            Err(format!("its `{field}` is {:.40}, and not text; mend or remove the line", other.to_string()))
        }
        None => Err(missing_field(field, keys.keys().cloned())),
    }
}

/// Tells a chat from a document without holding either.
fn is_chat(line: &[u8], field: Option<&str>) -> bool {
    let keys = serde_json::from_slice::<BTreeMap<String, Outline>>(line).unwrap_or_default();
    Chat::is_in(&keys.into_iter().map(|(key, Outline(value))| (key, value)).collect(), field)
}

/// Stands for a value: null, a list that is empty or not, or anything else.
struct Outline(Value);

impl<'de> Deserialize<'de> for Outline {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Outline(true.into()))
    }
}

impl<'de> Visitor<'de> for Outline {
    type Value = Self;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(Self(Value::Null))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        let outline = if items.next_element::<IgnoredAny>()?.is_some() { json!([null]) } else { json!([]) };
        IgnoredAny.visit_seq(items).map(|_| Self(outline))
    }

    fn visit_map<A: MapAccess<'de>>(self, keys: A) -> Result<Self, A::Error> {
        IgnoredAny.visit_map(keys).map(|_| self)
    }

    fn visit_str<E>(self, _: &str) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_bool<E>(self, _: bool) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_u64<E>(self, _: u64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_i64<E>(self, _: i64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_f64<E>(self, _: f64) -> Result<Self, E> {
        Ok(self)
    }
}
