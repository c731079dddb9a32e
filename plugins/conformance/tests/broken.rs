//! The cases catch backends that are broken on purpose, and say what is wrong.

mod common;

use common::{FAITHFUL, Hooks, altered};
use fp8_conformance::{Checker, Outcome, cases};
use fp8_core::abi::{Op, View};
use fp8_core::{DType, ScaleRule};

#[track_caller]
fn assert_caught(hooks: Hooks, prefix: &str, words: &str) {
    let checker = Checker::new(&altered(hooks)).unwrap();
    let outcomes = cases().into_iter().filter(|case| case.name().starts_with(prefix)).map(|case| checker.run(&case));
    let first = outcomes.into_iter().find(Outcome::is_failed).map(|outcome| outcome.to_string());
    assert!(first.as_ref().is_some_and(|why| why.contains(words)), "{first:?}");
}

fn before(before: fn(&mut Op<View>)) -> Hooks {
    Hooks { before, ..FAITHFUL }
}

fn after(after: fn(&Op<View>, Option<&View>)) -> Hooks {
    Hooks { after, ..FAITHFUL }
}

/// Flips the lowest bit of the byte so far from the start of a view.
fn flip(view: &View, byte: u64) {
    // SAFETY: the tests stay within the view, its padding or its guards.
    unsafe { *((view.buffer.0 + view.offset + byte) as *mut u8) ^= 1 }
}

#[test]
fn a_write_past_the_end() {
    let hooks = after(|op, _| {
        if let Op::Gemm(op) = op {
            flip(&op.out, op.out.span())
        }
    });
    assert_caught(hooks, "gemm/", "gemm wrote where it must not: byte 240 from the start of `out`");
}

#[test]
fn a_write_between_the_rows() {
    let hooks = after(|op, _| {
        if let Op::Rope(op) = op {
            flip(&op.x, op.x.shape[1] * op.x.strides[1] * op.x.dtype.bytes());
        }
    });
    assert_caught(hooks, "rope/", "wrote where it must not");
}

#[test]
fn a_changed_input() {
    assert_caught(
        after(|op, _| {
            if let Op::SwiGlu(op) = op {
                flip(&op.gate_up, 0)
            }
        }),
        "swiglu/",
        "`gate_up`",
    );
}

#[test]
fn a_write_past_the_workspace() {
    let hooks = after(|_, workspace| workspace.into_iter().for_each(|workspace| flip(workspace, workspace.span())));
    assert_caught(hooks, "swiglu/", "wrote outside its workspace");
}

#[test]
fn an_element_that_is_never_written() {
    let hooks = before(|op| {
        if let Op::Cast(op) = op {
            (op.from.shape[0], op.to.shape[0]) = (op.from.shape[0] - 1, op.to.shape[0] - 1);
        }
    });
    assert_caught(hooks, "cast/f32/transposed", "is NaN");
}

#[test]
fn one_wrong_bit_in_a_quantized_tensor() {
    let hooks = after(|op, _| {
        op.outputs().and_then(|outputs| outputs.transposed).iter().for_each(|quantized| flip(quantized, 0))
    });
    assert_caught(hooks, "rms_norm/tilewise", "the code of [0, 0]");
}

#[test]
fn padding_that_is_not_zero() {
    let hooks = after(|op, _| {
        op.outputs().and_then(|outputs| outputs.rows).iter().for_each(|quantized| flip(quantized, quantized.span() - 1))
    });
    assert_caught(hooks, "quantize/", "pads a row");
}

#[test]
fn the_wrong_mx_rule() {
    let hooks = before(|op| {
        if let Op::Quantize(op) = op {
            op.outputs.transposed.iter_mut().for_each(|quantized| quantized.scales.scaling.rule = ScaleRule::MX_CEIL);
        }
    });
    assert_caught(hooks, "faults/mx_floor", "transposed");
}

#[test]
fn a_sum_that_drops_its_last_term() {
    let hooks = before(|op| {
        if let Op::Gemm(op) = op {
            (op.a.shape[1], op.b.shape[1]) = (op.a.shape[1] - 1, op.b.shape[1] - 1);
        }
    });
    assert_caught(hooks, "gemm/tensorwise/forward/bf16/16x272x576", "are off");
}

#[test]
fn the_wrong_format() {
    assert_caught(
        before(|op| {
            if let Op::Gemm(op) = op {
                op.a.dtype = DType::E4M3FNUZ
            }
        }),
        "gemm/tilewise",
        "are off",
    );
}

#[test]
fn arguments_that_are_ignored() {
    assert_caught(
        before(|op| {
            if let Op::Gemm(op) = op {
                op.accumulate = false.into()
            }
        }),
        "gemm/tilewise",
        "are off",
    );
    assert_caught(
        before(|op| {
            if let Op::AdamW(op) = op {
                op.first_index = 0
            }
        }),
        "adamw/",
        "rounded the other way",
    );
    assert_caught(
        before(|op| {
            if let Op::AdamW(op) = op {
                op.decay = 0.0
            }
        }),
        "adamw/",
        "weight",
    );
    assert_caught(
        before(|op| {
            if let Op::RmsNorm(op) = op {
                op.epsilon = 0.0
            }
        }),
        "rms_norm/plain",
        "are off",
    );
    assert_caught(
        before(|op| {
            if let Op::Quantize(op) = op {
                op.outputs.fixed_amax = None
            }
        }),
        "quantize/delayed",
        "scale",
    );
    assert_caught(
        before(|op| {
            if let Op::AttentionBackward(op) = op {
                op.scale = 0.0
            }
        }),
        "attention_backward/",
        "grad_q",
    );
}

#[test]
fn a_panic_becomes_an_error_and_the_device_lives_on() {
    let hooks = before(|op| assert!(!matches!(op, Op::Rope(_)), "the kernel tripped"));
    let (checker, cases) = (Checker::new(&altered(hooks)).unwrap(), cases());
    let first = |prefix| checker.run(cases.iter().find(|case| case.name().starts_with(prefix)).unwrap());
    assert!(matches!(first("rope/"), Outcome::Failed(why) if why.contains("panicked: the kernel tripped")));
    assert!(first("add/").is_passed());
}
