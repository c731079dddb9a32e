//! Compiles CUDA C++ to machine code. This needs no GPU.

use std::ffi::{CString, c_char};
use std::ptr;
use std::sync::OnceLock;

use cudarc::nvrtc::sys::{nvrtcProgram, nvrtcResult};
use fp8_backend_gpu::compile_cached;
use fp8_sdk::{Error, Result};

use crate::driver::{Check, returned};
use crate::functions;
use crate::libraries::NVRTC;

impl Check for nvrtcResult {
    fn check(self, what: &str) -> Result<()> {
        if self == Self::NVRTC_SUCCESS { Ok(()) } else { Err(Error::failed(format!("NVRTC cannot {what}: {self:?}"))) }
    }
}

/// Opens the library, and returns its version.
pub(crate) fn open() -> Result<(i32, i32)> {
    static VERSION: OnceLock<Result<(i32, i32)>> = OnceLock::new();
    let open = || {
        NVRTC.open()?;
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the library is loaded.
        unsafe { functions::nvrtcVersion(&mut major, &mut minor) }.check("tell its version")?;
        if (major, minor) < (12, 9) {
            Err(NVRTC.unfit(format!("{major}.{minor}"), "12.9 or later"))
        } else {
            Ok((major, minor))
        }
    };
    VERSION.get_or_init(open).clone()
}

/// The cubin of `source` for a target such as `sm_90a`, from the disk cache if it is there.
pub(crate) fn compile(source: &str, target: &str) -> Result<Vec<u8>> {
    let (version, options) = (open()?, options(target));
    let cubin = || build(source, &options).map(|built| built.cubin);
    compile_cached(&format!("NVRTC {version:?} {options:?}\n{source}"), cubin)
}

/// What the compiler made of a kernel.
pub struct Built {
    cubin: Vec<u8>,
    /// Its instructions, before they are assembled.
    pub ptx: String,
    /// The assembler's report of registers and lost speed.
    pub log: String,
    /// What the assembler had no registers for.
    pub spilled_bytes: u32,
}

#[cfg(test)]
impl Built {
    /// Its `R2UR` instructions, by their opcode on Hopper. Each moves a value to a uniform register.
    pub(crate) fn uniform_moves(&self) -> usize {
        self.cubin.chunks_exact(16).filter(|code| u16::from_le_bytes([code[0], code[1]]) & 0xFFF == 0x2CA).count()
    }
}

/// Compiles afresh, for tests. It refuses a kernel that could not be launched early.
pub fn inspect(source: &str, target: &str) -> Result<Built> {
    open()?;
    let built = build(source, &[&options(target)[..], &["--ptxas-options=-v".into()]].concat())?;
    if target != "sm_89" && !awaits_its_stream(&built.ptx) {
        return Err(Error::failed("a kernel may touch global memory before `await_stream`"));
    }
    let spilled = built.log.split_once(" bytes spill stores").and_then(|(start, _)| start.rsplit(' ').next());
    let spilled_bytes = spilled.and_then(|bytes| bytes.parse().ok());
    Ok(Built { spilled_bytes: spilled_bytes.ok_or_else(|| Error::failed("NVRTC did not report spills"))?, ..built })
}

/// The assembler may move a load through the read-only cache ahead of the wait.
fn awaits_its_stream(ptx: &str) -> bool {
    let before = ptx.split_once(".entry").and_then(|(_, code)| code.split_once("griddepcontrol.wait"));
    let may_be_global = |word: &str| {
        ["ld.", "st.", "atom.", "red.", "cp."].iter().any(|access| word.starts_with(access))
            && (word.contains(".global") || ![".param", ".shared", ".local"].iter().any(|space| word.contains(space)))
    };
    before.is_some_and(|(before, _)| !before.split_whitespace().any(may_be_global)) && !ptx.contains(".global.nc")
}

fn options(target: &str) -> [String; 3] {
    [format!("-arch={target}"), "-std=c++17".into(), "--fmad=false".into()]
}

fn build(source: &str, options: &[String]) -> Result<Built> {
    let text = |text: &str| CString::new(text).map_err(|_| Error::failed("a kernel's source has a zero byte"));
    let (source, options) = (text(source)?, options.iter().map(|option| text(option)).collect::<Result<Vec<_>>>()?);
    let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
    // SAFETY: the strings outlive the calls, and the program is destroyed once, last.
    unsafe {
        let mut program = returned("read a kernel", |program| {
            functions::nvrtcCreateProgram(program, source.as_ptr(), c"kernel.cu".as_ptr(), 0, ptr::null(), ptr::null())
        })?;
        let compiled = functions::nvrtcCompileProgram(program, options.len() as i32, options.as_ptr());
        let text = |size, get| String::from_utf8_lossy(&fetch(program, size, get).unwrap_or_default()).into_owned();
        let log = text(functions::nvrtcGetProgramLogSize, functions::nvrtcGetProgramLog);
        let ptx = text(functions::nvrtcGetPTXSize, functions::nvrtcGetPTX);
        let cubin = compiled
            .check("compile a kernel")
            .and_then(|()| fetch(program, functions::nvrtcGetCUBINSize, functions::nvrtcGetCUBIN));
        functions::nvrtcDestroyProgram(&mut program);
        let cubin = cubin.map_err(|error| Error::failed(format!("{error}\n{log}")))?;
        Ok(Built { cubin, ptx, log, spilled_bytes: 0 })
    }
}

unsafe fn fetch(
    program: nvrtcProgram,
    size: unsafe fn(nvrtcProgram, *mut usize) -> nvrtcResult,
    get: unsafe fn(nvrtcProgram, *mut c_char) -> nvrtcResult,
) -> Result<Vec<u8>> {
    // SAFETY: the program is live, and the buffer has the size that NVRTC asked for.
    unsafe {
        let mut bytes = vec![0u8; returned("measure its output", |bytes| size(program, bytes))?];
        get(program, bytes.as_mut_ptr().cast()).check("hand over its output").map(|()| bytes)
    }
}
