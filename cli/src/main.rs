//! The `fp8` command.

fn main() {}
