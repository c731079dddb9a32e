//! Finds ROCm's libraries, and binds their functions.

use std::env;
use std::error::Error as _;
use std::path::PathBuf;

use fp8_sdk::{Error, Result};
use libloading::Library;

/// Loads the first of `files` that is on the loader's path or in ROCm's folder, for good.
pub(crate) fn open(title: &str, files: &[&str]) -> Result<&'static Library> {
    let missing = || format!("{title} ({}) was not found; install ROCm, or set ROCM_PATH to its folder", files[0]);
    open_if_installed(title, files)?.ok_or_else(|| Error::unavailable(missing()))
}

/// The same, where only a library that is there and cannot be loaded is an error.
pub(crate) fn open_if_installed(title: &str, files: &[&str]) -> Result<Option<&'static Library>> {
    let rocm = env::var_os("ROCM_PATH").map(PathBuf::from).filter(|path| path.is_absolute());
    let folders = [PathBuf::new(), rocm.unwrap_or("/opt/rocm".into()).join("lib")];
    let mut failure = None;
    for path in folders.iter().flat_map(|folder| files.iter().map(|file| folder.join(file))) {
        // SAFETY: these are AMD's libraries by name, from the loader's path or an installation that the user set up.
        let reason = match unsafe { Library::new(&path) } {
            Ok(library) => return Ok(Some(Box::leak(Box::new(library)))),
            Err(error) => error.source().map_or(error.to_string(), ToString::to_string),
        };
        // The loader names the file that it misses, which may be one that this library needs.
        if !reason.starts_with(&format!("{}: cannot open shared object file", path.display())) {
            failure.get_or_insert(reason);
        }
    }
    failure.map_or(Ok(None), |reason| Err(Error::unavailable(format!("{title} cannot be loaded: {reason}"))))
}

/// Declares a table of a library's functions. `get` opens the library, unless the `hip-sys` feature has linked it.
macro_rules! bind {
    ($Table:ident, $title:literal, $link:literal, $files:expr; $(fn $name:ident($($argument:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case)]
        pub(crate) struct $Table {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl $Table {
            #[cfg(feature = "hip-sys")]
            pub fn get() -> fp8_sdk::Result<&'static Self> {
                #[link(name = $link)]
                unsafe extern "C" {
                    $(fn $name($(_: $argument),*) -> $result;)*
                }
                static TABLE: $Table = $Table { $($name),* };
                Ok(&TABLE)
            }

            #[cfg(not(feature = "hip-sys"))]
            pub fn get() -> fp8_sdk::Result<&'static Self> {
                static TABLE: std::sync::LazyLock<fp8_sdk::Result<$Table>> = std::sync::LazyLock::new(|| {
                    let library = $crate::libraries::open($title, $files)?;
                    let old = |error| fp8_sdk::Error::unavailable(format!("{} is too old ({error}); update ROCm", $title));
                    // SAFETY: these are the types that AMD's headers give them.
                    Ok(unsafe { $Table { $($name: *library.get(stringify!($name)).map_err(old)?,)* } })
                });
                TABLE.as_ref().map_err(Clone::clone)
            }
        }
    };
}
pub(crate) use bind;
