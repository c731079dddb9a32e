//! A tensor-parallel slice of a parameter, and where its elements are in the whole. Without tensor parallelism it is all.

use std::ops::Range;

use super::{Axis, ParamSpec};

#[derive(Clone)]
pub(super) struct Slice {
    pub shape: Vec<usize>,
    /// Each holder's share of its first axis.
    pub shares: Vec<usize>,
    /// It has these `runs` of every `period` elements of the parameter.
    runs: Vec<Range<usize>>,
    period: usize,
}

/// What one rank holds of some elements of the layout. That lies together in its buffer, but need not in the layout.
pub struct Holding {
    /// The place of the first element in the rank's share.
    pub start: usize,
    /// The elements, in the layout.
    pub runs: Vec<Range<usize>>,
}

impl Holding {
    pub fn elements(&self) -> usize {
        self.runs.iter().map(Range::len).sum()
    }

    /// From its first element to its last.
    pub fn span(&self) -> Range<usize> {
        self.runs[0].start..self.runs[self.runs.len() - 1].end
    }
}

impl Slice {
    /// That of one of so many tensor-parallel `ranks`. One holder has it all so far.
    pub fn new(spec: &ParamSpec, rank: usize, ranks: usize) -> Self {
        let (mut shape, along) = (spec.shape.clone(), spec.slice_of(rank, ranks));
        let is_of_columns = ranks > 1 && spec.slicing.is_some_and(|slicing| slicing.axis == Axis::Inputs);
        let (period, step) = if is_of_columns { (shape[1], 1) } else { (spec.elements(), spec.elements() / shape[0]) };
        shape[usize::from(is_of_columns)] = along.iter().map(Range::len).sum();
        let runs = along.into_iter().map(|run| run.start * step..run.end * step).collect();
        Self { shares: vec![shape[0]], shape, runs, period }
    }

    /// The elements in one step along its first axis.
    pub fn width(&self) -> usize {
        self.shape[1..].iter().product()
    }

    /// Its elements that one of its holders has.
    pub fn share_of(&self, holder: usize) -> Range<usize> {
        let before: usize = self.shares[..holder].iter().sum();
        before * self.width()..(before + self.shares[holder]) * self.width()
    }

    /// What a `holder` has of some `elements` of a parameter that starts at `first` in the layout.
    pub fn holding(&self, holder: usize, first: usize, elements: &Range<usize>) -> Option<Holding> {
        let share = self.share_of(holder);
        let mut own =
            self.before(elements.start - first).max(share.start)..self.before(elements.end - first).min(share.end);
        let mut holding = Holding { start: own.start - share.start, runs: Vec::new() };
        while !own.is_empty() {
            let run = self.run_from(own.start);
            let length = run.len().min(own.len());
            holding.runs.push(first + run.start..first + run.start + length);
            own.start += length;
        }
        Some(holding).filter(|holding| !holding.runs.is_empty())
    }

    fn per_period(&self) -> usize {
        self.runs.iter().map(Range::len).sum()
    }

    /// How many of its elements come before this one of the parameter.
    fn before(&self, element: usize) -> usize {
        let within = |run: &Range<usize>| (element % self.period).clamp(run.start, run.end) - run.start;
        element / self.period * self.per_period() + self.runs.iter().map(within).sum::<usize>()
    }

    /// The parameter's elements from this one of the slice to the end of its run.
    fn run_from(&self, element: usize) -> Range<usize> {
        let (base, mut left) = (element / self.per_period() * self.period, element % self.per_period());
        for run in &self.runs {
            if left < run.len() {
                return base + run.start + left..base + run.end;
            }
            left -= run.len();
        }
        unreachable!("a remainder is less than the runs' length")
    }
}
