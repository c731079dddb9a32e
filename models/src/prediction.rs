//! The layers for multi-token prediction, which follow a checkpoint's last block. Unless they train, they never reach the
//! device, but are copied from file to file.

use half::bf16;
use safetensors::Dtype;

use crate::error::{Result, refuse};
use crate::families::ModelConfig;
use crate::files::reader::{Checkpoint, StoredTensor};
use crate::files::writer::Sink;
use crate::pretrained::layer_of;
use crate::setting::MTP_LOSS;
use crate::source::Source;

/// The values that are copied at once.
const PIECE: usize = 1 << 23;

/// One of their tensors.
pub(crate) struct Carried<'a> {
    pub name: &'a str,
    pub shape: &'a [usize],
    tensor: &'a StoredTensor,
}

/// Leaves the `config` those of its layers that the checkpoint has. Only they have an `eh_proj`, and any other is a block
/// that the config leaves out.
pub(crate) fn find(checkpoint: &Checkpoint, config: &mut ModelConfig) -> Result<()> {
    let is_stored = |layer: &usize| checkpoint.has(&format!("model.layers.{layer}.eh_proj.weight"));
    config.prediction_layers = (config.layers()..).take(config.prediction_layers).take_while(is_stored).count();
    // A run removes the checkpoint that it has resumed from, and reads these for each later one.
    tensors(checkpoint, config)?.iter().try_for_each(|carried| carried.tensor.hold())
}

/// Whether a tensor is of such a layer that trains, and that the checkpoint lacks.
pub(crate) fn is_new(config: &ModelConfig, tensor: &str) -> bool {
    config.prediction_layers == 0 && layer_of(tensor).is_some_and(|layer| layer >= config.layers())
}

/// PEFT has no place for the adapters of such layers.
pub(crate) fn refuse_with_adapters(has_both: bool) -> Result<()> {
    if has_both {
        refuse!("adapters cannot train multi-token prediction; leave out {MTP_LOSS}, or train the weights themselves");
    }
    Ok(())
}

pub(crate) fn has(config: &ModelConfig, tensor: &str) -> bool {
    layer_of(tensor).is_some_and(|layer| (config.layers()..config.layers() + config.prediction_layers).contains(&layer))
}

fn tensors<'a>(checkpoint: &'a Checkpoint, config: &ModelConfig) -> Result<Vec<Carried<'a>>> {
    let own = checkpoint.names().filter(|name| has(config, name));
    let shaped = own.filter_map(|name| Some((name, checkpoint.shape_of(name)?)));
    let with_values = shaped.filter(|(_, shape)| !shape.is_empty() && !shape.contains(&0));
    with_values.map(|(name, shape)| Ok(Carried { name, shape, tensor: checkpoint.tensor(name, shape)? })).collect()
}

impl Source {
    /// Trains the layers for multi-token prediction, with this `factor` on their loss; 0 leaves them as they are. If the
    /// model has none, it gets random ones. To be called before any layer is chosen by its name.
    pub fn set_mtp_loss(&mut self, factor: f64) -> Result<()> {
        if !(0.0..=f64::from(f32::MAX)).contains(&factor) {
            refuse!("{MTP_LOSS} must be a finite number, 0 or more, not {factor}");
        }
        refuse_with_adapters(factor > 0.0 && self.lora().is_some())?;
        self.config.set_prediction_loss(factor)
    }

    /// The tensors that are saved beside the model's own.
    pub(crate) fn carried(&self) -> Result<Vec<Carried<'_>>> {
        let checkpoint = self.checkpoint.as_ref().filter(|_| self.config.carries_prediction_layers());
        checkpoint.map_or(Ok(Vec::new()), |checkpoint| tensors(checkpoint, &self.config))
    }
}

impl Carried<'_> {
    /// The type that it is saved in. FP8 is multiplied out, as in every other layer.
    pub fn dtype(&self) -> Dtype {
        if self.tensor.exceeds_bf16() { Dtype::F32 } else { Dtype::BF16 }
    }

    pub fn bytes(&self) -> u64 {
        (self.shape.iter().product::<usize>() * self.dtype().bitsize() / 8) as u64
    }

    pub fn write(&self, sink: &mut Sink) -> Result<()> {
        let elements = self.shape.iter().product();
        for start in (0..elements).step_by(PIECE) {
            let mut values = vec![0.0; PIECE.min(elements - start)];
            self.tensor.read(start, &mut values)?;
            sink(match self.dtype() {
                Dtype::F32 => values.into_iter().flat_map(f32::to_le_bytes).collect(),
                _ => values.into_iter().flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect(),
            })?;
        }
        Ok(())
    }
}
