//! The cases that check and time every op of an fp8 backend.
//!
//! ```
//! use fp8_conformance::{Checker, cases};
//!
//! let device = fp8_host::Backend::named("cpu")?.open(0, &Default::default())?;
//! let checker = Checker::new(&device)?;
//! for case in cases().iter().filter(|case| case.name().starts_with("rope/")) {
//!     assert!(checker.run(case).is_passed());
//! }
//! # Ok::<(), fp8_host::Error>(())
//! ```

#![forbid(unsafe_code)]

mod benchmarks;
mod cases;
mod checker;
mod compare;
mod groups;
mod quantized;
mod rig;

pub use benchmarks::{Benchmark, Rate, Timing, benchmarks};
pub use cases::{Case, cases};
pub use checker::{Checker, Outcome};
// Links the reference in.
use fp8_backend_cpu as _;
