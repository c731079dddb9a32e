//! The forms in which one chat can be given to a template. They say the same, and each template takes only some.

use serde_json::{Value, json};

use super::keys::REASONING;
use super::python::Style;
use super::record::Chat;
use super::template::jinja;

#[derive(Clone, Copy, Default)]
pub(super) struct Form {
    /// Whether the arguments of calls are strings of JSON, as DeepSeek's templates need, and not objects.
    pub arguments_as_text: bool,
    /// What stands for the `content` of a message that only calls tools.
    no_content: NoContent,
    /// Whether the last answer's reasoning tags are hidden, from a template that would cut the reasoning out.
    pub hides_tags: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum NoContent {
    #[default]
    AsGiven,
    Empty,
    Null,
}

impl Form {
    /// Those that differ for `chat`, with that of transformers and servers first.
    pub fn all(chat: &Chat, has_tags: bool) -> Vec<Self> {
        let has_calls = chat.messages.iter().any(|message| !calls(message).is_empty());
        let lacks_content = chat.messages.iter().any(only_calls);
        let mut forms = Vec::new();
        for arguments_as_text in [false, true].into_iter().filter(|&as_text| has_calls || !as_text) {
            let kinds = [NoContent::AsGiven, NoContent::Empty, NoContent::Null];
            for &no_content in &kinds[..if lacks_content { kinds.len() } else { 1 }] {
                forms.push(Self { arguments_as_text, no_content, hides_tags: false });
                forms.extend(has_tags.then_some(Self { arguments_as_text, no_content, hides_tags: true }));
            }
        }
        forms
    }

    /// A message in this form, with its reasoning under the key that the template reads.
    pub fn apply(self, message: &Value, reasoning_key: Option<&str>) -> Value {
        let mut message = message.clone();
        match self.no_content {
            NoContent::Empty if only_calls(&message) => message["content"] = "".into(),
            NoContent::Null if only_calls(&message) => message["content"] = Value::Null,
            _ => {}
        }
        for call in message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
            let function = if call["function"].is_object() { &mut call["function"] } else { call };
            if let Some(arguments) = function.get_mut("arguments") {
                self.convert(arguments);
            }
        }
        if let (Some(wanted), Value::Object(keys)) = (reasoning_key, &mut message) {
            for key in REASONING.into_iter().filter(|&key| key != wanted) {
                let is_free = keys.get(wanted).is_none_or(|there| there == "" || Some(there) == keys.get(key));
                if is_free && keys.get(key).is_some_and(Value::is_string) {
                    let reasoning = keys.shift_remove(key);
                    keys.insert(wanted.into(), reasoning.into());
                }
            }
        }
        message
    }

    fn convert(self, arguments: &mut Value) {
        match &*arguments {
            Value::String(text) if !self.arguments_as_text => *arguments = parse(text).unwrap_or(arguments.clone()),
            Value::Object(_) if self.arguments_as_text => {
                *arguments = Style::default().dumps(&jinja(arguments)).map_or(arguments.clone(), Value::from);
            }
            _ => {}
        }
    }
}

/// The object in a string of JSON, which some datasets have encoded twice.
fn parse(text: &str) -> Option<Value> {
    match serde_json::from_str(text) {
        _ if text.trim().is_empty() => Some(json!({})),
        Ok(Value::String(inner)) => parse(&inner),
        parsed => parsed.ok().filter(Value::is_object),
    }
}

pub(super) fn calls(message: &Value) -> &[Value] {
    message["tool_calls"].as_array().map_or(&[], Vec::as_slice)
}

/// The object of a call or a tool that has its `name`.
pub(super) fn function(call: &Value) -> &Value {
    call.get("function").filter(|function| function.is_object()).unwrap_or(call)
}

fn only_calls(message: &Value) -> bool {
    !calls(message).is_empty() && (message["content"].is_null() || message["content"] == "")
}
