//! What was written against version 1.0 of the ABI keeps working. `tests/fixtures/abi-v1` has that version's headers, plugin
//! and program, and what each later version added. Those files never change.

use crate::embedding::{HEADERS, assert_plugin_conforms_and_trains, build_plugin, printed, run_c, text, with_headers};

const FROZEN: [&str; 2] = ["tests/fixtures/abi-v1/fp8.h", "tests/fixtures/abi-v1/fp8_c.h"];

/// Each macro, type and function of a header: its first statement and, for a struct, one more for each field.
fn declarations(header: &str) -> Vec<Vec<String>> {
    let (mut all, mut statement, mut in_struct) = (Vec::<Vec<String>>::new(), Vec::new(), false);
    for line in header.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with("//")) {
        statement.push(line);
        if line.ends_with(',') {
            continue;
        }
        let whole = std::mem::take(&mut statement).join(" ");
        match all.last_mut().filter(|_| in_struct) {
            Some(_) if line.starts_with('}') => in_struct = false,
            Some(fields) => fields.push(whole),
            None => {
                in_struct = line.starts_with("typedef struct") && line.ends_with('{');
                all.push(vec![whole]);
            }
        }
    }
    all
}

/// The first statements of the declarations that `new` has lost or altered. Only a struct with a size may grow, at its
/// end or into a reserved field.
fn broken(old: &str, new: &str) -> Vec<String> {
    let is_kept = |(old, new): (&String, &String)| {
        old == new || old.strip_suffix("reserved;").is_some_and(|its_type| new.starts_with(its_type))
    };
    let survives = |old: &Vec<String>, new: &Vec<String>| {
        let may_grow = old.iter().any(|field| field == "uint64_t size;");
        (new.len() == old.len() || may_grow && new.len() > old.len()) && old.iter().zip(new).all(is_kept)
    };
    let new = declarations(new);
    let lost = declarations(old).into_iter().filter(|old| !new.iter().any(|new| survives(old, new)));
    lost.map(|mut old| old.swap_remove(0)).filter(|first| !first.starts_with("#define FP8_MINOR ")).collect()
}

/// `fp8-core/tests/header.rs` ties the header to the Rust types.
#[test]
fn the_headers_have_only_grown() {
    let later = [
        "tests/fixtures/abi-v1/grown-in-1.1.h",
        "tests/fixtures/abi-v1/grown-in-1.2.h",
        "tests/fixtures/abi-v1/grown-in-1.3.h",
    ]
    .map(|file| (file, HEADERS[0]));
    for (frozen, current) in FROZEN.into_iter().zip(HEADERS).chain(later) {
        assert_eq!(broken(&text(frozen), &text(current)), [""; 0], "{frozen}");
    }
}

#[test]
fn the_comparison_tells_additions_from_changes() {
    let header = FROZEN.map(text).concat();
    for (old, new, breaks) in [
        ("FP8_MINOR 0", "FP8_MINOR 1", None),
        ("} Fp8Gemm;", "  double factor;\n} Fp8Gemm;\n#define FP8_OP_NEW 99", None),
        ("uint32_t reserved;", "uint32_t threads;", None),
        ("FP8_MAJOR 1", "FP8_MAJOR 2", Some("FP8_MAJOR")),
        ("FP8_OP_GEMM 7", "FP8_OP_GEMM 70", Some("FP8_OP_GEMM")),
        ("uint64_t Fp8Flag", "uint32_t Fp8Flag", Some("Fp8Flag")),
        ("  Fp8Flag accumulate;", "  double factor;\n  Fp8Flag accumulate;", Some("Fp8Gemm")),
        ("  uint64_t first_index;\n", "", Some("Fp8Adamw")),
        ("const Fp8View *from;", "const Fp8View *from; // Written.", Some("Fp8Cast")),
        ("} Fp8Outputs;", "  const Fp8View *more;\n} Fp8Outputs;", Some("Fp8Outputs")),
        ("uint64_t send_count,", "uint32_t send_count,", Some("Fp8Collectives")),
        ("Fp8Host **host", "Fp8Host *host", Some("fp8_open")),
    ] {
        assert!(header.contains(old), "{old}");
        let found = broken(&header, &header.replacen(old, new, 1));
        assert_eq!(found.len(), breaks.iter().len(), "{new}: {found:?}");
        assert!(breaks.is_none_or(|name| found[0].contains(name)), "{new}: {found:?}");
    }
}

#[test]
fn the_first_plugin_and_the_first_program_still_run() {
    let sandbox = with_headers(FROZEN);
    build_plugin(&sandbox, &text("tests/fixtures/abi-v1/plugin.c"));
    assert_plugin_conforms_and_trains(&sandbox);
    assert_eq!(printed(run_c(&sandbox, &text("tests/fixtures/abi-v1/example.c"), &[])), "y[3][1] = 300\n");
}
