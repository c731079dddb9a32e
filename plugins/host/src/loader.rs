//! Loads a backend from a shared library.

use std::error::Error as _;
use std::mem::ManuallyDrop;
use std::path::Path;

use abi_stable::abi_stability::abi_checking::check_layout_compatibility;
use abi_stable::type_layout::{TLFieldOrFunction, TypeLayout};
use fp8_core::abi;
use libloading::Library;

use crate::{Backend, Error, ErrorKind, Result};

impl Backend {
    /// Loads the plugin at `path`. No folder is searched, and the plugin is never unloaded.
    ///
    /// # Safety
    /// Loading runs the library's code, and nothing can check that it keeps the ABI's contract.
    pub unsafe fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        // SAFETY: the caller's promise.
        unsafe { load(path) }.map_err(|error| error.context(path.display()))
    }
}

unsafe fn load(path: &Path) -> Result<Backend> {
    // An absolute path keeps the system's loader from looking anywhere else.
    let file = path.canonicalize().map_err(|error| bad(format!("cannot open the plugin ({error}); check its path")))?;
    // SAFETY: the caller's promise.
    let library = ManuallyDrop::new(unsafe { Library::new(&file) }.map_err(|error| {
        let cause = error.source().map_or_else(|| error.to_string(), ToString::to_string);
        let cause = cause.trim_start_matches(&format!("{}: ", file.display()));
        bad(format!("cannot be loaded ({cause}); a plugin is a shared library built for this machine"))
    })?);
    // SAFETY: the ABI gives the symbol this type.
    let entry = unsafe { library.get::<extern "C" fn() -> *const abi::Backend>(abi::ENTRY_SYMBOL) }.map_err(|_| {
        bad(format!("not an fp8 plugin, as it exports no {:?}; give a library that does", abi::ENTRY_SYMBOL))
    })?;
    // SAFETY: the caller's promise.
    let backend = unsafe { Backend::from_table(entry()) }?;

    // The deep check rejects all growth, so it can only compare equal versions. Plugins in other languages lack it.
    if backend.table.minor == abi::MINOR
        // SAFETY: the ABI gives the symbol this type.
        && let Ok(layout) = unsafe { library.get::<extern "C" fn() -> &'static TypeLayout>(abi::LAYOUT_SYMBOL) }
    {
        check_layout(layout())?;
    }
    Ok(backend)
}

fn check_layout(theirs: &'static TypeLayout) -> Result<()> {
    let ours = abi::layout();
    if theirs.package_version() != ours.package_version() {
        return Ok(());
    }
    check_layout_compatibility(ours, theirs).map_err(|report| {
        // The report runs to hundreds of lines. The name of the first type that differs is enough.
        let innermost =
            report.errors.iter().find(|error| !error.errs.is_empty()).and_then(|error| error.stack_trace.last());
        let place = match innermost.map(|step| step.expected) {
            Some(TLFieldOrFunction::Field(field)) => field.layout().name(),
            _ => "the table",
        };
        bad(format!("its types differ from this program's, in {place}; rebuild it against the same fp8-core"))
    })
}

fn bad(message: String) -> Error {
    Error::new(ErrorKind::BadPlugin, message)
}
