//! The host as a C library. `include/fp8_c.h` has the contract of each function, which is what makes it safe to call.

#![allow(clippy::missing_safety_doc, missing_docs)]

use std::ffi::{CStr, c_char, c_void};

use fp8_core::abi::{self, DeviceInfo, DeviceOptions, MAX_RANK, Op, OpCode, Status, View};
use fp8_host::{Backend, Stream};
use fp8_sdk::__private::{guard, last_error};
use fp8_sdk::{Error, Result};
// A backend registers itself, but only if it is linked.
use {fp8_backend_cpu as _, fp8_backend_cuda as _, fp8_backend_rocm as _};

#[unsafe(no_mangle)]
pub extern "C" fn fp8_last_error() -> *const c_char {
    last_error()
}

#[unsafe(no_mangle)]
pub extern "C" fn fp8_close(host: Option<Box<Stream>>) {
    guard(|| {
        drop(host);
        Ok(())
    });
}

/// Exports functions whose errors and panics become a status.
macro_rules! export {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> Status {
            // SAFETY: the caller keeps the header's contract.
            guard(|| unsafe { $body })
        }
    )*};
}

export! {
    fn fp8_open(
        backend: *const c_char,
        ordinal: u32,
        options: *const DeviceOptions,
        stream: Option<&abi::Stream>,
        host: *mut *mut Stream
    ) {
        let (name, host) = (CStr::from_ptr(given("backend", backend.cast_mut())?), given("host", host)?);
        let backend = Backend::find(&name.to_string_lossy())?;
        let options = if options.is_null() { DeviceOptions::default() } else { abi::read_sized(options)? };
        let device = match stream {
            Some(&stream) => backend.open_on(ordinal, &options, stream),
            None => backend.open(ordinal, &options),
        };
        Ok(device.map(|device| host.write(Box::into_raw(Box::new(device.stream()))))?)
    }

    fn fp8_info(host: Option<&Stream>, info: *mut DeviceInfo) {
        let device = open(host)?.device();
        let mut now = *device.info();
        now.free_memory = device.free_memory()?;
        Ok(abi::write_sized(info, &now)?)
    }

    fn fp8_lay_out(host: Option<&Stream>, view: *mut View, bytes: *mut u64, scale_bytes: *mut u64) {
        let (wanted, layout) = (abi::read_sized(view)?, open(host)?.device().info().scale_layout);
        let mut packed = View::packed(wanted.buffer, wanted.offset, wanted.dtype, wanted.dims());
        if wanted.rank as usize > MAX_RANK || !(1..1 << 48).contains(&packed.span()) {
            return Err(Error::new(Status::INVALID, format!("{wanted} has an impossible type or shape")));
        }
        if packed.dtype.is_fp8() {
            packed.scales = abi::Scales { layout: layout.of(wanted.scales.scaling), ..wanted.scales };
        }
        given("bytes", bytes)?.write(packed.span());
        given("scale_bytes", scale_bytes)?.write(packed.scale_span());
        Ok(abi::write_sized(view, &packed)?)
    }

    fn fp8_run(host: Option<&Stream>, code: OpCode, arguments: *const c_void) {
        let (stream, op) = (open(host)?, Op::decode(code, arguments)?);
        let tensors = op.try_map(|_, _, view| stream.device().wrap(view))?;
        Ok(stream.run(tensors.map(|_, _, tensor| tensor))?)
    }

    fn fp8_wait(host: Option<&Stream>) {
        Ok(open(host)?.wait()?)
    }
}

fn open(host: Option<&Stream>) -> Result<&Stream> {
    host.ok_or_else(|| null("host"))
}

fn given<T>(name: &str, pointer: *mut T) -> Result<*mut T> {
    if pointer.is_null() { Err(null(name)) } else { Ok(pointer) }
}

fn null(name: &str) -> Error {
    Error::new(Status::INVALID, format!("`{name}` is null"))
}
