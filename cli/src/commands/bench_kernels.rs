//! `fp8 bench kernels`

use clap::Args;
use fp8_conformance::{Benchmark, Rate, Timing};
use fp8_host::ErrorKind;
use serde_json::json;

use crate::args::Filter;
use crate::console::Console;
use crate::device::DeviceArgs;
use crate::failure::{Failure, Result};

#[derive(Args)]
pub struct BenchKernelsArgs {
    #[command(flatten)]
    pub filter: Filter,
    #[command(flatten)]
    pub device: DeviceArgs,
}

pub fn run(args: &BenchKernelsArgs, console: &mut Console) -> Result<()> {
    let device = args.device.open(None, console)?;
    let benchmarks = args.filter.select(fp8_conformance::benchmarks(&device), Benchmark::name)?;
    let width = benchmarks.iter().map(|benchmark| benchmark.name().len()).max().unwrap_or(0);
    let mut failed = 0;
    for benchmark in &benchmarks {
        let name = benchmark.name();
        match benchmark.run(&device) {
            Ok(Timing { seconds, rate, lowered, .. }) => {
                let (key, value) = match rate {
                    Rate::Bandwidth(rate) => ("gb_per_s", rate),
                    Rate::Compute(rate) => ("tflop_per_s", rate),
                };
                let remark = if lowered { "  (as other ops)" } else { "" };
                console.result(
                    &format!("{name:<width$} {:>11.1} us {rate:>15}{remark}", seconds * 1e6),
                    json!({"case": name, "seconds": seconds, key: value, "lowered": lowered}),
                );
            }
            Err(error) => {
                let is_failure = error.kind() != ErrorKind::Unsupported;
                let key = if is_failure { "failed" } else { "unsupported" };
                failed += usize::from(is_failure);
                console
                    .result(&format!("{name:<width$} {key}: {error}"), json!({"case": name, key: error.to_string()}));
            }
        }
    }
    match failed {
        0 => Ok(()),
        _ => Err(Failure::run(format!("{failed} of {} cases failed on {device}; run `fp8 check`", benchmarks.len()))),
    }
}
