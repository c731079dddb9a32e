//! The token dispatcher of expert parallelism: takes tokens to the ranks that hold their experts, and brings the
//! results back.
//!
//! Both sides keep their rows in groups by expert, and each sender's part of a group travels as one piece. So nothing is
//! reordered on either side.

use std::cell::OnceCell;
use std::rc::Rc;

use fp8_core::abi::{Dequantize, Fill, Op, Outputs, Piece, ROW_ALIGNMENT};
use fp8_core::{DType, Quantization, ScaleGrid, ScaleLayout};
use fp8_host::{Pending, Ranks, Result, Tensor};

use super::{AllToAllPlan, ExpertCapacity};
use crate::exec::Executor;
use crate::mesh::Mesh;
use crate::params::deal_experts;
use crate::quant::{Operand, QuantizationSpec};

/// Where each token goes.
pub(crate) struct Routing {
    /// f32, `[tokens, top_k]`: the weight of each assignment.
    pub weights: Tensor,
    /// i32, `[tokens, top_k]`: the row of each assignment.
    pub slots: Tensor,
    /// i32, `[rows]`: the assignment in each row.
    pub sources: Tensor,
    /// i32, `[experts, 2]`: the rows of each expert.
    pub groups: Tensor,
}

/// The all-to-alls to and from one router's experts, for one micro-batch.
pub(crate) struct TokenDispatcher {
    /// The rows of this rank's assignments.
    rows: usize,
    /// Absent if this rank has all the experts.
    remote: Option<Remote>,
}

struct Remote {
    ranks: Ranks,
    plan: Rc<OnceCell<AllToAllPlan>>,
    /// The rows that this rank's experts have room for, and their groups.
    capacity: usize,
    groups: Tensor,
}

impl TokenDispatcher {
    /// The micro-batch keeps the `plan`, so that a pass that recomputes finds it made.
    pub fn new(
        exec: &Executor,
        mesh: &Mesh,
        capacity: &ExpertCapacity,
        routing: &Routing,
        plan: Rc<OnceCell<AllToAllPlan>>,
    ) -> Result<Self> {
        let (ranks, [rows], [experts, _]) = (mesh.expert.clone(), routing.sources.dims()?, routing.groups.dims()?);
        if ranks.count() == 1 {
            return Ok(Self { rows, remote: None });
        }
        exec.communicate(&[&routing.groups, &routing.weights], &[], |stream| {
            let made = AllToAllPlan::exchange_counts(stream, mesh, capacity, routing)?;
            assert!(plan.set(made).is_ok(), "a micro-batch passes a router once");
            Ok(())
        })?;
        let own = deal_experts(experts, ranks.count()).nth(ranks.rank()).unwrap_or(0);
        let (groups, capacity) = (exec.tensor(DType::I32, &[own, 2])?, capacity.rows(&ranks, routing, own)?);
        let remote = Remote { ranks, plan, capacity, groups };
        exec.communicate(&[], &[&remote.groups], |stream| stream.upload(&remote.groups, &remote.plan().groups))?;
        Ok(Self { rows, remote: Some(remote) })
    }

    /// Runs a producer of a row for each assignment, and gives the rows of this rank's experts as `spec` asks.
    pub fn dispatch(&self, exec: &Executor, op: Op<&Tensor>, width: usize, spec: QuantizationSpec) -> Result<Operand> {
        let Some(remote) = &self.remote else { return exec.produce(op, &[self.rows, width], spec) };
        // A row can travel in FP8 if it has its own scales. They are powers of two, so quantizing it again loses nothing.
        let values = match spec.rows.filter(|how| how.scaling.unit.rows == 1 && !spec.plain) {
            Some(how) => {
                let from = QuantizedMessage::new(exec, how, [self.rows, width])?;
                let to = QuantizedMessage::new(exec, how, [remote.capacity, width])?;
                exec.run(op.with_outputs(Outputs { rows: Some(&from.quantized), ..Outputs::default() }))?;
                remote.deliver(exec, &from.parts, &to.parts, &to.bytes)?;
                drop(from);
                let values = exec.activation(&[remote.capacity, width])?;
                exec.run(Dequantize::new(&to.quantized, &values)).map(|()| values)?
            }
            None => {
                let from = exec.produce(op, &[self.rows, width], QuantizationSpec::PLAIN)?.by_rows()?;
                let values = exec.activation(&[remote.capacity, width])?;
                remote.deliver(exec, &[from], std::slice::from_ref(&values), &values).map(|()| values)?
            }
        };
        exec.grouped_operand(&values, &remote.groups, spec)
    }

    /// From the rows of this rank's experts to a row for each of its assignments. The rows between those hold anything.
    pub fn combine(&self, exec: &Executor, rows: Tensor) -> Result<Tensor> {
        let (Some(remote), [_, width]) = (&self.remote, rows.dims()?) else { return Ok(rows) };
        let assignments = exec.activation(&[self.rows, width])?;
        exec.communicate(&[&rows], &[&assignments], |stream| {
            let plan = remote.plan();
            if plan.assignments.is_empty() {
                stream.run(Fill::new(&assignments).value(f64::NAN))?;
            }
            remote.all_to_all((&rows, &plan.rows), (&assignments, &plan.assignments))?.wait()
        })?;
        Ok(assignments)
    }
}

impl Remote {
    fn plan(&self) -> &AllToAllPlan {
        self.plan.get().expect("the first pass has exchanged the counts")
    }

    /// Sends the rows of each matrix. `memory` holds all of `to`, and is zeroed for the sake of the groups' padding.
    fn deliver(&self, exec: &Executor, from: &[Tensor], to: &[Tensor], memory: &Tensor) -> Result<()> {
        exec.communicate(&[&from[0]], &[memory], |stream| {
            stream.run(Fill::new(&memory.reinterpret(DType::F32, &[memory.view().span() as usize / 4])?))?;
            let start = |(from, to)| self.all_to_all((from, &self.plan().assignments), (to, &self.plan().rows));
            let pending = from.iter().zip(to).map(start).collect::<Result<Vec<_>>>()?;
            pending.into_iter().try_for_each(Pending::wait)
        })
    }

    /// The pieces count the rows of two packed matrices.
    fn all_to_all(&self, from: (&Tensor, &[Piece]), to: (&Tensor, &[Piece])) -> Result<Pending> {
        let width = from.0.view().shape[1];
        let in_elements = |piece: &Piece| Piece { start: piece.start * width, length: piece.length * width, ..*piece };
        let [sends, receives] = [from.1, to.1].map(|pieces| pieces.iter().map(in_elements).collect::<Vec<_>>());
        self.ranks.all_to_all(from.0, &sends, to.0, &receives)
    }
}

/// A quantized matrix in one allocation, with each row's scales side by side whatever the device prefers.
struct QuantizedMessage {
    bytes: Tensor,
    /// The codes and the scales, as matrices of bytes.
    parts: [Tensor; 2],
    quantized: Tensor,
}

impl QuantizedMessage {
    fn new(exec: &Executor, how: Quantization, [rows, width]: [usize; 2]) -> Result<Self> {
        let format = how.role.format(exec.device().info().flavor);
        let scales = ScaleGrid::new(1, width as u64, how.scaling.unit, ScaleLayout::DENSE).len
            * how.scaling.rule.dtype().bytes();
        let (codes, scales) = (width.next_multiple_of(ROW_ALIGNMENT as usize), scales as usize);
        let bytes = exec.tensor(DType::U8, &[rows * (codes + scales)])?;
        let part = |start, width| bytes.slice(0, rows * start..rows * (start + width))?.reshape(&[rows, width]);
        let parts = [part(0, codes)?, part(codes, scales)?];
        let quantized = parts[0].with_dense_scales(&parts[1], format, &[rows, width], how.scaling)?;
        Ok(Self { bytes, parts, quantized })
    }
}
