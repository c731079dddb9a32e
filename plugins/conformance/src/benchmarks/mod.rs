//! Times each op on the shapes of real models, or of small ones where memory is the host's.

mod bench;
mod dense;
mod experts;

use std::fmt;

use bench::Bench;
use fp8_host::{Device, Result};

/// How fast an op ran.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rate {
    /// GB/s, counting each input and output once.
    Bandwidth(f64),
    /// TFLOP/s. Causal attention counts half of its square.
    Compute(f64),
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Bandwidth(rate) | Self::Compute(rate)) = *self;
        let unit = if matches!(self, Self::Bandwidth(_)) { "GB/s" } else { "TFLOP/s" };
        let decimals = (2.0 - rate.log10().floor()).clamp(0.0, 6.0) as usize;
        f.pad(&format!("{rate:.decimals$} {unit}"))
    }
}

/// The result of a [`Benchmark`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Timing {
    /// The median time of one run, by the device's events. On a GPU, the cache is flushed before each.
    pub seconds: f64,
    /// The work done in that time.
    pub rate: Rate,
    /// The device refused the op as it was written, and this is the time of what the host ran instead.
    pub lowered: bool,
}

type Script = dyn Fn(&Bench) -> Result<Timing> + Send + Sync;

/// One op on one shape.
pub struct Benchmark {
    name: String,
    script: Box<Script>,
}

impl Benchmark {
    /// Its name, as in `gemm/tilewise/forward/qkv`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Times it on random data. An op that the device lacks is an error of the kind `Unsupported`.
    pub fn run(&self, device: &Device) -> Result<Timing> {
        (self.script)(&Bench { device: device.clone(), stream: device.stream().with_cpu_fallback(false) })
    }
}

impl fmt::Debug for Benchmark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

struct List(Vec<Benchmark>);

impl List {
    fn add(&mut self, name: String, script: impl Fn(&Bench) -> Result<Timing> + Send + Sync + 'static) {
        self.0.push(Benchmark { name, script: Box::new(script) });
    }
}

/// The benchmarks, at sizes that suit `device`.
pub fn benchmarks(device: &Device) -> Vec<Benchmark> {
    let (mut list, small) = (List(Vec::new()), device.info().host_memory.is_set());
    dense::add(&mut list, small);
    experts::add(&mut list, small);
    list.0
}
