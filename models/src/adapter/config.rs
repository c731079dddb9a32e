//! PEFT's `adapter_config.json`.

use std::collections::{BTreeMap, BTreeSet};

use fp8_nn::params::{Layout, Lora, RankAndAlpha, Role};
use regex::{Regex, escape};
use serde_json::{Map, Value, json};

use super::stacks::{ExpertTensor, in_memory, parameter_name};
use crate::error::{Result, refuse};
use crate::families::ModelConfig;
use crate::tuning::{MAX_RANK, linear_weights};

/// The keys with which PEFT computes something else, unless they are empty.
const VARIANTS: [&str; 12] = [
    "alora_invocation_tokens",
    "arrow_config",
    "fan_in_fan_out",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "monteclora_config",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
];
/// The ways to start an adapter that leave the base model as it is.
const PLAIN_STARTS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

pub(super) struct AdapterConfig {
    rank: ByName<usize>,
    alpha: ByName<f64>,
    /// Rank-stabilized LoRA divides by the root of the rank.
    is_stabilized: bool,
    /// The endings of the names of what PEFT adapts as parameters, and not as modules.
    target_parameters: Vec<String>,
    /// That of PEFT, which says it from 0.18 on.
    pub version: String,
}

/// A setting of each adapter: that of the first pattern which its name matches, or else the default.
struct ByName<T> {
    default: T,
    patterns: Vec<(Regex, T)>,
}

impl<T: Copy> ByName<T> {
    /// `read` gives a value, if it is `what` it must be.
    fn parse(
        keys: &Map<String, Value>,
        [default, patterns]: [&str; 2],
        what: &str,
        read: impl Fn(&Value) -> Option<T>,
    ) -> Result<Self> {
        let read = |key: &str, value: &Value| match read(value) {
            Some(value) => Ok(value),
            None => refuse!("`{key}` must be {what}, not {value}"),
        };
        let entry = |(pattern, value): (&String, &Value)| match Regex::new(&format!(r"^(.*\.)?({pattern})$")) {
            Ok(regex) => Ok((regex, read(patterns, value)?)),
            Err(_) => refuse!("`{patterns}` has `{pattern}`, which is no plain regular expression"),
        };
        let entries = match keys.get(patterns).unwrap_or(&Value::Null) {
            Value::Null => Vec::new(),
            Value::Object(entries) => entries.iter().map(entry).collect::<Result<_>>()?,
            other => refuse!("`{patterns}` must give a number for each pattern, and is {other}"),
        };
        Ok(Self { default: read(default, keys.get(default).unwrap_or(&Value::Null))?, patterns: entries })
    }

    fn of(&self, name: &str) -> T {
        self.patterns.iter().find(|(pattern, _)| pattern.is_match(name)).map_or(self.default, |(_, value)| *value)
    }
}

impl AdapterConfig {
    /// Refuses, by its key, any setting with which the adapters are more than plain LoRA.
    pub fn parse(keys: &Map<String, Value>) -> Result<Self> {
        let key = |name: &str| keys.get(name).unwrap_or(&Value::Null);
        if key("peft_type") != "LORA" {
            refuse!("`peft_type` {} is not supported; only \"LORA\" is", key("peft_type"));
        }
        let empty = [Value::Null, json!(false), json!([]), json!({})];
        let start = key("init_lora_weights").as_str().filter(|start| !PLAIN_STARTS.contains(start));
        let variant = VARIANTS.into_iter().find(|name| !empty.contains(key(name)));
        let bias = key("bias").as_str().filter(|bias| *bias != "none");
        if let Some(name) = variant.or(start.and(Some("init_lora_weights"))).or(bias.and(Some("bias"))) {
            refuse!(
                "`{name}` is set, and only plain LoRA is supported; merge these adapters with PEFT, and name the result"
            );
        }
        let Ok(target_parameters) = serde_json::from_value::<Option<Vec<String>>>(key("target_parameters").clone())
        else {
            refuse!("`target_parameters` must be a list of names, not {}", key("target_parameters"));
        };
        let target_parameters = target_parameters.unwrap_or_default();
        if let Some(name) = target_parameters.iter().find(|name| name.ends_with("bias")) {
            refuse!(
                "`target_parameters` has `{name}`, and a bias can have no adapter; merge these with PEFT, and name the result"
            );
        }
        let rank = |value: &Value| Some(value.as_u64()? as usize).filter(|rank| (1..=MAX_RANK).contains(rank));
        let alpha = |value: &Value| value.as_f64().filter(|alpha| *alpha > 0.0 && (*alpha as f32).is_finite());
        Ok(Self {
            rank: ByName::parse(keys, ["r", "rank_pattern"], &format!("from 1 to {MAX_RANK}"), rank)?,
            alpha: ByName::parse(keys, ["lora_alpha", "alpha_pattern"], "a number above 0", alpha)?,
            is_stabilized: key("use_rslora") == true,
            target_parameters,
            version: key("peft_version").as_str().unwrap_or_default().into(),
        })
    }

    /// Whether the adapters of this `model` are [stacked](Lora::is_stacked).
    pub fn is_stacked(&self, model: &ModelConfig) -> bool {
        model.stacks_experts() || !self.target_parameters.is_empty()
    }

    /// Those of an adapter that no pattern names.
    pub fn default(&self) -> RankAndAlpha {
        self.stabilized(self.rank.default, self.alpha.default)
    }

    /// Those of the adapter of a `weight`.
    pub fn of(&self, model: &ModelConfig, weight: &str) -> RankAndAlpha {
        let parameter = if self.is_stacked(model) { parameter_name(model, weight) } else { weight.into() };
        let is_named = |ending: &String| format!(".{parameter}").ends_with(&format!(".{ending}"));
        let name = if self.target_parameters.iter().any(is_named) { &parameter } else { module_of(&parameter) };
        self.stabilized(self.rank.of(name), self.alpha.of(name))
    }

    fn stabilized(&self, rank: usize, alpha: f64) -> RankAndAlpha {
        RankAndAlpha { rank, alpha: if self.is_stabilized { alpha * (rank as f64).sqrt() } else { alpha } }
    }
}

/// The config of the adapters of a `model` with this `layout`, whose weights are those of the `base`.
pub(super) fn describe(lora: &Lora, model: &ModelConfig, layout: &Layout, base: Option<&str>) -> Value {
    let routers = layout.parameters().filter(|&weight| layout[weight].role == Role::Router);
    let routers: BTreeSet<_> = routers.flat_map(|weight| layout[weight].names()).collect();
    let (mut modules, mut parameters, mut patterns) = (Vec::new(), BTreeSet::new(), BTreeMap::new());
    for (weight, &own) in lora.targets.iter() {
        let expert = ExpertTensor::of(model, weight);
        let is_parameter = expert.is_some() || routers.contains(&weight[..]);
        let mut give = |pattern: String, sharers: usize| {
            let of_all = RankAndAlpha { rank: sharers * own.rank, alpha: sharers as f64 * own.alpha };
            patterns.extend((own != lora.default).then_some((pattern, of_all)));
        };
        if is_parameter {
            // PEFT loads the adapters of an expert's gate and up as one of twice the rank.
            let is_joined = !lora.is_stacked && expert.is_some_and(|expert| !expert.is_down);
            give(escape(&parameter_name(model, weight)), if is_joined { 2 } else { 1 });
        }
        if is_parameter && lora.is_stacked {
            parameters.insert(parameter_name(model, weight));
            continue;
        }
        let of_each_expert = expert.map(|expert| format!(r"{}\.\d+\.{}", escape(expert.experts), expert.module));
        give(of_each_expert.unwrap_or_else(|| escape(module_of(weight))), 1);
        modules.push(&weight[..]);
    }
    let mut keys = json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": lora.default.rank,
        "lora_alpha": number(lora.default.alpha),
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": target_modules(&modules, model, layout),
        "inference_mode": true,
    });
    if !parameters.is_empty() {
        keys["target_parameters"] = json!(parameters);
    }
    for (pattern, own) in patterns {
        keys["rank_pattern"][&pattern] = own.rank.into();
        keys["alpha_pattern"][&pattern] = number(own.alpha);
    }
    keys
}

/// A whole one is written as such, since PEFT declares alpha an integer.
fn number(alpha: f64) -> Value {
    if alpha.fract() == 0.0 { json!(alpha as u64) } else { json!(alpha) }
}

fn module_of(weight: &str) -> &str {
    weight.strip_suffix(".weight").unwrap_or(weight)
}

/// The last words of the modules with these `weights`, as in `q_proj`, or their whole names if others end so too.
fn target_modules(weights: &[&str], model: &ModelConfig, layout: &Layout) -> BTreeSet<String> {
    let leaf = |weight: &str| weight.rsplit('.').nth(1).unwrap_or(weight).to_owned();
    let leaves: BTreeSet<_> = weights.iter().map(|weight| leaf(weight)).collect();
    let alike: BTreeSet<_> = linear_weights(layout).filter(|weight| leaves.contains(&leaf(weight))).collect();
    if alike.iter().eq(weights) {
        return leaves;
    }
    // From version 5 on, transformers stacks the experts of a block, and PEFT finds them without their numbers.
    let in_version_5 = |weight: &&str| match ExpertTensor::of(model, weight) {
        Some(ExpertTensor { experts, module, .. }) => in_memory(model, &format!("{experts}.{module}")),
        None => in_memory(model, module_of(weight)),
    };
    weights.iter().map(|weight| module_of(weight).to_owned()).chain(weights.iter().map(in_version_5)).collect()
}
