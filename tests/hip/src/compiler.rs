//! hipRTC. A code object is a shared library for the host, after its length.

use std::env;
use std::ffi::{CStr, c_char};

use crate::{INVALID_VALUE, SUCCESS, gpu, succeeding, target};

/// The source, and then the code object or the log.
pub struct Unit(String, Vec<u8>);

succeeding! {
    fn hiprtcCreateProgram(unit: &mut *mut Unit, source: *const c_char) {
        *unit = Box::into_raw(Box::new(Unit(CStr::from_ptr(source).to_string_lossy().into(), Vec::new())));
    }
    fn hiprtcGetCodeSize(unit: &Unit, size: &mut usize) { *size = unit.1.len() }
    fn hiprtcGetProgramLogSize(unit: &Unit, size: &mut usize) { *size = unit.1.len() }
    fn hiprtcGetCode(unit: &Unit, to: *mut u8) { to.copy_from(unit.1.as_ptr(), unit.1.len()) }
    fn hiprtcGetProgramLog(unit: &Unit, to: *mut u8) { to.copy_from(unit.1.as_ptr(), unit.1.len()) }
    fn hiprtcDestroyProgram(unit: &*mut Unit) { drop(Box::from_raw(*unit)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn hiprtcCompileProgram(unit: &mut Unit, count: i32, options: *const *const c_char) -> i32 {
    let mut options = (0..count as usize).map(|index| unsafe { CStr::from_ptr(*options.add(index)) }.to_string_lossy());
    let fault = env::var("STAND_IN_FAULT").unwrap_or_default();
    let source = fault.split_once("=>").map_or(unit.0.clone(), |(from, to)| unit.0.replace(from, to));
    let compiled = match options.any(|option| option.starts_with(&format!("--offload-arch={}", gpu(0)))) {
        true => target().compile(&source).map_err(|error| error.to_string()),
        false => Err("the target is not the card's".into()),
    };
    let status = if compiled.is_ok() { SUCCESS } else { INVALID_VALUE };
    unit.1 = compiled.map_or_else(String::into_bytes, |code| [&code.len().to_le_bytes()[..], &code].concat());
    status
}
