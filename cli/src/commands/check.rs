//! `fp8 check`

use std::fmt;

use clap::Args;
use fp8_conformance::{Case, Checker, Outcome};
use serde_json::{Value, json};

use crate::args::Filter;
use crate::console::Console;
use crate::device::DeviceArgs;
use crate::failure::{Failure, Result};

#[derive(Default)]
struct Tally {
    passed: usize,
    lowered: usize,
    emulated: usize,
    unsupported: usize,
    failed: usize,
}

#[derive(Args)]
pub struct CheckArgs {
    #[command(flatten)]
    pub filter: Filter,
    /// Leave out the heavy cases
    #[arg(long)]
    pub quick: bool,
    /// Print every case, and not only those that fail
    #[arg(long, short)]
    pub verbose: bool,
    #[command(flatten)]
    pub device: DeviceArgs,
}

pub fn run(args: &CheckArgs, console: &mut Console) -> Result<()> {
    let mut cases = fp8_conformance::cases();
    cases.retain(|case| !(args.quick && case.is_heavy()));
    let mut cases = args.filter.select(cases, Case::name)?;
    cases.sort_by(|a, b| op(a).cmp(op(b)));
    let device = args.device.open(None, console)?;
    let checker = Checker::new(&device)?;

    let (mut all, mut done) = (Tally::default(), 0);
    for group in cases.chunk_by(|a, b| op(a) == op(b)) {
        checker.prepare(group);
        let mut tally = Tally::default();
        for case in group {
            let outcome = checker.run(case);
            if outcome.is_failed() || args.verbose || console.json {
                console.result(&format!("  {}: {outcome}", case.name()), to_json(case, &outcome));
            }
            tally.add(&outcome);
            all.add(&outcome);
            done += 1;
            console.count("checking", done, cases.len() as u64);
        }
        console.text(&format!("{:<20}{tally}\n", op(&group[0])));
    }
    let Tally { passed, lowered, emulated, unsupported, failed } = all;
    let json = json!({
        "device": device.to_string(), "passed": passed, "lowered": lowered, "emulated": emulated,
        "unsupported": unsupported, "failed": failed,
    });
    console.result(&format!("{:<20}{all}", "all"), json);
    match (failed, passed) {
        (0, 0) => Err(Failure::run(format!("{device} supports none of these cases, so nothing was checked"))),
        (0, _) => Ok(()),
        _ => Err(Failure::run(format!("{device} failed {failed} of {} cases; do not train on it", cases.len()))),
    }
}

fn op(case: &Case) -> &str {
    case.name().split('/').next().unwrap_or_default()
}

fn to_json(case: &Case, outcome: &Outcome) -> Value {
    match outcome {
        Outcome::Passed { lowered, emulated } => {
            json!({"case": case.name(), "outcome": "passed", "lowered": lowered, "emulated": emulated})
        }
        Outcome::Unsupported(reason) => json!({"case": case.name(), "outcome": "unsupported", "reason": reason}),
        Outcome::Failed(reason) => json!({"case": case.name(), "outcome": "failed", "reason": reason}),
    }
}

impl Tally {
    fn add(&mut self, outcome: &Outcome) {
        match *outcome {
            Outcome::Passed { lowered, emulated } => {
                self.passed += 1;
                self.lowered += usize::from(lowered);
                self.emulated += usize::from(emulated);
            }
            Outcome::Unsupported(_) => self.unsupported += 1,
            Outcome::Failed(_) => self.failed += 1,
        }
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:>5} passed", self.passed)?;
        let others = [
            (self.lowered, "of them as primitives"),
            (self.emulated, "of them emulated"),
            (self.unsupported, "unsupported"),
            (self.failed, "FAILED"),
        ];
        others.iter().filter(|(count, _)| *count > 0).try_for_each(|(count, what)| write!(f, ", {count} {what}"))
    }
}
