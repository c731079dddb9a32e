//! Where each parameter lies in a flat buffer, and what Hugging Face calls its parts.
//!
//! Weights, gradients and both moments are one buffer each, all with this layout, so the optimizer sees a model as two
//! vectors: the matrices, which decay, and then the rest. One of several ranks holds [parts](crate::sharding) of them.

use std::ops::Range;

/// Parameters start at multiples of this many elements: 256 bytes or more. The gaps hold zeros, and stay zero.
pub(crate) const ALIGNMENT: usize = 128;

/// A parameter's number in its [`Layout`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Parameter(usize);

impl Parameter {
    pub fn index(self) -> usize {
        self.0
    }
}

#[derive(Default)]
pub(crate) struct Layout {
    entries: Vec<Entry>,
    decayed: usize,
    undecayed: usize,
}

struct Entry {
    /// From the start of its group.
    offset: usize,
    shape: Vec<usize>,
    /// The name and the rows of each tensor that is stacked in it.
    parts: Vec<(String, usize)>,
}

/// A tensor of a checkpoint.
pub(crate) struct Part<'a> {
    pub parameter: Parameter,
    pub name: &'a str,
    pub shape: Vec<usize>,
    /// Its elements in the flat buffer.
    pub range: Range<usize>,
}

impl Layout {
    /// Adds a matrix whose rows are those of several named ones in turn, so that one GEMM serves them all.
    pub fn matrix(&mut self, parts: Vec<(String, usize)>, columns: usize) -> Parameter {
        let rows = parts.iter().map(|(_, rows)| rows).sum();
        self.add(vec![rows, columns], parts)
    }

    /// Adds `count` such matrices, one after another. `parts` are those of them all.
    pub fn stack(&mut self, count: usize, parts: Vec<(String, usize)>, columns: usize) -> Parameter {
        let rows = parts.iter().map(|(_, rows)| rows).sum::<usize>() / count;
        self.add(vec![count, rows, columns], parts)
    }

    pub fn vector(&mut self, name: String, length: usize) -> Parameter {
        self.vectors(vec![(name, length)])
    }

    /// Adds a vector that is several named ones in turn.
    pub fn vectors(&mut self, parts: Vec<(String, usize)>) -> Parameter {
        self.add(vec![parts.iter().map(|(_, length)| length).sum()], parts)
    }

    fn add(&mut self, shape: Vec<usize>, parts: Vec<(String, usize)>) -> Parameter {
        let end = if decays(&shape) { &mut self.decayed } else { &mut self.undecayed };
        let offset = *end;
        *end += shape.iter().product::<usize>().next_multiple_of(ALIGNMENT);
        self.entries.push(Entry { offset, shape, parts });
        Parameter(self.entries.len() - 1)
    }

    /// In the order in which they were added.
    pub fn parameters(&self) -> impl ExactSizeIterator<Item = Parameter> + use<> {
        (0..self.entries.len()).map(Parameter)
    }

    /// Its first element in a flat buffer.
    pub fn start(&self, parameter: Parameter) -> usize {
        let entry = &self.entries[parameter.0];
        entry.offset + if decays(&entry.shape) { 0 } else { self.decayed }
    }

    pub fn shape(&self, parameter: Parameter) -> &[usize] {
        &self.entries[parameter.0].shape
    }

    /// The name and the rows of each tensor that is stacked in `parameter`.
    pub fn rows(&self, parameter: Parameter) -> &[(String, usize)] {
        &self.entries[parameter.0].parts
    }

    /// The names of the tensors that are stacked in `parameter`.
    pub fn names(&self, parameter: Parameter) -> impl Iterator<Item = &str> {
        self.rows(parameter).iter().map(|(name, _)| &name[..])
    }

    pub fn parts(&self) -> Vec<Part<'_>> {
        let mut parts = Vec::new();
        for (parameter, entry) in self.parameters().zip(&self.entries) {
            let mut start = self.start(parameter);
            for (name, rows) in &entry.parts {
                let shape: Vec<_> = [rows].into_iter().chain(entry.shape[1..].last()).copied().collect();
                let end = start + shape.iter().product::<usize>();
                parts.push(Part { parameter, name, shape, range: start..end });
                start = end;
            }
        }
        parts
    }
}

pub(crate) fn decays(shape: &[usize]) -> bool {
    shape.len() > 1
}
