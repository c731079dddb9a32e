//! `fp8 completions`

use clap::CommandFactory;
use clap_complete::Shell;
use serde_json::json;

use crate::args::Cli;
use crate::console::Console;
use crate::failure::Result;

pub fn run(shell: Shell, console: &mut Console) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "fp8", &mut script);
    let script = String::from_utf8_lossy(&script);
    console.result(script.trim_end(), json!({"script": script}));
    Ok(())
}
