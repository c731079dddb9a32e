//! Compiles a kernel for the host, and runs its grid.

use std::any::TypeId;
use std::collections::HashMap;
use std::process::Command;
use std::sync::Mutex;
use std::{env, fs};

use fp8_backend_gpu::{Geometry, Kernel, Platform, Runtime, compile_cached};
use fp8_core::abi::Stream;
use fp8_sdk::{Error, Result};
use libloading::Library;

use crate::Chip;
use crate::block::{Entry, Scheduler};

/// Misaligned vectors and indices outside an array stop the process, as they would stop a GPU.
const OPTIONS: &str = "-x c++ -std=c++17 -O1 -march=native -ffp-contract=off -fno-strict-aliasing -fPIC -shared \
    -nostdlib++ -fsanitize=alignment,array-bounds -fsanitize-trap=all -Wno-pass-failed";

/// Runs Clang, which `FP8_CLANG` may name, on `source`, and returns the file that it writes.
pub fn clang(source: &str, options: &str) -> Result<Vec<u8>> {
    let program = env::var("FP8_CLANG").unwrap_or("clang-22".into());
    let failed =
        |error| Error::unavailable(format!("cannot run {program}: {error}; set FP8_CLANG to Clang 19 or later"));
    let folder = tempfile::tempdir().map_err(failed)?;
    let (input, output) = (folder.path().join("kernel"), folder.path().join("binary"));
    fs::write(&input, source).map_err(failed)?;
    let run = Command::new(&program).args(options.split_whitespace()).arg(&input).arg("-o").arg(&output).output();
    match run.map_err(failed)? {
        run if run.status.success() => fs::read(output).map_err(failed),
        run => Err(Error::failed(String::from_utf8_lossy(&run.stderr))),
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Loaded {
    entry: Entry,
    threads: u32,
    shared_bytes: usize,
}

pub(crate) struct Fibers {
    chip: TypeId,
    lanes: u32,
    edit: fn(String) -> String,
    loaded: Mutex<HashMap<Kernel, (Library, Loaded)>>,
    scheduler: Mutex<Scheduler>,
}

impl Fibers {
    pub fn new<C: Chip>() -> Self {
        let (chip, lanes, edit) = (TypeId::of::<C>(), C::LANES, C::edit);
        Self { chip, lanes, edit, loaded: Mutex::default(), scheduler: Mutex::new(Scheduler::new(lanes)) }
    }

    fn build(&self, kernel: &Kernel) -> Result<(Library, Loaded)> {
        let header = format!("constexpr int LANES = {};\n{}", self.lanes, include_str!("host.h"));
        let source = (self.edit)(kernel.source(Platform::Host(&header)));
        let binary = compile_cached(&format!("{OPTIONS}\n{source}"), || clang(&source, OPTIONS))?;
        let open = || -> std::result::Result<_, Box<dyn std::error::Error>> {
            let file = tempfile::NamedTempFile::new()?;
            fs::write(&file, binary)?;
            // SAFETY: the library is the kernel above, which has no initializers, and `host.h` gives these types.
            unsafe {
                let library = Library::new(file.path())?;
                let (entry, bytes) = (*library.get::<Entry>("entry")?, **library.get::<*const u64>("shared_bytes")?);
                Ok((library, Loaded { entry, threads: kernel.threads(), shared_bytes: bytes as usize }))
            }
        };
        open().map_err(|error| Error::failed(format!("cannot load {}: {error}", kernel.name())))
    }
}

impl Runtime for Fibers {
    type Loaded = Loaded;

    fn geometry(&self) -> Geometry {
        // So few that small cases fall on both sides of what is decided by it.
        Geometry { lanes: self.lanes, multiprocessors: 2 }
    }

    fn load(&self, kernel: &Kernel) -> Result<Loaded> {
        let mut loaded = self.loaded.lock().unwrap();
        if !loaded.contains_key(kernel) {
            crate::LOADED.lock().unwrap().push((self.chip, kernel.clone()));
            loaded.insert(kernel.clone(), self.build(kernel)?);
        }
        Ok(loaded[kernel].1)
    }

    unsafe fn launch(&self, _: Stream, kernel: &Loaded, blocks: u32, arguments: &[u8]) -> Result<()> {
        let arguments: Vec<u64> = arguments.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect();
        let mut shared = vec![0u128; kernel.shared_bytes.div_ceil(16)];
        let mut scheduler = self.scheduler.lock().unwrap();
        scheduler.order(blocks as usize).into_iter().try_for_each(|block| {
            shared.fill(u128::MAX); // NaN in every type.
            // SAFETY: the caller vouches for the arguments, and `shared` has the kernel's size.
            unsafe {
                scheduler.run(
                    kernel.entry,
                    block as u32,
                    kernel.threads,
                    arguments.as_ptr().cast(),
                    shared.as_mut_ptr().cast(),
                )
            }
        })
    }
}
