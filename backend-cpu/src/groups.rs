//! A grouped op is the dense op on each group in turn. Both paths see only those.

use std::ops::Range;

use fp8_core::abi::{Fill, GROUP_ALIGNMENT, Gemm, Inspect, Op, Outputs};

use crate::array::Array;

/// The dense ops that `op` stands for. Their `groups` are to be ignored.
pub fn split(op: Op<Array>) -> Vec<Op<Array>> {
    match (op, op.output_groups(), op.outputs()) {
        (Op::Gemm(gemm @ Gemm { groups: Some(table), .. }), ..) => gemms(&gemm, &table),
        (Op::Inspect(whole @ Inspect { groups: Some(table), .. }), ..) => {
            let of_rows = |rows: Range<usize>| {
                let quantized =
                    whole.image.map(|quantized| quantized.part(whole.transposed.is_set().into(), rows.clone()));
                Inspect::new(whole.x.part(0, rows), whole.amax, whole.sums)
                    .image(quantized)
                    .transposed(whole.transposed)
            };
            padded_rows(&table, whole.x.dims::<2>()[0])
                .filter(|rows| !rows.is_empty())
                .map(of_rows)
                .map(Op::from)
                .collect()
        }
        (_, Some(table), Some(outputs)) => {
            let heights = [(outputs.plain, 0), (outputs.rows, 0), (outputs.transposed, 1)];
            let height = heights.iter().find_map(|(output, axis)| Some(output.as_ref()?.dims::<2>()[*axis]));
            let groups = padded_rows(table, height.unwrap_or(0)).filter(|rows| !rows.is_empty());
            groups.map(|rows| producer(op, outputs, rows)).collect()
        }
        _ => vec![op],
    }
}

/// Each group's rows with their padding. An entry that breaks the rules is cut to what lies inside the matrix.
fn padded_rows(table: &Array, height: usize) -> impl Iterator<Item = Range<usize>> {
    let [count, _] = table.dims();
    (0..count).map(move |group| {
        let [start, length] = [0, 1].map(|column| table.index_below([group, column], height + 1).unwrap_or(0));
        let start = start.next_multiple_of(GROUP_ALIGNMENT as usize);
        start..height.min(start + length.next_multiple_of(GROUP_ALIGNMENT as usize))
    })
}

fn producer(mut op: Op<Array>, outputs: &Outputs<Array>, rows: Range<usize>) -> Op<Array> {
    let part = |array: Array| array.part(0, rows.clone());
    match &mut op {
        Op::Quantize(op) => op.x = part(op.x),
        Op::SwiGlu(op) => op.gate_up = part(op.gate_up),
        Op::SwiGluBackward(op) => {
            (op.grad_out, op.gate_up) = (part(op.grad_out), part(op.gate_up));
            (op.sources, op.forward) = (op.sources.map(part), op.forward.map(part));
        }
        Op::Dispatch(op) => op.sources = part(op.sources),
        other => unreachable!("`{}` takes no groups", other.name()),
    }
    let transposed = outputs.transposed.map(|quantized| quantized.part(1, rows.clone()));
    op.with_outputs(Outputs { plain: outputs.plain.map(part), rows: outputs.rows.map(part), transposed, ..*outputs })
}

fn gemms(op: &Gemm<Array>, table: &Array) -> Vec<Op<Array>> {
    let ([m, k], over_tokens) = (op.a.dims(), op.out.rank() == 3);
    let matmul = |(group, rows): (usize, Range<usize>)| {
        let (thin_a, thin_b) = (op.thin_a.filter(|_| !rows.is_empty()), op.thin_b.map(|stack| stack.at(0, group)));
        let thin_a = thin_a.map(|all| all.part(0, rows.clone()));
        let [a, b, out] = match (over_tokens, rows.is_empty()) {
            (false, false) => [op.a.part(0, rows.clone()), op.b.at(0, group), op.out.part(0, rows)],
            (true, false) => [op.a.part(1, rows.clone()), op.b.part(1, rows), op.out.at(0, group)],
            (true, true) if !op.accumulate.is_set() => return Some(Fill::new(op.out.at(0, group)).into()),
            (_, true) => return None,
        };
        Some(Gemm::new(a, b, out).accumulate(op.accumulate).thin_a(thin_a).thin_b(thin_b).into())
    };
    padded_rows(table, if over_tokens { k } else { m }).enumerate().filter_map(matmul).collect()
}
