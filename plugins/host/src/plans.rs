//! Remembers what a backend answered to `prepare`, by the op's signature.

use std::collections::HashMap;

use fp8_core::abi::{Op, Plan, View};

use crate::{ErrorKind, Result};

#[derive(Clone, Copy, Default)]
pub(crate) struct Prepared {
    pub plan: Plan,
    /// Bytes.
    pub workspace: u64,
}

#[derive(Default)]
pub(crate) struct Plans {
    /// Plans, and refusals.
    answers: HashMap<Box<[u64]>, Result<Prepared>, foldhash::fast::FixedState>,
    /// Ops that have no answer yet, and will be asked for.
    expected: HashMap<Box<[u64]>, Op<View>, foldhash::fast::FixedState>,
    /// Kept so that a lookup allocates nothing.
    key: Vec<u64>,
}

impl Plans {
    pub fn get_or_prepare(&mut self, op: &Op<View>, prepare: impl FnOnce() -> Result<Prepared>) -> Result<Prepared> {
        write_key(op, &mut self.key);
        if let Some(answer) = self.answers.get(self.key.as_slice()) {
            return answer.clone();
        }
        let answer = prepare();
        if answer.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::Unsupported) {
            self.answers.insert(self.key.as_slice().into(), answer.clone());
        }
        answer
    }

    pub fn expect(&mut self, op: &Op<View>) {
        write_key(op, &mut self.key);
        if !self.answers.contains_key(self.key.as_slice()) && !self.expected.contains_key(self.key.as_slice()) {
            self.expected.insert(self.key.as_slice().into(), *op);
        }
    }

    pub fn take_expected(&mut self) -> Vec<Op<View>> {
        self.expected.drain().map(|(_, op)| op).collect()
    }

    pub fn handles(&self) -> impl Iterator<Item = Plan> {
        self.answers.values().flatten().map(|prepared| prepared.plan)
    }
}

/// Everything that a plan may depend on.
fn write_key(op: &Op<View>, key: &mut Vec<u64>) {
    let pair = |high: u32, low: u32| u64::from(high) << 32 | u64::from(low);
    key.clear();
    key.push(op.code().0.into());
    op.for_each_number(|_, bits| key.push(bits));
    op.map(|name, _, view| {
        let View { offset, dtype, rank, shape, strides, scales, .. } = view.signature();
        // The name tells which of the optional views this is.
        key.extend([name.as_ptr() as u64, pair(name.len() as u32, rank), pair(dtype.0, offset as u32)]);
        key.extend(shape);
        key.extend(strides);
        if dtype.is_fp8() {
            let (unit, rule) = (scales.scaling.unit, scales.scaling.rule);
            key.extend([scales.offset, pair(unit.rows, unit.columns), pair(rule.0, scales.layout.0)]);
        }
    });
}
