//! A model on a device.

use std::path::Path;

use fp8_core::abi::Fill;
use fp8_core::{DType, Recipe};
use fp8_host::{Ranks, Stream, Tensor};
use fp8_nn::context::{Context, Replica};
use fp8_nn::layers::Decoder;
use fp8_nn::mesh::{Mesh, total};
use fp8_nn::parallel::ExpertParallel;
use fp8_nn::params::{BaseFormat, ParamStore, StateOnHost};
use fp8_nn::pipeline::Pipeline;
use fp8_nn::quant::Precision;

use crate::data::Corpus;
use crate::device_memory::{gib, room};
use crate::error::{Result, refuse};
use crate::feed::Feed;
use crate::files::joint::write_jointly;
use crate::files::output::Output;
use crate::files::reader::Checkpoint;
use crate::files::{ADAPTER_FOLDER, MODEL_FOLDER};
use crate::prediction::Carried;
use crate::progress::Progress;
use crate::ranks::on_all_ranks;
use crate::setting::BATCH;
use crate::source::Source;
use crate::weights::Weights;
use crate::{pretrained, selection};

/// In a safetensors file and in the index of its shards.
const HEADER_BYTES_PER_TENSOR: usize = 256;

/// The weights of a [`Source`] on a device, and the recipe that computes with them.
pub struct Model<'a> {
    pub(crate) source: &'a Source,
    pub(crate) decoder: Decoder,
    pub(crate) replica: Replica,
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
        let (needed, free) = (source.config.least_bytes(recipe, recipe.activations(), 1), room(device)?);
        if needed > free {
            let (needed, free) = (gib(needed), gib(free));
            refuse!("the weights take {needed} and {device} has {free} free; use a smaller model or a larger device");
        }
        let mut model =
            Self::empty(stream, source, recipe, recipe.activations(), StateOnHost::Nothing, Mesh::default())?;
        model.fill(seed, progress)?;
        Ok(model)
    }

    /// A model whose weights are not yet written.
    pub(crate) fn empty(
        stream: &Stream,
        source: &'a Source,
        recipe: Recipe,
        dtype: DType,
        on_host: StateOnHost,
        mesh: Mesh,
    ) -> Result<Self> {
        let (decoder, layout) = source.config.decoder();
        let in_bf16 = selection::chosen(&decoder, &layout, &source.config.bf16_layers);
        let precision = Precision { recipe, in_bf16, free_scales: !stream.device().info().applies_scales() };
        let published = source.checkpoint.as_ref().filter(|_| source.lora().is_some());
        let has_free_scales = published.map_or(Ok(false), Checkpoint::has_free_scales)?;
        let base = BaseFormat { recipe, in_bf16: &precision.in_bf16, has_free_scales };
        let store = ParamStore::new(stream, layout, mesh, dtype, on_host, base)?;
        let replica = Replica { stream: stream.clone(), store, precision, experts: ExpertParallel::default() };
        Ok(Self { source, decoder, replica, caches_weights: true, context: source.config.context })
    }

    pub(crate) fn fill(&mut self, seed: u64, progress: &mut dyn Progress) -> Result<()> {
        if let Some(checkpoint) = &self.source.checkpoint {
            pretrained::check(checkpoint, &self.store().layout, &self.source.config, progress)?;
        }
        Weights::of(&self.replica).fill(self.source, seed, progress)
    }

    pub(crate) fn stream(&self) -> &Stream {
        &self.replica.stream
    }

    pub(crate) fn store(&self) -> &ParamStore {
        &self.replica.store
    }

    /// The ranks that hold it between them.
    pub(crate) fn ranks(&self) -> &Ranks {
        &self.store().mesh().world
    }

    /// The ranks that take different sequences.
    pub(crate) fn data_parallel(&self) -> &Ranks {
        &self.store().mesh().data_parallel
    }

    /// Computes by another recipe from now on, but for weights that are held only in FP8.
    #[must_use]
    pub fn with_recipe(mut self, recipe: Recipe) -> Self {
        self.replica.precision.recipe = recipe;
        self
    }

    /// Has the kernels that `work` will need compile side by side. It gets a stand-in for the model, unless ranks share that.
    pub(crate) fn prepare_ahead(&self, work: impl FnOnce(&Model) -> Result<()>) {
        if self.ranks().count() == 1 {
            let Precision { recipe, free_scales, .. } = self.replica.precision;
            let dtype = self.store().weights.dtype();
            self.stream().prepare_ahead(|stream| {
                let model = Model::empty(stream, self.source, recipe, dtype, StateOnHost::Nothing, Mesh::default());
                drop(model.and_then(|mut model| {
                    model.replica.precision.free_scales = free_scales;
                    work(&model)
                }));
            });
        }
    }

    pub(crate) fn inference(&self) -> Context<'_> {
        Context::inference(&self.replica, self.caches_weights)
    }

    /// All of its tables, as [`Sequences`](fp8_nn::context::Sequences) has them.
    pub(crate) fn rope_table(&self, positions: usize) -> Result<Tensor> {
        let (config, size) = (&self.source.config, self.source.config.rotary_dim());
        let tables: Vec<_> =
            [config.rope].iter().chain(&config.local_rope).map(|rope| rope.table(positions, size)).collect();
        let all = self.stream().device().tensor(DType::F32, &[tables.len(), positions, size / 2, 2])?;
        self.stream().upload(&all, &tables.concat())?;
        Ok(all)
    }

    /// The mean loss over every sequence, taken `batch` at a time.
    pub fn evaluate(&self, corpus: &Corpus, batch: usize, progress: &mut dyn Progress) -> Result<Evaluation> {
        self.prepare_ahead(|model| model.evaluate_first(batch.min(corpus.windows()), corpus, batch, &mut ()).map(drop));
        self.evaluate_first(corpus.windows(), corpus, batch, progress)
    }

    pub(crate) fn evaluate_first(
        &self,
        sequences: usize,
        corpus: &Corpus,
        batch: usize,
        progress: &mut dyn Progress,
    ) -> Result<Evaluation> {
        if batch == 0 {
            refuse!("{BATCH} must be at least 1");
        }
        let (mut ctx, rope) = (self.inference(), self.rope_table(corpus.seq_len())?);
        let (mesh, stream, mut sum, mut counted) = (self.store().mesh(), self.stream(), 0.0, 0);
        let (ranks, round) = (&mesh.data_parallel, self.evaluation_round(batch));
        for first in (0..sequences).step_by(round) {
            // Ranks work in step, so all take equally many.
            let count = batch.min(sequences - first);
            let micro_batches = (sequences - first).min(round).div_ceil(count * ranks.count());
            let (start, taken) = (first + ranks.rank() * micro_batches * count, micro_batches * count);
            let batch = on_all_ranks(self.ranks(), corpus.part(start..start + taken, sequences, |sequence| sequence))?;
            let mut feed = Feed::new(
                stream.device(),
                mesh,
                [micro_batches, count, corpus.seq_len()],
                corpus.documents_per_window(),
                0,
            )?;
            feed.upload(stream, &batch)?;
            // Only the last pipeline stage writes any.
            let losses = ctx.exec.tensor(DType::F32, &[micro_batches * feed.own_tokens()])?;
            stream.run(Fill::new(&losses))?;
            let with_targets = |number| Ok((feed.micro_batch(number, &rope)?, feed.targets(number, &losses)?));
            let batches = (0..micro_batches).map(with_targets).collect::<Result<Vec<_>>>()?;
            Pipeline::new(&ctx, &self.decoder, &batches).score(&mut ctx)?;
            sum += stream.download::<f32>(&losses)?.into_iter().map(f64::from).sum::<f64>();
            counted += batch.counted() as u64;
            progress.evaluated(sequences.min(first + round) as u64, sequences as u64);
        }
        let (sum, counted) = (total(&mesh.world, sum)?, ranks.each(counted)?.into_iter().sum());
        Ok(Evaluation { loss: sum / counted as f64, tokens: counted })
    }

    /// The sequences that all ranks evaluate between two reads of the losses: enough to fill a pipeline.
    pub(crate) fn evaluation_round(&self, batch: usize) -> usize {
        batch * self.data_parallel().count() * self.store().mesh().pipeline.count()
    }

    /// Writes a Hugging Face folder at `folder`, which must not exist, or PEFT's if the model has adapters. It appears
    /// whole or not at all.
    pub fn save(&self, folder: &Path, progress: &mut dyn Progress) -> Result<()> {
        let fill = |output: &mut Output| self.write(output, progress);
        write_jointly(folder, Output::SMALL_BACKLOG, self.ranks(), fill, |_, _| Ok(()))?.wait()
    }

    /// The name of that folder within a run's or a checkpoint's.
    pub(crate) fn folder_name(&self) -> &'static str {
        if self.source.lora().is_some() { ADAPTER_FOLDER } else { MODEL_FOLDER }
    }

    /// About the size of what [`save`](Self::save) writes, and of one kind of the optimizer's state.
    pub(crate) fn saved_bytes(&self) -> [u64; 2] {
        let (config, trained) = (&self.source.config, self.source.config.trainable_parameters());
        let copies = config.saved_copies().len() as u64 * config.vocab as u64 * config.hidden as u64;
        let tokenizer: usize = self.source.tokenizer.files().map(|(_, contents)| contents.len()).sum();
        let headers = HEADER_BYTES_PER_TENSOR * self.store().layout.parts().len();
        let bytes = |count: u64| count * self.store().trainable.dtype().bytes() + (tokenizer + headers) as u64;
        let carried: u64 = self.source.carried().iter().flatten().map(Carried::bytes).sum();
        let whole = bytes(config.parameters() + copies) + carried;
        [if self.source.lora().is_some() { bytes(trained) } else { whole }, bytes(trained)]
    }

    /// Writes the files of that folder. A checkpoint holds these, and a run resumes by loading them.
    pub(crate) fn write(&self, output: &mut Output, progress: &mut dyn Progress) -> Result<()> {
        if let Some(lora) = self.source.config.tuning.lora() {
            if self.ranks().is_first() {
                self.source.describe_adapters(lora, &self.store().layout, self.context, output)?;
            }
            return Weights::of(&self.replica).save_adapters(lora, &self.source.config, output, progress);
        }
        let dtype = if self.store().trainable.dtype() == DType::BF16 { "bfloat16" } else { "float32" };
        if self.ranks().is_first() {
            self.source.save_description(output, dtype, self.context)?;
        }
        Weights::of(&self.replica).save(Some(self.source), output, progress)
    }
}
