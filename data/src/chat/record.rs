//! The ways in which a line of JSON holds a chat.

use serde_json::{Map, Value, json};

/// The field that holds the text of a record unless another is named.
pub(crate) const DEFAULT_FIELD: &str = "text";

/// A conversation, with the tools that it may use.
pub struct Chat {
    pub(super) messages: Vec<Value>,
    /// Null without any.
    pub(super) tools: Value,
    /// The messages at the start that are only context, even if they are the assistant's.
    pub(super) given: usize,
}

impl Chat {
    /// Of roles with their texts.
    pub fn of(messages: &[(&str, &str)]) -> Self {
        let messages = messages.iter().map(|&(role, text)| message(role, text)).collect();
        Self { messages, tools: Value::Null, given: 0 }
    }

    /// The chat in a record, unless it has none, or has text in `field`. No other key stands in for a field that was named.
    pub(crate) fn take(keys: &mut Map<String, Value>, field: &str) -> Result<Option<Self>, String> {
        let has = |key| keys.get(key).is_some_and(|value: &Value| !value.is_null());
        let parts: &[(&str, Option<&str>)] = match keys.get(field) {
            Some(Value::Array(_)) => &[(field, None)],
            _ if has(field) || field != DEFAULT_FIELD => return Ok(None),
            _ if has("messages") => &[("messages", None)],
            _ if ["prompt", "completion"].iter().all(|&key| keys.contains_key(key)) => {
                &[("prompt", Some("user")), ("completion", Some("assistant"))]
            }
            _ => return Ok(None),
        };
        let mut chat = Self { tools: keys.swap_remove("tools").unwrap_or_default(), ..Self::of(&[]) };
        for &(key, role) in parts {
            chat.given = chat.messages.len();
            match (keys.swap_remove(key).unwrap_or_default(), role) {
                (Value::Array(messages), _) if messages.iter().all(is_message) => chat.messages.extend(messages),
                (Value::String(text), Some(role)) => chat.messages.push(message(role, &text)),
                (other, _) => {
                    let start = other.to_string();
                    return Err(format!("its `{key}` is {start:.60}, and not messages with a `role` and a `content`"));
                }
            }
        }
        chat.messages.iter_mut().try_for_each(|message| check(message).and_then(|()| join_parts(message)))?;
        if !(chat.tools.is_null() || chat.tools.is_array()) {
            return Err(format!("its `tools` is {:.40}, and not a list", chat.tools.to_string()));
        }
        let has_system_key = keys.get("system").is_some_and(|text| !text.is_null() && text != "");
        if has_system_key && chat.messages.iter().all(|message| message["role"] != "system") {
            return Err("has a `system`, which would be left out; make it the first message, with that `role`".into());
        }
        if chat.answers().next().is_none() {
            return Err("has no message whose `role` is \"assistant\" to learn from; mend or remove the line".into());
        }
        Ok(Some(chat))
    }

    pub(super) fn roles(&self) -> impl Iterator<Item = &str> {
        self.messages.iter().map(|message| message["role"].as_str().unwrap_or_default())
    }

    pub(super) fn tool_names(&self) -> impl Iterator<Item = &str> {
        let tools = self.tools.as_array().into_iter().flatten();
        tools.filter_map(|tool| tool.get("function").unwrap_or(tool)["name"].as_str())
    }

    /// The messages without their `tool_calls`, if any has one.
    pub(super) fn without_calls(&self) -> Option<Vec<Value>> {
        let calls = |message: &Value| !message["tool_calls"][0].is_null();
        let mut messages = self.messages.iter().any(calls).then(|| self.messages.clone())?;
        for message in messages.iter_mut().filter_map(Value::as_object_mut) {
            message.swap_remove("tool_calls");
        }
        Some(messages)
    }

    /// The indices of the messages to learn.
    pub(super) fn answers(&self) -> impl Iterator<Item = usize> {
        let is_answer = |message: &Value| message["role"] == "assistant" && message["weight"] != 0.0;
        (self.given..self.messages.len()).filter(move |&index| is_answer(&self.messages[index]))
    }
}

pub(super) fn message(role: &str, text: &str) -> Value {
    json!({"role": role, "content": text})
}

/// Refuses a message that would be learned otherwise than its writer meant.
fn check(message: &Value) -> Result<(), String> {
    let (role, weight) = (message["role"].as_str().unwrap_or_default(), &message["weight"]);
    if role != "assistant" && role.trim().eq_ignore_ascii_case("assistant") {
        return Err(format!("has the `role` {role:?}, which would not be learned; write \"assistant\""));
    }
    if !(weight.is_null() || *weight == 0.0 || *weight == 1.0) {
        return Err(format!("has the `weight` {:.40}; give 1 to learn a message, or 0 not to", weight.to_string()));
    }
    Ok(())
}

/// Makes one text of a `content` in parts, as vLLM does. Most templates would print the list, or leave it out.
fn join_parts(message: &mut Value) -> Result<(), String> {
    let Value::Array(parts) = &message["content"] else { return Ok(()) };
    let texts = parts.iter().map(|part| {
        let text = part.get("text").unwrap_or(part).as_str();
        text.ok_or_else(|| format!("has {:.60} in a `content`, and only text can be learned", part.to_string()))
    });
    message["content"] = texts.collect::<Result<Vec<_>, _>>()?.join("\n").into();
    Ok(())
}

fn is_message(message: &Value) -> bool {
    let content = &message["content"];
    message["role"].is_string() && (content.is_string() || content.is_array() || message["tool_calls"].is_array())
}
