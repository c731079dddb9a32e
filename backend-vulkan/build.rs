//! Compiles `shaders/*.wgsl` to SPIR-V, and writes a `Shader` for each entry point.
//!
//! WGSL has no includes and cannot pass a buffer to a function, so a shader starts with lines of these kinds:
//!
//! - `#read a b` and `#write c` name its views, and give each the functions of `include/read.wgsl` and `write.wgsl`.
//! - `#numbers scale:f32 inverse:u32` name its other arguments. All are fields of `p`.
//! - `#include tiles operand:a` adds files of `include`. In the second, `$` stands for the view `a`.
//! - `#entries f g` name the functions that can be launched, in blocks of 256 threads.

use std::error::Error;
use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

use naga::back::spv;
use naga::valid::{Capabilities, ValidationFlags, Validator};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed=shaders");
    let mut paths = fs::read_dir("shaders")?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.sort();
    let mut table = String::new();
    for path in paths.iter().filter(|path| path.is_file()) {
        table += &compile(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    }
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("shaders.rs"), table)?)
}

fn compile(path: &Path) -> Result<String> {
    let text = fs::read_to_string(path)?;
    let words = |kind: &str| -> Vec<&str> {
        text.lines().filter_map(|line| line.strip_prefix(kind)).flat_map(str::split_whitespace).collect()
    };
    let include = |file: &str, view: &str| -> Result<String> {
        Ok(fs::read_to_string(format!("shaders/include/{file}.wgsl"))?.replace('$', view))
    };
    let (written, numbers, entries) = (words("#write"), words("#numbers"), words("#entries"));
    let views = [words("#read"), written.clone()].concat();

    let mut source = include("common", "")?;
    let fields: String = views.iter().map(|view| format!("{view}: View, ")).collect();
    writeln!(source, "struct Arguments {{ {fields}blocks: u32, {} }}", numbers.join(", "))?;
    source += "@group(0) @binding(0) var<uniform> p: Arguments;\n";
    for (binding, view) in (1u32..).zip(&views) {
        let functions = match written.contains(view) {
            true => include("read", view)?.replace("ACCESS", "read_write") + &include("write", view)?,
            false => include("read", view)?.replace("ACCESS", "read"),
        };
        source += &functions.replace("BINDING", &binding.to_string());
    }
    for name in words("#include") {
        let (file, view) = name.split_once(':').unwrap_or((name, ""));
        source += &include(file, view)?;
    }
    source.extend(text.split_inclusive('\n').filter(|line| !line.starts_with('#')));
    for entry in &entries {
        source += &include("entry", entry)?;
    }

    let module = naga::front::wgsl::parse_str(&source).map_err(|error| error.emit_to_string(&source))?;
    // A binding is declared once for each width in which it is read.
    let mut validator = Validator::new(ValidationFlags::all() - ValidationFlags::BINDINGS, Capabilities::all());
    let info = validator.validate(&module).map_err(|error| error.emit_to_string(&source))?;
    let options = spv::Options {
        lang_version: (1, 3),
        flags: spv::WriterFlags::empty(),
        zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
        force_loop_bounding: false,
        emit_int_div_checks: false,
        use_storage_input_output_16: false,
        ..Default::default()
    };
    let numbers: Vec<_> = numbers.iter().filter_map(|number| number.split_once(':')).collect();
    let numbers: Vec<_> = numbers.iter().map(|(name, dtype)| (name, *dtype == "f32")).collect();
    let mut table = String::new();
    for name in entries {
        let entry =
            spv::PipelineOptions { shader_stage: naga::ShaderStage::Compute, entry_point: format!("main_{name}") };
        let code = spv::write_vec(&module, &info, &options, Some(&entry))?;
        let fields = format!("name: c\"main_{name}\", views: &{views:?}, numbers: &{numbers:?}, code: &{code:?}");
        writeln!(table, "pub static {}: Shader = Shader {{ {fields} }};", name.to_uppercase())?;
    }
    Ok(table)
}
