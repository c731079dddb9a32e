//! Compiles a kernel for the host, and runs its grid.

use std::process::Command;
use std::sync::Mutex;
use std::{env, fs};

use fp8_backend_gpu::{Kernel, Platform, compile_cached};
use fp8_sdk::{Error, Result};
use libloading::Library;

use crate::block::{Entry, Scheduler};

/// Misaligned vectors and indices outside an array stop the process, as they would stop a GPU.
const OPTIONS: &str = "-x c++ -std=c++17 -O1 -march=native -ffp-contract=off -fno-strict-aliasing -fPIC -shared -w \
    -nostdlib++ -fsanitize=alignment,array-bounds -fsanitize-trap=all -fno-unroll-loops";

/// Runs Clang, which `FP8_CLANG` may name, on `source`, and returns the file that it writes.
pub fn clang(source: &str, options: &str) -> Result<Vec<u8>> {
    let program = env::var("FP8_CLANG").unwrap_or("clang-22".into());
    let failed =
        |error| Error::unavailable(format!("cannot run {program}: {error}; set FP8_CLANG to Clang 20 or later"));
    compile_cached(&format!("{program} {options}\n{source}"), || {
        let folder = tempfile::tempdir().map_err(failed)?;
        let (input, output) = (folder.path().join("kernel"), folder.path().join("binary"));
        fs::write(&input, source).map_err(failed)?;
        let run = Command::new(&program).args(options.split_whitespace()).arg(&input).arg("-o").arg(&output).output();
        match run.map_err(failed)? {
            run if run.status.success() => fs::read(output).map_err(failed),
            run => Err(Error::failed(String::from_utf8_lossy(&run.stderr))),
        }
    })
}

/// A GPU whose instructions are imitated.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    /// An NVIDIA sm_120, through a header that stands in for its assembly.
    Nvidia,
    /// An MI300, through its builtins.
    Gfx942,
    /// An MI350, through its builtins.
    Gfx950,
}

impl Target {
    /// The lanes in a wave.
    pub fn lanes(self) -> u32 {
        if self == Self::Nvidia { 32 } else { 64 }
    }

    /// The source of a kernel, as [`Target::compile`] takes it.
    pub fn source(self, kernel: &Kernel) -> String {
        kernel.source(if self == Self::Nvidia { Platform::Host(include_str!("nvidia.h")) } else { Platform::Amd })
    }

    /// Makes a shared library of a kernel's source.
    pub fn compile(self, source: &str) -> Result<Vec<u8>> {
        let builtins = match self {
            Self::Nvidia => "",
            Self::Gfx942 => concat!("#define __gfx942__\n", include_str!("amd.h")),
            Self::Gfx950 => concat!("#define __gfx950__\n", include_str!("amd.h")),
        };
        let (lanes, fiber, entry) = (self.lanes(), include_str!("fiber.h"), include_str!("entry.h"));
        // Unrolled and inlined as for a GPU, a kernel takes many seconds to compile.
        let source = source.replace("_Pragma(\"unroll\")", "").replace(", always_inline", "");
        clang(&format!("constexpr int HOST_LANES = {lanes};\n{fiber}{builtins}{source}{entry}"), OPTIONS)
    }
}

/// A kernel that is ready to run on the host.
pub struct Program {
    /// Locked for a launch, since the kernel's statics serve one.
    entry: Mutex<Entry>,
    lanes: usize,
    /// The size of its `Shared`.
    pub shared_bytes: usize,
    /// The size of its `Arguments`.
    pub argument_bytes: usize,
    _library: Library,
}

impl Program {
    /// # Safety
    /// `binary` is from [`Target::compile`], for this target.
    pub unsafe fn load(binary: &[u8], target: Target) -> Result<Self> {
        let open = || -> std::result::Result<_, Box<dyn std::error::Error>> {
            let file = tempfile::NamedTempFile::new()?;
            fs::write(&file, binary)?;
            // SAFETY: a kernel has no initializers, and `entry.h` gives these types.
            unsafe {
                let library = Library::new(file.path())?;
                let size = |name: &str| library.get::<*const u64>(name).map(|size| **size as usize);
                let (shared_bytes, argument_bytes) = (size("shared_bytes")?, size("argument_bytes")?);
                let (entry, lanes) = (Mutex::new(*library.get::<Entry>("entry")?), target.lanes() as usize);
                Ok(Self { entry, lanes, shared_bytes, argument_bytes, _library: library })
            }
        };
        open().map_err(|error| Error::failed(format!("cannot load a kernel: {error}")))
    }

    /// Runs the blocks one after another, in shuffled order.
    ///
    /// # Safety
    /// The addresses in `arguments` lead to as much memory as its sizes say.
    pub unsafe fn run(&self, blocks: u32, threads: u32, arguments: &[u8]) -> Result<()> {
        static IDLE: Mutex<Vec<Scheduler>> = Mutex::new(Vec::new());
        assert_eq!(arguments.len(), self.argument_bytes);
        let arguments: Vec<u64> = arguments.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect();
        let mut shared = vec![0u128; self.shared_bytes.div_ceil(16)];
        let entry = self.entry.lock().unwrap();
        let mut scheduler = IDLE.lock().unwrap().pop().unwrap_or_default();
        scheduler.start(self.lanes);
        let outcome = scheduler.order(blocks as usize).into_iter().try_for_each(|block| {
            shared.fill(u128::MAX); // NaN in every type.
            // SAFETY: the caller vouches for the arguments, and `shared` has the kernel's size.
            unsafe {
                scheduler.run(*entry, block as u32, threads, arguments.as_ptr().cast(), shared.as_mut_ptr().cast())
            }
        });
        IDLE.lock().unwrap().push(scheduler);
        outcome
    }
}
