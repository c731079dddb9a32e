//! GEMMs through cuBLASLt or hipBLASLt, which have the same functions and differ in their numbers.
//!
//! Both are column-major, so they compute the transpose, `out^T = b a^T`: our `b` is their A, and our `a` their B.

mod grouped;

use std::ffi::c_void;
use std::sync::{Arc, Mutex, PoisonError};
use std::{array, ptr};

use fp8_core::abi::{Buffer, Cast, Gemm, Op, ROW_ALIGNMENT, Stream, View};
use fp8_core::{DType, ScaleLayout, Unit};
use fp8_sdk::{Error, Result};
pub use grouped::{GroupedBlasLt, GroupedMatmul};
use libloading::Library;

use crate::launch::{address, scales_address};
use crate::ops::gemm::stored_addend;
use crate::{Plan, Runtime};

/// What the library may use for split-K, unless it is given another limit.
const MAX_WORKSPACE: u64 = 32 << 20;
/// How many of its algorithms are worth timing.
const CHOICES: usize = 4;

/// The numbers that both libraries share.
const MAX_WORKSPACE_PREFERENCE: u32 = 1;
const SCALE_MODE_ATTRIBUTES: [u32; 2] = [31, 32];
const F32: u32 = 0;
const BF16: u32 = 14;

/// How the library reads an operand's scales.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u32)]
pub enum ScaleMode {
    /// One for the matrix.
    Scalar = 0,
    /// An E8M0 byte for each 32 values of a row.
    Mx = 2,
    /// One for each row, on both sides.
    Rows = 3,
    /// One for each 128 values of a row.
    Blocks = 4,
    /// One for each 128 x 128 values.
    Tiles = 5,
    /// One for each matrix of a grouped GEMM.
    ScalarPerGroup = 6,
}

/// The numbers of one library. Pairs are for its A and its B.
#[derive(Clone, Copy)]
pub struct Dialect {
    /// What users call it.
    pub title: &'static str,
    /// How the names of its functions start.
    pub prefix: &'static str,
    /// The compute type that sums in f32.
    pub sums_in_f32: u32,
    /// Its operations: as it is, and transposed.
    pub operations: [u32; 2],
    /// The attributes that take those.
    pub operation_attributes: [u32; 2],
    /// The attributes that take the scales' addresses.
    pub scale_attributes: [u32; 2],
    /// The attribute that allows fast accumulation.
    pub fast_attribute: Option<u32>,
    /// Preferences with their 32-bit values, for every search.
    pub preferences: &'static [[u32; 2]],
    /// The preferences for the alignment of A, B, C and D. Without them, all must be aligned to 16 bytes.
    pub alignment_preferences: Option<[u32; 4]>,
    /// Its FP8 types.
    pub formats: &'static [(DType, u32)],
    /// The modes that it has on this card.
    pub scale_modes: &'static [ScaleMode],
    /// The 64-bit words of one result of a search, and which of them is the size of its workspace.
    pub choice_words: [usize; 2],
}

type Handle = *mut c_void;
type Destroy = unsafe extern "C" fn(Handle) -> i32;
type Set = unsafe extern "C" fn(Handle, u32, *const c_void, usize) -> i32;

macro_rules! functions {
    ($($field:ident = $name:literal: $type:ty,)*) => {
        struct Functions { $($field: $type,)* }

        impl Functions {
            unsafe fn of(library: &Library, prefix: &str) -> std::result::Result<Self, libloading::Error> {
                // SAFETY: the caller says that it is that library.
                Ok(unsafe { Self { $($field: *library.get(format!("{prefix}{}", $name))?,)* } })
            }
        }
    };
}

functions! {
    create = "Create": unsafe extern "C" fn(*mut Handle) -> i32,
    destroy = "Destroy": Destroy,
    create_description = "MatmulDescCreate": unsafe extern "C" fn(*mut Handle, u32, u32) -> i32,
    destroy_description = "MatmulDescDestroy": Destroy,
    describe = "MatmulDescSetAttribute": Set,
    create_layout = "MatrixLayoutCreate": unsafe extern "C" fn(*mut Handle, u32, u64, u64, i64) -> i32,
    destroy_layout = "MatrixLayoutDestroy": Destroy,
    create_preference = "MatmulPreferenceCreate": unsafe extern "C" fn(*mut Handle) -> i32,
    destroy_preference = "MatmulPreferenceDestroy": Destroy,
    prefer = "MatmulPreferenceSetAttribute": Set,
    search = "MatmulAlgoGetHeuristic":
        unsafe extern "C" fn(Handle, Handle, Handle, Handle, Handle, Handle, Handle, i32, *mut u64, *mut i32) -> i32,
    multiply = "Matmul": unsafe extern "C" fn(
        Handle, Handle, &f32, u64, Handle, u64, Handle, &f32, u64, Handle, u64, Handle, *const u64, u64, usize, u64,
    ) -> i32,
}

/// One of the library's objects, with the function that destroys it.
struct Owned(Handle, Destroy);

// SAFETY: the library's objects belong to no thread, and the one that we change after creation is behind a lock.
unsafe impl Send for Owned {}
// SAFETY: as above.
unsafe impl Sync for Owned {}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the object is live, and the function is its own.
        unsafe { self.1(self.0) };
    }
}

impl Dialect {
    /// The library refuses a GEMM with several statuses, so any failure before a launch counts as that.
    fn check(&self, status: i32, what: &str) -> Result<()> {
        match status {
            0 => Ok(()),
            _ => Err(Error::unsupported(format!("{} cannot {what} (status {status})", self.title))),
        }
    }

    fn make(&self, what: &str, destroy: Destroy, create: impl FnOnce(*mut Handle) -> i32) -> Result<Owned> {
        let mut made = ptr::null_mut();
        self.check(create(&mut made), what).map(|()| Owned(made, destroy))
    }

    fn set<T>(&self, set: Set, object: &Owned, attribute: u32, value: T) -> Result<()> {
        // SAFETY: callers pair an object with its function, which copies the value and checks its size.
        self.check(unsafe { set(object.0, attribute, ptr::from_ref(&value).cast(), size_of::<T>()) }, "take a setting")
    }

    fn scale_mode(&self, view: &View, other: &View, mx_layout: ScaleLayout) -> Result<ScaleMode> {
        let (scaling, aligned) = (view.scales.scaling, view.scales.layout == ScaleLayout::ALIGNED);
        match scaling.unit {
            _ if view.scales.dtype() == DType::E8M0 => (view.scales.layout == mx_layout).then_some(ScaleMode::Mx),
            Unit::TENSOR if other.scales.scaling.unit != Unit::ROW => Some(ScaleMode::Scalar),
            Unit::TENSOR | Unit::ROW => Some(ScaleMode::Rows),
            Unit::BLOCK_1X128 if aligned && view.shape[0].is_multiple_of(4) => Some(ScaleMode::Blocks),
            Unit::BLOCK_128X128 if aligned => Some(ScaleMode::Tiles),
            _ => None,
        }
        .filter(|mode| self.scale_modes.contains(mode))
        .ok_or_else(|| Error::unsupported(format!("{} has no mode for {view}", self.title)))
    }
}

/// The library, started on one device.
pub struct BlasLt {
    handle: Owned,
    functions: Functions,
    dialect: Dialect,
    max_workspace: u64,
    mx_layout: ScaleLayout,
}

struct Problem {
    description: Mutex<Owned>,
    /// Of the library's A, B, C and D.
    layouts: [Owned; 4],
}

/// A GEMM with one of the library's algorithms.
pub struct Matmul<R: Runtime> {
    problem: Arc<Problem>,
    choice: Vec<u64>,
    library_bytes: u64,
    spread: Option<Plan<R>>,
}

impl<R: Runtime> Matmul<R> {
    /// For the functions that only one of the libraries has.
    pub fn algorithm(&self) -> *const c_void {
        self.choice.as_ptr().cast()
    }
}

impl BlasLt {
    /// Starts it on the thread's current device.
    ///
    /// # Safety
    /// `dialect` describes `library`, which is never unloaded.
    pub unsafe fn new(library: &Library, dialect: Dialect) -> Result<Self> {
        let incomplete = |error| Error::unavailable(format!("{} lacks a function: {error}", dialect.title));
        // SAFETY: the caller's promise.
        unsafe {
            let functions = Functions::of(library, dialect.prefix).map_err(incomplete)?;
            let handle = dialect.make("start", functions.destroy, |made| (functions.create)(made))?;
            Ok(Self { handle, functions, dialect, max_workspace: MAX_WORKSPACE, mx_layout: ScaleLayout::TILED })
        }
    }

    /// Lets its algorithms use so many bytes.
    #[must_use]
    pub fn with_max_workspace(self, bytes: u64) -> Self {
        Self { max_workspace: bytes, ..self }
    }

    /// For a library that does not read MX scales in tiles.
    #[must_use]
    pub fn with_mx_layout(self, layout: ScaleLayout) -> Self {
        Self { mx_layout: layout, ..self }
    }

    /// For the functions that only one of the libraries has.
    pub fn handle(&self) -> *mut c_void {
        self.handle.0
    }

    /// The library's choices for a GEMM, its favourite first, each with the bytes of workspace that it needs.
    pub fn prepare<R: Runtime>(&self, runtime: &R, op: &Gemm<View>) -> Result<Vec<(Matmul<R>, u64)>> {
        let Dialect { title, choice_words: [_, workspace_word], .. } = self.dialect;
        if op.groups.is_some() || op.swiglu.is_set() {
            return Err(Error::unsupported(format!("{title} has neither groups nor SwiGLU")));
        }
        let views = matrices(op);
        let description = self.description(op, |view, other| self.dialect.scale_mode(view, other, self.mx_layout))?;
        // C alone may have a leading dimension of zero, as a bias has.
        let stored = matrices(&op.addend(stored_addend(op)));
        let [a, b, c, d] = array::from_fn(|side| self.layout(&views[side], self.element(&stored[side])?));
        let layouts = [a?, b?, c?, d?];
        let choices = self.search(&description, &layouts, &self.preference(&views)?)?;

        let problem = Arc::new(Problem { description: Mutex::new(description), layouts });
        let with_choice = |choice: Vec<u64>| {
            let library_bytes = choice[workspace_word];
            let spreading = spreading(op, 0, library_bytes);
            let spread = spreading.map(|cast| Plan::new(runtime, &cast.into())).transpose()?.map(|(plan, _)| plan);
            let bytes = spreading.map_or(library_bytes, |cast| cast.to.offset + cast.to.span());
            Ok((Matmul { problem: problem.clone(), choice, library_bytes, spread }, bytes))
        };
        choices.into_iter().map(with_choice).collect()
    }

    /// Queues a GEMM.
    ///
    /// # Safety
    /// `matmul` was prepared for this op, whose views and workspace are live device memory.
    pub unsafe fn launch<R: Runtime>(
        &self,
        runtime: &R,
        stream: Stream,
        matmul: &Matmul<R>,
        op: &Gemm<View>,
        workspace: Option<&View>,
    ) -> Result<()> {
        let (workspace, views) = (workspace.map_or(0, address), matrices(op));
        let description = matmul.problem.description.lock().unwrap_or_else(PoisonError::into_inner);
        let spreading = spreading(op, workspace, matmul.library_bytes);
        if let (Some(plan), Some(cast)) = (&matmul.spread, spreading) {
            // SAFETY: it reads a scale of the op, and writes the workspace.
            unsafe { plan.launch(runtime, stream, &Op::Cast(cast), None) }?;
        }
        for (&attribute, view) in self.dialect.scale_attributes.iter().zip(&views).filter(|_| op.a.dtype.is_fp8()) {
            let spread = spreading.filter(|_| view.scales.scaling.unit == Unit::TENSOR);
            let scales = spread.map_or(scales_address(&view.scales), |cast| address(&cast.to));
            self.dialect.set(self.functions.describe, &description, attribute, scales)?;
        }
        let beta = f32::from(op.accumulate.is_set() || op.addend.is_some());
        let [a, b, c, d] = views.each_ref().map(address);
        let [a_is, b_is, c_is, d_is] = matmul.problem.layouts.each_ref().map(|layout| layout.0);
        let (multiply, handle, about) = (self.functions.multiply, self.handle.0, description.0);
        let (choice, bytes) = (matmul.choice.as_ptr(), matmul.library_bytes as usize);
        // SAFETY: the caller's promise; the layouts describe these views, and a choice starts with its algorithm.
        let status = unsafe {
            multiply(handle, about, &1.0, a, a_is, b, b_is, &beta, c, c_is, d, d_is, choice, workspace, bytes, stream.0)
        };
        self.dialect.check(status, "multiply").map_err(|error| Error::failed(error.to_string()))
    }

    /// Each starts with its algorithm.
    fn search(&self, description: &Owned, layouts: &[Owned; 4], preference: &Owned) -> Result<Vec<Vec<u64>>> {
        let Dialect { title, choice_words: [words, _], .. } = self.dialect;
        let [a, b, c, d] = layouts.each_ref().map(|layout| layout.0);
        let (mut choices, mut found) = (vec![0; CHOICES * words], 0);
        // SAFETY: the objects are live, and there is room for that many choices.
        let status = unsafe {
            let (search, to) = (self.functions.search, choices.as_mut_ptr());
            search(self.handle.0, description.0, a, b, c, d, preference.0, CHOICES as i32, to, &mut found)
        };
        self.dialect.check(status, "multiply these operands")?;
        if found < 1 {
            return Err(Error::unsupported(format!("{title} has no algorithm for these operands")));
        }
        Ok(choices.chunks(words).take(found as usize).map(<[u64]>::to_vec).collect())
    }

    /// `mode` says how an operand's scales are read beside the other's.
    fn description(&self, op: &Gemm<View>, mode: impl Fn(&View, &View) -> Result<ScaleMode>) -> Result<Owned> {
        let Self { functions, dialect, .. } = self;
        // SAFETY: the call writes its result.
        let create = |made| unsafe { (functions.create_description)(made, dialect.sums_in_f32, F32) };
        let description = dialect.make("describe a GEMM", functions.destroy_description, create)?;
        for (side, (view, other)) in [(&op.b, &op.a), (&op.a, &op.b)].into_iter().enumerate() {
            let operation = dialect.operations[usize::from(view.has_packed_rows() == (side == 0))];
            dialect.set(functions.describe, &description, dialect.operation_attributes[side], operation)?;
            if view.dtype.is_fp8() {
                dialect.set(functions.describe, &description, SCALE_MODE_ATTRIBUTES[side], mode(view, other)?)?;
                // The search asks only whether there are scales, and how they are aligned.
                dialect.set(functions.describe, &description, dialect.scale_attributes[side], 16u64)?;
            }
        }
        let fast = op.a.dtype.is_fp8() && op.fast_accumulation.is_set() && op.a.scale_grid().unit.columns == 0;
        if let Some(attribute) = dialect.fast_attribute.filter(|_| fast) {
            dialect.set(functions.describe, &description, attribute, 1i8)?;
        }
        Ok(description)
    }

    fn preference(&self, views: &[View; 4]) -> Result<Owned> {
        let Self { functions, dialect, .. } = self;
        // SAFETY: the call writes its result.
        let create = |made| unsafe { (functions.create_preference)(made) };
        let preference = dialect.make("make a preference", functions.destroy_preference, create)?;
        dialect.set(functions.prefer, &preference, MAX_WORKSPACE_PREFERENCE, self.max_workspace)?;
        for &[attribute, value] in dialect.preferences {
            dialect.set(functions.prefer, &preference, attribute, value)?;
        }
        for (index, alignment) in views.iter().map(|view| 1u32 << (view.offset | 16).trailing_zeros()).enumerate() {
            match dialect.alignment_preferences {
                Some(attributes) => dialect.set(functions.prefer, &preference, attributes[index], alignment)?,
                None if alignment == 16 => {}
                None => return Err(Error::unsupported(format!("{} needs aligned matrices", dialect.title))),
            }
        }
        Ok(preference)
    }

    fn layout(&self, view: &View, dtype: u32) -> Result<Owned> {
        let Self { functions, dialect, .. } = self;
        let [length, lines, stride] = stored_sizes(view);
        // SAFETY: the call writes its result.
        let create = |made| unsafe { (functions.create_layout)(made, dtype, length, lines, stride as i64) };
        dialect.make("describe a matrix", functions.destroy_layout, create)
    }

    /// The type of a matrix that the library can read.
    fn element(&self, view: &View) -> Result<u32> {
        let (Dialect { title, formats, .. }, [length, _, stride]) = (self.dialect, stored_sizes(view));
        let mut types = [(DType::F32, F32), (DType::BF16, BF16)].into_iter().chain(formats.iter().copied());
        match types.find(|&(dtype, _)| dtype == view.dtype) {
            None => Err(Error::unsupported(format!("{title} has no {}", view.dtype))),
            Some(_) if stride < length => Err(Error::unsupported(format!("{title} cannot read rows that overlap"))),
            Some((_, number)) => Ok(number),
        }
    }
}

/// How a matrix lies in memory: the length of its packed axis, its lines, and their stride. Quantized rows include their
/// zeros, as `k` must be a multiple of 16.
fn stored_sizes(view: &View) -> [u64; 3] {
    let last = view.rank as usize - 1;
    let (inner, outer) = if view.has_packed_rows() { (last, last - 1) } else { (last - 1, last) };
    let length = view.shape[inner].next_multiple_of(if view.dtype.is_fp8() { ROW_ALIGNMENT } else { 1 });
    [length, view.shape[outer], if view.shape[outer] == 1 { length.next_multiple_of(16) } else { view.strides[outer] }]
}

/// The library's A, B, C and D.
fn matrices(op: &Gemm<View>) -> [View; 4] {
    [op.b, op.a, op.addend.unwrap_or(op.out), op.out]
}

/// The library takes a scale per row only on both sides. So beside such an operand, a single scale is repeated for each
/// row, into the workspace behind the library's own share.
fn spreading(op: &Gemm<View>, workspace: u64, library_bytes: u64) -> Option<Cast<View>> {
    let single = match [op.a, op.b].map(|view| (view.dtype.is_fp8(), view.scale_grid().unit)) {
        [(true, Unit::TENSOR), (_, Unit::ROW)] => op.a,
        [(true, Unit::ROW), (_, Unit::TENSOR)] => op.b,
        _ => return None,
    };
    let rows = [single.shape[0].next_multiple_of(4)];
    let mut repeated = View::packed(single.scales.buffer, single.scales.offset, DType::F32, &rows);
    repeated.strides[0] = 0;
    Some(Cast::new(repeated, View::packed(Buffer(workspace), library_bytes.next_multiple_of(256), DType::F32, &rows)))
}
