//! Fill, cast, add, multiply and amax.

use fp8_core::DType;
use fp8_core::abi::{Add, Amax, Cast, Fill, Multiply};

use super::{FLOATS, List, by};
use crate::compare::Tolerance;

pub fn add(list: &mut List) {
    fills(list);
    casts(list);
    sums(list);
    amaxes(list);
    for (dtype, shape, margin) in [(DType::BF16, [5, 136], 0), (DType::F32, [3, 130], 3)] {
        list.add(format!("multiply/{dtype}/{}", by(&shape)), move |rig| {
            let (x, out) = (rig.normal(dtype, &shape)?, rig.output_matrix(dtype, shape, margin)?);
            rig.run(Multiply::new(&x, &out).factor(50.6))?;
            rig.compare("out", &out, Tolerance::EXACT)
        });
    }
    for (dtype, shape) in [(DType::F16, [2, 24, 24]), (DType::BF16, [2, 13, 11])] {
        list.add(format!("multiply/{dtype}/{}/diagonal", by(&shape)), move |rig| {
            let (x, out) = (rig.normal(dtype, &shape)?, rig.output(dtype, &shape)?);
            rig.run(Multiply::new(&x, &out).factor(-3.35).diagonal(3.4445))?;
            rig.compare("out", &out, Tolerance::rounding(dtype))
        });
    }
}

fn fills(list: &mut List) {
    for (dtype, value) in [(DType::BF16, 0.3), (DType::F32, -0.3), (DType::F32, 0.0), (DType::I32, -7.0)] {
        for (shape, margin) in [([1, 1], 0), ([3, 4099], 0), ([5, 130], 3)] {
            list.add(format!("fill/{dtype}/{value}/{}", by(&shape)), move |rig| {
                let out = rig.output_matrix(dtype, shape, margin)?;
                rig.run(Fill::new(&out).value(value))?;
                rig.compare("out", &out, Tolerance::EXACT)
            });
        }
    }
}

fn casts(list: &mut List) {
    let reals = [DType::F32, DType::BF16, DType::F16];
    for (from, to) in reals.into_iter().flat_map(|from| reals.map(|to| (from, to))) {
        list.add(format!("cast/{from}_to_{to}/packed"), move |rig| {
            // Ties in BF16 and F16, values that they cannot hold, and values that are not finite.
            let edges = [1.0 + 1.0 / 256.0, 1.0 + 3.0 / 256.0, 1.0 + 1.0 / 2048.0, 7e4, 1e-7, f32::NAN, f32::INFINITY];
            let values = [rig.normals(4092), edges.to_vec()].concat();
            let (x, out) = (rig.input(from, &[4099], &values)?, rig.output(to, &[4099])?);
            rig.run(Cast::new(&x, &out))?;
            rig.compare("to", &out, Tolerance::EXACT)
        });
    }
    for dtype in FLOATS {
        list.add(format!("cast/{dtype}/transposed"), move |rig| {
            let (x, out) =
                (rig.normal(dtype, &[40, 130])?.transpose(0, 1)?, rig.output_matrix(DType::BF16, [130, 40], 1)?);
            rig.run(Cast::new(&x, &out))?;
            rig.compare("to", &out, Tolerance::EXACT)
        });
        list.add(format!("cast/{dtype}/into_a_cache"), move |rig| {
            let keys = rig.normal(dtype, &[2, 3, 7, 16])?.slice(2, 3..5)?;
            let cache = rig.output(dtype, &[2, 9, 2, 16])?.slice(1, 5..8)?;
            rig.run(Cast::new(&keys, &cache))?;
            rig.compare("to", &cache, Tolerance::EXACT)
        });
    }
    list.add("cast/i32", |rig| {
        let values = [i32::MAX, -1, 0x7F80_0001, 16_777_217, 0, i32::MIN];
        let (x, out) = (rig.integers(&[6], &values)?, rig.output(DType::I32, &[6])?);
        rig.run(Cast::new(&x, &out))?;
        let found = rig.stream.download::<i32>(&out)?;
        super::faults::require(found == values, || format!("the copy of {values:?} is {found:?}"))
    });
}

fn sums(list: &mut List) {
    let (bf16, f32) = (DType::BF16, DType::F32);
    for types @ [a, b, out] in [[bf16; 3], [f32; 3], [f32, bf16, f32], [bf16, f32, bf16]] {
        for (shape, margin, in_place) in
            [([3, 1367], 0, false), ([9, 136], 0, true), ([5, 130], 3, true), ([5, 40], 8, false)]
        {
            list.add(format!("add/{a}_{b}_{out}/{}", by(&shape)), move |rig| {
                let (first, second) = (rig.uneven(shape), rig.uneven(shape));
                let (a, b) = (rig.matrix(types[0], shape, margin, &first)?, rig.matrix(types[1], shape, 0, &second)?);
                let out = if in_place { a.clone() } else { rig.output_matrix(types[2], shape, margin)? };
                rig.run(Add::new(&a, &b, &out))?;
                rig.compare("out", &out, Tolerance::EXACT)
            });
        }
    }
}

fn amaxes(list: &mut List) {
    // The amax so far, and the last element.
    let variants = [
        ("raised", 0.5, -1234.5),
        ("kept", 1e6, 1.0),
        ("nan", 1.0, f32::NAN),
        ("infinity", 1.0, f32::NEG_INFINITY),
        ("already_nan", f32::NAN, 1.0),
    ];
    for (dtype, (variant, so_far, last)) in
        FLOATS.into_iter().flat_map(|dtype| variants.map(|variant| (dtype, variant)))
    {
        for (shape, margin) in [([3, 130], 1), ([137, 160], 8)] {
            list.add(format!("amax/{dtype}/{variant}/{}", by(&shape)), move |rig| {
                let mut values = rig.uneven(shape);
                values[shape[0] * shape[1] - 1] = last;
                let (x, amax) = (rig.matrix(dtype, shape, margin, &values)?, rig.scalar(so_far)?);
                rig.run(Amax::new(&x, &amax))?;
                rig.compare("amax", &amax, Tolerance::EXACT)
            });
        }
    }
}
