//! hipRTC and NVRTC, and the loading of their code. That is just the source, and is compiled as it is loaded, so what a
//! backend has cached holds for any version of the emulator.

use std::env;
use std::ffi::{CStr, CString, c_char};

use fp8_emulator::Program;

use crate::{INVALID_VALUE, SUCCESS, functions, gpu, status, target};

functions! {
    // No release has this minor version, so what is cached for the stand-in is never taken for a real GPU's.
    fn nvrtcVersion(major: &mut i32, minor: &mut i32) { (*major, *minor) = (13, 99) }
    fn hiprtcCreateProgram | nvrtcCreateProgram(unit: &mut *mut CString, source: *const c_char) {
        *unit = Box::into_raw(Box::new(CStr::from_ptr(source).into()))
    }
    fn hiprtcCompileProgram | nvrtcCompileProgram(_: &CString, count: i32, options: *const *const c_char) -> i32 {
        let mut options = (0..count as usize).map(|index| CStr::from_ptr(*options.add(index)).to_string_lossy());
        if options.any(|option| option.contains(&format!("-arch={}", gpu(0)))) { SUCCESS } else { INVALID_VALUE }
    }
    fn hiprtcGetCodeSize | nvrtcGetCUBINSize(unit: &CString, size: &mut usize) { *size = unit.count_bytes() + 1 }
    fn hiprtcGetCode | nvrtcGetCUBIN(unit: &CString, to: *mut c_char) { to.copy_from(unit.as_ptr(), unit.count_bytes() + 1) }
    fn hiprtcGetProgramLogSize | nvrtcGetProgramLogSize | nvrtcGetPTXSize(_: &CString, size: &mut usize) { *size = 0 }
    fn hiprtcGetProgramLog | nvrtcGetProgramLog | nvrtcGetPTX() {}
    fn hiprtcDestroyProgram | nvrtcDestroyProgram(unit: &*mut CString) { drop(Box::from_raw(*unit)) }

    fn hipModuleLoadData | cuModuleLoadData(module: &mut *mut Program, code: *const c_char) -> i32 {
        let (source, fault) = (CStr::from_ptr(code).to_string_lossy(), env::var("STAND_IN_FAULT").unwrap_or_default());
        let source = fault.split_once("=>").map_or(source.to_string(), |(from, to)| source.replace(from, to));
        let program = target().compile(&source).and_then(|library| Program::load(&library, target()));
        status(program.map(|program| *module = Box::into_raw(Box::new(program))))
    }
    fn hipModuleGetFunction | cuModuleGetFunction(function: &mut *mut Program, module: *mut Program) { *function = module }
    fn hipModuleUnload | cuModuleUnload(module: *mut Program) { drop(Box::from_raw(module)) }
}
