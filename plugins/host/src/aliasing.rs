//! Checks that what an op writes is apart from its other views.

use fp8_core::abi::{Access, Buffer, Op, View};

use crate::error::describe;
use crate::{Error, Result};

/// More than any op has.
const MAX_VIEWS: usize = 16;

pub(crate) fn check(op: &Op<View>) -> Result<()> {
    let (mut earlier, mut count) = ([None::<(&str, Access, &View, Extents)>; MAX_VIEWS], 0);
    op.try_map(|name, access, view| {
        let extents = Extents::of(view);
        for &(other_name, other_access, other, other_extents) in earlier[..count].iter().flatten() {
            let written = access == Access::Write || other_access == Access::Write;
            let in_place = matches!(op, Op::Add(add) if add.a == add.out && view == other);
            if written && !in_place && overlap(view, extents, other, other_extents) {
                let message =
                    format!("`{other_name}` and `{name}` overlap, and one is written; give each its own memory");
                return Err(Error::invalid(message).context(describe(op)));
            }
        }
        earlier[count] = Some((name, access, view, extents));
        count += 1;
        Ok(())
    })
    .map(drop)
}

/// A range of bytes in a buffer.
#[derive(Clone, Copy)]
struct Extent(Buffer, u64, u64);

impl Extent {
    fn meets(self, other: Self) -> bool {
        self.0 == other.0 && self.1.max(other.1) < self.2.min(other.2)
    }
}

#[derive(Clone, Copy)]
struct Extents {
    data: Extent,
    scales: Extent,
}

impl Extents {
    fn of(view: &View) -> Self {
        let data = Extent(view.buffer, view.offset, view.offset + view.span());
        Self { data, scales: Extent(view.scales.buffer, view.scales.offset, view.scales.offset + view.scale_span()) }
    }
}

fn overlap(a: &View, in_a: Extents, b: &View, in_b: Extents) -> bool {
    in_a.scales.meets(in_b.scales)
        || in_a.scales.meets(in_b.data)
        || in_a.data.meets(in_b.scales)
        || in_a.data.meets(in_b.data) && !interleaved(a, b)
}

/// Whether two views take turns, as column ranges of one matrix do: modulo some stride, their bytes lie apart.
fn interleaved(a: &View, b: &View) -> bool {
    let mut periods = [a, b].into_iter().flat_map(|view| view.steps().iter().map(|step| step * view.dtype.bytes()));
    periods.any(|period| {
        if period == 0 {
            return false;
        }
        let gap = (b.offset % period + period - a.offset % period) % period;
        span_modulo(a, period) <= gap && gap + span_modulo(b, period) <= period
    })
}

/// The span of a view without the axes that step by whole periods.
fn span_modulo(view: &View, period: u64) -> u64 {
    let mut folded = *view;
    for axis in 0..view.dims().len() {
        if (view.strides[axis] * view.dtype.bytes()).is_multiple_of(period) {
            folded.shape[axis] = 1;
        }
    }
    folded.span()
}
