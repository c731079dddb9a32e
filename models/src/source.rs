//! A model as a user names it: a shape, a tokenizer, and perhaps weights.

use std::path::{Path, PathBuf};

use fp8_data::Edition;
use fp8_data::chat::ChatFormat;
use fp8_data::corpus::{Vocabulary, is_prepared};
use fp8_data::hub::{self, Snapshot, means_hub};
use fp8_data::tokenizer::Tokenizer;
use fp8_nn::params::Tuning;

use crate::adapter::BaseModel;
use crate::error::{Error, Result, refuse};
use crate::families::{ModelConfig, RopeScaling, presets, token_ids};
use crate::files::output::Output;
use crate::files::reader::{Checkpoint, shard_names};
use crate::files::{self, ADAPTER_CONFIG, ADAPTER_FOLDER, CONFIG, GENERATION_CONFIG, WEIGHTS, WEIGHTS_INDEX};
use crate::progress::{Progress, Relay};
use crate::setting::{ADAPTER, ROPE_SCALING, ROPE_THETA, TOKENIZER};
use crate::{pretrained, untrained};

const WEIGHT_FILES: [&str; 5] = ["safetensors", "gguf", "bin", "pt", "pth"];
/// A vocabulary that is a multiple of this, as the blocks of FP8 scales are, stays one when it grows.
const VOCAB_GRANULE: usize = 128;

/// A model as it lies on disk, checked but not loaded.
pub struct Source {
    pub(crate) config: ModelConfig,
    pub(crate) tokenizer: Tokenizer,
    /// `None` stands for random weights.
    pub(crate) checkpoint: Option<Checkpoint>,
    /// That under which they were downloaded.
    pub(crate) hub_name: Option<String>,
    /// The tensors of its adapters, unless those are new.
    pub(crate) adapter: Option<Checkpoint>,
    /// Present if it has adapters, and weights that they belong to.
    pub(crate) base: Option<BaseModel>,
}

impl Source {
    /// Opens a preset or a `config.json`, which get random weights, or a Hugging Face folder or hub name.
    /// `tokenizer` replaces the model's own: it is a `tokenizer.json`, a folder or a hub name.
    pub fn open(model: &str, tokenizer: Option<&str>, progress: &mut dyn Progress) -> Result<Self> {
        let mut source = Self::find(model, progress)?;
        source.set_tokenizer(tokenizer, false, progress).map(|()| source)
    }

    /// [`open`](Self::open) for a model that will be trained. Pretrained weights get a row for each token that was added
    /// to their tokenizer, which starts as the mean of the others.
    pub fn open_to_train(model: &str, tokenizer: Option<&str>, progress: &mut dyn Progress) -> Result<Self> {
        let mut source = Self::find(model, progress)?;
        source.set_tokenizer(tokenizer, true, progress).map(|()| source)
    }

    pub(crate) fn find(model: &str, progress: &mut dyn Progress) -> Result<Self> {
        let path = Path::new(model);
        Ok(if let Some(config) = preset(model) {
            Self::shape(config, Tokenizer::default())
        } else if path.is_dir() {
            Self::in_folder(path)?
        } else if path.is_file() && path.extension().is_some_and(|kind| WEIGHT_FILES.iter().any(|known| kind == *known))
        {
            refuse!("{model} holds only weights; name a Hugging Face folder, with a config.json and safetensors");
        } else if path.exists() {
            let tokenizer = Tokenizer::of_model(path.parent().unwrap_or(path))?;
            Self::shape(ModelConfig::read(path)?, tokenizer)
        } else if means_hub(model) {
            let folder = hub::download(model, CONFIG, &mut Relay(progress), fetch)?;
            Self { hub_name: Some(model.into()), ..Self::in_folder(&folder)? }
        } else {
            refuse!(
                "there is no model `{model}`; give a preset ({}), a config.json, a Hugging Face folder or a hub name",
                presets::names().join(", ")
            );
        })
    }

    /// Takes the tokenizer `name` if there is one. The weights grow for added tokens only if they `may_grow`, and are saved.
    pub(crate) fn set_tokenizer(
        &mut self,
        name: Option<&str>,
        may_grow: bool,
        progress: &mut dyn Progress,
    ) -> Result<()> {
        let may_grow = may_grow && self.lora().is_none();
        let given = name.map(|name| Tokenizer::open(name, &mut Relay(progress))).transpose()?;
        let own = given.map(|given| std::mem::replace(&mut self.tokenizer, given));
        let (tokens, vocab) = (self.tokenizer.vocab_size(), self.config.vocab);
        let has_more = tokens > vocab && !self.tokenizer.is_bytes();
        match (&mut self.checkpoint, name) {
            (Some(checkpoint), _) if has_more && may_grow && own.is_none_or(|own| self.tokenizer.extends(&own)) => {
                let granule = if vocab.is_multiple_of(VOCAB_GRANULE) { VOCAB_GRANULE } else { 1 };
                self.config.set_vocab(tokens.next_multiple_of(granule))?;
                pretrained::grow(checkpoint, &self.config)?;
                let rows = self.config.vocab;
                progress.note(&format!(
                    "the tokenizer has {tokens} tokens, so the embedding grows from {vocab} rows to {rows}"
                ));
            }
            (Some(_), Some(name)) if has_more && may_grow => refuse!(
                "the tokenizer {name} has {tokens} tokens and the model only {vocab}, and gives some of the model's \
                 tokens other ids; give a {TOKENIZER} that only adds to the model's own"
            ),
            (_, Some(name)) if tokens > vocab => refuse!(
                "the tokenizer {name} has {tokens} tokens, and the model only {vocab}; choose a smaller tokenizer, or \
                 give a config.json with a larger `vocab_size`"
            ),
            _ => {}
        }
        self.tokenizer.adopt_end(&self.config.end_tokens);
        self.settle_end_tokens();
        Ok(())
    }

    /// Changes the base of the rotary positions or their scaling, also in what is saved. A scaling extends the context.
    pub fn set_rope(&mut self, theta: Option<f64>, scaling: Option<RopeScaling>) -> Result<()> {
        if let Some(theta) = theta.filter(|theta| !(*theta > 1.0 && theta.is_finite())) {
            refuse!("{ROPE_THETA} must be a number above 1, not {theta}");
        }
        if let Some(RopeScaling::Yarn(factor) | RopeScaling::Llama3(factor)) = scaling
            && !(factor >= 1.0 && factor.is_finite())
        {
            refuse!("the factor of {ROPE_SCALING} must be 1 or more, not {factor}");
        }
        if theta.is_none() && scaling.is_none() { Ok(()) } else { self.config.set_rope(theta, scaling) }
    }

    pub(crate) fn shape(config: ModelConfig, tokenizer: Tokenizer) -> Self {
        Self::new(config.untrained(), tokenizer, None)
    }

    fn new(config: ModelConfig, tokenizer: Tokenizer, checkpoint: Option<Checkpoint>) -> Self {
        Self { config, tokenizer, checkpoint, hub_name: None, adapter: None, base: None }
    }

    pub(crate) fn in_folder(folder: &Path) -> Result<Self> {
        if !folder.join(CONFIG).exists() {
            let inner = folder.join("model");
            // A checkpoint stands for the model in it.
            if folder.join("manifest.json").exists() && inner.join(CONFIG).exists() {
                return Self::in_folder(&inner);
            }
            let remedy = match inner.join(CONFIG).exists() {
                true => format!("did you mean {}?", inner.display()),
                false if [folder, &folder.join(ADAPTER_FOLDER)].iter().any(|own| own.join(ADAPTER_CONFIG).exists()) => {
                    format!("it has adapters, so give it as {ADAPTER}, beside the model that they adapt")
                }
                false if folder.join("checkpoints").exists() => {
                    "its run has not finished, so name one of its checkpoints/step-N/model".to_owned()
                }
                false => "name a Hugging Face model folder".to_owned(),
            };
            return Err(Error::in_file(folder, format_args!("has no {CONFIG}; {remedy}")));
        }
        let mut config = ModelConfig::read(&folder.join(CONFIG))?;
        let tokenizer = Tokenizer::of_pretrained(folder, config.vocab)?;
        let checkpoint = Some(pretrained::open(folder, &mut config)?);
        Ok(Self::new(config, tokenizer, checkpoint))
    }

    /// The model in the checkpoint of a run, which reads its data by the rules of this `edition`.
    pub(crate) fn of_run(folder: &Path, edition: Edition) -> Result<Self> {
        let mut config = ModelConfig::read(&folder.join(CONFIG))?;
        let checkpoint = Some(pretrained::open(folder, &mut config)?);
        Ok(Self::new(config, Tokenizer::of_checkpoint(folder, edition)?, checkpoint))
    }

    /// Whether `model` names a preset, which wins over any file or folder of that name but a model's.
    #[doc(hidden)]
    pub fn is_preset(model: &str) -> bool {
        preset(model).is_some()
    }

    /// The model's shape.
    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    pub(crate) fn vocabulary(&self) -> Vocabulary<'_> {
        Vocabulary { tokenizer: &self.tokenizer, size: self.config.vocab }
    }

    /// Whether there are weights to load.
    pub fn is_pretrained(&self) -> bool {
        self.checkpoint.is_some()
    }

    /// Gives random weights without a tokenizer the one that `data` was prepared with, so that the result has it.
    #[doc(hidden)]
    pub fn adopt_tokenizer(&mut self, data: &[PathBuf]) -> Result<()> {
        if let Some(folder) = data.iter().find(|path| is_prepared(path))
            && self.tokenizer.is_bytes()
            && !self.is_pretrained()
        {
            self.tokenizer = Tokenizer::of_model(folder)?;
            self.settle_end_tokens();
        }
        Ok(())
    }

    /// Replaces the chat template, also in what is saved. `name` is a file of Jinja, or a folder or hub name whose
    /// tokenizer has one.
    pub fn set_chat_template(&mut self, name: &str, progress: &mut dyn Progress) -> Result<()> {
        self.tokenizer.set_chat_template(name, &mut Relay(progress))?;
        ChatFormat::new(&self.tokenizer)?;
        Ok(())
    }

    /// Makes generation stop at the tokens that end the assistant's turn and its calls, also in what is saved. A model that is
    /// to learn chats needs this, as one that was trained on text stops only at the end of a document. If the first token's
    /// rows are untrained, they start from those of the token at which the model does stop, unless only adapters
    /// are saved.
    #[doc(hidden)]
    pub fn stop_after_turns(&mut self, progress: &mut dyn Progress) -> Result<()> {
        let format = ChatFormat::new(&self.tokenizer)?;
        let (Some(end), learned) = (format.end_of_turn(), format.stop_tokens()) else { return Ok(()) };
        let stops = self.own_end_tokens()?;
        if let (Some(checkpoint), Some(&trained), false) = (&mut self.checkpoint, stops.first(), stops.contains(&end))
            && untrained::lacks(checkpoint, &self.config, end, trained)?
        {
            let [text, other] = [end, trained].map(|id| self.tokenizer.decode_all(&[id]));
            let problem = format!("the model has not learned {:?}", text?);
            if self.config.tuning.lora().is_some() {
                let remedy = "adapt its instruction-tuned sibling, or train all weights";
                progress.warn(&format!("{problem}, and adapters cannot teach it to end its turns so; {remedy}"));
            } else {
                untrained::start_from(checkpoint, &self.config, end, trained);
                progress.note(&format!("{problem}, which starts as a copy of {:?}", other?));
            }
        }
        for token in learned {
            if !self.config.end_tokens.contains(&token) {
                self.config.end_tokens.push(token);
            }
        }
        if let (Some(path), Some(checkpoint)) = (self.generation_config(), &mut self.checkpoint) {
            let mut keys = files::read_json(&path)?;
            let ends = token_ids(&keys, "eos_token_id").map_err(|problem| Error::in_file(&path, problem))?;
            if !ends.contains(&end) {
                keys.insert("eos_token_id".into(), [ends, vec![end]].concat().into());
                checkpoint.companions.set(GENERATION_CONFIG, format!("{:#}\n", serde_json::Value::from(keys)).into());
            }
        }
        Ok(())
    }

    /// Random weights learn to end with the tokenizer's token, whichever the config that lends them its shape may name.
    fn settle_end_tokens(&mut self) {
        let own = &self.config.end_tokens;
        if let Some(end) = self.tokenizer.end()
            && (own.is_empty() || !self.is_pretrained() && !own.contains(&end))
        {
            self.config.end_tokens = vec![end];
        }
    }

    /// To be asked before text is read. Bytes are refused for a model that has a tokenizer of another kind, and get a
    /// note if it has more tokens than there are bytes.
    #[doc(hidden)]
    pub fn check_tokenizer(&self, progress: &mut dyn Progress) -> Result<()> {
        Ok(self.tokenizer.check(self.config.vocab, &mut Relay(progress))?)
    }

    /// The same shape with another depth, and so with random weights.
    pub fn with_layers(mut self, layers: usize) -> Result<Self> {
        if self.config.tuning != Tuning::All {
            refuse!("the depth cannot change once it has been chosen which weights train");
        }
        self.config.set_layers(layers)?;
        (self.config, self.checkpoint) = (self.config.untrained(), None);
        Ok(self)
    }

    /// A learning rate for the job: a gentle one for pretrained weights and ten times that for adapters, else one that
    /// falls with the square root of the width, from Llama3-8B's 3e-4.
    pub fn default_lr(&self) -> f64 {
        if self.lora().is_some() {
            return 2e-4;
        }
        if self.is_pretrained() {
            return 2e-5;
        }
        (30.0 * (4096.0 / self.config.hidden as f64).sqrt()).round().min(300.0) / 1e5
    }

    fn generation_config(&self) -> Option<PathBuf> {
        Some(self.checkpoint.as_ref()?.folder().join(GENERATION_CONFIG)).filter(|path| path.exists())
    }

    /// The tokens at which generation stops.
    pub(crate) fn stop_tokens(&self) -> Result<Vec<u32>> {
        if self.tokenizer.is_bytes() {
            return Ok(Vec::new());
        }
        Ok(self.own_end_tokens()?.into_iter().chain(self.tokenizer.end()).collect())
    }

    /// Those that the model's own files name.
    fn own_end_tokens(&self) -> Result<Vec<u32>> {
        let mut tokens = self.config.end_tokens.clone();
        if let Some(path) = self.generation_config() {
            let ids = token_ids(&files::read_json(&path)?, "eos_token_id");
            tokens.extend(ids.map_err(|problem| Error::in_file(&path, problem))?);
        }
        Ok(tokens)
    }

    /// Writes all of a Hugging Face folder but its weights, which have PyTorch's type `dtype`.
    pub(crate) fn save_description(&self, output: &mut Output, dtype: &str, context: usize) -> Result<()> {
        output.json(CONFIG, &self.config.to_json(dtype, context))?;
        self.save_companions(output)
    }

    /// Writes the tokenizer's files, and the settings for generation.
    pub(crate) fn save_companions(&self, output: &mut Output) -> Result<()> {
        let own = self.checkpoint.iter().flat_map(|checkpoint| checkpoint.companions.iter());
        own.chain(self.tokenizer.files()).try_for_each(|(name, contents)| output.file(name, contents))
    }
}

/// Downloads a model. The weights come last, so that a cache which has them has all the rest.
fn fetch(snapshot: &Snapshot, progress: &mut dyn fp8_data::Progress) -> fp8_data::Result<()> {
    let refused = |error: Error| fp8_data::Error::Input(error.to_string());
    snapshot.require(CONFIG, progress)?;
    // A model that we cannot run is refused before its weights are fetched.
    ModelConfig::read(&snapshot.folder().join(CONFIG)).map_err(refused)?;
    snapshot.fetch(GENERATION_CONFIG, progress)?;
    Tokenizer::fetch(snapshot, progress)?;
    if !snapshot.fetch(WEIGHTS, progress)? {
        if !snapshot.fetch(WEIGHTS_INDEX, progress)? {
            return Err(snapshot.lacks(WEIGHTS));
        }
        for shard in shard_names(&snapshot.folder().join(WEIGHTS_INDEX)).map_err(refused)? {
            snapshot.require(&shard, progress)?;
        }
    }
    Ok(())
}

/// People name a download after its model, and must not get random weights in its place.
fn preset(name: &str) -> Option<ModelConfig> {
    presets::find(name).filter(|_| !Path::new(name).join(CONFIG).exists())
}
