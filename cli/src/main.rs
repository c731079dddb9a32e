//! The `fp8` command: it parses, links the backends in, and prints.

mod args;
mod cards;
mod command_line;
mod commands;
mod config_file;
mod console;
mod course;
mod device;
mod failure;
mod ranks;
mod report;
mod run_config;
mod signals;

use std::process::ExitCode;

// A backend registers itself, but only if it is linked.
use {fp8_backend_cpu as _, fp8_backend_cuda as _, fp8_backend_rocm as _, fp8_backend_vulkan as _};

use crate::args::{Bench, Cli, Command};
use crate::command_line::CommandLine;
use crate::console::Console;
use crate::failure::{Failure, Result};

fn main() -> ExitCode {
    fp8_data::Setting::spell_with(args::keys::flag_of);
    let mut console = Console::default();
    let outcome = run(&mut console).and_then(|status| console.finish().map(|()| status)).or_else(|failure| {
        if failure.status != Failure::STOPPED {
            return Err(failure);
        }
        console.say(&format!("note: {}", failure.message));
        Ok(failure.status)
    });
    let failure = match outcome.and_then(|status| ranks::leave(&mut console).map(|()| status)) {
        Ok(status) => return status.into(),
        Err(failure) => failure,
    };
    console.say(&format!("error: {}", failure.message));
    ranks::abandon(&failure, &mut console);
    failure.status.into()
}

/// Gives the exit status.
fn run(console: &mut Console) -> Result<u8> {
    let CommandLine { cli: Cli { command, json }, arguments, phases } = command_line::parse(console)?;
    console.json = json;
    let step = match &command {
        Command::Train(args) => Some(&args.step),
        Command::Bench(Bench::Train(args)) => Some(&args.step),
        _ => None,
    };
    if let Some(step) = step
        && let Some(status) = ranks::enter(step, &arguments, console)?
    {
        return Ok(status);
    }
    match command {
        Command::Train(args) => commands::train::run(&args, &phases, console),
        Command::Eval(args) => commands::eval::run(&args, console),
        Command::Generate(args) => commands::generate::run(&args, console),
        Command::Export(args) => commands::export::run(&args, console),
        Command::Tokenize(args) => commands::tokenize::run(&args, console),
        Command::Plan(args) => commands::plan::run(&args, console),
        Command::Compare(args) => commands::compare::run(&args, console),
        Command::Report(args) => commands::report::run(&args, console),
        Command::Devices(args) => commands::devices::run(&args, console),
        Command::Check(args) => commands::check::run(&args, console),
        Command::Bench(Bench::Train(args)) => commands::bench_train::run(&args, console),
        Command::Bench(Bench::Inference(args)) => commands::bench_inference::run(&args, console),
        Command::Bench(Bench::Kernels(args)) => commands::bench_kernels::run(&args, console),
        Command::Completions { shell } => commands::completions::run(shell, console),
    }?;
    Ok(0)
}
