//! The three GEMMs of every recipe.

use fp8_core::abi::Gemm;
use fp8_core::{DType, Product, Recipe};
use fp8_host::Tensor;

use super::{List, by};
use crate::compare::Tolerance;
use crate::rig::{Checked, Rig, transposed};

#[derive(Clone, Copy, PartialEq)]
enum Epilogue {
    None,
    Accumulate,
    Addend,
    /// An addend whose rows are all the same one.
    Bias,
}

#[derive(Clone, Copy)]
struct Problem {
    /// `[m, n, k]`.
    shape: [usize; 3],
    out: DType,
    epilogue: Epilogue,
    /// Columns on each side of the rows of plain matrices.
    margin: usize,
    /// A NaN in the second row of `a`.
    non_finite: bool,
}

const fn problem(shape: [usize; 3], out: DType, epilogue: Epilogue) -> Problem {
    Problem { shape, out, epilogue, margin: 0, non_finite: false }
}

/// GEMMs whose rows are tokens.
const BY_TOKEN: [Problem; 7] = [
    problem([3, 40, 136], DType::BF16, Epilogue::None),
    problem([1, 8, 8], DType::BF16, Epilogue::None),
    problem([5, 130, 130], DType::F32, Epilogue::None),
    problem([130, 136, 160], DType::BF16, Epilogue::Addend),
    problem([16, 272, 576], DType::BF16, Epilogue::None),
    Problem { margin: 8, ..problem([260, 16, 144], DType::BF16, Epilogue::Accumulate) },
    Problem { non_finite: true, ..problem([4, 16, 160], DType::BF16, Epilogue::None) },
];

/// GEMMs that sum over tokens.
const OVER_TOKENS: [Problem; 5] = [
    problem([40, 136, 3], DType::F32, Epilogue::Accumulate),
    problem([8, 130, 40], DType::F32, Epilogue::None),
    problem([136, 160, 130], DType::BF16, Epilogue::Accumulate),
    problem([144, 32, 400], DType::F32, Epilogue::Accumulate),
    problem([32, 272, 256], DType::BF16, Epilogue::None),
];

/// A backend may split so long a sum among its blocks.
const LONG_SUMS: [(Recipe, &str, Problem); 6] = [
    (Recipe::Bf16, "", problem([24, 16, 1560], DType::BF16, Epilogue::None)),
    (Recipe::Tilewise, "", problem([24, 16, 4200], DType::F32, Epilogue::Accumulate)),
    (Recipe::Tilewise, "/addend", Problem { margin: 8, ..problem([3, 264, 4200], DType::BF16, Epilogue::Addend) }),
    (Recipe::Tilewise, "/bias", problem([3, 16, 4200], DType::BF16, Epilogue::Bias)),
    (Recipe::Blockwise, "", problem([136, 8, 4200], DType::BF16, Epilogue::None)),
    (Recipe::Blockwise, "/accumulate", problem([8, 24, 4200], DType::BF16, Epilogue::Accumulate)),
];

pub fn add(list: &mut List) {
    // `delayed` has the GEMMs of `tensorwise`.
    for &recipe in Recipe::ALL.iter().filter(|recipe| !recipe.is_delayed()) {
        let all = recipe.products();
        // Which plain operands are transposed views.
        let gemms = [
            ("forward", all.forward, [false, false], &BY_TOKEN[..]),
            ("input_gradient", all.input_gradient, [false, true], &BY_TOKEN[..]),
            ("weight_gradient", all.weight_gradient, [true, true], &OVER_TOKENS[..]),
        ];
        for (name, matmul, transposes, problems) in gemms {
            for &problem in problems {
                let suffix = match problem.epilogue {
                    Epilogue::None if problem.non_finite => "/non_finite",
                    Epilogue::None => "",
                    Epilogue::Accumulate => "/accumulate",
                    Epilogue::Addend => "/addend",
                    Epilogue::Bias => "/bias",
                };
                list.add(format!("gemm/{recipe}/{name}/{}/{}{suffix}", problem.out, by(&problem.shape)), move |rig| {
                    multiply(rig, problem, matmul, recipe.activations(), transposes)
                });
            }
        }
        list.add(format!("gemm/{recipe}/forward/bias"), move |rig| {
            let problem = problem([144, 272, 128], recipe.activations(), Epilogue::Bias);
            multiply(rig, problem, all.forward, recipe.activations(), [false; 2])
        });
    }
    list.add("gemm/bf16/only_a_transposed", |rig| multiply(rig, BY_TOKEN[3], None, DType::BF16, [true, false]));
    for (recipe, name, problem) in LONG_SUMS {
        list.add(format!("gemm/{recipe}/long_sum{name}"), move |rig| {
            multiply(rig, problem, recipe.products().weight_gradient, DType::BF16, [true; 2])
        });
    }
    list.add("gemm/tilewise/free_input", |rig| {
        let problem = problem([136, 264, 384], DType::BF16, Epilogue::Addend);
        multiply(rig, problem, Recipe::Tilewise.products_with_free_scales().forward, DType::BF16, [false; 2])
    });
    list.add("gemm/tilewise/whole_tiles", |rig| {
        let problem = problem([256, 256, 384], DType::BF16, Epilogue::None);
        multiply(rig, problem, Recipe::Tilewise.products().forward, DType::BF16, [false; 2])
    });
}

fn multiply(rig: &mut Rig, problem: Problem, matmul: Option<Product>, plain: DType, transposes: [bool; 2]) -> Checked {
    let Problem { shape: [m, n, k], out: dtype, epilogue, margin, non_finite } = problem;
    let (mut a, b) = (rig.uneven([m, k]), rig.uneven([n, k]));
    if non_finite {
        a[2 * k - 1] = f32::NAN;
    }
    let mut operand = |side: usize, rows: usize, values: &[f32]| -> Checked<Tensor> {
        match matmul {
            Some(matmul) => rig.quantized(&[rows, k], [matmul.a, matmul.b][side], values),
            None if transposes[side] => {
                Ok(rig.matrix(plain, [k, rows], margin, &transposed(values, [rows, k]))?.transpose(0, 1)?)
            }
            None => rig.matrix(plain, [rows, k], margin, values),
        }
    };
    let (a, b) = (operand(0, m, &a)?, operand(1, n, &b)?);

    // As large as the GEMM, so that neither term hides the other.
    let term: Vec<f32> = rig.normals(m * n).iter().map(|value| value * 4.0 * (k as f32).sqrt()).collect();
    let addend = match epilogue {
        Epilogue::Addend => Some(rig.matrix(dtype, [m, n], margin, &term)?),
        Epilogue::Bias => Some(rig.input(dtype, &[1, n], &term[..n])?.broadcast(0, m)?),
        _ => None,
    };
    let out = match epilogue {
        Epilogue::Accumulate => rig.matrix(dtype, [m, n], margin, &term)?,
        _ => rig.output_matrix(dtype, [m, n], margin)?,
    };
    let fast = matmul.is_some_and(|matmul| matmul.fast_accumulation);
    let op = Gemm::new(&a, &b, &out).accumulate(epilogue == Epilogue::Accumulate).addend(addend.as_ref());
    rig.run(op.fast_accumulation(fast))?;

    // FP8 matrix units keep about 14 bits of a sum, and a lowered addend rounds the GEMM first.
    let slack = match matmul {
        _ if fast || addend.is_some() && dtype == DType::BF16 => 2e-2,
        Some(_) => 1e-2,
        // So may a GEMM that is added to BF16.
        None if epilogue == Epilogue::Accumulate && dtype == DType::BF16 => 1e-2,
        None => 0.0,
    };
    rig.compare("out", &out, Tolerance::rounding(dtype).at_least(slack))
}
