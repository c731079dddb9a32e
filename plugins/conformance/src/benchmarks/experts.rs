//! The ops of a layer of experts. Padding and spare rows count neither as work nor as bytes.

use std::iter::zip;

use fp8_core::abi::{
    Assign, Combine, CombineBackward, Dispatch, Gemm, Outputs, Quantize, Route, RouteBackward, SwiGlu, SwiGluBackward,
    group_capacity,
};
use fp8_core::{DType, Quantization, Recipe};
use fp8_host::{Result, Tensor};
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_pcg::Pcg64Mcg;

use super::{Bench, List, Timing};
use crate::cases::Matrix;
use crate::groups::{Groups, within_groups};

#[derive(Clone, Copy)]
struct Layer {
    groups: Groups,
    top_k: usize,
    width: usize,
    hidden: usize,
}

/// The loads are those of `bench/torch_kernels.py`: log-normal with sigma 0.5, in multiples of 16.
const DEEPSEEK_V3: Layer = Layer {
    groups: Groups {
        name: "dsv3",
        lengths: &[
            1024, 1024, 1600, 1456, 2768, 2560, 1552, 624, 2128, 960, 2160, 2112, 1920, 3360, 3168, 1600, 912, 784,
            2400, 2688, 2448, 832, 1536, 4560, 2640, 1344, 1664, 1984, 3632, 4000, 2912, 1184,
        ],
    },
    top_k: 8,
    width: 7168,
    hidden: 2048,
};
const DEEPSEEK_16B: Layer = Layer {
    groups: Groups {
        name: "16b",
        lengths: &[
            368, 352, 560, 512, 960, 896, 544, 224, 736, 336, 768, 736, 672, 1168, 1120, 560, 320, 272, 832, 944, 864,
            288, 528, 1600, 928, 480, 576, 688, 1280, 1392, 1024, 416, 464, 640, 496, 720, 784, 672, 880, 784, 608,
            944, 544, 656, 816, 2000, 304, 288, 464, 976, 1072, 688, 576, 512, 832, 528, 512, 912, 1360, 3488, 288,
            352, 1568, 480,
        ],
    },
    top_k: 6,
    width: 2048,
    hidden: 1408,
};
const SMALL: Layer =
    Layer { groups: Groups { name: "small", lengths: &[368, 144, 304, 208] }, top_k: 2, width: 256, hidden: 128 };

/// 32 experts with 1,024 tokens on average.
const EVEN: Groups = Groups { name: "even", lengths: &[1024; 32] };
const ONE_HAS_HALF: Groups = Groups {
    name: "one_has_half",
    lengths: &{
        let mut lengths = [528; 32];
        (lengths[0], lengths[1]) = (16_384, 544);
        lengths
    },
};

const RECIPES: [Recipe; 5] = [Recipe::Bf16, Recipe::Tensorwise, Recipe::Rowwise, Recipe::Blockwise, Recipe::Tilewise];

pub fn add(list: &mut List, small: bool) {
    for &layer in if small { &[SMALL][..] } else { &[DEEPSEEK_V3, DEEPSEEK_16B] } {
        gemms(list, layer);
        producers(list, layer);
        routing(list, layer);
    }
    for groups in [EVEN, ONE_HAS_HALF] {
        let widths = if small { [16, 56] } else { [2048, 7168] };
        list.add(
            format!("quantize/grouped/columns/{}/{}_and_{}_twice", groups.name, widths[0], widths[1]),
            move |bench| columns(bench, groups, widths),
        );
    }
}

impl Layer {
    fn assignments(self) -> usize {
        self.groups.lengths.iter().sum()
    }

    fn tokens(self) -> usize {
        self.assignments() / self.top_k
    }

    fn experts(self) -> usize {
        self.groups.lengths.len()
    }

    fn rows(self) -> usize {
        group_capacity(self.assignments() as u64, self.experts() as u64) as usize
    }

    fn table(self, bench: &Bench) -> Result<Tensor> {
        bench.integers(&[self.experts(), 2], &self.groups.table())
    }

    /// Random assignments with the layer's loads, and what `assign` makes of them: the groups, slots and sources.
    fn assigned(self, bench: &Bench) -> Result<[Tensor; 4]> {
        let (tokens, mut random) = (self.tokens(), Pcg64Mcg::seed_from_u64(0));
        let sorted: Vec<i32> =
            zip(0.., self.groups.lengths).flat_map(|(expert, &length)| vec![expert; length]).collect();
        let mut topk_indices = vec![0; sorted.len()];
        for (k, column) in sorted.chunks(tokens).enumerate() {
            let mut column = column.to_vec();
            column.shuffle(&mut random);
            zip(0.., column).for_each(|(t, expert)| topk_indices[t * self.top_k + k] = expert);
        }
        let (topk_indices, groups) = (bench.integers(&[tokens, self.top_k], &topk_indices)?, self.table(bench)?);
        let (slots, sources) =
            (bench.device.tensor(DType::I32, &topk_indices.shape())?, bench.device.tensor(DType::I32, &[self.rows()])?);
        bench.stream.run(Assign::new(&topk_indices, &groups, &slots, &sources))?;
        Ok([topk_indices, groups, slots, sources])
    }

    /// Random rows of this width as an operand, or else their transpose.
    fn operand(
        self,
        bench: &Bench,
        width: usize,
        quantization: Option<Quantization>,
        transposed: bool,
    ) -> Result<Tensor> {
        let (rows, table) = (self.rows(), self.table(bench)?);
        let x = bench.random(DType::BF16, &[rows, width])?;
        let Some(quantization) = quantization else { return if transposed { x.transpose(0, 1) } else { Ok(x) } };
        let shape = if transposed { [width, rows] } else { [rows, width] };
        let quantized = bench.quantized_tensor(&shape, within_groups(quantization, transposed))?;
        let [rows, transposed] = [!transposed, transposed].map(|wanted| wanted.then_some(&quantized));
        bench.stream.run(Quantize::new(&x).groups(&table).outputs(Outputs {
            rows,
            transposed,
            ..Outputs::default()
        }))?;
        Ok(quantized)
    }
}

fn gemms(list: &mut List, layer: Layer) {
    let Layer { width, hidden, .. } = layer;
    for recipe in RECIPES {
        for (matrix, outputs, inputs) in [("gate_up", 2 * hidden, width), ("down", width, hidden)] {
            let (all, flops) = (recipe.products(), 2 * layer.assignments() * outputs * inputs);
            let name = |matmul: &str| format!("gemm/grouped/{recipe}/{matmul}/{}_{matrix}", layer.groups.name);
            let by_token = [
                ("forward", all.forward, [outputs, inputs]),
                ("input_gradient", all.input_gradient, [inputs, outputs]),
            ];
            let with_swiglu = (matrix == "gate_up").then_some(("with_swiglu", all.forward, [outputs, inputs]));
            for (role, matmul, [n, k]) in by_token.into_iter().chain(with_swiglu) {
                list.add(name(role), move |bench| {
                    let a = layer.operand(bench, k, matmul.map(|matmul| matmul.a), false)?;
                    let b = bench.operand(
                        &[layer.experts(), n, k],
                        matmul.map(|matmul| matmul.b),
                        role == "input_gradient",
                    )?;
                    let (out, table) = (bench.device.tensor(DType::BF16, &[layer.rows(), n])?, layer.table(bench)?);
                    let fast = matmul.is_some_and(|matmul| matmul.fast_accumulation);
                    let op = Gemm::new(&a, &b, &out).groups(&table).fast_accumulation(fast);
                    let spec = Matrix::Input.on(&bench.device).spec(recipe).in_groups(Some(layer.groups));
                    match role {
                        "with_swiglu" => bench.produce(op.swiglu(true), [layer.rows(), hidden], spec),
                        _ => bench.compute(op, flops),
                    }
                });
            }
            list.add(name("weight_gradient"), move |bench| {
                let a = layer.operand(bench, outputs, all.weight_gradient.map(|matmul| matmul.a), true)?;
                let b = layer.operand(bench, inputs, all.weight_gradient.map(|matmul| matmul.b), true)?;
                let (out, table) =
                    (bench.random(DType::BF16, &[layer.experts(), outputs, inputs])?, layer.table(bench)?);
                bench.compute(Gemm::new(&a, &b, &out).groups(&table).accumulate(true), flops)
            });
        }
    }
}

fn producers(list: &mut List, layer: Layer) {
    let (Layer { groups, top_k, width, hidden }, tokens, rows) = (layer, layer.tokens(), layer.rows());
    for recipe in RECIPES {
        let spec = move |bench: &Bench, matrix: Matrix| matrix.on(&bench.device).spec(recipe).in_groups(Some(groups));
        for (variant, matrix) in [("unweighted", Matrix::Input), ("weighted", Matrix::Gradient)] {
            list.add(format!("dispatch/{variant}/{recipe}/{}", groups.name), move |bench| {
                let [_, table, _, sources] = layer.assigned(bench)?;
                let (x, weights) =
                    (bench.random(DType::BF16, &[tokens, width])?, bench.random(DType::F32, &[tokens, top_k])?);
                let op = Dispatch::new(&x, &sources, &table).top_k(top_k as u64);
                bench.produce(
                    op.weights((variant == "weighted").then_some(&weights)),
                    [rows, width],
                    spec(bench, matrix),
                )
            });
        }
        let (narrow, wide) = ([rows, hidden], [rows, 2 * hidden]);
        list.add(format!("swiglu/grouped/{recipe}/{}", groups.name), move |bench| {
            bench.produce(
                SwiGlu::new(&bench.random(DType::BF16, &wide)?).groups(&layer.table(bench)?),
                narrow,
                spec(bench, Matrix::Input),
            )
        });
        list.add(format!("swiglu_backward/grouped/{recipe}/{}", groups.name), move |bench| {
            let (grad_out, gate_up) = (bench.random(DType::BF16, &narrow)?, bench.random(DType::BF16, &wide)?);
            bench.produce(
                SwiGluBackward::new(&grad_out, &gate_up).groups(&layer.table(bench)?),
                wide,
                spec(bench, Matrix::Gradient),
            )
        });
    }
}

fn routing(list: &mut List, layer: Layer) {
    let (Layer { top_k, width, .. }, tokens, rows) = (layer, layer.tokens(), layer.rows());
    for name in ["route", "route_backward", "assign", "combine/weighted", "combine/unweighted", "combine_backward"] {
        list.add(format!("{name}/{}", layer.groups.name), move |bench| {
            let [topk_indices, groups, slots, sources] = layer.assigned(bench)?;
            let [logits, grad_logits] =
                [DType::F32, DType::BF16].map(|dtype| bench.random(dtype, &[tokens, layer.experts()]));
            let (logits, grad_logits, weights) = (logits?, grad_logits?, bench.random(DType::F32, &[tokens, top_k])?);
            let matrix = |height| bench.random(DType::BF16, &[height, width]);
            let (results, addend, out) = (matrix(rows)?, matrix(tokens)?, matrix(tokens)?);
            let op = match name {
                "route" => Route::new(&logits, &topk_indices, &weights).normalize(true).into(),
                "route_backward" => {
                    RouteBackward::new(&logits, &topk_indices, &weights, &grad_logits).normalize(true).into()
                }
                "assign" => Assign::new(&topk_indices, &groups, &slots, &sources).into(),
                "combine/weighted" => Combine::new(&results, &slots, &out).addend(&addend).weights(&weights).into(),
                "combine/unweighted" => Combine::new(&results, &slots, &out).addend(&addend).into(),
                _ => CombineBackward::new(&out, &results, &slots, &weights).into(),
            };
            bench.grouped_bandwidth(&[op], rows, layer.assignments())
        });
    }
}

/// The four transposed copies, with a scale per expert and column, that a layer's weight gradients need under
/// `rowwise`.
fn columns(bench: &Bench, groups: Groups, [narrow, wide]: [usize; 2]) -> Result<Timing> {
    let (layer, spec) = (Layer { groups, ..SMALL }, Matrix::Input.spec(Recipe::Rowwise).in_groups(Some(groups)));
    let (rows, table, mut pairs) = (layer.rows(), layer.table(bench)?, Vec::new());
    for width in [narrow, wide, narrow, wide] {
        let quantized =
            spec.transposed.map(|quantization| bench.quantized_tensor(&[width, rows], quantization)).transpose()?;
        pairs.push((bench.random(DType::BF16, &[rows, width])?, quantized));
    }
    let outputs = |transposed| Outputs { transposed, ..Outputs::default() };
    let ops: Vec<_> = pairs
        .iter()
        .map(|(x, quantized)| Quantize::new(x).groups(&table).outputs(outputs(quantized.as_ref())).into())
        .collect();
    bench.grouped_bandwidth(&ops, rows, layer.assignments())
}
