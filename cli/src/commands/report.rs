//! `fp8 report`

use serde_json::json;

use crate::args::ReportArgs;
use crate::console::Console;
use crate::failure::Result;
use crate::report::{self, Html, Run};

pub fn run(ReportArgs { runs, out }: &ReportArgs, console: &mut Console) -> Result<()> {
    let read = runs.iter().map(|folder| Run::read(folder, folder.display().to_string()));
    report::write(out, &read.collect::<Result<Vec<_>>>()?, Html::default())?;
    console.result(&format!("wrote {}", out.display()), json!({"report": out.to_string_lossy()}));
    Ok(())
}
