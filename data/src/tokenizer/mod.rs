//! Text to token ids and back.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};
use tokenizers::{Encoding, Offsets, Token};

use crate::error::{Error, Result, refuse};
use crate::files::{Companions, read_json, read_json_bytes};
use crate::hub::{Snapshot, means_hub};
use crate::progress::Progress;

const DEFINITION: &str = "tokenizer.json";
const SETTINGS: &str = "tokenizer_config.json";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const CHAT_TEMPLATE: &str = "chat_template.jinja";
/// The files beside the definition that hold the end token and the chat template, or the vocabulary for other programs.
const COMPANIONS: [&str; 7] =
    [SETTINGS, SPECIAL_TOKENS, CHAT_TEMPLATE, "added_tokens.json", "vocab.json", "merges.txt", "tokenizer.model"];
/// Where tokenizers of older kinds have their tokens.
const VOCABULARIES: [&str; 2] = ["tokenizer.model", "vocab.json"];

/// A Hugging Face `tokenizer.json`, or by default one token for each byte.
#[derive(Default)]
pub struct Tokenizer {
    trained: Option<Trained>,
    /// The files of a pretrained model's tokenizer that has no `tokenizer.json`. Other programs can read them.
    unread: Companions,
}

struct Trained {
    tokenizer: tokenizers::Tokenizer,
    path: PathBuf,
    hash: TokenizerHash,
    files: Companions,
}

/// All that decides the ids of a document.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct TokenizerHash {
    /// Of `tokenizer.json`.
    sha256: String,
    end_token: Option<u32>,
}

impl Tokenizer {
    /// Opens a `tokenizer.json`, a folder that has one, or a model on the hub.
    pub fn open(name: &str, progress: &mut dyn Progress) -> Result<Self> {
        let path = Path::new(name);
        if path.is_dir() {
            Self::read(&path.join(DEFINITION))
        } else if means_hub(name) {
            let snapshot = Snapshot::open(name, DEFINITION, progress)?;
            Self::fetch(&snapshot, progress)?;
            Self::read(&snapshot.folder().join(DEFINITION))
        } else {
            Self::read(path)
        }
    }

    /// Downloads the files of a tokenizer.
    pub fn fetch(snapshot: &Snapshot, progress: &mut dyn Progress) -> Result<()> {
        [DEFINITION].iter().chain(&COMPANIONS).try_for_each(|file| snapshot.fetch(file, progress).map(drop))
    }

    /// The tokenizer of a model's folder, or bytes if it has none.
    pub fn of_model(folder: &Path) -> Result<Self> {
        let path = folder.join(DEFINITION);
        if path.exists() { Self::read(&path) } else { Ok(Self::default()) }
    }

    /// The same for pretrained weights, whose tokenizer may be of a kind that cannot be read.
    pub fn of_pretrained(folder: &Path) -> Result<Self> {
        let tokenizer = Self::of_model(folder)?;
        if tokenizer.is_bytes() {
            Ok(Self { trained: None, unread: Self::companions_in(folder)? })
        } else {
            Ok(tokenizer)
        }
    }

    /// To be asked before text is read. Bytes are refused for a model that has a tokenizer of another kind, and get a
    /// note if it has more tokens than there are bytes.
    pub fn check(&self, vocab: usize, progress: &mut dyn Progress) -> Result<()> {
        if let Some(name) = VOCABULARIES.into_iter().find(|name| self.unread.get(name).is_some()) {
            refuse!(
                "the model's tokenizer is a {name}, and only a tokenizer.json can be read; transformers' \
                 `AutoTokenizer.from_pretrained(MODEL).save_pretrained(DIR)` writes one for --tokenizer"
            );
        }
        if self.is_bytes() && vocab > 256 {
            progress.note("the model has no tokenizer.json, so text is read as bytes; --tokenizer names one");
        }
        Ok(())
    }

    fn read(path: &Path) -> Result<Self> {
        let invalid = |cause| Error::in_file(path, format_args!("is not a Hugging Face tokenizer.json: {cause}"));
        let definition = read_json_bytes(path)?;
        let mut tokenizer = tokenizers::Tokenizer::from_bytes(&definition).map_err(invalid)?;
        // Some files ask for both, which would cut a corpus to one context in silence.
        tokenizer.with_truncation(None).map_err(invalid)?.with_padding(None);
        let hash = TokenizerHash {
            sha256: format!("{:x}", Sha256::digest(&definition)),
            end_token: end_token(&tokenizer, path)?,
        };
        let mut files = Self::companions_in(path.parent().unwrap_or(path))?;
        files.take(DEFINITION, path)?;
        Ok(Self { trained: Some(Trained { tokenizer, path: path.to_owned(), hash, files }), ..Self::default() })
    }

    fn companions_in(folder: &Path) -> Result<Companions> {
        let mut files = Companions::default();
        COMPANIONS.iter().try_for_each(|name| files.take(name, &folder.join(name))).map(|()| files)
    }

    /// Whether it has one token for each byte.
    pub fn is_bytes(&self) -> bool {
        self.trained.is_none()
    }

    /// One more than the highest id.
    pub fn vocab_size(&self) -> usize {
        let highest = |trained: &Trained| trained.tokenizer.get_vocab(true).into_values().max();
        self.trained.as_ref().map_or(256, |trained| highest(trained).map_or(0, |id| id as usize + 1))
    }

    /// The token that ends a document.
    pub fn end(&self) -> Option<u32> {
        self.hash()?.end_token
    }

    /// `None` for bytes.
    pub(crate) fn hash(&self) -> Option<&TokenizerHash> {
        self.trained.as_ref().map(|trained| &trained.hash)
    }

    /// The ids of the start of a document, with whatever the tokenizer puts before one.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let [before, _] = self.frame()?;
        Ok([before, self.encode_bare(text)?].concat())
    }

    /// The ids of `text` alone.
    pub fn encode_bare(&self, text: &str) -> Result<Vec<u32>> {
        let Some(trained) = &self.trained else { return Ok(text.bytes().map(u32::from).collect()) };
        let encoding = trained.tokenizer.encode_fast(text, false).map_err(|cause| trained.cannot_encode(&cause))?;
        Ok(encoding.get_ids().to_vec())
    }

    /// [`encode_bare`](Self::encode_bare), with the bytes at which each token starts and ends.
    pub fn encode_with_spans(&self, text: &str) -> Result<(Vec<u32>, Vec<Offsets>)> {
        let Some(trained) = &self.trained else {
            return Ok((self.encode_bare(text)?, (0..text.len()).map(|at| (at, at + 1)).collect()));
        };
        let encoding = trained.tokenizer.encode(text, false).map_err(|cause| trained.cannot_encode(&cause))?;
        Ok((encoding.get_ids().to_vec(), encoding.get_offsets().to_vec()))
    }

    /// Whether a token was added to the vocabulary whole, as the special ones are.
    pub fn is_added(&self, id: u32) -> bool {
        let added =
            |trained: &Trained| trained.tokenizer.get_added_vocabulary().get_added_tokens_decoder().contains_key(&id);
        self.trained.as_ref().is_some_and(added)
    }

    /// The ids that go before a whole document, and those that go after it.
    pub fn frame(&self) -> Result<[Vec<u32>; 2]> {
        const TEXT: u32 = u32::MAX;
        let Some(Trained { tokenizer, path, .. }) = &self.trained else { return Ok(Default::default()) };
        let text = Encoding::from_tokens(vec![Token::new(TEXT, "text".into(), (0, 4))], 0);
        let framed = tokenizer.post_process(text, None, true).map_err(|cause| Error::in_file(path, cause))?;
        let [before, after] = framed.get_ids().split(|&id| id == TEXT).collect::<Vec<_>>()[..] else {
            return Err(Error::in_file(path, "has a `post_processor` that drops or repeats the text"));
        };
        // Some tokenizers add the end token themselves.
        let end = self.end().filter(|end| after.last() != Some(end));
        Ok([before.to_vec(), after.iter().copied().chain(end).collect()])
    }

    /// The text of `ids`, without special tokens. Bytes that are not UTF-8 become U+FFFD.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.text(ids, true)
    }

    /// The same, with them.
    pub fn decode_all(&self, ids: &[u32]) -> Result<String> {
        self.text(ids, false)
    }

    fn text(&self, ids: &[u32], skip_special: bool) -> Result<String> {
        let Some(trained) = &self.trained else {
            let bytes: Vec<u8> = ids.iter().filter_map(|&id| u8::try_from(id).ok()).collect();
            return Ok(String::from_utf8_lossy(&bytes).into_owned());
        };
        trained
            .tokenizer
            .decode(ids, skip_special)
            .map_err(|cause| Error::Run(format!("cannot decode tokens: {cause}")))
    }

    /// The names and contents of its files, to be saved with a model or a corpus.
    pub fn files(&self) -> impl Iterator<Item = (&'static str, &[u8])> {
        self.trained.iter().flat_map(|trained| trained.files.iter()).chain(self.unread.iter())
    }

    fn file(&self, name: &str) -> Option<&[u8]> {
        self.trained.as_ref()?.files.get(name)
    }

    fn keys(&self, file: &str) -> Map<String, Value> {
        self.file(file).and_then(|json| serde_json::from_slice(json).ok()).unwrap_or_default()
    }

    /// The texts of `bos_token` and its like, by those names.
    pub fn named_tokens(&self) -> Map<String, Value> {
        let keys = [SPECIAL_TOKENS, SETTINGS].into_iter().flat_map(|file| self.keys(file));
        let texts = keys.map(|(name, token)| (name, token.get("content").unwrap_or(&token).clone()));
        texts.filter(|(name, text)| name.ends_with("_token") && text.is_string()).collect()
    }

    pub(crate) fn chat_template(&self) -> Option<String> {
        if let Some(source) = self.file(CHAT_TEMPLATE) {
            // As Python reads a file of text.
            return Some(String::from_utf8_lossy(source).replace("\r\n", "\n"));
        }
        template_among(&self.keys(SETTINGS))
    }

    pub(crate) fn chat_template_hash(&self) -> Option<String> {
        self.chat_template().map(|source| format!("{:x}", Sha256::digest(source)))
    }

    /// Takes the template in a file of Jinja or JSON, or that of the tokenizer in a folder or on the hub.
    pub fn set_chat_template(&mut self, name: &str, progress: &mut dyn Progress) -> Result<()> {
        let Some(trained) = &mut self.trained else { refuse!("--chat-template needs a tokenizer; give --tokenizer") };
        let path = Path::new(name);
        let source = if path.is_dir() || means_hub(name) && !name.ends_with(".jinja") {
            Self::open(name, progress)?.chat_template()
        } else {
            let text = String::from_utf8(read_json_bytes(path)?).map_err(|_| Error::in_file(path, "is not UTF-8"))?;
            // As Jinja, a `tokenizer_config.json` would put all its other keys into each chat.
            serde_json::from_str::<Map<_, _>>(&text).map_or(Some(text), |keys| template_among(&keys))
        };
        trained.files.set(CHAT_TEMPLATE, source.ok_or_else(|| Error::in_file(path, "has no chat template"))?.into());
        Ok(())
    }
}

impl Trained {
    fn cannot_encode(&self, cause: &tokenizers::Error) -> Error {
        Error::Input(format!("{} cannot encode the text: {cause}", self.path.display()))
    }
}

/// The `chat_template` of a file of settings, or of several the default.
fn template_among(keys: &Map<String, Value>) -> Option<String> {
    let source = match keys.get("chat_template")? {
        Value::Array(several) => &several.iter().find(|one| one["name"] == "default")?["template"],
        only => only,
    };
    source.as_str().map(str::to_owned)
}

/// The `eos_token` that the files beside `definition` name, as a string or as an object with its `content`.
fn end_token(tokenizer: &tokenizers::Tokenizer, definition: &Path) -> Result<Option<u32>> {
    for path in [SETTINGS, SPECIAL_TOKENS].map(|name| definition.with_file_name(name)) {
        if !path.exists() {
            continue;
        }
        let keys = read_json(&path)?;
        let token = keys.get("eos_token").map(|token| token.get("content").unwrap_or(token));
        if let Some(token) = token.and_then(Value::as_str) {
            let unknown = || Error::in_file(&path, format_args!("its `eos_token` {token:?} is not in {DEFINITION}"));
            return tokenizer.token_to_id(token).map(Some).ok_or_else(unknown);
        }
    }
    Ok(None)
}
