//! Stands in for `libamdhip64` and `libhiprtc`, so that the unchanged ROCm backend runs on the emulator.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `STAND_IN_GPU` | The card's architecture, its name and ROCm's major version, as in `gfx942,AMD Instinct MI300X,7` |
//! | `STAND_IN_FAULT` | `a=>b` replaces a text in every kernel's source |
//!
//! Work is done when its call returns, so streams hold nothing and an event is a time.

// These are AMD's functions, with AMD's names and contracts.
#![allow(non_snake_case, missing_docs, clippy::missing_safety_doc, clippy::undocumented_unsafe_blocks)]

mod blas;
mod compiler;
mod runtime;

use std::env;

use fp8_emulator::Target;

const SUCCESS: i32 = 0;
const INVALID_VALUE: i32 = 1;

/// Part of `STAND_IN_GPU`.
fn gpu(part: usize) -> String {
    let gpu = env::var("STAND_IN_GPU").unwrap_or_default();
    gpu.split(',').nth(part).unwrap_or(["", "An emulated GPU", "7"][part]).into()
}

fn target() -> Target {
    if gpu(0) == "gfx950" { Target::Gfx950 } else { Target::Gfx942 }
}

/// Declares functions that cannot fail.
macro_rules! succeeding {
    ($(fn $name:ident($($argument:tt: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> i32 {
            #[allow(unused_unsafe)]
            unsafe { $body };
            $crate::SUCCESS
        }
    )*};
}
use succeeding;
