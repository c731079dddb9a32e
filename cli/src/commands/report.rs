//! `fp8 report`

use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use crate::console::Console;
use crate::failure::Result;
use crate::report::{self, Html, RunLog};

#[derive(Args)]
pub struct ReportArgs {
    /// The folders of the runs, which may be live
    #[arg(value_name = "DIR", required = true)]
    pub runs: Vec<PathBuf>,
    /// The page to write
    #[arg(long, value_name = "FILE", default_value = "report.html")]
    pub out: PathBuf,
}

pub fn run(ReportArgs { runs, out }: &ReportArgs, console: &mut Console) -> Result<()> {
    let read = runs.iter().map(|folder| RunLog::read(folder, folder.display().to_string()));
    report::write(out, &read.collect::<Result<Vec<_>>>()?, Html::default())?;
    console.result(&format!("wrote {}", out.display()), json!({"report": out.to_string_lossy()}));
    Ok(())
}
