//! A folder of LoRA adapters, as PEFT writes and reads it.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use fp8_data::Edition;
use fp8_data::tokenizer::Tokenizer;
use fp8_nn::params::{Layout, Lora, Role, Tuning};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::error::{Error, Result, refuse};
use crate::families::ModelConfig;
use crate::files::output::Output;
use crate::files::reader::Checkpoint;
use crate::files::{ADAPTER_CONFIG, ADAPTER_FOLDER, ADAPTER_PREFIX, ADAPTER_WEIGHTS, read_json};
use crate::progress::Progress;
use crate::setting::{ADAPTER, MODEL};
use crate::source::Source;
use crate::tuning::{MAX_RANK, linear_weights};

/// What we save beside PEFT's files.
const BASE_MODEL: &str = "base_model.json";
/// The values of each tensor that tell one model from another.
const SAMPLE: usize = 1024;
/// The keys of PEFT's config with which it computes something else, unless they are empty.
const VARIANTS: [&str; 14] = [
    "alora_invocation_tokens",
    "alpha_pattern",
    "arrow_config",
    "fan_in_fan_out",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "monteclora_config",
    "rank_pattern",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
];
/// The ways to start an adapter that leave the base model as it is.
const PLAIN_STARTS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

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
        let (rank, alpha) = rank_and_alpha(&read_json(&path)?).map_err(|problem| Error::in_file(&path, problem))?;
        let mut tensors = Checkpoint::of_file(folder, ADAPTER_WEIGHTS)?;
        tensors.rename(|name| name.strip_prefix(ADAPTER_PREFIX).map_or_else(|| name.clone(), String::from));
        tensors.companions.iter().for_each(|(name, contents)| base.companions.set(name, contents.into()));

        let (_, plain) = self.config.decoder_with(&Tuning::All);
        let is_adapted = |weight: &&str| Lora::names(weight).iter().any(|name| tensors.has(name));
        let targets: BTreeSet<_> = linear_weights(&plain).filter(is_adapted).map(String::from).collect();
        let known: HashSet<_> = targets.iter().flat_map(|weight| Lora::names(weight)).collect();
        if let Some(name) = tensors.names().find(|name| !known.contains(*name)) {
            let problem = format_args!("has `{name}`, which is no adapter of a linear layer in the model's blocks");
            return Err(Error::in_file(folder, problem));
        }
        if targets.is_empty() {
            return Err(Error::in_file(&folder.join(ADAPTER_WEIGHTS), "has no tensors"));
        }
        self.adapt(Lora { rank, alpha, targets: targets.into() }, &plain)?;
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
        let alpha = if lora.alpha.fract() == 0.0 { json!(lora.alpha as u64) } else { json!(lora.alpha) };
        let keys = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": self.base.as_ref().map(|base| &base.name),
            "r": lora.rank,
            "lora_alpha": alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "target_modules": target_modules(lora, layout),
            "inference_mode": true,
        });
        output.json(ADAPTER_CONFIG, &keys)?;
        if let (Some(base), Value::Object(config)) = (self.base.clone(), self.config.to_json("bfloat16", context)) {
            let description = serde_json::to_value(Description { base, config });
            output.json(BASE_MODEL, &description.map_err(|cause| Error::writing(BASE_MODEL.as_ref(), cause))?)?;
        }
        self.save_companions(output)
    }

    /// What its adapter adds to the `weight` of this shape, if it has one.
    pub(crate) fn update_of(&self, weight: &str, shape: &[usize]) -> Result<Option<Update>> {
        let lora = self.config.tuning.lora().filter(|lora| lora.targets.contains(weight));
        let Some((lora, tensors)) = lora.zip(self.adapter.as_ref()) else { return Ok(None) };
        let read = |name: &str, shape: [usize; 2]| tensors.tensor(name, &shape)?.read_all();
        let [a, b] = Lora::names(weight);
        let (a, mut b) = (read(&a, [lora.rank, shape[1]])?, read(&b, [shape[0], lora.rank])?);
        b.iter_mut().for_each(|value| *value *= lora.scale() as f32);
        Ok(Some(Update { a, b, rank: lora.rank }))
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

/// Refuses, by its key, any setting that would make us compute another model than PEFT does.
fn rank_and_alpha(keys: &Map<String, Value>) -> Result<(usize, f64)> {
    let key = |name: &str| keys.get(name).unwrap_or(&Value::Null);
    if key("peft_type") != "LORA" {
        refuse!("`peft_type` {} is not supported; only \"LORA\" is", key("peft_type"));
    }
    let empty = [Value::Null, json!(false), json!([]), json!({})];
    // PEFT sets this by itself, and with it the patterns of ranks and alphas.
    if !empty.contains(key("target_parameters")) {
        refuse!(
            "`target_parameters` is set, as PEFT does for stacked experts and routers, and only adapters of linear layers \
             are supported; merge these adapters with PEFT, and name the result"
        );
    }
    let start = key("init_lora_weights").as_str().filter(|start| !PLAIN_STARTS.contains(start));
    let variant = VARIANTS.into_iter().find(|name| !empty.contains(key(name)));
    let bias = key("bias").as_str().filter(|bias| *bias != "none");
    if let Some(name) = variant.or(start.and(Some("init_lora_weights"))).or(bias.and(Some("bias"))) {
        refuse!(
            "`{name}` is set, and only plain LoRA is supported; merge these adapters with PEFT, and name the result"
        );
    }
    let Some(rank) = key("r").as_u64().filter(|rank| (1..=MAX_RANK as u64).contains(rank)) else {
        refuse!("`r` must be from 1 to {MAX_RANK}, not {}", key("r"));
    };
    let Some(alpha) = key("lora_alpha").as_f64().filter(|alpha| *alpha > 0.0 && (*alpha as f32).is_finite()) else {
        refuse!("`lora_alpha` must be a number above 0, not {}", key("lora_alpha"));
    };
    // Rank-stabilized LoRA divides by the root of the rank.
    Ok((rank as usize, if key("use_rslora") == true { alpha * (rank as f64).sqrt() } else { alpha }))
}

/// The last words of the adapted modules, as in `q_proj`, or their whole names if others end so too.
fn target_modules(lora: &Lora, layout: &Layout) -> BTreeSet<String> {
    let leaf = |weight: &str| weight.rsplit('.').nth(1).unwrap_or(weight).to_owned();
    let leaves: BTreeSet<_> = lora.targets.iter().map(|weight| leaf(weight)).collect();
    if linear_weights(layout).filter(|weight| leaves.contains(&leaf(weight))).count() == lora.targets.len() {
        return leaves;
    }
    // From version 5 on, transformers stacks the experts of a block, and PEFT finds them without their numbers.
    let stacked = |weight: &String| Some(format!("{}.experts.{}", weight.split_once(".experts.")?.0, leaf(weight)));
    let modules = lora.targets.iter().map(|weight| weight.trim_end_matches(".weight").to_owned());
    modules.chain(lora.targets.iter().filter_map(stacked)).collect()
}
