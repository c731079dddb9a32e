//! What the files beside a `tokenizer.json` say: its named tokens, its end token, further tokens and the chat template.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Map, Value};
use tokenizers::AddedToken;

use super::DEFINITION;
use crate::error::{Error, Result};
use crate::files::{Companions, read_json};

pub(super) const SETTINGS: &str = "tokenizer_config.json";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const ADDED_TOKENS: &str = "added_tokens.json";
pub(super) const TEMPLATE_FILE: &str = "chat_template.jinja";
/// Where tokenizers of other kinds have their tokens. We only pass them on.
pub(super) const VOCABULARIES: [&str; 4] = ["tokenizer.model", "tiktoken.model", "tekken.json", "vocab.json"];
const OTHERS: [&str; 5] = [SETTINGS, SPECIAL_TOKENS, ADDED_TOKENS, TEMPLATE_FILE, "merges.txt"];
/// In the order in which transformers gives ids to those that are new.
const NAMES: [&str; 7] = ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// The names of the files that go with a `tokenizer.json`.
pub(super) fn companion_names() -> impl Iterator<Item = &'static str> {
    OTHERS.into_iter().chain(VOCABULARIES)
}

pub(super) fn companions_in(folder: &Path) -> Result<Companions> {
    let mut files = Companions::default();
    companion_names().try_for_each(|name| files.take(name, &folder.join(name)))?;
    Ok(files)
}

/// The keys of a file of JSON, or none if it is absent.
fn keys_in(folder: &Path, name: &str) -> Result<Map<String, Value>> {
    let path = folder.join(name);
    if path.exists() { read_json(&path) } else { Ok(Map::new()) }
}

pub(super) fn keys_of(files: &Companions, name: &str) -> Map<String, Value> {
    files.get(name).and_then(|json| serde_json::from_slice(json).ok()).unwrap_or_default()
}

/// A token is written as a string, or as an object with its `content`.
fn content(token: &Value) -> Option<&str> {
    token.get("content").unwrap_or(token).as_str()
}

/// The texts of `bos_token` and its like, by those names.
pub(super) fn named_tokens(files: &Companions) -> Map<String, Value> {
    let keys = [SPECIAL_TOKENS, SETTINGS].into_iter().flat_map(|name| keys_of(files, name));
    let named = keys.filter(|(name, _)| name.ends_with("_token"));
    named.filter_map(|(name, token)| Some((name, content(&token)?.into()))).collect()
}

/// The `chat_template` of a file of settings, or of several the default.
pub(super) fn template_among(keys: &Map<String, Value>) -> Option<String> {
    let source = match keys.get("chat_template")? {
        Value::Array(several) => &several.iter().find(|one| one["name"] == "default")?["template"],
        only => only,
    };
    source.as_str().map(str::to_owned)
}

/// The `eos_token` that the files in `folder` name.
pub(super) fn end_token(tokenizer: &tokenizers::Tokenizer, folder: &Path) -> Result<Option<u32>> {
    for name in [SETTINGS, SPECIAL_TOKENS] {
        if let Some(token) = keys_in(folder, name)?.get("eos_token").and_then(content) {
            let problem = format_args!("its `eos_token` {token:?} is not in {DEFINITION}");
            return tokenizer.token_to_id(token).map(Some).ok_or_else(|| Error::in_file(&folder.join(name), problem));
        }
    }
    Ok(None)
}

/// The ids at which the model in `folder` stops, if there is one.
pub(super) fn model_end_tokens(folder: &Path) -> Vec<u32> {
    let mut ids = Vec::new();
    for name in ["config.json", "generation_config.json"] {
        // A config that is damaged is reported by whoever needs the model.
        match keys_in(folder, name).unwrap_or_default().swap_remove("eos_token_id") {
            Some(Value::Array(several)) => ids.extend(several),
            only => ids.extend(only),
        }
    }
    ids.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect()
}

/// Adds the tokens that only the files in `folder` name, as transformers does, and gives their ids.
pub(super) fn add_tokens(tokenizer: &mut tokenizers::Tokenizer, folder: &Path) -> Result<BTreeMap<String, u32>> {
    let (settings, special) = (keys_in(folder, SETTINGS)?, keys_in(folder, SPECIAL_TOKENS)?);
    let mut numbered = BTreeMap::new();
    if let Some(Value::Object(tokens)) = settings.get("added_tokens_decoder") {
        numbered.extend(tokens.iter().filter_map(|(id, token)| Some((id.parse().ok()?, added_token(token, false)?))));
    } else {
        let tokens = keys_in(folder, ADDED_TOKENS)?.into_iter();
        numbered.extend(tokens.filter_map(|(text, id)| Some((id.as_u64()?, AddedToken::from(text, false)))));
    }
    let listed = [&settings, &special].into_iter().flat_map(|keys| {
        let lists = ["additional_special_tokens", "extra_special_tokens"].map(|name| keys.get(name)?.as_array());
        NAMES.iter().filter_map(|name| keys.get(*name)).chain(lists.into_iter().flatten().flatten())
    });
    let named = listed.filter_map(|token| added_token(token, true));

    let known = tokenizer.get_added_vocabulary().get_vocab();
    let mut new: Vec<_> = numbered.values().cloned().chain(named).collect();
    new.retain(|token| !token.content.is_empty() && !known.contains_key(&token.content));
    tokenizer.add_tokens(new.clone()).map_err(|cause| Error::in_file(&folder.join(SETTINGS), cause))?;
    let id = |token: AddedToken| tokenizer.token_to_id(&token.content).map(|id| (token.content, id));
    let ids: BTreeMap<_, _> = new.into_iter().filter_map(id).collect();
    for (stated, token) in numbered {
        if let Some(id) = ids.get(&token.content).filter(|&&id| u64::from(id) != stated) {
            let problem = format_args!(
                "gives {:?} the id {stated}, and its {DEFINITION} makes that {id}; save the tokenizer again",
                token.content
            );
            return Err(Error::in_file(folder, problem));
        }
    }
    Ok(ids)
}

fn added_token(token: &Value, is_named: bool) -> Option<AddedToken> {
    let (is_set, special) = (|flag: &str| token[flag] == true, is_named || token["special"] == true);
    let added =
        AddedToken::from(content(token)?, special).normalized(token["normalized"].as_bool().unwrap_or(!special));
    Some(added.single_word(is_set("single_word")).lstrip(is_set("lstrip")).rstrip(is_set("rstrip")))
}
