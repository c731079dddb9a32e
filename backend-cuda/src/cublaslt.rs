//! GEMM through cuBLASLt.
//!
//! The library is column-major, so it computes the transpose, `out^T = b a^T`: our `b` is its A, and our `a` its B.

use std::ptr;
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulMatrixScale_t::{self as ScaleMode, *};
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::*;
use cudarc::cublaslt::sys::{self, cublasStatus_t, cudaDataType};
use fp8_backend_gpu::{Plan, address};
use fp8_core::abi::{Buffer, Cast, Gemm, Op, ROW_ALIGNMENT, Stream, View};
use fp8_core::{DType, ScaleLayout, Unit};
use fp8_sdk::{Error, Result};

use crate::driver::{Check, raw, returned};
use crate::libraries::CUBLASLT;
use crate::modules::Modules;

/// What the library may use for split sums.
const MAX_WORKSPACE: u64 = 32 << 20;
/// How many of its algorithms are worth timing.
const CHOICES: usize = 4;

impl Check for cublasStatus_t {
    fn check(self, what: &str) -> Result<()> {
        let message = || format!("cuBLASLt cannot {what}: {self:?}");
        match self {
            Self::CUBLAS_STATUS_SUCCESS => Ok(()),
            Self::CUBLAS_STATUS_NOT_SUPPORTED | Self::CUBLAS_STATUS_INVALID_VALUE => Err(Error::unsupported(message())),
            _ => Err(Error::failed(message())),
        }
    }
}

/// One of the library's objects, with the function that destroys it.
struct Owned<T>(*mut T, unsafe fn(*mut T) -> cublasStatus_t);

// SAFETY: the library's objects belong to no thread, and the one that we change after creation is behind a lock.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the object is live, and the function is its own.
        unsafe { self.1(self.0) };
    }
}

impl Owned<sys::cublasLtMatmulDescOpaque_t> {
    fn set<T>(&self, attribute: sys::cublasLtMatmulDescAttributes_t, value: T) -> Result<()> {
        // SAFETY: the library copies the value, and checks its size.
        unsafe { sys::cublasLtMatmulDescSetAttribute(self.0, attribute, ptr::from_ref(&value).cast(), size_of::<T>()) }
            .check("describe a product")
    }
}

impl Owned<sys::cublasLtMatmulPreferenceOpaque_t> {
    fn set<T>(&self, attribute: sys::cublasLtMatmulPreferenceAttributes_t, value: T) -> Result<()> {
        // SAFETY: the library copies the value, and checks its size.
        unsafe {
            sys::cublasLtMatmulPreferenceSetAttribute(self.0, attribute, ptr::from_ref(&value).cast(), size_of::<T>())
        }
        .check("take a preference")
    }
}

pub(crate) struct CublasLt(Owned<sys::cublasLtContext>);

struct Problem {
    description: Mutex<Owned<sys::cublasLtMatmulDescOpaque_t>>,
    /// Of the library's A, B, C and D.
    layouts: [Owned<sys::cublasLtMatrixLayoutOpaque_t>; 4],
}

/// A product with one of the library's algorithms.
pub(crate) struct Matmul {
    problem: Arc<Problem>,
    choice: sys::cublasLtMatmulHeuristicResult_t,
    spread: Option<Plan<Modules>>,
}

impl CublasLt {
    pub fn new() -> Result<Self> {
        CUBLASLT.open()?;
        // SAFETY: the library is loaded, and a context is current.
        unsafe {
            let version = Self::version();
            if version < 120_900 {
                return Err(CUBLASLT.unfit(format!("{}.{}", version / 10_000, version / 100 % 100), "12.9 or later"));
            }
            Ok(Self(Owned(returned("start", |handle| sys::cublasLtCreate(handle))?, sys::cublasLtDestroy)))
        }
    }

    /// Only after [`CublasLt::new`].
    pub fn version() -> usize {
        // SAFETY: the library is loaded.
        unsafe { sys::cublasLtGetVersion() }
    }

    /// The library's choices for a product, its favourite first, each with the bytes of workspace that it needs.
    pub fn prepare(&self, modules: &Modules, op: &Gemm<View>) -> Result<Vec<(Matmul, u64)>> {
        if op.groups.is_some() {
            return Err(Error::unsupported("cuBLASLt has no grouped product"));
        }
        let description = describe(op)?;
        let addend = op.addend.unwrap_or(op.out);
        let layouts = [layout(&op.b)?, layout(&op.a)?, layout(&addend)?, layout(&op.out)?];

        // SAFETY: each call writes its result, and the heuristic fills as many choices as it says.
        let choices = unsafe {
            let preference = returned("make a preference", |made| sys::cublasLtMatmulPreferenceCreate(made))?;
            let preference = Owned(preference, sys::cublasLtMatmulPreferenceDestroy);
            preference.set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, MAX_WORKSPACE)?;
            // The other ways to split a sum round its parts to the output's type.
            let in_f32 = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
            preference.set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, in_f32)?;
            for (attribute, view) in [
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, &op.b),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, &op.a),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, &addend),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, &op.out),
            ] {
                preference.set(attribute, 1u32 << (view.offset | 16).trailing_zeros())?;
            }
            let [a, b, c, d] = layouts.each_ref().map(|layout| layout.0);
            let (mut choices, mut found) = (Vec::with_capacity(CHOICES), 0);
            sys::cublasLtMatmulAlgoGetHeuristic(
                self.0.0,
                description.0,
                a,
                b,
                c,
                d,
                preference.0,
                CHOICES as i32,
                choices.as_mut_ptr(),
                &mut found,
            )
            .check("multiply these operands")?;
            choices.set_len(found as usize);
            choices
        };
        if choices.is_empty() {
            return Err(Error::unsupported("cuBLASLt has no algorithm for these operands"));
        }

        let problem = Arc::new(Problem { description: Mutex::new(description), layouts });
        let with_choice = |choice: sys::cublasLtMatmulHeuristicResult_t| {
            let spreading = spreading(op, 0, choice.workspaceSize);
            let spread = spreading.map(|cast| Plan::new(modules, &cast.into())).transpose()?.map(|(plan, _)| plan);
            let bytes = spreading.map_or(choice.workspaceSize as u64, |cast| cast.to.offset + cast.to.span());
            Ok((Matmul { problem: problem.clone(), choice, spread }, bytes))
        };
        choices.into_iter().map(with_choice).collect()
    }

    /// # Safety
    /// `matmul` was prepared for this op, whose views and workspace are live device memory.
    pub unsafe fn launch(
        &self,
        modules: &Modules,
        stream: Stream,
        matmul: &Matmul,
        op: &Gemm<View>,
        workspace: u64,
    ) -> Result<()> {
        let description = matmul.problem.description.lock().unwrap_or_else(PoisonError::into_inner);
        let spreading = spreading(op, workspace, matmul.choice.workspaceSize);
        if let (Some(plan), Some(cast)) = (&matmul.spread, spreading) {
            // SAFETY: it reads a scale of the op, and writes the workspace.
            unsafe { plan.launch(modules, stream, &Op::Cast(cast), None) }?;
        }
        if op.a.dtype.is_fp8() {
            for (attribute, view) in
                [(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, &op.b), (CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, &op.a)]
            {
                let spread = spreading.filter(|_| view.scales.scaling.unit == Unit::TENSOR);
                description.set(
                    attribute,
                    spread.map_or(view.scales.buffer.0 + view.scales.offset, |cast| address(&cast.to)),
                )?;
            }
        }
        let (alpha, beta) = (1f32, f32::from(op.accumulate.is_set() || op.addend.is_some()));
        let [a, b, c, d] =
            [&op.b, &op.a, &op.addend.unwrap_or(op.out), &op.out].map(|view| address(view) as *mut std::ffi::c_void);
        let [a_layout, b_layout, c_layout, d_layout] = matmul.problem.layouts.each_ref().map(|layout| layout.0);
        // SAFETY: the caller's promise; the layouts describe these views.
        unsafe {
            sys::cublasLtMatmul(
                self.0.0,
                description.0,
                ptr::from_ref(&alpha).cast(),
                a,
                a_layout,
                b,
                b_layout,
                ptr::from_ref(&beta).cast(),
                c,
                c_layout,
                d,
                d_layout,
                &matmul.choice.algo,
                workspace as *mut _,
                matmul.choice.workspaceSize,
                raw(stream),
            )
        }
        .check("multiply")
        .map_err(|error| Error::failed(error.to_string()))
    }
}

fn describe(op: &Gemm<View>) -> Result<Owned<sys::cublasLtMatmulDescOpaque_t>> {
    let (sums, scalars) = (sys::cublasComputeType_t::CUBLAS_COMPUTE_32F, cudaDataType::CUDA_R_32F);
    // SAFETY: the call writes its result.
    let made = unsafe { returned("describe a product", |made| sys::cublasLtMatmulDescCreate(made, sums, scalars)) }?;
    let description = Owned(made, sys::cublasLtMatmulDescDestroy);
    description.set(CUBLASLT_MATMUL_DESC_TRANSA, i32::from(op.b.has_packed_rows()))?;
    description.set(CUBLASLT_MATMUL_DESC_TRANSB, i32::from(!op.a.has_packed_rows()))?;
    if op.a.dtype.is_fp8() {
        let modes = [scale_mode(&op.b, &op.a)?, scale_mode(&op.a, &op.b)?];
        description.set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, modes[0])?;
        description.set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, modes[1])?;
        // The heuristic asks only whether there are scales, and how they are aligned.
        description.set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, 16u64)?;
        description.set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, 16u64)?;
        let blocks = op.a.scales.scaling.unit.columns != 0;
        description.set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, i8::from(op.fast_accumulation.is_set() && !blocks))?;
    }
    Ok(description)
}

fn scale_mode(view: &View, other: &View) -> Result<ScaleMode> {
    let (scaling, aligned) = (view.scales.scaling, view.scales.layout == ScaleLayout::ALIGNED);
    match scaling.unit {
        _ if scaling.rule.dtype() != DType::F32 => None,
        Unit::TENSOR if other.scales.scaling.unit != Unit::ROW => Some(CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F),
        Unit::TENSOR | Unit::ROW => Some(CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F),
        Unit::BLOCK_1X128 if aligned && view.shape[0].is_multiple_of(4) => {
            Some(CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F)
        }
        Unit::BLOCK_128X128 if aligned => Some(CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F),
        _ => None,
    }
    .ok_or_else(|| Error::unsupported(format!("cuBLASLt has no mode for {view}")))
}

/// The library takes a scale per row only on both sides. So beside such an operand, a single scale is repeated for each
/// row, into the workspace behind the library's own share.
fn spreading(op: &Gemm<View>, workspace: u64, library_bytes: usize) -> Option<Cast<View>> {
    let single = match [op.a, op.b].map(|view| (view.dtype.is_fp8(), view.scales.scaling.unit)) {
        [(true, Unit::TENSOR), (_, Unit::ROW)] => op.a,
        [(true, Unit::ROW), (_, Unit::TENSOR)] => op.b,
        _ => return None,
    };
    let rows = [single.shape[0].next_multiple_of(4)];
    let mut repeated = View::packed(single.scales.buffer, single.scales.offset, DType::F32, &rows);
    repeated.strides[0] = 0;
    Some(Cast::new(
        repeated,
        View::packed(Buffer(workspace), library_bytes.next_multiple_of(256) as u64, DType::F32, &rows),
    ))
}

/// The view as it lies in memory, packed axis first. Quantized rows include their zeros, as `k` must be a multiple of 16.
fn layout(view: &View) -> Result<Owned<sys::cublasLtMatrixLayoutOpaque_t>> {
    let dtype = match view.dtype {
        DType::F32 => cudaDataType::CUDA_R_32F,
        DType::BF16 => cudaDataType::CUDA_R_16BF,
        DType::E4M3FN => cudaDataType::CUDA_R_8F_E4M3,
        DType::E5M2 => cudaDataType::CUDA_R_8F_E5M2,
        other => return Err(Error::unsupported(format!("cuBLASLt has no {other}"))),
    };
    let (inner, outer) = if view.has_packed_rows() { (1, 0) } else { (0, 1) };
    let length = view.shape[inner].next_multiple_of(if view.dtype.is_fp8() { ROW_ALIGNMENT } else { 1 });
    let stride = if view.shape[outer] == 1 { length.next_multiple_of(16) } else { view.strides[outer] };
    if stride < length {
        return Err(Error::unsupported("cuBLASLt cannot read rows that overlap"));
    }
    // SAFETY: the call writes its result.
    unsafe {
        returned("describe a matrix", |made| {
            sys::cublasLtMatrixLayoutCreate(made, dtype, length, view.shape[outer], stride as i64)
        })
    }
    .map(|made| Owned(made, sys::cublasLtMatrixLayoutDestroy))
}
