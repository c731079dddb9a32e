//! What the other keys of a record or a message mean, as published datasets and other trainers use them.

use crate::setting::DROP_KEYS;
use serde_json::{Map, Value};

/// Where a message has its reasoning.
pub(super) const REASONING: [&str; 4] = ["reasoning_content", "reasoning", "thinking", "thought"];
/// Marks that are true or 1 on what is to be learned.
const LEARN: [&str; 14] = [
    "weight",
    "train",
    "training",
    "trainable",
    "train_on",
    "should_train",
    "learn",
    "loss",
    "compute_loss",
    "loss_mask",
    "step_loss_mask",
    "loss_weight",
    "loss_scale",
    "kto_tag",
];
/// Marks that are true or 1 on what is not.
const IGNORE: [&str; 4] = ["masked", "ignore", "skip", "no_loss"];
/// Marks whose sense differs among trainers, or that single out parts of a text.
const UNCLEAR: [&str; 3] = ["mask", "train_detail", "training_detail"];
/// Keys that are a part of the conversation, however short they are.
const CONTENT: [&str; 30] = [
    "system",
    "system_prompt",
    "system_message",
    "instruction",
    "instructions",
    "prompt",
    "question",
    "query",
    "input",
    "inputs",
    "context",
    "passage",
    "document",
    "documents",
    "history",
    "functions",
    "function_call",
    "function_calls",
    "tool_calls",
    "tool_responses",
    "completion",
    "response",
    "output",
    "refusal",
    "image",
    "images",
    "audio",
    "video",
    "chat_template_kwargs",
    "enable_thinking",
];
/// Under any other key, a text of so many words is no label.
const PROSE_WORDS: usize = 8;

/// Whether a record or a message has no mark against learning it.
pub(super) fn is_learned(keys: &Map<String, Value>) -> Result<bool, String> {
    let mut is_learned = true;
    for (key, value) in keys.iter().filter(|(_, value)| !value.is_null()) {
        let flag = value.as_bool().or((*value == 0.0 || *value == 1.0).then(|| *value == 1.0));
        let verdict = match &key[..] {
            key if LEARN.contains(&key) => flag,
            key if IGNORE.contains(&key) => flag.map(|flag| !flag),
            key if UNCLEAR.contains(&key) => None,
            // It may also be a class, and then 0 is no worse than another.
            "label" if value.is_boolean() => flag,
            "label" if flag == Some(false) || value.as_str().is_some_and(|text| text.eq_ignore_ascii_case("false")) => {
                None
            }
            _ => continue,
        };
        is_learned &= verdict.ok_or_else(|| {
            format!(
                "has the `{key}` {:.40}; give a `weight` of 1 to learn a message or 0 not to, or give {DROP_KEYS} {key}",
                value.to_string()
            )
        })?;
    }
    Ok(is_learned)
}

/// Whether a model would miss this, unlike an id or the name of a source.
pub(super) fn carries_content(key: &str, value: &Value) -> bool {
    let is_named = CONTENT.contains(&key) || REASONING.contains(&key);
    match value {
        Value::Null => false,
        Value::String(text) => text.split_whitespace().nth(if is_named { 0 } else { PROSE_WORDS - 1 }).is_some(),
        Value::Array(items) => is_named && !items.is_empty(),
        Value::Object(keys) => is_named && keys.values().any(|value| !value.is_null()),
        _ => is_named,
    }
}

/// The values at any depth that are neither lists nor objects.
pub(super) fn leaves(value: &Value) -> Vec<&Value> {
    match value {
        Value::Array(items) => items.iter().flat_map(leaves).collect(),
        Value::Object(keys) => keys.values().flat_map(leaves).collect(),
        leaf => vec![leaf],
    }
}

pub(super) fn strings(value: &Value) -> Vec<&str> {
    leaves(value).into_iter().filter_map(Value::as_str).collect()
}
