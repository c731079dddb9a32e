//! Continues a text, one token at a time, over a cache of keys and values.

use std::rc::Rc;

use fp8_core::DType;
use fp8_data::chat::{Chat, ChatFormat};
use fp8_data::corpus::within_vocabulary;
use fp8_host::Tensor;
use fp8_nn::context::{Context, KvCache, MicroBatch, Sequences};
use fp8_nn::layers::spec::BlockSpec;
use rand::Rng;

use crate::device_memory::room;
use crate::error::{Error, Result, refuse};
use crate::model::Model;
use crate::random::{Purpose, generator};
use crate::sampling::sample;
use crate::setting::TEMPERATURE;

/// A long prompt is read in chunks, which bounds its activations. Only the first attends on the matrix units, so a GPU takes
/// as many tokens as it has ample room for, within these limits.
const LEAST_CHUNK: usize = 1 << 10;
const LARGEST_CHUNK: usize = 1 << 15;
const ROOM_PER_TOKEN: u64 = 1 << 20;
/// The tokens for which text is held back while its last character is not whole.
const LONGEST_WAIT: usize = 8;

/// How tokens are chosen.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// The most tokens to add. An end token stops sooner.
    pub tokens: usize,
    /// Divides the logits. At 0 the likeliest token is always taken.
    pub temperature: f64,
    /// Makes the choices repeatable.
    pub seed: u64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { tokens: 200, temperature: 0.7, seed: 0 }
    }
}

impl Model<'_> {
    /// Gives `write` the text that follows `prompt` as it is made, and returns the number of new tokens.
    ///
    /// When the text outgrows the model's context, the model goes on from the latter half of that context.
    pub fn generate(&self, prompt: &str, sampling: Sampling, write: impl FnMut(&str)) -> Result<usize> {
        self.continue_ids(self.source.tokenizer.encode(prompt)?, Vec::new(), sampling, write)
    }

    /// The same for the assistant's answer to `messages`, each a role with its text.
    pub fn answer(&self, messages: &[(&str, &str)], sampling: Sampling, write: impl FnMut(&str)) -> Result<usize> {
        let format = ChatFormat::new(&self.source.tokenizer)?;
        self.continue_ids(format.prompt(&Chat::of(messages))?, format.stop_tokens(), sampling, write)
    }

    fn continue_ids(
        &self,
        prompt: Vec<u32>,
        ends: Vec<u32>,
        sampling: Sampling,
        mut write: impl FnMut(&str),
    ) -> Result<usize> {
        if !(sampling.temperature >= 0.0 && sampling.temperature.is_finite()) {
            refuse!("{TEMPERATURE} must be 0 or more, not {}", sampling.temperature);
        }
        let (tokenizer, stops) = (&self.source.tokenizer, [self.source.stop_tokens()?, ends].concat());
        let mut text = within_vocabulary(prompt.into_iter().map(i128::from), self.source.config.vocab)?;
        if text.is_empty() {
            // A document begins where another has ended.
            text.push(tokenizer.end().unwrap_or(b'\n'.into()));
        }
        let prompt_length = text.len();
        if prompt_length > self.context {
            refuse!("the prompt has {prompt_length} tokens and the model's context is {}; shorten it", self.context);
        }
        let capacity = self.context.min(prompt_length.saturating_add(sampling.tokens));
        self.prepare_ahead(|model| {
            let mut reader = Reader::new(model, capacity)?;
            reader.next_logits(&text)?;
            reader.next_logits(&[&text[..], &[0]].concat()).map(drop)
        });
        let mut reader = Reader::new(self, capacity)?;
        let mut random = generator(sampling.seed, Purpose::Sampling, 0);
        // A vocabulary may be padded with ids that have no text.
        let choices = tokenizer.vocab_size().min(self.source.config.vocab);
        // A token's text can depend on those before it, so decoding begins with the last piece that was written. Begun
        // within a character, a tokenizer that falls back to bytes would give up on the whole run of them.
        let (mut start, mut written) = (0, prompt_length);
        let mut unwritten = |text: &[u32], last: bool| {
            let (old, new) = (tokenizer.decode(&text[start..written])?, tokenizer.decode(&text[start..])?);
            // The rest of a character may come with the next token.
            if last || !new.ends_with(char::REPLACEMENT_CHARACTER) || text.len() - written >= LONGEST_WAIT {
                let piece = &new[new.floor_char_boundary(old.len())..];
                write(piece);
                (start, written) = (if piece.is_empty() { start } else { written }, text.len());
            }
            Ok::<_, Error>(())
        };
        for _ in 0..sampling.tokens {
            let token = sample(&reader.next_logits(&text)?[..choices], sampling.temperature, random.random())?;
            if stops.contains(&token) {
                break;
            }
            text.push(token);
            unwritten(&text, false)?;
        }
        unwritten(&text, true)?;
        Ok(text.len() - prompt_length)
    }
}

/// A model that remembers the part of a text that it has read.
pub(crate) struct Reader<'a> {
    model: &'a Model<'a>,
    ctx: Context<'a>,
    rope: Tensor,
    caches: Rc<[[Tensor; 2]]>,
    capacity: usize,
    chunk: usize,
    /// The caches hold the tokens `start..end` of the text.
    start: usize,
    end: usize,
}

impl<'a> Reader<'a> {
    pub fn new(model: &'a Model, capacity: usize) -> Result<Self> {
        let ctx = model.inference();
        let caches_of = |block: &BlockSpec| {
            let heads = block.attention.heads();
            let cache = |size| ctx.exec.activation(&[1, capacity, heads.keys_and_values, size]);
            Ok([cache(heads.key_size)?, cache(heads.value_size)?])
        };
        let caches = model.source.config.blocks.iter().map(caches_of).collect::<Result<_>>()?;
        let device = model.stream().device();
        let fitting = if device.info().host_memory.is_set() { 0 } else { room(device)? / ROOM_PER_TOKEN };
        let chunk = (fitting as usize).clamp(LEAST_CHUNK, LARGEST_CHUNK);
        Ok(Self { model, ctx, rope: model.rope_table(capacity)?, caches, capacity, chunk, start: 0, end: 0 })
    }

    /// The logits of the token after `text`, which has grown since the last call.
    pub fn next_logits(&mut self, text: &[u32]) -> Result<Vec<f32>> {
        if text.len() - self.start > self.capacity {
            self.start = text.len() - self.capacity.div_ceil(2);
            self.end = self.start;
        }
        let mut logits = Vec::new();
        for tokens in text[self.end..].chunks(self.chunk) {
            logits = self.read(tokens)?;
        }
        Ok(logits)
    }

    fn read(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        let (count, length) = (tokens.len(), self.end - self.start);
        let numbers: Vec<_> =
            tokens.iter().map(|&id| id as i32).chain((length..length + count).map(|at| at as i32)).collect();
        let both = self.ctx.exec.tensor(DType::I32, &[2 * count])?;
        self.model.stream().upload(&both, &numbers)?;
        let (ids, positions) = (both.slice(0, 0..count)?, both.slice(0, count..2 * count)?);
        let kv_cache = Some(KvCache { blocks: self.caches.clone(), length });
        let sequences =
            Sequences { count: 1, rope: self.rope.clone(), kv_cache, positions: Some(positions), documents: None };
        let logits = self.model.decoder.predict(&mut self.ctx, &MicroBatch::new(ids, sequences))?;
        self.end += count;
        Ok(self.model.stream().download(&logits)?)
    }
}
