//! Lists the project's manual, which is the text that `fp8 train` learns when it is given none.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let mut pages = vec![root.join("README.md"), root.join("ARCHITECTURE.md")];
    let docs = root.join("docs");
    pages.iter().chain([&docs]).for_each(|path| println!("cargo::rerun-if-changed={}", path.display()));
    for entry in fs::read_dir(docs)? {
        pages.push(entry?.path());
    }
    pages.retain(|page| page.is_file() && page.extension().is_some_and(|extension| extension == "md"));
    pages.sort();
    let includes: String = pages.iter().map(|page| format!("include_str!({page:?}),")).collect();
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or(io::ErrorKind::NotFound)?);
    fs::write(out.join("manual.rs"), format!("&[{includes}]"))
}
