//! Trains a tiny model with the trainer as a library, and stops it from a callback once the loss is low.

use fp8_backend_cpu as _;
use fp8_core::abi::DeviceOptions;
use fp8_host::Backend;
use fp8_models::{Corpus, Course, Progress, Result, Schedule, Settings, Source, StepMetrics, Trainer};

#[derive(Default)]
struct Watcher {
    good_enough: bool,
}

impl Progress for Watcher {
    fn stepped(&mut self, metrics: &StepMetrics) {
        println!("step {}: loss {:.3}", metrics.step, metrics.loss);
        self.good_enough = metrics.loss < 2.0;
    }

    fn should_stop(&mut self) -> bool {
        self.good_enough
    }
}

fn main() -> Result<()> {
    // It chooses among the backends that are linked in, here only the CPU's.
    let stream = Backend::auto(&DeviceOptions::default())?.device.stream();
    let source = Source::open("tiny", None, &mut ())?;
    let settings = Settings::new(source.config(), Some(32));
    let text = "Eight bits are enough. ".repeat(200);
    let data = Corpus::from_documents("the text", &[&text], &source, settings.seq_len, &mut ())?;

    let mut trainer = Trainer::new(&stream, &source, settings, None, &mut ())?;
    let course = Course::new(Schedule::new(200, source.default_lr()));
    let summary = trainer.train(&data, course, None, &mut Watcher::default())?;
    println!("stopped after {} of 200 steps", summary.steps);
    Ok(())
}
