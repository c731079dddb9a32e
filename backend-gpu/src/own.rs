//! For a vendor's own kernels that build on the portable headers, and are launched as the portable ones are.

use fp8_core::abi::{Op, View};
use fp8_sdk::Result;

pub use crate::autotune::is_worth_timing;
pub use crate::kernel::File;
use crate::kernel::kernel_file;
pub use crate::launch::{Argument, Launch, int, matrix, vectors};
pub use crate::ops::Sequence;
pub use crate::ops::attention::with_attention_operands;
pub use crate::ops::gemm::{
    gemm_has_vectors, gemm_operands, has_scales_by_steps, operand, packed_axis_last, stored_addend,
};

/// Adds the launches of an op to a sequence, or refuses it.
pub type Launcher = fn(&mut Sequence, &Op<View>) -> Result<()>;

/// What a GEMM with SwiGLU in its epilogue builds on.
pub const GEMM_HEADERS: [File; 7] = [
    kernel_file!("operand.h"),
    kernel_file!("groups.h"),
    kernel_file!("tiles.h"),
    kernel_file!("scale.h"),
    kernel_file!("activation.h"),
    kernel_file!("casts.h"),
    kernel_file!("gemm.h"),
];

/// What attention builds on.
pub const ATTENTION_HEADERS: [File; 3] =
    [kernel_file!("tiles.h"), kernel_file!("sequences.h"), kernel_file!("attention.h")];

/// What the kernel of [`Sequence::attention_backward_by_keys`] builds on too.
pub const ATTENTION_WORKSPACE: File = kernel_file!("attention_workspace.h");
