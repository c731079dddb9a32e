//! The adapters of experts as PEFT stores them where transformers holds a block's experts in two stacks, `gate_up_proj`
//! and `down_proj`.
//!
//! A stack has one `A`, `[experts * rank, inputs]`, and one `B`, `[outputs, rank * experts]`. PEFT wraps the module
//! `experts` once for each stack that it adapts, so if it adapts both, the tensors of the first are under `base_layer`.

use std::ops::Range;

use fp8_nn::layers::spec::{ExpertsSpec, FeedForwardNames};
use fp8_nn::params::{Layout, Lora, Part};
use rayon::prelude::*;

use super::config::AdapterConfig;
use crate::error::{Error, Result};
use crate::families::ModelConfig;
use crate::files::ADAPTER_PREFIX;
use crate::files::reader::Checkpoint;
use crate::files::writer::Sink;

const EXPERTS: &str = ".experts.";
const INNER: &str = "base_layer";

/// The parts of a name like `mlp.experts.3.up_proj.weight`.
#[derive(Clone, Copy)]
pub(super) struct ExpertTensor<'a> {
    /// Up to the word `experts`.
    pub experts: &'a str,
    /// The word after the expert's number.
    pub module: &'a str,
    pub is_down: bool,
}

impl<'a> ExpertTensor<'a> {
    pub fn of(model: &ModelConfig, name: &'a str) -> Option<Self> {
        let (block, own) = name.split_once(EXPERTS)?;
        let (number, own) = own.split_once('.')?;
        let (experts, module) = (&name[..block.len() + EXPERTS.len() - 1], own.split('.').next()?);
        number.parse::<usize>().is_ok().then(|| Self { experts, module, is_down: module == names_in(model).down })
    }
}

fn names_in(model: &ModelConfig) -> &'static FeedForwardNames {
    model.expert_blocks().next().map_or(&FeedForwardNames::USUAL, |(_, experts)| experts.names)
}

/// What transformers calls a block's feed-forward module in memory, which is the same in all families, and in checkpoints.
fn spellings(model: &ModelConfig) -> [String; 2] {
    [FeedForwardNames::USUAL.module, names_in(model).module].map(|module| format!(".{module}."))
}

pub(super) fn in_memory(model: &ModelConfig, name: &str) -> String {
    let [usual, own] = spellings(model);
    name.replace(&own, &usual)
}

/// That of the parameter in which transformers holds a `weight`.
pub(super) fn parameter_name(model: &ModelConfig, weight: &str) -> String {
    let weight = in_memory(model, weight);
    match ExpertTensor::of(model, &weight) {
        Some(ExpertTensor { experts, is_down: true, .. }) => format!("{experts}.down_proj"),
        Some(ExpertTensor { experts, .. }) => format!("{experts}.gate_up_proj"),
        None => weight,
    }
}

/// Replaces the stacks among the `tensors` by an adapter for each expert's modules. Its gate and up read the same `A`.
pub(super) fn take_apart(tensors: &mut Checkpoint, config: &AdapterConfig, model: &ModelConfig) -> Result<()> {
    let (names, [usual, own]) = (names_in(model), spellings(model));
    tensors.rename(|name| name.replace(&usual, &own));
    check_layout(tensors, config, model)?;
    for (layer, ExpertsSpec { count, hidden, .. }) in model.expert_blocks() {
        let experts = format!("model.layers.{layer}{own}experts");
        let [inner, outer] = [format!("{experts}.{INNER}"), experts.clone()].map(|module| Lora::names(&module));
        let (gate_up, down) =
            ((&names.gate_up[..], [hidden, model.hidden]), (&[names.down][..], [model.hidden, hidden]));
        // A stack that is adapted alone has the outer name, so only its shape says which it is.
        let [a, b] = outer.each_ref().map(|name| tensors.shape_of(name).unwrap_or_default());
        let is_gate_up = a.last() == Some(&model.hidden) && b.first() == Some(&(2 * hidden));
        let of_outer = if is_gate_up && !tensors.has(&inner[0]) { gate_up } else { down };

        for ([a, b], (modules, [outputs, inputs])) in [(inner, gate_up), (outer, of_outer)] {
            if !tensors.has(&a) && !tensors.has(&b) {
                continue;
            }
            let weight = |expert: usize, module: usize| format!("{experts}.{expert}.{}.weight", modules[module]);
            let rank = config.of(model, &weight(0, 0)).rank;
            let line = rank * count;
            let (a, b) = (tensors.take(&a, &[line, inputs])?, tensors.take(&b, &[modules.len() * outputs, line])?);
            // The rows of `B` from one module to the next, and from one of a module's outputs to the next.
            let [to_module, to_output] = if model.stacks_experts() { [1, modules.len()] } else { [outputs, 1] };
            for (expert, module) in (0..count).flat_map(|expert| (0..modules.len()).map(move |module| (expert, module)))
            {
                let [of_a, of_b] = Lora::names(&weight(expert, module));
                tensors.insert(of_a, a.rows(expert * rank..(expert + 1) * rank));
                let first = module * to_module * line + expert;
                tensors.insert(of_b, b.scattered(first, [outputs, rank], [to_output * line, count]));
            }
        }
    }
    Ok(())
}

/// Refuses tensors of experts that mean something else than they would be taken for.
fn check_layout(tensors: &Checkpoint, config: &AdapterConfig, model: &ModelConfig) -> Result<()> {
    let version = &config.version;
    let is_transposed = version.starts_with("0.19.0") || version.starts_with("0.18.") && !model.stacks_experts();
    let problem = match tensors.names().find(|name| ExpertTensor::of(model, name).is_some()) {
        Some(name) => format!("has `{name}`, where PEFT has one adapter for all experts of a block"),
        None if is_transposed && tensors.names().any(|name| name.contains(EXPERTS)) => format!(
            "is of PEFT {version}, which has transposed the adapters of these experts; merge them with that version, and \
             name the result"
        ),
        None => return Ok(()),
    };
    Err(Error::in_file(tensors.folder(), problem))
}

/// A tensor of PEFT's file: one of ours as it is, or a stack of several.
pub(crate) struct StoredAdapter {
    pub name: String,
    pub shape: Vec<usize>,
    /// Their places among ours.
    pub parts: Range<usize>,
    /// Present if it is a stack's `B`.
    interleaved: Option<Interleaved>,
}

/// What takes turns in a stack's `B`.
#[derive(Clone, Copy)]
struct Interleaved {
    /// In its columns.
    experts: usize,
    /// In its rows.
    modules: usize,
}

impl StoredAdapter {
    /// Those for the `parts` of all adapters, in the same order.
    pub fn all(lora: &Lora, model: &ModelConfig, layout: &Layout, parts: &[Part]) -> Vec<Self> {
        let stored = |name: &str| {
            format!("{ADAPTER_PREFIX}{}", if lora.is_stacked { in_memory(model, name) } else { name.into() })
        };
        let (mut all, mut places) = (Vec::new(), 0..0);
        for packed in parts.chunk_by(|a, b| a.parameter == b.parameter) {
            places = places.end..places.end + packed.len();
            let Some(ExpertTensor { experts, is_down, .. }) =
                ExpertTensor::of(model, packed[0].name).filter(|_| lora.is_stacked)
            else {
                all.extend(places.clone().zip(packed).map(|(place, Part { name, shape, .. })| Self {
                    name: stored(name),
                    shape: shape.clone(),
                    parts: place..place + 1,
                    interleaved: None,
                }));
                continue;
            };
            let has_down = lora.targets.contains_key(&format!("{experts}.0.{}.weight", names_in(model).down));
            let [a, b] = Lora::names(&if has_down && !is_down { format!("{experts}.{INNER}") } else { experts.into() });
            let &[count, rows, columns] = &layout[packed[0].parameter].shape[..] else { unreachable!("it is a stack") };
            let modules = if model.stacks_experts() { packed.len() / count } else { 1 };
            let (name, shape, interleaved) = match packed[0].name.contains(".lora_A.") {
                true => (a, vec![count * rows, columns], None),
                false => (b, vec![rows, columns * count], Some(Interleaved { experts: count, modules })),
            };
            all.push(Self { name: stored(&name), shape, parts: places.clone(), interleaved });
        }
        all
    }

    /// Gives `sink` its bytes, made of those that `contents` gives for each of its parts.
    pub fn write(&self, contents: &mut dyn FnMut(usize, &mut Sink) -> Result<()>, sink: &mut Sink) -> Result<()> {
        let Some(Interleaved { experts, modules }) = self.interleaved else {
            return self.parts.clone().try_for_each(|part| contents(part, sink));
        };
        let mut ours = Vec::new();
        for part in self.parts.clone() {
            contents(part, &mut |bytes| {
                ours.extend(bytes);
                Ok(())
            })?;
        }
        let (outputs, rank) = (self.shape[0], self.shape[1] / experts);
        let (width, mut theirs) = (ours.len() / (experts * outputs * rank), vec![0; ours.len()]);
        theirs.par_chunks_mut(rank * experts * width).enumerate().for_each(|(output, line)| {
            let row = output % modules * (outputs / modules) + output / modules;
            for (column, element) in line.chunks_mut(width).enumerate() {
                let place = (column % experts * outputs + row) * rank + column / experts;
                element.copy_from_slice(&ours[place * width..][..width]);
            }
        });
        sink(theirs)
    }
}
