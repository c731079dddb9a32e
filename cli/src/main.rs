//! The `fp8` command: it parses, links the backends in, and prints.

mod args;
mod cards;
mod commands;
mod config_file;
mod console;
mod device;
mod failure;
mod report;
mod run_config;
mod signals;

use std::process::ExitCode;

// A backend registers itself, but only if it is linked.
use {fp8_backend_cpu as _, fp8_backend_cuda as _, fp8_backend_rocm as _};

use crate::args::{Bench, Cli, Command};
use crate::console::Console;
use crate::failure::{Failure, Result};

fn main() -> ExitCode {
    let mut console = Console::default();
    match run(&mut console).and_then(|()| console.finish()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            let kind = if failure.status == Failure::STOPPED { "note" } else { "error" };
            console.say(&format!("{kind}: {}", failure.message));
            ExitCode::from(failure.status)
        }
    }
}

fn run(console: &mut Console) -> Result<()> {
    let Cli { command, json } = config_file::parse_command_line(console)?;
    console.json = json;
    match command {
        Command::Train(args) => commands::train::run(&args, console),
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
        Command::Bench(Bench::Kernels(args)) => commands::bench_kernels::run(&args, console),
    }
}
