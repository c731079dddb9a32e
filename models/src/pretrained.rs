//! A Hugging Face checkpoint as transformers would load it, under the names that our layers have.

use std::collections::HashSet;
use std::path::Path;

use fp8_nn::layers::spec::FeedForwardNames;
use fp8_nn::layers::{EMBEDDING_WEIGHT, HEAD_WEIGHT};
use fp8_nn::params::{Layout, Role};

use crate::error::{Error, Result};
use crate::families::ModelConfig;
use crate::files::reader::Checkpoint;
use crate::files::stacks;
use crate::prediction;
use crate::progress::Progress;

/// The values of two tensors that are compared at once.
const CHUNK: usize = 1 << 20;
/// What the names of a multimodal model's text part begin with, in transformers 4 and 5, and what they then begin with here.
const TEXT_PART: [(&str, &str); 2] = [("language_model.", ""), ("model.language_model.", "model.")];
/// Its other modules.
const VISION_PART: [&str; 2] = ["vision_tower.", "multi_modal_projector."];

/// Opens the weights in `folder`. Like transformers, it unties the `config` if they have a head of their own.
pub(crate) fn open(folder: &Path, config: &mut ModelConfig) -> Result<Checkpoint> {
    let mut checkpoint = Checkpoint::with_scale_block(folder, config.scale_block)?;
    // A base model, such as `LlamaModel`, saves its weights without the prefix.
    if checkpoint.has("embed_tokens.weight") {
        checkpoint.rename(|name| if name == HEAD_WEIGHT { name } else { format!("model.{name}") });
    }
    checkpoint.rename(|name| {
        let of_text = TEXT_PART.iter().find_map(|(theirs, ours)| Some(format!("{ours}{}", name.strip_prefix(theirs)?)));
        of_text.unwrap_or(name)
    });
    name_experts(&mut checkpoint, config);
    prediction::find(&checkpoint, config)?;
    if config.tied && checkpoint.has(HEAD_WEIGHT) {
        if checkpoint.has(EMBEDDING_WEIGHT) {
            config.tied = head_repeats_embedding(&checkpoint, [config.vocab, config.hidden])?;
        } else {
            checkpoint.rename(|name| if name == HEAD_WEIGHT { EMBEDDING_WEIGHT.into() } else { name });
        }
    }
    Ok(checkpoint)
}

/// Gives each expert its own tensors, under its family's names. In memory transformers fuses them, under the usual ones.
pub(crate) fn name_experts(checkpoint: &mut Checkpoint, config: &ModelConfig) {
    let Some(names) = config.expert_blocks().next().map(|(_, experts)| experts.names) else { return };
    let [usual, own] = [FeedForwardNames::USUAL.module, names.module].map(|module| format!(".{module}."));
    checkpoint.rename(|name| name.replace(&usual, &own));
    let predicting = config.layers()..config.layers() + config.prediction_layers;
    for layer in config.expert_blocks().map(|(layer, _)| layer).chain(predicting) {
        let experts = format!("model.layers.{layer}{own}experts");
        if config.stacks_experts() {
            stacks::take_apart(checkpoint, &experts);
        }
        for (fused, parts) in [("gate_up_proj", &names.gate_up[..]), ("down_proj", &[names.down])] {
            let name_of = |expert, part: usize| format!("{experts}.{expert}.{}.weight", parts[part]);
            checkpoint.unstack(&format!("{experts}.{fused}"), parts.len(), name_of);
        }
    }
}

/// Gives the embedding and the head, or the optimizer's state for them, a row for each token of the `config`.
pub(crate) fn grow(checkpoint: &mut Checkpoint, config: &ModelConfig) -> Result<()> {
    [EMBEDDING_WEIGHT, HEAD_WEIGHT]
        .into_iter()
        .try_for_each(|name| checkpoint.grow(name, [config.vocab, config.hidden]))
}

fn head_repeats_embedding(checkpoint: &Checkpoint, shape: [usize; 2]) -> Result<bool> {
    let elements = shape[0] * shape[1];
    for start in (0..elements).step_by(CHUNK) {
        let read = |name| {
            let mut values = vec![0.0; CHUNK.min(elements - start)];
            checkpoint.tensor(name, &shape)?.read(start, &mut values)?;
            Ok::<_, Error>(values.into_iter().map(f32::to_bits))
        };
        if read(HEAD_WEIGHT)?.ne(read(EMBEDDING_WEIGHT)?) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Checks that a checkpoint has the model's tensors, and none whose effect would be lost.
pub(crate) fn check(
    checkpoint: &Checkpoint,
    layout: &Layout,
    config: &ModelConfig,
    progress: &mut dyn Progress,
) -> Result<()> {
    let (mut parts, mut predicting, mut of_vision) = (layout.parts(), 0, 0);
    parts.retain(|part| layout[part.parameter].role != Role::Adapter && !prediction::is_new(config, part.name));
    parts.iter().try_for_each(|part| checkpoint.tensor(part.name, &part.shape).map(drop))?;
    let copies = config.saved_copies();
    let used: HashSet<_> = parts.iter().map(|part| part.name).chain(copies.iter().map(|(name, _)| &name[..])).collect();
    // Old checkpoints store RoPE's frequencies.
    for name in checkpoint.names().filter(|name| !used.contains(name) && !name.ends_with("rotary_emb.inv_freq")) {
        let problem = match name {
            _ if prediction::has(config, name) && config.predictors.is_empty() => {
                predicting += 1;
                continue;
            }
            _ if VISION_PART.iter().any(|module| name.trim_start_matches("model.").starts_with(module)) => {
                of_vision += 1;
                continue;
            }
            // transformers gives a model without shared experts some of no width.
            _ if [[0, config.hidden], [config.hidden, 0]]
                .iter()
                .any(|empty| checkpoint.tensor(name, empty).is_ok()) =>
            {
                continue;
            }
            HEAD_WEIGHT if config.tied => continue,
            _ => format!("has `{name}`, for which its config.json has no place"),
        };
        return Err(Error::in_file(checkpoint.folder(), problem));
    }
    if of_vision > 0 {
        progress.note(&format!("skipped {of_vision} tensors for images; what is trained and saved is the text model"));
    }
    if !config.predictors.is_empty() && config.prediction_layers == 0 {
        progress.note("the model has no layers for multi-token prediction, so they start from random weights");
    }
    if predicting > 0 {
        progress.note(&match config.carries_prediction_layers() {
            true => {
                format!(
                    "{predicting} tensors for multi-token prediction are not used, and are carried into what is saved"
                )
            }
            false => {
                format!("skipped {predicting} tensors for multi-token prediction, which have the earlier vocabulary")
            }
        });
    }
    Ok(())
}

/// The block that the tensor `name` belongs to, if any.
pub(crate) fn layer_of(name: &str) -> Option<usize> {
    name.strip_prefix("model.layers.")?.split('.').next()?.parse().ok()
}
