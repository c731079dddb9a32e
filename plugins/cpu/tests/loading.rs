//! Real shared libraries: this plugin, and files that only look like one.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use fp8_conformance::{Checker, Outcome, cases};
use fp8_host::{Backend, ErrorKind};

fn library_in(folder: &Path) -> PathBuf {
    folder.join(format!("{DLL_PREFIX}fp8_plugin_cpu{DLL_SUFFIX}"))
}

fn assert_conforms(plugin: &Path, prefix: &str) {
    // SAFETY: it was built from this project's source.
    let checker =
        Checker::new(&unsafe { Backend::load(plugin) }.unwrap().open(0, &Default::default()).unwrap()).unwrap();
    for case in cases().iter().filter(|case| !case.is_heavy() && case.name().starts_with(prefix)) {
        // The fast path runs these fusions as their parts, each of which it has in SIMD.
        let lowered =
            ["norm_rope/", "rope_backward/", "thin_backward/", "quantize/requantize/", "dispatch/requantize/"]
                .iter()
                .any(|op| case.name().starts_with(op))
                || ["/quadratic/", "tail_"].iter().any(|form| case.name().contains(form));
        assert_eq!(checker.run(case), Outcome::Passed { lowered, emulated: false }, "{case:?}");
    }
}

#[track_caller]
fn assert_refused(path: &Path, words: &str) {
    // SAFETY: the tests made these files, and none runs code that matters.
    let error = unsafe { Backend::load(path) }.unwrap_err();
    let message = error.to_string();
    let rest = message.strip_prefix(path.to_str().unwrap()).unwrap();
    assert!(error.kind() == ErrorKind::BadPlugin && rest.contains(words), "{message}");
    assert!(rest.len() < 200 && !rest.contains('\n'), "{message}");
}

fn run(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

fn compile(folder: &Path, source: &str) -> PathBuf {
    fs::write(folder.join("lib.rs"), source).unwrap();
    run(Command::new("rustc")
        .args(["--crate-type=cdylib", "--edition=2024", "-o"])
        .arg(library_in(folder))
        .arg(folder.join("lib.rs")));
    library_in(folder)
}

#[test]
fn the_loaded_plugin_passes_every_case() {
    assert_conforms(&library_in(std::env::current_exe().unwrap().parent().unwrap()), "");
}

#[test]
fn a_missing_file_is_not_looked_for_elsewhere() {
    // Cargo puts the folder that holds this plugin on the loader's search path.
    assert_refused(&library_in(Path::new("")), "check its path");
}

#[test]
fn a_file_that_is_no_library() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(library_in(folder.path()), "not a library\n".repeat(20)).unwrap();
    assert_refused(&library_in(folder.path()), "a plugin is a shared library");
    assert_refused(folder.path(), "a plugin is a shared library");
}

#[test]
fn a_library_that_is_no_plugin() {
    let folder = tempfile::tempdir().unwrap();
    assert_refused(&compile(folder.path(), ""), "exports no \"fp8_backend\"");
}

#[test]
fn a_plugin_of_another_major_version() {
    let folder = tempfile::tempdir().unwrap();
    let source = r#"#[unsafe(no_mangle)] extern "C" fn fp8_backend() -> &'static [u32; 2] { &[2, 3] }"#;
    assert_refused(&compile(folder.path(), source), "it is for ABI 2.3, and this program speaks 1.");
}

fn copy_tree(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        if from.is_dir() { copy_tree(&from, &to) } else { fs::write(to, fs::read(from).unwrap()).unwrap() }
    }
}

/// Builds this plugin from a copy of the project in which each `(file, text, replacement)` is applied.
fn build_patched(name: &str, patches: &[(&str, &str, &str)]) -> PathBuf {
    let (project, copy) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("../.."), Path::new(env!("CARGO_TARGET_TMPDIR")).join("patched"));
    let members = ["fp8-core", "backend-cpu", "plugins"];
    members.iter().for_each(|member| copy_tree(&project.join(member), &copy.join(member)));
    fs::copy(project.join("Cargo.lock"), copy.join("Cargo.lock")).unwrap();
    let manifest = fs::read_to_string(project.join("Cargo.toml")).unwrap();
    let shared = &manifest[manifest.find("[workspace.package]").unwrap()..manifest.find("[profile").unwrap()];
    fs::write(
        copy.join("Cargo.toml"),
        format!("[workspace]\nresolver = \"3\"\nmembers = [\"plugins/cpu\"]\n{shared}[profile.dev]\ndebug = false\n"),
    )
    .unwrap();
    for (file, text, replacement) in patches {
        let path = copy.join("fp8-core/src/abi").join(file);
        let source = fs::read_to_string(&path).unwrap();
        assert!(source.contains(text), "{file} lacks {text:?}");
        fs::write(path, source.replacen(text, replacement, 1)).unwrap();
    }
    run(Command::new(env!("CARGO")).args(["build", "--offline", "--target-dir", "target"]).current_dir(&copy));
    fs::copy(library_in(&copy.join("target/debug")), copy.join(name)).unwrap();
    copy.join(name)
}

#[test]
#[ignore = "needs a minute to build the plugin again from patched sources"]
fn a_rebuilt_plugin_loads_if_its_types_grew_and_not_if_they_changed() {
    let swapped = [
        ("ops.rs", "beta1: f64,", "swapping: f64,"),
        ("ops.rs", "beta2: f64,", "beta1: f64,"),
        ("ops.rs", "swapping: f64,", "beta2: f64,"),
    ];
    assert_refused(&build_patched("swapped", &swapped), "its types differ from this program's, in AdamW");

    let newer = [
        ("table.rs", "pub const MINOR: u32 = ", "pub const MINOR: u32 = 1 + "),
        ("ops.rs", "to: Write,\n    ) {", "to: Write,\n    ) { factor: Option<V>,"),
    ];
    assert_conforms(&build_patched("newer", &newer), "cast/");
}
