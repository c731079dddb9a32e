//! From what a user calls a backend to the backend.

use std::env::{self, consts};
use std::path::PathBuf;

use crate::{Backend, Error, Result};

impl Backend {
    /// The plugin at the path `name`, if that has a slash or a dot. Else the built-in backend of that name, or else the
    /// plugin `libfp8_plugin_NAME.so` from the folders of `FP8_PLUGIN_PATH` or from that of this program.
    ///
    /// # Safety
    /// As for [`load`](Self::load).
    pub unsafe fn find(name: &str) -> Result<Self> {
        let path = if name.contains(['/', '\\', '.']) {
            name.into()
        } else {
            match Self::named(name) {
                Ok(built_in) => return Ok(built_in),
                Err(error) => installed(name, &error)?,
            }
        };
        // SAFETY: the caller's promise.
        unsafe { Self::load(path) }
    }
}

/// Relative folders are left out, so that what runs never depends on the current one.
fn installed(name: &str, not_built_in: &Error) -> Result<PathBuf> {
    let file = format!("{}fp8_plugin_{name}{}", consts::DLL_PREFIX, consts::DLL_SUFFIX);
    let listed = env::var_os("FP8_PLUGIN_PATH").unwrap_or_default();
    let own = env::current_exe().ok().and_then(|program| Some(program.parent()?.to_owned()));
    let folders = env::split_paths(&listed).chain(own).filter(|folder| folder.is_absolute());
    folders.map(|folder| folder.join(&file)).find(|path| path.exists()).ok_or_else(|| {
        let remedy = format!("or put {file} beside this program or in an absolute folder of FP8_PLUGIN_PATH");
        Error::new(not_built_in.kind(), format!("{not_built_in}, {remedy}"))
    })
}
