//! Compiles a kernel for the host, and runs its grid.

use std::ffi::{CStr, c_char};
use std::process::Command;
use std::sync::Mutex;
use std::{env, fs};

use fp8_backend_gpu::{Geometry, Kernel, Platform, compile_cached};
use fp8_sdk::{Error, Result};
use libloading::Library;

use crate::ptx::{Page, Statement, source};
use crate::scheduler::{Entry, Grid, Scheduler};

/// Misaligned vectors and indices outside an array stop the process, as they would stop a GPU.
const OPTIONS: &str = "-x c++ -std=c++17 -O1 -march=native -ffp-contract=off -fno-strict-aliasing -fPIC -shared -w \
    -nostdlib++ -fsanitize=alignment,array-bounds -fsanitize-trap=all -fstrict-flex-arrays=3 -fno-unroll-loops";

/// Runs Clang, which `FP8_CLANG` may name, on `source`, and returns the file that it writes.
pub fn clang(source: &str, options: &str) -> Result<Vec<u8>> {
    run_clang(&env::var("FP8_CLANG").unwrap_or("clang-22".into()), source, options)
}

/// The same with the Clang of this name.
pub fn run_clang(program: &str, source: &str, options: &str) -> Result<Vec<u8>> {
    let failed = |error| Error::unavailable(format!("cannot run {program}: {error}; `.ci/install` installs it"));
    compile_cached(&format!("{program} {options}\n{source}"), || {
        let folder = tempfile::tempdir().map_err(failed)?;
        let (input, output) = (folder.path().join("kernel"), folder.path().join("binary"));
        fs::write(&input, source).map_err(failed)?;
        let run = Command::new(program).args(options.split_whitespace()).arg(&input).arg("-o").arg(&output).output();
        match run.map_err(failed)? {
            run if run.status.success() => fs::read(output).map_err(failed),
            run => Err(Error::failed(String::from_utf8_lossy(&run.stderr))),
        }
    })
}

/// A GPU whose instructions are imitated.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    /// An NVIDIA chip with this compute capability, such as 90, through its builtins and its PTX.
    Sm(u32),
    /// An MI300, through its builtins.
    Gfx942,
    /// An MI350, through its builtins.
    Gfx950,
}

impl Target {
    /// The lanes in a wave.
    pub fn lanes(self) -> u32 {
        if matches!(self, Self::Sm(_)) { 32 } else { 64 }
    }

    /// The most shared memory that a block can have.
    pub fn shared_bytes(self) -> u32 {
        match self {
            Self::Sm(90..120) => 227 << 10,
            Self::Sm(_) => 99 << 10,
            Self::Gfx942 => 64 << 10,
            Self::Gfx950 => 160 << 10,
        }
    }

    /// It has so few multiprocessors that small cases fall on both sides of what is decided by their number.
    pub fn geometry(self) -> Geometry {
        Geometry {
            lanes: self.lanes(),
            multiprocessors: 2,
            shared_bytes: self.shared_bytes(),
            mx: self != Self::Gfx942,
        }
    }

    /// The source of a kernel, as [`Target::compile`] takes it.
    pub fn source(self, kernel: &Kernel) -> String {
        kernel.source(if matches!(self, Self::Sm(_)) { Platform::Nvidia } else { Platform::Amd })
    }

    /// Makes a shared library of the source that the vendor's compiler would get.
    pub fn compile(self, source: &str) -> Result<Vec<u8>> {
        // Unrolled and inlined as for a GPU, a kernel takes many seconds to compile.
        let source = source.replace("_Pragma(\"unroll\")", "").replace(", always_inline", "");
        let start = format!("constexpr int HOST_LANES = {};\n{}", self.lanes(), include_str!("fiber.h"));
        let (cuda, entry) = (include_str!("cuda.h"), include_str!("entry.h"));
        let amd = concat!(include_str!("amd.h"), include_str!("amd_buffers.h"));
        let whole = match self {
            Self::Sm(number) => {
                let expanded = clang(&format!("{start}#define __CUDA_ARCH__ {number}0\n{cuda}{source}"), "-x c++ -E")?;
                let rewritten = source::for_the_host(&String::from_utf8_lossy(&expanded));
                rewritten.ok_or_else(|| Error::failed("a kernel's assembly or entry point is not understood"))?
            }
            Self::Gfx942 => format!("{start}#define __gfx942__\n{amd}{source}{entry}"),
            Self::Gfx950 => format!("{start}#define __gfx950__\n{amd}{source}{entry}"),
        };
        clang(&whole, OPTIONS)
    }
}

/// A kernel that is ready to run on the host.
pub struct Program {
    /// Locked for a launch, since the kernel's statics serve one.
    entry: Mutex<Entry>,
    statements: Vec<Statement>,
    lanes: usize,
    cluster_blocks: u32,
    /// The shared memory of a block.
    pub shared_bytes: u32,
    /// The size of its one parameter.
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
            // SAFETY: a kernel has no initializers, and `entry.h` gives these types, as `ptx/source.rs` does.
            unsafe {
                let library = Library::new(file.path())?;
                let number = |name: &str| library.get::<*const u32>(name).map(|number| **number);
                let texts = *library.get::<*const *const c_char>("assembly_texts")?;
                let texts = (0..).map(|index| *texts.add(index)).take_while(|text| !text.is_null());
                let statements = texts.map(|text| Statement::parse(&CStr::from_ptr(text).to_string_lossy()));
                Ok(Self {
                    entry: Mutex::new(*library.get::<Entry>("entry")?),
                    statements: statements.collect::<std::result::Result<_, _>>()?,
                    lanes: target.lanes() as usize,
                    cluster_blocks: number("cluster_blocks")?,
                    shared_bytes: number("shared_bytes")?,
                    argument_bytes: number("argument_bytes")? as usize,
                    _library: library,
                })
            }
        };
        open().map_err(|error| Error::failed(format!("cannot load a kernel: {error}")))
    }

    /// Runs the blocks one after another, or those of a cluster together, in shuffled order.
    ///
    /// # Safety
    /// The addresses in `arguments` lead to as much memory as its sizes say.
    pub unsafe fn run(&self, blocks: u32, threads: u32, arguments: &[u8]) -> Result<()> {
        static IDLE: Mutex<Vec<Scheduler>> = Mutex::new(Vec::new());
        assert_eq!(arguments.len(), self.argument_bytes);
        let Self { lanes, cluster_blocks, shared_bytes, .. } = *self;
        if !blocks.is_multiple_of(cluster_blocks) {
            return Err(Error::failed(format!("{blocks} blocks make no clusters of {cluster_blocks}")));
        }
        let mut aligned = vec![Page([0; 1024]); arguments.len().div_ceil(1024)];
        aligned.iter_mut().flat_map(|page| &mut page.0).zip(arguments).for_each(|(to, &byte)| *to = byte);
        let (entry, mut scheduler) = (self.entry.lock().unwrap(), IDLE.lock().unwrap().pop().unwrap_or_default());
        let (statements, arguments) = (&raw const *self.statements, aligned.as_ptr().cast());
        let grid = Grid { entry: *entry, statements, arguments, shared_bytes, blocks, cluster_blocks, threads, lanes };
        // SAFETY: the caller vouches for the arguments.
        let outcome = unsafe { scheduler.run(grid) };
        IDLE.lock().unwrap().push(scheduler);
        outcome
    }
}
