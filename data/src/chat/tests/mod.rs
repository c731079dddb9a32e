//! The rule of the loss mask, on single chats and on random ones.

mod cases;
mod random;

use std::fs;
use std::path::{Path, PathBuf};

use regex::Regex;
use serde_json::{Value, json};

use super::{Chat, ChatFormat, Encoded};
use crate::tokenizer::Tokenizer;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/chats").join(name)
}

fn read(name: &str) -> String {
    fs::read_to_string(fixture(name)).unwrap()
}

/// Writes the fixture's tokenizer of bytes into `folder`, with `template` and these further `settings`.
fn tokenizer_with(folder: &Path, template: &str, mut settings: Value) -> Tokenizer {
    settings["eos_token"] = "<end>".into();
    settings["chat_template"] = template.into();
    fs::create_dir_all(folder).unwrap();
    fs::write(folder.join("tokenizer.json"), read("tokenizer/tokenizer.json")).unwrap();
    fs::write(folder.join("tokenizer_config.json"), settings.to_string()).unwrap();
    Tokenizer::of_model(folder).unwrap()
}

/// The same with a token for each tag in the template. As in published tokenizers, those of XML are not special.
fn tokenizer_for(folder: &Path, template: &str) -> Tokenizer {
    let tags = Regex::new(r#"<[|｜][^\s<>'~+]+>|<\w+\|>|\[/?[A-Z_]{3,}\]|</?[a-z_]{3,}>"#).unwrap();
    let mut tags: Vec<_> = tags.find_iter(template).map(|tag| tag.as_str()).chain(["<|begin|>"]).collect();
    tags.sort_unstable();
    tags.dedup();
    tags.retain(|tag| !["<user>", "<bot>", "<end>", "<call>", "<result>"].contains(tag));
    let token = |tag: &str| json!({"content": tag, "special": tag.contains(['|', '[']), "normalized": false});
    let tokens: Value = tags.iter().zip(261..).map(|(tag, id)| (id.to_string(), token(tag))).collect();
    tokenizer_with(folder, template, json!({"added_tokens_decoder": tokens, "bos_token": "<|begin|>"}))
}

/// `None` for a chat that is left out.
fn encode(format: &ChatFormat, record: &Value, drop_keys: &[String]) -> Result<Option<Encoded>, String> {
    let chat = Chat::take(&mut record.as_object().unwrap().clone(), None, drop_keys)?.unwrap();
    chat.teaches().then(|| format.encode(&chat)).transpose()
}

/// The ids of each stretch that is under the loss.
fn learned_ids(Encoded { ids, mask }: &Encoded) -> Vec<Vec<u32>> {
    let tokens: Vec<_> = ids.iter().zip(mask).collect();
    let stretches = tokens.chunk_by(|a, b| a.1 == b.1).filter(|stretch| *stretch[0].1);
    stretches.map(|stretch| stretch.iter().map(|&(&id, _)| id).collect()).collect()
}

fn learned_texts(tokenizer: &Tokenizer, encoded: &Encoded) -> Vec<String> {
    learned_ids(encoded).iter().map(|ids| tokenizer.decode_all(ids).unwrap()).collect()
}
