//! The token dispatcher of expert parallelism: takes tokens to the ranks that hold their experts, and brings the
//! results back.
//!
//! Both sides keep their rows in groups by expert, and each sender's part of a group travels as one piece. So nothing is
//! reordered on either side.

use fp8_core::abi::{
    Cast, Dequantize, Fill, GROUP_ALIGNMENT, Op, Outputs, Piece, ROW_ALIGNMENT, Reduction, group_capacity,
};
use fp8_core::{DType, Quantization, ScaleGrid, ScaleLayout};
use fp8_host::{Ranks, Stream, Tensor};

use super::placement::deal_experts;
use super::{Cut, Mesh};
use crate::error::Result;
use crate::layers::router::Routing;
use crate::operand::{Operand, QuantizationSpec};
use crate::setting::EXPERT_CAPACITY;
use crate::step::Step;

/// The all-to-alls to and from one router's experts, for one micro-batch.
pub(crate) struct TokenDispatcher {
    /// The rows of this rank's assignments.
    rows: usize,
    /// Absent if this rank has all the experts.
    remote: Option<Remote>,
}

struct Remote {
    router: usize,
    /// The rows that this rank's experts have room for, and their groups.
    capacity: usize,
    groups: Tensor,
}

/// Who gets which rows. The host learns it once, and a pass that runs again finds it in the [`Step`].
#[derive(Default)]
pub(crate) struct AllToAllPlan {
    /// Of this rank's assignments. There are none if the exchange is called off, and then every result is NaN.
    assignments: Vec<Piece>,
    /// Of the rows of its experts.
    rows: Vec<Piece>,
    groups: Vec<i32>,
}

impl TokenDispatcher {
    /// Waits for the routing of all the ranks that share the experts.
    pub fn new(step: &Step, router: usize, routing: &Routing) -> Result<Self> {
        let (mesh, [rows], [experts, _]) = (step.mesh(), routing.sources.dims()?, routing.groups.dims()?);
        let (ranks, assignments) = (mesh.holders(Cut::Experts), routing.slots.dims()?);
        if ranks.count() == 1 {
            return Ok(Self { rows, remote: None });
        }
        step.communicate(&[&routing.groups, &routing.weights], &[], |stream| {
            step.all_to_all_plans().borrow_mut().insert(router, AllToAllPlan::exchange_counts(stream, mesh, routing)?);
            Ok(())
        })?;
        let own = deal_experts(experts, ranks.count()).nth(ranks.rank()).unwrap_or(0);
        let groups = step.tensor(DType::I32, &[own, 2])?;
        let upload = |stream: &Stream| Ok(stream.upload(&groups, &step.all_to_all_plans().borrow()[&router].groups)?);
        step.communicate(&[], &[&groups], upload)?;
        Ok(Self {
            rows,
            remote: Some(Remote { router, capacity: capacity(mesh, assignments, [own, experts]), groups }),
        })
    }

    /// Runs a producer of a row for each assignment, and gives the rows of this rank's experts as `spec` asks.
    pub fn dispatch(&self, step: &Step, op: Op<&Tensor>, width: usize, spec: QuantizationSpec) -> Result<Operand> {
        let Some(remote) = &self.remote else { return step.produce(op, &[self.rows, width], spec) };
        // A row can travel in FP8 if it has its own scales. They are powers of two, so quantizing it again loses nothing.
        let values = match spec.rows.filter(|how| how.scaling.unit.rows == 1 && !spec.plain) {
            Some(how) => {
                let [from, to] =
                    [self.rows, remote.capacity].map(|rows| QuantizedMessage::new(step, how, [rows, width]));
                let (from, to) = (from?, to?);
                step.run(op.with_outputs(Outputs { rows: Some(&from.quantized), ..Outputs::default() }))?;
                remote.deliver(step, &from.parts, &to.parts, &to.bytes)?;
                drop(from);
                let values = step.activation(&[remote.capacity, width])?;
                step.run(Dequantize::new(&to.quantized, &values)).map(|()| values)?
            }
            None => {
                let from = step.produce(op, &[self.rows, width], QuantizationSpec::PLAIN)?.by_rows()?;
                let values = step.activation(&[remote.capacity, width])?;
                remote.deliver(step, &[from], std::slice::from_ref(&values), &values).map(|()| values)?
            }
        };
        step.grouped_operand(&values, Some(&remote.groups), spec)
    }

    /// From the rows of this rank's experts to a row for each of its assignments. The rows between those hold anything.
    pub fn combine(&self, step: &Step, rows: Tensor) -> Result<Tensor> {
        let (Some(remote), [_, width]) = (&self.remote, rows.dims()?) else { return Ok(rows) };
        let assignments = step.activation(&[self.rows, width])?;
        step.communicate(&[&rows], &[&assignments], |stream| {
            let plan = &step.all_to_all_plans().borrow()[&remote.router];
            if plan.assignments.is_empty() {
                stream.run(Fill::new(&assignments).value(f64::NAN))?;
            }
            exchange(step.mesh().holders(Cut::Experts), (&rows, &plan.rows), (&assignments, &plan.assignments))
        })?;
        Ok(assignments)
    }
}

impl Remote {
    /// Sends the rows of each matrix. `memory` holds all of `to`, and is zeroed for the sake of the groups' padding.
    fn deliver(&self, step: &Step, from: &[Tensor], to: &[Tensor], memory: &Tensor) -> Result<()> {
        step.communicate(&[&from[0]], &[memory], |stream| {
            let (plan, ranks) = (&step.all_to_all_plans().borrow()[&self.router], step.mesh().holders(Cut::Experts));
            stream.run(Fill::new(&memory.reinterpret(DType::F32, &[memory.view().span() as usize / 4])?))?;
            from.iter().zip(to).try_for_each(|(from, to)| exchange(ranks, (from, &plan.assignments), (to, &plan.rows)))
        })
    }
}

/// The pieces count the rows of two packed matrices.
fn exchange(ranks: &Ranks, from: (&Tensor, &[Piece]), to: (&Tensor, &[Piece])) -> Result<()> {
    let width = from.0.view().shape[1];
    let in_elements = |piece: &Piece| Piece { start: piece.start * width, length: piece.length * width, ..*piece };
    let [sends, receives] = [from.1, to.1].map(|pieces| pieces.iter().map(in_elements).collect::<Vec<_>>());
    Ok(ranks.all_to_all(from.0, &sends, to.0, &receives)?)
}

/// A quantized matrix in one allocation, with each row's scales side by side whatever the device prefers.
struct QuantizedMessage {
    bytes: Tensor,
    /// The codes and the scales, as matrices of bytes.
    parts: [Tensor; 2],
    quantized: Tensor,
}

impl QuantizedMessage {
    fn new(step: &Step, how: Quantization, [rows, width]: [usize; 2]) -> Result<Self> {
        let format = how.role.format(step.stream().device().info().flavor);
        let scales = ScaleGrid::new(1, width as u64, how.scaling.unit, ScaleLayout::DENSE).len
            * how.scaling.rule.dtype().bytes();
        let (codes, scales) = (width.next_multiple_of(ROW_ALIGNMENT as usize), scales as usize);
        let bytes = step.tensor(DType::U8, &[rows * (codes + scales)])?;
        let part = |start, width| bytes.slice(0, rows * start..rows * (start + width))?.reshape(&[rows, width]);
        let parts = [part(0, codes)?, part(codes, scales)?];
        let quantized = parts[0].with_dense_scales(&parts[1], format, &[rows, width], how.scaling)?;
        Ok(Self { bytes, parts, quantized })
    }
}

/// The rows to plan for on a rank with `own` of the `experts`, if each rank has these assignments.
fn capacity(mesh: &Mesh, [tokens, top_k]: [usize; 2], [own, experts]: [usize; 2]) -> usize {
    let tokens = tokens * mesh.holders(Cut::Experts).count();
    let planned = (mesh.capacity * (tokens * top_k * own) as f64 / experts as f64).ceil() as usize;
    group_capacity(planned.min(tokens * top_k.min(own)) as u64, own as u64) as usize
}

impl AllToAllPlan {
    fn exchange_counts(stream: &Stream, mesh: &Mesh, routing: &Routing) -> Result<Self> {
        let (ranks, [experts, _], assignments) =
            (mesh.holders(Cut::Experts), routing.groups.dims()?, routing.slots.dims()?);
        let table = stream.device().tensor(DType::I32, &[ranks.count(), experts])?;
        let own = table.slice(0, ranks.rank()..ranks.rank() + 1)?.flatten()?;
        stream.run(Fill::new(&table))?;
        stream.run(Cast::new(&routing.groups.slice(1, 1..2)?.flatten()?, &own))?;
        ranks.all_reduce(&table, Reduction::SUM)?;
        let mut counts: Vec<_> = stream.download::<i32>(&table)?.into_iter().map(|count| count as u64).collect();
        if stream.device().is_dry_run() {
            counts.fill((mesh.capacity.min(1.0) * (routing.slots.elements() / experts) as f64) as u64);
        }

        let mut loads = (0..experts).map(|expert| counts[expert..].iter().step_by(experts).sum::<u64>());
        for (rank, own) in deal_experts(experts, ranks.count()).enumerate() {
            let loads: Vec<_> = loads.by_ref().take(own).collect();
            let rows: u64 = loads.iter().map(|load| load.next_multiple_of(GROUP_ALIGNMENT)).sum();
            if rows <= capacity(mesh, assignments, [own, experts]) as u64 {
                continue;
            }
            // Tokens that are not finite all pick the same experts. Their step will be skipped, so none need travel.
            if ranks.any(stream.download::<f32>(&routing.weights)?.iter().any(|weight| weight.is_nan()))? {
                return Ok(Self::new(&vec![0; counts.len()], ranks));
            }
            let share = (ranks.count() * routing.slots.elements() * own) as f64 / experts as f64;
            let (load, rank) = (loads.iter().sum::<u64>() as f64 / share, mesh.all.rank() - ranks.rank() + rank);
            mesh.overflow.get_or_init(|| format!(
                "the experts of rank {rank} were sent {load:.2} times their share of the tokens, and have room for {}; \
                 no token is dropped, so raise {EXPERT_CAPACITY}",
                mesh.capacity
            ));
            return Ok(Self::new(&vec![0; counts.len()], ranks));
        }
        Ok(Self::new(&counts, ranks))
    }

    /// `counts` has the assignments of each rank for each expert.
    fn new(counts: &[u64], ranks: &Ranks) -> Self {
        let (experts, me) = (counts.len() / ranks.count(), ranks.rank());
        let holders = deal_experts(experts, ranks.count()).enumerate().flat_map(|(rank, own)| vec![rank; own]);
        let (mut plan, mut assignment, mut row) = (Self::default(), 0, 0);
        for (expert, holder) in holders.enumerate() {
            let length = counts[me * experts + expert];
            plan.assignments.push(Piece { rank: holder as u64, start: assignment, length });
            assignment += length.next_multiple_of(GROUP_ALIGNMENT);
            if holder == me {
                let first = row;
                for (rank, &length) in (0..).zip(counts[expert..].iter().step_by(experts)) {
                    plan.rows.push(Piece { rank, start: row, length });
                    row += length;
                }
                plan.groups.extend([first as i32, (row - first) as i32]);
                row = row.next_multiple_of(GROUP_ALIGNMENT);
            }
        }
        [&mut plan.assignments, &mut plan.rows].into_iter().for_each(|pieces| pieces.retain(|piece| piece.length > 0));
        plan
    }
}
