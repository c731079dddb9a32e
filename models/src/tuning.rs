//! Chooses what trains: all weights, all but the frozen ones, or only adapters.

use std::collections::{BTreeMap, BTreeSet};

use fp8_core::{DType, Recipe};
use fp8_nn::layers::{EMBEDDING_WEIGHT, HEAD_WEIGHT};
use fp8_nn::params::{Layout, Lora, ParamSpec, Parameter, RankAndAlpha, Role, Tuning};

use crate::adapter::BaseModel;
use crate::error::{Result, refuse};
use crate::families::ModelConfig;
use crate::model::Model;
use crate::prediction;
use crate::selection::{is_named, without_blanks};
use crate::setting::{FREEZE, LORA_ALPHA, LORA_RANK, LORA_TARGETS, MODEL, Setting};
use crate::source::Source;

pub(crate) const MAX_RANK: usize = 1024;
const DEFAULT_SCALE: f64 = 2.0;
/// PEFT's word for every linear layer but the head.
const ALL_LINEAR: &str = "all-linear";

impl Source {
    /// Freezes the weights with these `names`, which are as in [`keep_in_bf16`](Self::keep_in_bf16).
    pub fn freeze(&mut self, names: &[String]) -> Result<()> {
        let mut names = without_blanks(names);
        if names.is_empty() {
            return Ok(());
        }
        if self.lora().is_some() {
            refuse!("with adapters all else is frozen, so leave out {FREEZE}; {LORA_TARGETS} chooses their layers");
        }
        // A head that is tied to the embedding has no tensor of its own.
        for name in names.iter_mut().filter(|name| self.config.tied && is_named(HEAD_WEIGHT, name)) {
            if !is_named(EMBEDDING_WEIGHT, name) {
                *name = EMBEDDING_WEIGHT.into();
            }
        }
        let (_, layout) = self.config.decoder_with(&Tuning::All);
        let trainable = || layout.parameters().filter(|&parameter| layout[parameter].is_trainable());
        let frozen = named(&layout, trainable(), (FREEZE, "weight"), &names)?;
        for parameter in trainable() {
            let (chosen, others): (Vec<_>, Vec<_>) = layout[parameter].names().partition(|name| frozen.contains(*name));
            if let (Some(chosen), Some(other)) = (chosen.first(), others.first()) {
                refuse!("{FREEZE}: `{chosen}` is packed with `{other}`, so name both or neither");
            }
        }
        if trainable().all(|parameter| layout[parameter].names().all(|name| frozen.contains(name))) {
            refuse!("{FREEZE} leaves nothing to train");
        }
        self.config.tuning = Tuning::AllBut(frozen.into());
        Ok(())
    }

    /// Freezes the model, and gives an adapter of this `rank` to each linear layer that one of the `targets` names, or
    /// to all. `alpha` is twice the rank by default. If the model has adapters already, all that is given must be theirs.
    pub fn add_adapters(&mut self, rank: Option<usize>, alpha: Option<f64>, targets: &[String]) -> Result<()> {
        let (own, names) = (self.config.tuning.lora(), without_blanks(targets));
        let Some(rank) = rank.or(own.map(|own| own.default.rank)) else {
            if alpha.is_some() || !names.is_empty() {
                refuse!("{LORA_ALPHA} and {LORA_TARGETS} describe adapters; give {LORA_RANK} too");
            }
            return Ok(());
        };
        if !(1..=MAX_RANK).contains(&rank) {
            refuse!("{LORA_RANK} must be from 1 to {MAX_RANK}, not {rank}");
        }
        let alpha = alpha.or(own.map(|own| own.default.alpha)).unwrap_or(DEFAULT_SCALE * rank as f64);
        if !(alpha > 0.0 && (alpha as f32).is_finite()) {
            refuse!("{LORA_ALPHA} must be a finite number above 0, not {alpha}");
        }
        let (_, layout) = self.config.decoder_with(&Tuning::All);
        let targets = match own {
            Some(own) if names.is_empty() => own.targets.keys().cloned().collect(),
            _ if names.is_empty() || names == [ALL_LINEAR] => linear_weights(&layout).map(String::from).collect(),
            _ => named(&layout, layout.linears(), (LORA_TARGETS, "linear layer in its blocks"), &names)?,
        };
        let Some(Lora { default: own, targets: own_targets, .. }) = own else {
            let default = RankAndAlpha { rank, alpha };
            let targets = BTreeMap::from_iter(targets.into_iter().map(|weight| (weight, default))).into();
            return self.adapt(Lora { default, targets, is_stacked: self.config.stacks_experts() }, &layout);
        };
        if own.rank != rank {
            refuse!("the adapters have {LORA_RANK} {}; leave that out", own.rank);
        }
        if own.alpha != alpha {
            refuse!("the adapters have {LORA_ALPHA} {}; leave that out", own.alpha);
        }
        // Routers have no say, since no name chooses one.
        if linear_weights(&layout).any(|weight| own_targets.contains_key(weight) != targets.contains(weight)) {
            refuse!("the adapters have other {LORA_TARGETS}; leave those out");
        }
        Ok(())
    }

    /// `layout` is that of the model without adapters.
    pub(crate) fn adapt(&mut self, lora: Lora, layout: &Layout) -> Result<()> {
        if self.config.tuning != Tuning::All {
            refuse!("with adapters all else is frozen, so leave out {FREEZE}; {LORA_TARGETS} chooses their layers");
        }
        prediction::refuse_with_adapters(!self.config.predictors.is_empty())?;
        layout.linears().try_for_each(|weight| check_packed(&lora, &layout[weight]))?;
        if self.checkpoint.as_ref().is_some_and(|checkpoint| checkpoint.has_grown()) {
            refuse!("adapters cannot learn tokens that the model lacks; use its own tokenizer, or train all weights");
        }
        self.base = BaseModel::of(self, layout)?;
        self.config.tuning = Tuning::Lora(lora);
        Ok(())
    }

    /// The rank and the alpha of its adapters, if it has any.
    pub fn lora(&self) -> Option<(usize, f64)> {
        self.config.tuning.lora().map(|lora| (lora.default.rank, lora.default.alpha))
    }

    /// Refuses a run whose result would be of no use. Timing or planning it is fine.
    #[doc(hidden)]
    pub fn check_base(&self) -> Result<()> {
        if self.lora().is_some() && !self.is_pretrained() {
            refuse!("adapters need weights to adapt; give {MODEL} a Hugging Face folder or a hub name");
        }
        Ok(())
    }
}

/// Refuses adapters that one GEMM cannot compute for all that a weight packs.
fn check_packed(Lora { targets, is_stacked, .. }: &Lora, spec: &ParamSpec) -> Result<()> {
    if spec.role == Role::Experts {
        let differ = |&(a, b): &(&str, &str)| targets.contains_key(a) != targets.contains_key(b);
        let first = Vec::from_iter(spec.names().take(spec.parts.len() / spec.shape[0]));
        if let Some((one, other)) = first.iter().copied().cycle().zip(spec.names()).find(differ) {
            refuse!("only one of `{one}` and `{other}` has an adapter, and the experts of a block need the same");
        }
        if let Some((one, other)) = first.iter().map(|other| (first[0], *other)).find(differ).filter(|_| *is_stacked) {
            refuse!("{LORA_TARGETS}: this kind of model stores `{one}` and `{other}` as one, so name both or neither");
        }
    }
    let mut adapted = spec.names().filter_map(|name| targets.get_key_value(name));
    if let Some((one, own)) = adapted.next()
        && let Some((other, _)) = adapted.find(|(_, other)| *other != own)
    {
        refuse!(
            "`{one}` is packed with `{other}`, so their adapters need the same rank and alpha; merge them with PEFT, and \
             name the result"
        );
    }
    Ok(())
}

/// The names of the weights of the blocks' linear layers.
pub(crate) fn linear_weights(layout: &Layout) -> impl Iterator<Item = &str> {
    layout.linears().flat_map(|weight| layout[weight].names())
}

/// The tensors of some `parameters` that have one of the `names` of a `setting`. Each name must choose one of that `kind`.
fn named(
    layout: &Layout,
    parameters: impl Iterator<Item = Parameter>,
    (setting, kind): (Setting, &str),
    names: &[String],
) -> Result<BTreeSet<String>> {
    let tensors: Vec<_> = parameters.flat_map(|parameter| layout[parameter].names()).collect();
    if let Some(name) = names.iter().find(|name| !tensors.iter().any(|tensor| is_named(tensor, name))) {
        let example = linear_weights(layout).last().unwrap_or_default();
        refuse!("{setting}: the model has no {kind} named `{name}`; give a name like `{example}`, or a part of one");
    }
    let chosen = tensors.into_iter().filter(|tensor| names.iter().any(|name| is_named(tensor, name)));
    Ok(chosen.map(String::from).collect())
}

impl ModelConfig {
    /// The number of weights that train.
    pub fn trainable_parameters(&self) -> u64 {
        self.weighted_count(1, |_| 0)
    }

    /// Those of them that are in hidden matrices.
    pub(crate) fn trainable_hidden_weights(&self) -> u64 {
        let (_, layout) = self.decoder();
        let specs = layout.parameters().map(|parameter| &layout[parameter]);
        specs.filter(|spec| spec.is_trainable() && spec.is_hidden_matrix()).map(|spec| spec.elements() as u64).sum()
    }

    /// The least bytes of a model in this `recipe`, if it has so many `copies` of `dtype` for each weight that trains.
    pub(crate) fn least_bytes(&self, recipe: Recipe, dtype: DType, copies: u64) -> u64 {
        self.weighted_count(copies * dtype.bytes(), |frozen| match frozen.is_base {
            true if frozen.is_linear() && recipe.is_fp8() => 1,
            true => recipe.activations().bytes(),
            false => dtype.bytes(),
        })
    }

    fn weighted_count(&self, if_trained: u64, if_frozen: impl Fn(&ParamSpec) -> u64) -> u64 {
        // That needs no layout, which for thousands of experts takes a while.
        if self.tuning == Tuning::All {
            return self.parameters().saturating_mul(if_trained);
        }
        let (_, layout) = self.decoder();
        let count =
            |spec: &ParamSpec| spec.elements() as u64 * if spec.is_trainable() { if_trained } else { if_frozen(spec) };
        layout.parameters().map(|parameter| count(&layout[parameter])).sum()
    }
}

impl Model<'_> {
    /// As [`ModelConfig::flops_per_token`], with the adapters' arithmetic and without that of gradients which nothing needs.
    pub(crate) fn flops_per_token(&self, seq_len: usize) -> f64 {
        let (config, layout) = (&self.source.config, &self.store().layout);
        let (blocks, head) = config.flops_by_block(seq_len);
        let of_block = |(block, (all, parameters)): (usize, (f64, &Vec<Parameter>))| {
            let met = config.blocks[block].experts().map_or(1.0, |experts| experts.top_k as f64 / experts.count as f64);
            let change = |spec: &ParamSpec| {
                let weights = spec.elements() as f64 * if spec.shape.len() == 3 { met } else { 1.0 };
                match spec.role {
                    Role::Adapter => 6.0 * weights,
                    Role::Linear | Role::Experts | Role::Router if !spec.is_trainable() => -2.0 * weights,
                    _ => 0.0,
                }
            };
            match layout.has_backward(block) {
                true => all + parameters.iter().map(|&parameter| change(&layout[parameter])).sum::<f64>(),
                false => all / 3.0,
            }
        };
        let head = if layout[self.decoder.head_weight()].is_trainable() { head } else { head * 2.0 / 3.0 };
        let blocks: f64 = blocks.into_iter().zip(self.decoder.block_parameters()).enumerate().map(of_block).sum();
        blocks + head + config.prediction_flops(seq_len)
    }
}
