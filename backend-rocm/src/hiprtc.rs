//! Compiles HIP to a code object. This needs no GPU.

use std::ffi::{CString, c_char};
use std::ptr;

use fp8_backend_gpu::compile_cached;
use fp8_sdk::{Error, Result};

use crate::hip::Hip;
use crate::libraries::bind;

bind! {
    Hiprtc, "hipRTC", "hiprtc", &["libhiprtc.so.7", "libhiprtc.so.6", "libhiprtc.so"];
    fn hiprtcCreateProgram(*mut u64, *const c_char, *const c_char, i32, *const *const c_char, *const *const c_char) -> i32;
    fn hiprtcCompileProgram(u64, i32, *const *const c_char) -> i32;
    fn hiprtcGetProgramLogSize(u64, *mut usize) -> i32;
    fn hiprtcGetProgramLog(u64, *mut u8) -> i32;
    fn hiprtcGetCodeSize(u64, *mut usize) -> i32;
    fn hiprtcGetCode(u64, *mut u8) -> i32;
    fn hiprtcDestroyProgram(*mut u64) -> i32;
}

/// The code object of `source` for a target such as `gfx942`, from the disk cache if it is there.
pub fn compile(source: &str, target: &str) -> Result<Vec<u8>> {
    // hipRTC's own version stays the same from one ROCm to the next.
    let (rtc, version) = (Hiprtc::get()?, Hip::get()?.version()?);
    let options = [&format!("--offload-arch={target}"), "-std=c++17", "-O3", "-ffp-contract=off"];
    compile_cached(&format!("hipRTC {version:?} {options:?}\n{source}"), || {
        let text = |text: &str| CString::new(text).map_err(|_| Error::failed("a kernel's source has a zero byte"));
        let (source, options) = (text(source)?, options.map(text).into_iter().collect::<Result<Vec<_>>>()?);
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let mut program = 0;
        // SAFETY: the strings outlive the calls, each buffer has the size that was asked for, and the program is
        // destroyed once, last.
        unsafe {
            if (rtc.hiprtcCreateProgram)(
                &mut program,
                source.as_ptr(),
                c"kernel.hip".as_ptr(),
                0,
                ptr::null(),
                ptr::null(),
            ) != 0
            {
                return Err(Error::failed("hipRTC cannot read a kernel"));
            }
            let status = (rtc.hiprtcCompileProgram)(program, options.len() as i32, options.as_ptr());
            let (measure, get) = match status {
                0 => (rtc.hiprtcGetCodeSize, rtc.hiprtcGetCode),
                _ => (rtc.hiprtcGetProgramLogSize, rtc.hiprtcGetProgramLog),
            };
            let mut size = 0;
            let measured = measure(program, &mut size) == 0;
            let mut bytes = vec![0; size];
            let got = measured && get(program, bytes.as_mut_ptr()) == 0;
            (rtc.hiprtcDestroyProgram)(&mut program);
            match status {
                0 if got => Ok(bytes),
                _ => {
                    Err(Error::failed(format!("hipRTC cannot compile a kernel:\n{}", String::from_utf8_lossy(&bytes))))
                }
            }
        }
    })
}
