//! Keeps compiled kernels on disk.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use fp8_sdk::Result;
use sha2::{Digest, Sha256};

/// Returns what `compile` gives, from the cache if it is there. `key` must hold all that the result depends on: the
/// compiler's version, its options and the source.
///
/// The cache is `kernels/` in `$FP8_CACHE`, `$XDG_CACHE_HOME/fp8` or `~/.cache/fp8`. One that cannot be read or written
/// only costs time.
pub fn compile_cached(key: &str, compile: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let shared = || Some(variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")))?.join("fp8"));
    match variable("FP8_CACHE").or_else(shared) {
        Some(root) => cached_in(&root.join("kernels"), key, compile),
        None => compile(),
    }
}

fn cached_in(folder: &Path, key: &str, compile: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    let path = folder.join(format!("{:x}", Sha256::digest(key)));
    if let Some(binary) = read(&path) {
        return Ok(binary);
    }
    let binary = compile()?;
    let _ = write(folder, &path, &binary);
    Ok(binary)
}

/// A file is the binary's checksum and then the binary, since a driver may crash on a damaged one.
fn read(path: &Path) -> Option<Vec<u8>> {
    let file = fs::read(path).ok()?;
    let (checksum, binary) = file.split_at_checked(Sha256::output_size())?;
    (Sha256::digest(binary)[..] == *checksum).then(|| binary.to_vec())
}

/// Other processes may be writing the same file, so it appears whole or not at all.
fn write(folder: &Path, path: &Path, binary: &[u8]) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&Sha256::digest(binary))?;
    file.write_all(binary)?;
    file.persist(path).map(drop).map_err(|failure| failure.error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_is_compiled_once_unless_its_file_is_damaged() {
        let folder = tempfile::tempdir().unwrap();
        let get = |key, binary: &[u8]| cached_in(folder.path(), key, || Ok(binary.to_vec())).unwrap();
        assert_eq!(get("a", b"first"), b"first");
        assert_eq!(get("a", b"second"), b"first");

        let path = fs::read_dir(folder.path()).unwrap().next().unwrap().unwrap().path();
        let whole = fs::read(&path).unwrap();
        fs::write(&path, &whole[..whole.len() - 1]).unwrap();
        assert_eq!(get("a", b"third"), b"third");
        assert_eq!(get("b", b"other"), b"other");
    }

    #[test]
    fn a_cache_that_cannot_be_written_is_no_error() {
        let not_a_folder = tempfile::NamedTempFile::new().unwrap();
        assert_eq!(cached_in(not_a_folder.path(), "a", || Ok(vec![1])).unwrap(), [1]);
    }
}
