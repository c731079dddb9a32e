//! A model on a device.

use std::collections::HashSet;
use std::path::Path;

use fp8_core::{DType, Recipe};
use fp8_host::{Ranks, Stream, Tensor};

use crate::balance::Biases;
use crate::data::Corpus;
use crate::decoder::Decoder;
use crate::device_memory::{gib, room};
use crate::error::{Result, refuse};
use crate::feed::Feed;
use crate::files::joint::write_jointly;
use crate::files::output::Output;
use crate::layers::head::Targets;
use crate::layout::{Layout, Parameter};
use crate::progress::Progress;
use crate::setting::BATCH;
use crate::sharding::{Mesh, Placement, on_all_ranks, total};
use crate::source::Source;
use crate::step::Step;
use crate::weights::Weights;
use crate::{pretrained, selection};

/// In a safetensors file and in the index of its shards.
const HEADER_BYTES_PER_TENSOR: usize = 256;

/// The weights of a [`Source`] on a device, and the recipe that computes with them.
pub struct Model<'a> {
    pub(crate) source: &'a Source,
    pub(crate) stream: Stream,
    pub(crate) recipe: Recipe,
    /// The weights of the linear layers that stay out of FP8.
    pub(crate) in_bf16: HashSet<Parameter>,
    pub(crate) layout: Layout,
    pub(crate) placement: Placement,
    pub(crate) decoder: Decoder,
    /// This rank's part of them.
    pub(crate) weights: Tensor,
    pub(crate) biases: Biases,
    /// Whether an evaluation prepares each weight once. One within a run that is short of memory may not.
    pub(crate) caches_weights: bool,
    /// The longest sequence that the model knows.
    pub(crate) context: usize,
}

/// How well a model predicts a corpus.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Evaluation {
    /// The mean cross-entropy, in nats.
    pub loss: f64,
    /// The number of targets.
    pub tokens: u64,
}

impl<'a> Model<'a> {
    /// Loads a model for evaluation and generation. `seed` draws the weights of a source that has none.
    pub fn load(
        stream: &Stream,
        source: &'a Source,
        recipe: Recipe,
        seed: u64,
        progress: &mut dyn Progress,
    ) -> Result<Self> {
        let device = stream.device();
        let (needed, free) = (source.config.parameters().saturating_mul(recipe.activations().bytes()), room(device)?);
        if needed > free {
            let (needed, free) = (gib(needed), gib(free));
            refuse!("the weights take {needed} and {device} has {free} free; use a smaller model or a larger device");
        }
        let mut model = Self::empty(stream, source, recipe, recipe.activations(), Mesh::default())?;
        model.fill(seed, progress)?;
        Ok(model)
    }

    /// A model whose weights are not yet written.
    pub(crate) fn empty(stream: &Stream, source: &'a Source, recipe: Recipe, dtype: DType, mesh: Mesh) -> Result<Self> {
        let mut layout = Layout::default();
        let decoder = Decoder::new(&mut layout, &source.config);
        let in_bf16 = selection::chosen(&decoder, &layout, &source.config.bf16_layers);
        let placement = Placement::new(&layout, mesh);
        let weights = stream.device().tensor(dtype, &[placement.elements()])?;
        let (biases, context) = (Biases::zeros(stream, &source.config)?, source.config.context);
        Ok(Self {
            source,
            stream: stream.clone(),
            recipe,
            in_bf16,
            layout,
            placement,
            decoder,
            weights,
            biases,
            caches_weights: true,
            context,
        })
    }

    pub(crate) fn fill(&mut self, seed: u64, progress: &mut dyn Progress) -> Result<()> {
        match &self.source.checkpoint {
            Some(checkpoint) => {
                pretrained::check(checkpoint, &self.layout, &self.source.config, progress)?;
                self.biases.load(&self.stream, checkpoint)?;
                self.flat(&self.weights).load(checkpoint, progress)
            }
            None => self.flat(&self.weights).randomize(seed, self.source.config.init_deviation, progress),
        }
    }

    /// A buffer that is laid out as the weights are.
    pub(crate) fn flat<'s>(&'s self, flat: &'s Tensor) -> Weights<'s> {
        Weights { stream: &self.stream, layout: &self.layout, placement: &self.placement, flat }
    }

    /// The ranks that hold it between them.
    pub(crate) fn ranks(&self) -> &Ranks {
        &self.placement.mesh.all
    }

    /// The recipe of the linear layer with this weight.
    pub(crate) fn recipe_of(&self, weight: Parameter) -> Recipe {
        if self.recipe.is_fp8() && self.in_bf16.contains(&weight) { Recipe::Bf16 } else { self.recipe }
    }

    /// Computes by another recipe from now on.
    #[must_use]
    pub fn with_recipe(self, recipe: Recipe) -> Self {
        Self { recipe, ..self }
    }

    pub(crate) fn step(&self) -> Step<'_> {
        Step::new(self, None)
    }

    pub(crate) fn rope_table(&self, positions: usize) -> Result<Tensor> {
        let config = &self.source.config;
        let table = self.stream.device().tensor(DType::F32, &[positions, config.rotary_dim() / 2, 2])?;
        self.stream.upload(&table, &config.rope.table(positions, config.rotary_dim()))?;
        Ok(table)
    }

    /// The mean loss over every window, taken `batch` at a time.
    pub fn evaluate(&self, corpus: &Corpus, batch: usize, progress: &mut dyn Progress) -> Result<Evaluation> {
        self.evaluate_first(corpus.windows(), corpus, batch, progress)
    }

    pub(crate) fn evaluate_first(
        &self,
        windows: usize,
        corpus: &Corpus,
        batch: usize,
        progress: &mut dyn Progress,
    ) -> Result<Evaluation> {
        if batch == 0 {
            refuse!("{BATCH} must be at least 1");
        }
        let (mut step, rope) = (self.step(), self.rope_table(corpus.seq_len())?);
        let (ranks, mut sum, mut counted) = (self.ranks(), 0.0, 0);
        for first in (0..windows).step_by(batch * ranks.count()) {
            // Ranks work in step, so all take equally many.
            let count = batch.min(windows - first);
            let (start, end) = (first + ranks.rank() * count, windows.min(first + ranks.count() * count));
            let batch = on_all_ranks(ranks, corpus.part(start..start + count, windows, |window| window))?;
            let mut feed =
                Feed::new(self.stream.device(), [1, count, corpus.seq_len()], corpus.documents_per_window())?;
            feed.upload(&self.stream, &batch)?;
            let (ids, losses) = (feed.micro_batch(0)?, step.tensor(DType::F32, &[batch.inputs.len()])?);
            let targets = Targets { ids: &ids.targets, losses: &losses };
            self.decoder.score(&mut step, &ids.inputs, ids.sequences(&rope), targets)?;
            sum += self.stream.download::<f32>(&losses)?.into_iter().map(f64::from).sum::<f64>();
            counted += batch.counted() as u64;
            progress.evaluated(end as u64, windows as u64);
        }
        self.placement.mesh.check_capacity()?;
        let (sum, counted) = (total(ranks, sum)?, ranks.each(counted)?.into_iter().sum());
        Ok(Evaluation { loss: sum / counted as f64, tokens: counted })
    }

    /// Writes a Hugging Face folder at `folder`, which must not exist. It appears whole or not at all.
    pub fn save(&self, folder: &Path, progress: &mut dyn Progress) -> Result<()> {
        let fill = |output: &mut Output| self.write(output, progress);
        write_jointly(folder, Output::SMALL_BACKLOG, self.ranks(), fill, |_, _| Ok(()))?.wait()
    }

    /// About the size of what [`save`](Self::save) writes.
    pub(crate) fn saved_bytes(&self) -> u64 {
        let config = &self.source.config;
        let head = if config.saves_tied_head() { config.vocab as u64 * config.hidden as u64 } else { 0 };
        let tokenizer: usize = self.source.tokenizer.files().map(|(_, contents)| contents.len()).sum();
        let headers = HEADER_BYTES_PER_TENSOR * self.layout.parts().len();
        (config.parameters() + head) * self.weights.dtype().bytes() + (tokenizer + headers) as u64
    }

    /// Writes the files of a Hugging Face folder. A checkpoint holds these, and a run resumes by loading them.
    pub(crate) fn write(&self, output: &mut Output, progress: &mut dyn Progress) -> Result<()> {
        let dtype = if self.weights.dtype() == DType::BF16 { "bfloat16" } else { "float32" };
        if self.ranks().is_first() {
            self.source.save_description(output, dtype, self.context)?;
        }
        self.flat(&self.weights).save_with(self.source.config.saves_tied_head(), &self.biases.named(), output, progress)
    }
}
