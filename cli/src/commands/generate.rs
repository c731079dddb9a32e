//! `fp8 generate`

use fp8_models::{Model, Sampling};
use serde_json::json;

use crate::args::GenerateArgs;
use crate::console::Console;
use crate::failure::Result;

pub fn run(args: &GenerateArgs, console: &mut Console) -> Result<()> {
    let (inference, prompt) = (&args.inference, args.prompt.as_deref().unwrap_or_default());
    let mut sampling = Sampling::default();
    sampling.tokens = args.tokens.unwrap_or(sampling.tokens);
    sampling.temperature = args.temperature.unwrap_or(sampling.temperature);
    sampling.seed = inference.seed;

    let source = inference.source(console)?;
    source.note_missing_tokenizer(console);
    let stream = inference.device.open(Some(inference.recipe), console)?;
    let model = Model::load(&stream, &source, inference.recipe, inference.seed, console)?;
    let (mut text, mut unshown_prompt) = (String::new(), prompt);
    let tokens = model.generate(prompt, sampling, |piece| {
        text += piece;
        console.text(&[std::mem::take(&mut unshown_prompt), piece].concat());
    })?;
    console.result("", json!({"prompt": prompt, "text": text, "tokens": tokens}));
    inference.note_emulation(&stream, console);
    Ok(())
}
