//! Finds NVIDIA's libraries, also in the places where pip puts them.

use std::path::{Path, PathBuf};
use std::{env, fs};

use fp8_sdk::{Error, Result};

use crate::driver::needs_cuda_12;

/// A library that the backend opens at run time.
pub(crate) struct Library {
    title: &'static str,
    /// Its builds for CUDA 13 and for CUDA 12.
    builds: [Build; 2],
    /// How the names of the files start that it opens itself, and finds only on the loader's path.
    companion: Option<&'static str>,
}

struct Build {
    file: &'static str,
    /// Its name on PyPI.
    package: &'static str,
}

pub(crate) const NVRTC: Library = Library {
    title: "NVRTC",
    builds: [
        Build { file: "libnvrtc.so.13", package: "nvidia-cuda-nvrtc" },
        Build { file: "libnvrtc.so.12", package: "nvidia-cuda-nvrtc-cu12" },
    ],
    companion: Some("libnvrtc-builtins.so."),
};
pub(crate) const CUBLASLT: Library = Library {
    title: "cuBLASLt",
    builds: [
        Build { file: "libcublasLt.so.13", package: "nvidia-cublas" },
        Build { file: "libcublasLt.so.12", package: "nvidia-cublas-cu12" },
    ],
    companion: None,
};
pub(crate) const CUDNN: Library = Library {
    title: "cuDNN",
    builds: [
        Build { file: "libcudnn.so.9", package: "nvidia-cudnn-cu13" },
        Build { file: "libcudnn.so.9", package: "nvidia-cudnn-cu12" },
    ],
    companion: None,
};
pub(crate) const NCCL: Library = Library {
    title: "NCCL",
    builds: [
        Build { file: "libnccl.so.2", package: "nvidia-nccl-cu13" },
        Build { file: "libnccl.so.2", package: "nvidia-nccl-cu12" },
    ],
    companion: None,
};

impl Library {
    /// Loads it for good.
    pub fn open(&self) -> Result<&'static libloading::Library> {
        let in_folders = |file| folders().iter().find_map(|folder| self.open_in(folder, file));
        let open = |&Build { file, .. }| keep_open(Path::new(file)).or_else(|| in_folders(file));
        if let Some(library) = self.usable_builds().iter().find_map(open) {
            return Ok(library);
        }
        let (title, Build { file, package }) = (self.title, &self.usable_builds()[0]);
        Err(Error::unavailable(format!(
            "{title} ({file}) was not found; run `pip install {package}` in the active Python environment, \
             or add its folder to LD_LIBRARY_PATH"
        )))
    }

    pub fn unfit(&self, found: impl std::fmt::Display, needed: &str) -> Error {
        let (title, package) = (self.title, self.usable_builds()[0].package);
        Error::unavailable(format!(
            "{title} is version {found}, and {needed} is needed; run `pip install -U {package}`"
        ))
    }

    /// For a library whose two builds have one file name: refuses a build that the driver cannot run.
    pub fn check_build(&self, cuda_version: usize) -> Result<()> {
        let (title, [for_13, for_12]) = (self.title, self.builds.each_ref().map(|build| build.package));
        if cuda_version >= 13_000 && needs_cuda_12() {
            return Err(Error::unavailable(format!(
                "{title} is built for CUDA 13, which needs driver 580; install that, or replace {for_13} by {for_12}"
            )));
        }
        Ok(())
    }

    /// Those that the driver can run, the newest first.
    fn usable_builds(&self) -> &[Build] {
        &self.builds[usize::from(needs_cuda_12())..]
    }

    fn open_in(&self, folder: &Path, file: &str) -> Option<&'static libloading::Library> {
        let library = keep_open(&folder.join(file))?;
        for companion in self.companion.iter().flat_map(|start| entries(folder, start)) {
            keep_open(&companion);
        }
        Some(library)
    }
}

pub(crate) fn open_driver() -> Result<()> {
    match keep_open(Path::new("libcuda.so.1")) {
        Some(_) => Ok(()),
        None => Err(Error::unavailable(
            "the NVIDIA driver (libcuda.so.1) was not found; install it, or in a container pass the GPU in",
        )),
    }
}

fn keep_open(path: &Path) -> Option<&'static libloading::Library> {
    // SAFETY: these are NVIDIA's libraries by name, from the loader's path or a toolkit that the user set up.
    unsafe { libloading::Library::new(path) }.ok().map(|library| &*Box::leak(Box::new(library)))
}

/// The library folders of the active Python environments, then of the CUDA toolkit.
fn folders() -> Vec<PathBuf> {
    let variable = |name: &str| env::var_os(name).map(PathBuf::from);
    let path = env::var_os("PATH").unwrap_or_default();
    let python =
        env::split_paths(&path).find(|bin| bin.join("python3").exists()).and_then(|bin| Some(bin.parent()?.to_owned()));
    let own = env::current_exe().ok().and_then(|command| Some(command.parent()?.parent()?.to_owned()));
    let prefixes = [
        own,
        variable("VIRTUAL_ENV"),
        variable("CONDA_PREFIX"),
        python,
        variable("HOME").map(|home| home.join(".local")),
    ];
    let wheels = prefixes.iter().flatten().flat_map(|prefix| entries(&prefix.join("lib"), "python"));
    let wheels =
        wheels.flat_map(|python| entries(&python.join("site-packages/nvidia"), "")).map(|wheel| wheel.join("lib"));
    let toolkits = [variable("CUDA_HOME"), variable("CUDA_PATH"), Some("/usr/local/cuda".into())];
    let toolkits = toolkits.into_iter().flatten().map(|toolkit| toolkit.join("lib64"));
    wheels
        .chain(variable("CONDA_PREFIX").map(|conda| conda.join("lib")))
        .chain(toolkits)
        .filter(|folder| folder.is_absolute())
        .collect()
}

fn entries(folder: &Path, starting: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(starting))
        .map(|entry| entry.path())
        .collect();
    paths.sort();
    paths
}
