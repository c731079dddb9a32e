//! A folder of LoRA adapters, as PEFT writes and reads it.

mod config;
mod stacks;

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use fp8_data::Edition;
use fp8_data::tokenizer::Tokenizer;
use fp8_nn::params::{Layout, Lora, Role, Tuning};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use self::config::AdapterConfig;
pub(crate) use self::stacks::StoredAdapter;
use crate::error::{Error, Result, refuse};
use crate::families::ModelConfig;
use crate::files::output::Output;
use crate::files::reader::Checkpoint;
use crate::files::{ADAPTER_CONFIG, ADAPTER_FOLDER, ADAPTER_PREFIX, ADAPTER_WEIGHTS, read_json};
use crate::progress::Progress;
use crate::setting::{ADAPTER, MODEL};
use crate::source::Source;

/// What we save beside PEFT's files.
const BASE_MODEL: &str = "base_model.json";
/// The values of each tensor that tell one model from another.
const SAMPLE: usize = 1024;

/// The weights that adapters belong to.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct BaseModel {
    /// A hub name or a path.
    name: String,
    folder: PathBuf,
    /// Of the first values of each tensor.
    crc32c: u32,
}

/// The contents of [`BASE_MODEL`].
#[derive(Serialize, Deserialize)]
struct Description {
    #[serde(flatten)]
    base: BaseModel,
    /// Its `config.json` as the run had it, which may have other positions and end tokens.
    config: Map<String, Value>,
}

impl BaseModel {
    /// That of a `source` with this `layout`, unless its weights are random.
    pub fn of(source: &Source, layout: &Layout) -> Result<Option<Self>> {
        let Some(checkpoint) = &source.checkpoint else { return Ok(None) };
        let mut crc32c = 0;
        for part in layout.parts() {
            let mut values = vec![0.0; part.range.len().min(SAMPLE)];
            checkpoint.tensor(part.name, &part.shape)?.read(0, &mut values)?;
            let bytes: Vec<_> = values.into_iter().flat_map(f32::to_le_bytes).collect();
            crc32c = crc32c::crc32c_append(crc32c, &bytes);
        }
        let folder =
            std::path::absolute(checkpoint.folder()).map_err(|cause| Error::reading(checkpoint.folder(), cause))?;
        let name = source.hub_name.clone().unwrap_or_else(|| folder.to_string_lossy().into());
        Ok(Some(Self { name, folder, crc32c }))
    }
}

impl Description {
    fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(BASE_MODEL);
        serde_json::from_value(read_json(&path)?.into()).map_err(|cause| Error::in_file(&path, cause))
    }
}

impl Source {
    /// [`open`](Self::open) for a model with the adapters in a folder of PEFT's, or in a run or a checkpoint that has one.
    /// Their tokenizer, if they have one, replaces the model's.
    pub fn open_adapted(
        model: &str,
        adapter: &Path,
        tokenizer: Option<&str>,
        progress: &mut dyn Progress,
    ) -> Result<Self> {
        let inner = adapter.join(ADAPTER_FOLDER);
        let Some(folder) = [adapter, &inner].into_iter().find(|folder| folder.join(ADAPTER_CONFIG).exists()) else {
            let remedy = format!("give {ADAPTER} the folder that a run or PEFT has saved");
            let problem = if adapter.is_dir() { format!("has no {ADAPTER_CONFIG}") } else { "is no folder".into() };
            return Err(Error::in_file(adapter, format_args!("{problem}; {remedy}")));
        };
        let mut source = Self::find(model, progress)?;
        source.attach(folder)?;
        if folder.join(BASE_MODEL).exists() {
            let description = Description::read(folder)?;
            let name = description.base.name.clone();
            if !source.adopt(description)? {
                progress.warn(&format!("the adapters were trained on other weights than those of {model}: on {name}"));
            }
        }
        let own = Tokenizer::of_model(folder)?;
        if !own.is_bytes() {
            source.tokenizer = own;
        }
        source.set_tokenizer(tokenizer, false, progress).map(|()| source)
    }

    /// The model whose adapters are in the checkpoint of a run, which reads its data by the rules of this `edition`.
    pub(crate) fn of_adapted_run(folder: &Path, edition: Edition) -> Result<Self> {
        let description = Description::read(folder)?;
        let BaseModel { name, folder: place, .. } = description.base.clone();
        let is_from_the_hub = Path::new(&name) != place;
        let mut source = match place.exists() {
            true => Self { hub_name: is_from_the_hub.then(|| name.clone()), ..Self::in_folder(&place)? },
            false if is_from_the_hub => Self::find(&name, &mut ())?,
            false => {
                refuse!("the run has saved only adapters, and its model {name} is gone; put that back, or link to it")
            }
        };
        source.attach(folder)?;
        if !source.adopt(description)? {
            refuse!("the run has saved only adapters, and the weights of its model {name} have changed; restore those");
        }
        source.tokenizer = Tokenizer::of_checkpoint(folder, edition)?;
        source.tokenizer.adopt_end(&source.config.end_tokens);
        Ok(source)
    }

    /// Takes the adapters in a `folder`. Their tensors say which layers have one.
    fn attach(&mut self, folder: &Path) -> Result<()> {
        let Some(base) = &mut self.checkpoint else {
            refuse!("adapters need weights to adapt; give {MODEL} a Hugging Face folder or a hub name");
        };
        let path = folder.join(ADAPTER_CONFIG);
        let config = AdapterConfig::parse(&read_json(&path)?).map_err(|problem| Error::in_file(&path, problem))?;
        let mut tensors = Checkpoint::of_file(folder, ADAPTER_WEIGHTS, ADAPTER_CONFIG)?;
        tensors.rename(|name| name.strip_prefix(ADAPTER_PREFIX).map_or_else(|| name.clone(), String::from));
        tensors.companions.iter().for_each(|(name, contents)| base.companions.set(name, contents.into()));
        let is_stacked = config.is_stacked(&self.config);
        if is_stacked {
            stacks::take_apart(&mut tensors, &config, &self.config)?;
        }

        let (_, plain) = self.config.decoder_with(&Tuning::All);
        let is_adapted = |weight: &&str| Lora::names(weight).iter().any(|name| tensors.has(name));
        let specs = plain.parameters().map(|weight| &plain[weight]).filter(|spec| spec.may_have_adapter());
        let weights = specs.flat_map(|spec| spec.names()).filter(is_adapted);
        let targets: BTreeMap<String, _> =
            weights.map(|weight| (weight.into(), config.of(&self.config, weight))).collect();
        let known: HashSet<_> = targets.keys().flat_map(|weight| Lora::names(weight)).collect();
        if let Some(name) = tensors.names().find(|name| !known.contains(*name)) {
            let problem =
                format_args!("has `{name}`, which is no adapter of a linear layer or a router in the model's blocks");
            return Err(Error::in_file(folder, problem));
        }
        if targets.is_empty() {
            return Err(Error::in_file(&folder.join(ADAPTER_WEIGHTS), "has no tensors"));
        }
        self.adapt(Lora { default: config.default(), targets: targets.into(), is_stacked }, &plain)?;
        let (_, layout) = self.config.decoder();
        for part in layout.parts().into_iter().filter(|part| layout[part.parameter].role == Role::Adapter) {
            tensors.tensor(part.name, &part.shape)?;
        }
        self.adapter = Some(tensors);
        Ok(())
    }

    /// Takes the config that the adapters were trained with, if that was on these weights, and says whether it was.
    fn adopt(&mut self, Description { base, config }: Description) -> Result<bool> {
        let is_same = self.base.as_ref().is_some_and(|own| own.crc32c == base.crc32c);
        if is_same {
            let own = std::mem::replace(&mut self.config, ModelConfig::parse(config)?);
            (self.config.tuning, self.config.prediction_layers) = (own.tuning, own.prediction_layers);
        }
        Ok(is_same)
    }

    /// Writes all of a folder of adapters but their tensors.
    pub(crate) fn describe_adapters(
        &self,
        lora: &Lora,
        layout: &Layout,
        context: usize,
        output: &mut Output,
    ) -> Result<()> {
        let base = self.base.as_ref().map(|base| &base.name[..]);
        output.json(ADAPTER_CONFIG, &config::describe(lora, &self.config, layout, base))?;
        if let (Some(base), Value::Object(config)) = (self.base.clone(), self.config.to_json("bfloat16", context)) {
            let description = serde_json::to_value(Description { base, config });
            output.json(BASE_MODEL, &description.map_err(|cause| Error::writing(BASE_MODEL.as_ref(), cause))?)?;
        }
        self.save_companions(output)
    }

    /// What its adapter adds to the `weight` of this shape, if it has one.
    pub(crate) fn update_of(&self, weight: &str, shape: &[usize]) -> Result<Option<Update>> {
        let own = self.config.tuning.lora().and_then(|lora| lora.targets.get(weight));
        let Some((own, tensors)) = own.zip(self.adapter.as_ref()) else { return Ok(None) };
        let read = |name: &str, shape: [usize; 2]| tensors.tensor(name, &shape)?.read_all();
        let [a, b] = Lora::names(weight);
        let (a, mut b) = (read(&a, [own.rank, shape[1]])?, read(&b, [shape[0], own.rank])?);
        b.iter_mut().for_each(|value| *value *= own.scale() as f32);
        Ok(Some(Update { a, b, rank: own.rank }))
    }
}

/// `B A`, where `B` has the scale.
pub(crate) struct Update {
    a: Vec<f32>,
    b: Vec<f32>,
    rank: usize,
}

impl Update {
    /// Adds it to some rows of its weight. `row_of` says which each is.
    pub fn add_to(&self, values: &mut [f32], row_of: impl Fn(usize) -> usize + Sync) {
        let columns = self.a.len() / self.rank;
        values.par_chunks_mut(columns).enumerate().for_each(|(index, row)| {
            for (b, a) in self.b[row_of(index) * self.rank..].iter().zip(self.a.chunks(columns)) {
                row.iter_mut().zip(a).for_each(|(value, a)| *value += b * a);
            }
        });
    }
}
