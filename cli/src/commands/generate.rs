//! `fp8 generate`

use std::io;

use clap::Args;
use fp8_models::{Model, Sampling};
use serde_json::json;

use crate::args::InferenceArgs;
use crate::console::Console;
use crate::failure::{Failure, Result};

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct GenerateArgs {
    #[command(flatten)]
    pub inference: InferenceArgs,
    /// The text to continue [default: the start of a document]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub prompt: Option<String>,
    /// Answer --prompt as the assistant, or without it each line of standard input
    #[arg(long)]
    pub chat: bool,
    /// The system message of the chat [default: the template's own]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, requires = "chat")]
    pub system: Option<String>,
    /// The most tokens to add [default: 200]
    #[arg(long, value_name = "N")]
    pub tokens: Option<usize>,
    /// Divides the logits; 0 always takes the likeliest token [default: 0.7]
    #[arg(long, value_name = "X")]
    pub temperature: Option<f64>,
}

pub fn run(args: &GenerateArgs, console: &mut Console) -> Result<()> {
    let (inference, mut sampling) = (&args.inference, Sampling::default());
    sampling.tokens = args.tokens.unwrap_or(sampling.tokens);
    sampling.temperature = args.temperature.unwrap_or(sampling.temperature);
    sampling.seed = inference.seed;

    if inference.template.chat_template.is_some() && !args.chat {
        return Err(Failure::input("--chat-template has no effect on plain text; add --chat"));
    }
    let source = inference.source(console)?;
    source.check_tokenizer(console)?;
    let stream = inference.device.open(Some(inference.recipe), console)?;
    let model = Model::load(&stream, &source, inference.recipe, inference.seed, console)?;
    match args.chat {
        true => chat(&model, args, sampling, console)?,
        false => complete(&model, args.prompt.as_deref().unwrap_or_default(), sampling, console)?,
    }
    inference.note_emulation(&stream, console);
    Ok(())
}

fn complete(model: &Model, prompt: &str, sampling: Sampling, console: &Console) -> Result<()> {
    let (mut text, mut unshown_prompt) = (String::new(), prompt);
    let tokens = model.generate(prompt, sampling, |piece| {
        text += piece;
        console.text(&[std::mem::take(&mut unshown_prompt), piece].concat());
    })?;
    console.result("", json!({"prompt": prompt, "text": text, "tokens": tokens}));
    Ok(())
}

/// Each answer sees all that was said before it.
fn chat(model: &Model, args: &GenerateArgs, sampling: Sampling, console: &Console) -> Result<()> {
    let prompts: Box<dyn Iterator<Item = io::Result<String>>> = match &args.prompt {
        Some(prompt) => Box::new([Ok(prompt.clone())].into_iter()),
        None => {
            console.say("type a message on each line; Ctrl-D ends the chat");
            Box::new(io::stdin().lines().filter(|line| !line.as_ref().is_ok_and(String::is_empty)))
        }
    };
    let mut said: Vec<_> = args.system.iter().map(|text| ("system", text.clone())).collect();
    for prompt in prompts {
        let prompt = prompt.map_err(|cause| Failure::input(format!("standard input cannot be read: {cause}")))?;
        said.push(("user", prompt.clone()));
        let (messages, mut text) = (Vec::from_iter(said.iter().map(|(role, text)| (*role, &text[..]))), String::new());
        let tokens = model.answer(&messages, sampling, |piece| {
            text += piece;
            console.text(piece);
        })?;
        console.result("", json!({"prompt": prompt, "text": text, "tokens": tokens}));
        said.push(("assistant", text));
    }
    Ok(())
}
