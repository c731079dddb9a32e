//! Sequences, laid out for the device.

use std::iter::zip;

const IGNORED: i32 = -1;

/// Token ids and what each should predict. A negative target is ignored.
#[derive(Clone, Default)]
pub struct Batch {
    /// The ids that the model reads.
    pub inputs: Vec<i32>,
    /// The id that follows each.
    pub targets: Vec<i32>,
    /// Each token's place in its document, or in its sequence if that began later. Tokens see each other from one 0 to
    /// the next, if documents are masked at all.
    pub positions: Vec<i32>,
}

impl Batch {
    /// Adds all of `ids` but the last, each to predict the one after it. They see no earlier tokens.
    pub fn push(&mut self, ids: &[u32]) {
        self.inputs.extend(ids[..ids.len() - 1].iter().map(|&id| id as i32));
        self.targets.extend(ids[1..].iter().map(|&id| id as i32));
        self.positions.extend(0..ids.len() as i32 - 1);
    }

    /// [`push`](Self::push), with only the `learned` ids as targets.
    pub fn push_partly(&mut self, ids: &[u32], learned: impl Iterator<Item = bool>) {
        let first = self.targets.len();
        self.push(ids);
        for (target, _) in zip(&mut self.targets[first..], learned.skip(1)).filter(|(_, learned)| !learned) {
            *target = IGNORED;
        }
    }

    /// Adds a sequence in which documents begin at these ascending `starts`. None predicts the start of the next.
    pub fn push_documents(&mut self, sequence: &[u32], starts: impl IntoIterator<Item = usize>) {
        let mut first = 0;
        for start in starts {
            self.push_partly(&sequence[first..=start], (first..=start).map(|at| at < start));
            first = start;
        }
        self.push(&sequence[first..]);
    }

    /// Fills up the sequence that has begun with a document that has no targets. It repeats the sequence's own tokens, as
    /// one token throughout would crowd a few experts, and could set a scale.
    pub fn pad(&mut self, seq_len: usize) {
        let (length, used) = (self.inputs.len(), self.inputs.len() % seq_len);
        for position in 0..length.next_multiple_of(seq_len) - length {
            self.inputs.push(self.inputs[length - used + position]);
            self.targets.push(IGNORED);
            self.positions.push(position as i32);
        }
    }

    /// Takes the targets from this `token` and all later ones.
    pub fn ignore_from(&mut self, token: usize) {
        self.targets.iter_mut().skip(token).for_each(|target| *target = IGNORED);
    }

    /// The number of targets that count.
    pub fn counted(&self) -> usize {
        self.targets.iter().filter(|&&target| target >= 0).count()
    }
}
