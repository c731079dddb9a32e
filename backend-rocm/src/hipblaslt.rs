//! hipBLASLt's numbers, as the headers of ROCm 7 have them, for the code that drives it in `fp8-backend-gpu`.

use std::ffi::c_void;

use fp8_backend_gpu::{BlasLt, Dialect, ScaleMode};
use fp8_core::DType;

use crate::libraries;

const DIALECT: Dialect = Dialect {
    title: "hipBLASLt",
    prefix: "hipblasLt",
    sums_in_f32: 2,
    operations: [111, 112],
    operation_attributes: [0, 1],
    scale_attributes: [5, 6],
    fast_attribute: None,
    preferences: &[],
    alignment_preferences: None,
    formats: &[(DType::E4M3FN, 28), (DType::E5M2, 29), (DType::E4M3FNUZ, 1000), (DType::E5M2FNUZ, 1001)],
    // Its header calls the modes for blocks of 128 unsupported.
    scale_modes: &[ScaleMode::Scalar, ScaleMode::Rows],
    choice_words: [7, 3],
};

/// Starts the library on the current device, if it is installed, and returns its version too.
pub(crate) fn start() -> Option<(BlasLt, i32)> {
    type GetVersion = unsafe extern "C" fn(*mut c_void, &mut i32) -> i32;
    let (library, mut version) = (libraries::open(DIALECT.title, &["libhipblaslt.so.1"]).ok()?, 0);
    // SAFETY: the numbers and the function are those of the version that has this file name.
    unsafe {
        let started = BlasLt::new(library, DIALECT);
        let started = started.inspect_err(|error| eprintln!("warning: {error}, so it is not used")).ok()?;
        if let Ok(get_version) = library.get::<GetVersion>("hipblasLtGetVersion") {
            get_version(started.handle(), &mut version);
        }
        Some((started, version))
    }
}
