use fp8_backend_cpu::Cpu;
use fp8_core::abi;

pub const CPU: abi::Backend = fp8_sdk::table::<Cpu>();

/// The CPU's table with some fields replaced.
macro_rules! cpu_but {
    ($($field:ident: $value:expr),*) => {{
        let mut table = $crate::common::CPU;
        $(table.$field = $value;)*
        table
    }};
}
pub(crate) use cpu_but;
