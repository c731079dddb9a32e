//! What a dry run records: its calls, with the work of each and how its streams wait for each other.

use fp8_core::DType;
use fp8_core::abi::{Access, Attention, Op, View};

use crate::{Device, Traffic, lock};

/// What a dry run was asked to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(hidden)]
pub enum Call {
    /// Launch the op of this name.
    Launch(&'static str),
    /// Copy to the device, which does not wait.
    Upload,
    /// Copy from the device, which waits.
    Download,
    /// Wait for the stream.
    Wait,
    /// Start a collective.
    Collective(Traffic),
    /// Hold the stream back until a job that runs beside it is done.
    Follow,
}

/// One entry of a timeline. Jobs on the [side stream](crate::Side) go by their numbers.
#[derive(Clone, Copy, Debug)]
#[doc(hidden)]
#[allow(missing_docs)]
pub enum Entry {
    Main(Call, Work),
    Side(Call, Work),
    /// The place in the main stream after which a job may start.
    Fork(usize),
    /// The side stream begins that job.
    Begin(usize),
    /// It has ended it.
    End(usize),
    /// A job that copies so many bytes to pinned memory, or else from it. It starts here, or after the last such job.
    Copy {
        job: usize,
        bytes: u64,
        to_host: bool,
    },
    /// The main stream waits for a job. The text says what it moves.
    Follow(usize, &'static str),
    /// Persistent kernels leave so many multiprocessors from here on.
    Room(u32),
}

/// What an op has to do.
#[derive(Clone, Copy, Debug, Default)]
#[doc(hidden)]
pub struct Work {
    /// Its matrix arithmetic.
    pub flops: f64,
    /// What does that arithmetic.
    pub kind: Arithmetic,
    /// All that it reads and writes.
    pub bytes: f64,
    /// Whether those count the experts' spare rows, which it skips.
    pub has_spare_rows: bool,
}

/// The kinds of kernel that keep the matrix units busy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[doc(hidden)]
#[allow(missing_docs)]
pub enum Arithmetic {
    Fp8Gemm,
    #[default]
    Bf16Gemm,
    Attention,
}

/// About how many keys a query of a causal sequence sees on average. A `window` of 0 is none.
#[doc(hidden)]
pub fn mean_keys(tokens: u64, window: u64) -> f64 {
    match (1..tokens).contains(&window) {
        true => window as f64 * (1.0 - window as f64 / (2.0 * tokens as f64)),
        false => tokens as f64 / 2.0,
    }
}

impl Work {
    /// That of a valid op.
    pub fn of(op: &Op<View>) -> Self {
        let causal = |op: &Attention<View>| {
            2.0 * (op.q.elements() + op.out.elements()) as f64 * mean_keys(op.k.shape[1], op.window)
        };
        let (flops, kind) = match op {
            Op::Gemm(op) => {
                let kind = if op.a.dtype.is_fp8() { Arithmetic::Fp8Gemm } else { Arithmetic::Bf16Gemm };
                let per_product = if op.symmetric.is_set() && op.a.dtype == DType::F16 { 1.0 } else { 2.0 };
                (per_product * op.a.elements() as f64 * op.b.as_stack()[1] as f64, kind)
            }
            Op::Attention(op) => (causal(op), Arithmetic::Attention),
            // Five GEMMs for the forward pass's two.
            Op::AttentionBackward(op) => (2.5 * causal(&op.forward()), Arithmetic::Attention),
            _ => Default::default(),
        };
        let reads_what_it_writes = matches!(
            op,
            Op::AdamW(_) | Op::Nesterov(_) | Op::Sgd(_) | Op::Rope(_) | Op::Sinks(_) | Op::CrossEntropy(_)
        );
        let (mut bytes, mut has_groups) = (0, false);
        op.map(|name, access, view| {
            let passes = match name {
                "table" | "grad_table" => 0,
                "rows" | "transposed" => 1,
                _ => 1 + u64::from(reads_what_it_writes && access == Access::Write),
            };
            (bytes, has_groups) =
                (bytes + passes * view.elements() * view.dtype.bytes(), has_groups || name == "groups");
        });
        let is_partial = matches!(op, Op::Gather(_)) || matches!(op, Op::Combine(op) if op.partial.is_set());
        Self { flops, kind, bytes: bytes as f64, has_spare_rows: has_groups || is_partial }
    }
}

impl Device {
    /// What a dry run has been asked to do since this was last called. A real device records nothing.
    #[doc(hidden)]
    pub fn take_timeline(&self) -> Vec<Entry> {
        std::mem::take(&mut lock(&self.0.log).timeline)
    }

    /// The same, as its calls alone.
    #[doc(hidden)]
    pub fn take_calls(&self) -> Vec<Call> {
        let call = |entry| match entry {
            Entry::Main(call, _) | Entry::Side(call, _) => Some(call),
            Entry::Follow(..) => Some(Call::Follow),
            _ => None,
        };
        self.take_timeline().into_iter().filter_map(call).collect()
    }

    /// In a dry run, notes the entry and says that there is no more to do.
    pub(crate) fn records(&self, entry: impl FnOnce() -> Entry) -> bool {
        if self.0.dry {
            lock(&self.0.log).timeline.push(entry());
        }
        self.0.dry
    }
}
