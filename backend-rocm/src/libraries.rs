//! Finds ROCm's libraries, and binds their functions.

use std::env;
use std::path::PathBuf;

use fp8_sdk::{Error, Result};
use libloading::Library;

/// Loads the first of `files` that is on the loader's path or in ROCm's folder, for good.
pub(crate) fn open(title: &str, files: &[&str]) -> Result<&'static Library> {
    let rocm = env::var_os("ROCM_PATH").map(PathBuf::from).filter(|path| path.is_absolute());
    let folders = [PathBuf::new(), rocm.unwrap_or("/opt/rocm".into()).join("lib")];
    let mut paths = folders.iter().flat_map(|folder| files.iter().map(|file| folder.join(file)));
    // SAFETY: these are AMD's libraries by name, from the loader's path or an installation that the user set up.
    match paths.find_map(|path| unsafe { Library::new(path) }.ok()) {
        Some(library) => Ok(Box::leak(Box::new(library))),
        None => Err(Error::unavailable(format!(
            "{title} ({}) was not found; install ROCm, or set ROCM_PATH to its folder",
            files[0]
        ))),
    }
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
