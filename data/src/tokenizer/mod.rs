//! Text to token ids and back.

mod cuts;
mod settings;
mod spans;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};
use tokenizers::{AddedToken, Encoding};

pub(crate) use self::cuts::{CHUNK_BYTES, Cut};
use self::settings::{SETTINGS, TEMPLATE_FILE, VOCABULARIES, companions_in, keys_of, template_among};
pub(crate) use self::spans::Token;
use crate::edition::Edition;
use crate::error::{Error, Result, refuse};
use crate::files::{Companions, read_json_bytes};
use crate::hub::{self, Snapshot, means_hub};
use crate::progress::Progress;
use crate::setting::{CHAT_TEMPLATE, TOKENIZER};

pub(crate) const DEFINITION: &str = "tokenizer.json";
/// The name that asks for one token for each byte.
const BYTES: &str = "bytes";
const BYTE_TOKENS: usize = 256;

/// A Hugging Face `tokenizer.json`, or by default one token for each byte.
#[derive(Clone, Default)]
pub struct Tokenizer {
    trained: Option<Arc<Trained>>,
    end: Option<u32>,
    /// To be saved with a model or a corpus, also those of a tokenizer that we cannot read.
    files: Companions,
    /// Why bytes are not the tokens of the weights that it came with.
    objection: Option<String>,
    edition: Edition,
}

struct Trained {
    tokenizer: tokenizers::Tokenizer,
    path: PathBuf,
    sha256: String,
    /// Those that the definition lacks, and the files beside it add.
    added_tokens: BTreeMap<String, u32>,
}

/// All that decides the ids of a document.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct TokenizerHash {
    /// Of `tokenizer.json`.
    sha256: String,
    end_token: Option<u32>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    added_tokens: BTreeMap<String, u32>,
}

impl TokenizerHash {
    /// Whether every id that it has written means the same to `other`, which may know more tokens.
    pub fn is_read_by(&self, other: &Self) -> bool {
        self.sha256 == other.sha256
            && (self.end_token.is_none() || self.end_token == other.end_token)
            && self.added_tokens.iter().all(|(token, id)| other.added_tokens.get(token) == Some(id))
    }
}

impl Tokenizer {
    /// Opens a `tokenizer.json`, a folder that has one, or a model on the hub. `bytes` stands for none.
    pub fn open(name: &str, progress: &mut dyn Progress) -> Result<Self> {
        let path = Path::new(name);
        let definition = if path.is_dir() {
            path.join(DEFINITION)
        } else if name == BYTES && !path.exists() {
            return Ok(Self::default());
        } else if means_hub(name) {
            hub::download(name, DEFINITION, progress, Self::fetch)?.join(DEFINITION)
        } else {
            path.to_owned()
        };
        Self::read(&definition, Edition::default())
    }

    /// Downloads the files of a tokenizer. The definition comes last, so that a cache which has it has them all.
    pub fn fetch(snapshot: &Snapshot, progress: &mut dyn Progress) -> Result<()> {
        settings::companion_names().try_for_each(|file| snapshot.fetch(file, progress).map(drop))?;
        if snapshot.fetch_for_certain(DEFINITION, progress)? && !snapshot.fetch_for_certain(SETTINGS, progress)? {
            // It names the end token then.
            snapshot.fetch("config.json", progress)?;
        }
        Ok(())
    }

    /// The tokenizer of a model's folder, or bytes if it has none.
    pub fn of_model(folder: &Path) -> Result<Self> {
        let path = folder.join(DEFINITION);
        if path.exists() { Self::read(&path, Edition::default()) } else { Ok(Self::default()) }
    }

    /// The tokenizer of a checkpoint, as its run has used it.
    pub fn of_checkpoint(folder: &Path, edition: Edition) -> Result<Self> {
        let path = folder.join(DEFINITION);
        if path.exists() {
            return Self::read(&path, edition);
        }
        Ok(Self { files: companions_in(folder)?, edition, ..Self::default() })
    }

    /// The tokenizer of pretrained weights with `vocab` tokens. If it is absent or of another kind, they take only ids.
    pub fn of_pretrained(folder: &Path, vocab: usize) -> Result<Self> {
        let mut tokenizer = Self::of_checkpoint(folder, Edition::default())?;
        if !tokenizer.is_bytes() {
            return Ok(tokenizer);
        }
        let other_kind = VOCABULARIES.into_iter().chain([SETTINGS]).find(|name| tokenizer.files.get(name).is_some());
        if let Some(name) = other_kind {
            tokenizer.objection = Some(format!(
                "the model has a {name} and no {DEFINITION}, the only kind that can be read; transformers' \
                 `AutoTokenizer.from_pretrained(MODEL).save_pretrained(DIR)` writes one for {TOKENIZER}"
            ));
        } else if vocab > BYTE_TOKENS && !settings::model_end_tokens(folder).is_empty() {
            tokenizer.objection = Some(format!(
                "the model has {vocab} tokens and no {DEFINITION}; name one with {TOKENIZER}, or set that to \
                 {BYTES} if it was trained on bytes"
            ));
        }
        Ok(tokenizer)
    }

    fn read(path: &Path, edition: Edition) -> Result<Self> {
        let invalid = |cause| Error::in_file(path, format_args!("is not a Hugging Face tokenizer.json: {cause}"));
        let (definition, folder) = (read_json_bytes(path)?, path.parent().unwrap_or(path));
        let mut tokenizer = tokenizers::Tokenizer::from_bytes(&definition).map_err(invalid)?;
        // Some files ask for both, which would cut a corpus to one context in silence.
        tokenizer.with_truncation(None).map_err(invalid)?.with_padding(None);
        let added_tokens = match edition {
            Edition::First => BTreeMap::new(),
            Edition::Second => settings::add_tokens(&mut tokenizer, folder)?,
        };
        let end = settings::end_token(&tokenizer, folder)?;
        let sha256 = format!("{:x}", Sha256::digest(&definition));
        let mut files = companions_in(folder)?;
        files.set(DEFINITION, definition);
        let trained = Trained { tokenizer, path: path.to_owned(), sha256, added_tokens };
        let mut tokenizer = Self { trained: Some(trained.into()), end, files, objection: None, edition };
        tokenizer.adopt_end(&settings::model_end_tokens(folder));
        Ok(tokenizer)
    }

    /// If its own files name no end token, takes the first of a model's that is special here, also in what is saved.
    pub fn adopt_end(&mut self, ends: &[u32]) {
        let special = |&id: &u32| Some((id, self.added_token(id).filter(|token| token.special)?.content.clone()));
        if let (None, Edition::Second, Some((id, text))) = (self.end, self.edition, ends.iter().find_map(special)) {
            let mut keys = keys_of(&self.files, SETTINGS);
            keys.insert("eos_token".into(), text.into());
            self.files.set(SETTINGS, format!("{:#}\n", Value::from(keys)).into());
            self.end = Some(id);
        }
    }

    /// To be asked before text is read for a model with `vocab` tokens.
    pub fn check(&self, vocab: usize, progress: &mut dyn Progress) -> Result<()> {
        self.check_is_the_models()?;
        if self.is_bytes() && vocab > BYTE_TOKENS {
            progress.note(&format!("the model has no tokenizer.json, so text is read as bytes; {TOKENIZER} names one"));
        }
        Ok(())
    }

    /// Refuses bytes for weights that have a tokenizer of another kind.
    pub(crate) fn check_is_the_models(&self) -> Result<()> {
        self.objection.clone().map_or(Ok(()), |objection| Err(Error::Input(objection)))
    }

    /// Whether each token of `other` has the same id here. Of bytes, nothing is known.
    pub fn extends(&self, other: &Self) -> bool {
        let (Some(own), Some(other)) = (&self.trained, &other.trained) else { return other.is_bytes() };
        other.tokenizer.get_vocab(true).iter().all(|(token, &id)| own.tokenizer.token_to_id(token) == Some(id))
    }

    /// To be asked before documents of text are read, which would run together without an end token.
    pub(crate) fn check_end(&self) -> Result<()> {
        match &self.trained {
            Some(trained) if self.frame()?[1].is_empty() && !self.edition.is_first() => Err(Error::in_file(
                &trained.path,
                format_args!("has no token to end a document; put a {SETTINGS} with its `eos_token` beside it"),
            )),
            _ => Ok(()),
        }
    }

    pub(crate) fn edition(&self) -> Edition {
        self.edition
    }

    /// Whether it has one token for each byte.
    pub fn is_bytes(&self) -> bool {
        self.trained.is_none()
    }

    /// One more than the highest id.
    pub fn vocab_size(&self) -> usize {
        let Some(trained) = &self.trained else { return BYTE_TOKENS };
        trained.tokenizer.get_vocab(true).into_values().max().map_or(0, |id| id as usize + 1)
    }

    /// The token that ends a document.
    pub fn end(&self) -> Option<u32> {
        self.end
    }

    /// `None` for bytes.
    pub(crate) fn hash(&self) -> Option<TokenizerHash> {
        let Trained { sha256, added_tokens, .. } = &**self.trained.as_ref()?;
        Some(TokenizerHash { sha256: sha256.clone(), end_token: self.end, added_tokens: added_tokens.clone() })
    }

    /// The ids of the start of a document, with whatever the tokenizer puts before one.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let [before, _] = self.frame()?;
        Ok([before, self.encode_bare(text)?].concat())
    }

    /// The ids of `text` alone.
    pub(crate) fn encode_bare(&self, text: &str) -> Result<Vec<u32>> {
        let Some(trained) = &self.trained else { return Ok(text.bytes().map(u32::from).collect()) };
        let encoding = trained.tokenizer.encode_fast(text, false).map_err(|cause| trained.cannot_encode(&cause))?;
        Ok(encoding.get_ids().to_vec())
    }

    /// The tokens that were added to the vocabulary whole, as the special ones are.
    pub(crate) fn added_tokens(&self) -> impl Iterator<Item = (u32, &AddedToken)> {
        let added = self.trained.iter().map(|trained| trained.tokenizer.get_added_vocabulary());
        added.flat_map(|added| added.get_added_tokens_decoder()).map(|(&id, token)| (id, token))
    }

    pub(crate) fn added_token(&self, id: u32) -> Option<&AddedToken> {
        self.trained.as_ref()?.tokenizer.get_added_vocabulary().get_added_tokens_decoder().get(&id)
    }

    /// The ids that go before a whole document, and those that go after it.
    pub(crate) fn frame(&self) -> Result<[Vec<u32>; 2]> {
        const TEXT: u32 = u32::MAX;
        let Some(Trained { tokenizer, path, .. }) = self.trained.as_deref() else { return Ok(Default::default()) };
        let text = Encoding::from_tokens(vec![tokenizers::Token::new(TEXT, "text".into(), (0, 4))], 0);
        let framed = tokenizer.post_process(text, None, true).map_err(|cause| Error::in_file(path, cause))?;
        let [before, after] = framed.get_ids().split(|&id| id == TEXT).collect::<Vec<_>>()[..] else {
            return Err(Error::in_file(path, "has a `post_processor` that drops or repeats the text"));
        };
        // Some tokenizers add the end token themselves.
        let end = self.end.filter(|end| after.last() != Some(end));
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
        let text = trained.tokenizer.decode(ids, skip_special);
        text.map_err(|cause| Error::Run(format!("cannot decode tokens: {cause}")))
    }

    /// The names and contents of its files, to be saved with a model or a corpus.
    pub fn files(&self) -> impl Iterator<Item = (&'static str, &[u8])> {
        self.files.iter()
    }

    /// The texts of `bos_token` and its like, by those names.
    pub(crate) fn named_tokens(&self) -> Map<String, Value> {
        settings::named_tokens(&self.files)
    }

    pub(crate) fn chat_template(&self) -> Option<String> {
        match self.files.get(TEMPLATE_FILE) {
            _ if self.is_bytes() => None,
            // As Python reads a file of text.
            Some(source) => Some(String::from_utf8_lossy(source).replace("\r\n", "\n")),
            None => template_among(&keys_of(&self.files, SETTINGS)),
        }
    }

    pub(crate) fn chat_template_hash(&self) -> Option<String> {
        self.chat_template().map(|source| format!("{:x}", Sha256::digest(source)))
    }

    /// Takes the template in a file of Jinja or JSON, or that of the tokenizer in a folder or on the hub.
    pub fn set_chat_template(&mut self, name: &str, progress: &mut dyn Progress) -> Result<()> {
        if self.is_bytes() {
            refuse!("{CHAT_TEMPLATE} needs a tokenizer; give {TOKENIZER}");
        }
        self.files.set(TEMPLATE_FILE, Self::find_chat_template(name, progress)?.into());
        Ok(())
    }

    /// The Jinja of a file, or of the tokenizer in a folder or on the hub.
    pub fn find_chat_template(name: &str, progress: &mut dyn Progress) -> Result<String> {
        let path = Path::new(name);
        let source = if path.is_dir() || means_hub(name) && !name.ends_with(".jinja") {
            Self::open(name, progress)?.chat_template()
        } else {
            let text = String::from_utf8(read_json_bytes(path)?).map_err(|_| Error::in_file(path, "is not UTF-8"))?;
            // As Jinja, a `tokenizer_config.json` would put all its other keys into each chat.
            serde_json::from_str::<Map<_, _>>(&text).map_or(Some(text), |keys| template_among(&keys))
        };
        source.ok_or_else(|| Error::in_file(path, "has no chat template"))
    }
}

impl Trained {
    fn cannot_encode(&self, cause: &tokenizers::Error) -> Error {
        Error::Input(format!("{} cannot encode the text: {cause}", self.path.display()))
    }
}
