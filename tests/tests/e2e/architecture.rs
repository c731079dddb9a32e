//! The rules of `ARCHITECTURE.md` that the compiler does not hold us to.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use fp8_tests::{Sandbox, package_file};

const LIBRARIES: [&str; 12] = [
    "fp8-core",
    "plugins/sdk",
    "plugins/host",
    "plugins/conformance",
    "backend-cpu",
    "backend-gpu",
    "backend-cuda",
    "backend-rocm",
    "backend-vulkan",
    "data",
    "nn",
    "models",
];
/// Those whose folders are in layers.
const LAYERED: [&str; 3] = ["data", "nn", "models"];

/// The path within `src` and the text, without tests, of each source file of a crate.
fn sources(package: &str) -> Vec<(PathBuf, String)> {
    let files = Sandbox::default().files(package_file("..").join(package).join("src").to_str().unwrap());
    let without_tests = |(path, bytes): (String, Vec<u8>)| {
        let text = String::from_utf8(bytes).unwrap();
        (path.into(), text.split("#[cfg(test)]\nmod tests {").next().unwrap().to_owned())
    };
    files.into_iter().filter(|(path, _)| path.ends_with(".rs") && !path.contains("tests")).map(without_tests).collect()
}

/// The words of `text` that look like flags.
fn flags(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '-').filter(|word| word.len() > 2 && word.starts_with("--"))
}

#[test]
fn no_library_spells_a_flag_and_each_setting_that_one_names_is_a_flag() {
    let sandbox = Sandbox::default();
    let commands = ["train", "eval", "generate", "export", "tokenize", "plan", "compare", "check", "bench train"];
    let help = commands.map(|command| sandbox.fp8(&format!("{command} --help")).exits(0).stdout).concat();
    let ours: BTreeSet<_> = flags(&help).collect();
    for package in LIBRARIES {
        for (path, text) in sources(package) {
            let spelled: Vec<_> = flags(&text).filter(|flag| ours.contains(flag)).collect();
            assert!(spelled.is_empty(), "{package}: {path:?} spells {spelled:?}; name a `Setting`");
            for key in text.split("Setting(\"").skip(1).filter_map(|rest| rest.split('"').next()) {
                assert!(ours.contains(&*format!("--{}", key.replace('_', "-"))), "{package}: no flag sets `{key}`");
            }
        }
    }
}

/// The modules that the `use` declarations of the file at `path` lead into, each from the crate's root.
fn imports(path: &Path, text: &str) -> Vec<PathBuf> {
    let module = if path.ends_with("mod.rs") { path.parent().unwrap().to_owned() } else { path.with_extension("") };
    let mut imports = Vec::new();
    for declaration in text.split(';').filter_map(|statement| statement.rsplit_once("use ")).map(|(_, rest)| rest) {
        let (stem, list) = declaration.split_once('{').unwrap_or((declaration, ""));
        let mut target = module.clone();
        for segment in stem.split("::").take_while(|_| stem.starts_with("crate::") || stem.starts_with("super::")) {
            match segment {
                "crate" => target.clear(),
                "super" => _ = target.pop(),
                name => target.push(name),
            }
        }
        imports.extend(list.split([',', '}']).map(|item| target.join(item.trim())));
    }
    imports
}

#[test]
fn no_folders_import_each_other() {
    for package in LAYERED {
        let sources = sources(package);
        let folders: BTreeSet<_> = sources.iter().filter_map(|(path, _)| path.parent()).collect();
        // Each folder, and the folders beside it that it imports.
        let mut edges = BTreeMap::<_, BTreeSet<_>>::new();
        for (path, text) in &sources {
            for import in imports(path, text) {
                let own = path.ancestors().filter(|folder| folders.contains(folder));
                for (from, to) in own.flat_map(|from| import.ancestors().map(move |to| (from, to))) {
                    if folders.contains(to) && from.parent() == to.parent() && from != to {
                        edges.entry(from.to_owned()).or_default().insert(to.to_owned());
                    }
                }
            }
        }
        assert!(edges.len() > 2, "{package}: no imports were found");
        // Those that import nothing are taken away, until only circles are left.
        while let Some(free) = edges.iter().find(|(_, to)| to.iter().all(|to| !edges.contains_key(to))) {
            edges.remove(&free.0.clone());
        }
        assert!(edges.is_empty(), "{package} has a circle among {edges:#?}");
    }
}
